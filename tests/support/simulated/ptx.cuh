// Takes the place of the back end's header of this name, whose inline PTX the host cannot run.
#pragma once

inline float half_bits_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
template <class T> unsigned short to_half_bits(T value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }

inline void store_16_bytes(void* to, const void* from) {
  if (size_t(to) % 16) __builtin_trap();
  *static_cast<__uint128_t*>(to) = *static_cast<const __uint128_t*>(from);
}
