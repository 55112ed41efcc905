// Between the bits of a PTX type and a host type that holds all of its values.
#pragma once
#include <cfloat>
#include <cmath>

#include "ptx.h"

using Integer = __int128;

inline Integer to_integer(u64 bits, Type type) {
  const int unused = 64 - type.bits;
  return type.kind == SIGNED ? Integer(int64_t(bits << unused) >> unused) : Integer(bits << unused >> unused);
}

inline double to_real(u64 bits, Type type) {
  if (type.kind == BFLOAT) return __builtin_bit_cast(float, uint32_t(bits << 16));
  if (type.bits == 16) return __builtin_bit_cast(_Float16, uint16_t(bits));
  return type.bits == 32 ? __builtin_bit_cast(float, uint32_t(bits)) : __builtin_bit_cast(double, bits);
}

template <class Real> u64 from_real(Real value, Type type) {
  if (type.bits == 64) return __builtin_bit_cast(u64, double(value));
  if (type.kind == FLOAT && type.bits == 16) return __builtin_bit_cast(uint16_t, _Float16(value));
  const uint32_t single = __builtin_bit_cast(uint32_t, float(value));
  return type.bits == 32 ? single : value != value ? 0x7fff : (single + 0x7fff + (single >> 16 & 1)) >> 16;
}
