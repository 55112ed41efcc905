// Single instructions. CUDA's headers for them are slow to compile, and may not be installed.
#pragma once

__device__ __forceinline__ float half_bits_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ __forceinline__ unsigned short to_half_bits(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

__device__ __forceinline__ unsigned short to_half_bits(double value) {
  unsigned short bits;
  asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(value));
  return bits;
}

// Written in C++, the compiler may merge this with the narrow stores of a neighbouring branch, and so split it.
__device__ __forceinline__ void store_16_bytes(void* to, const void* from) {
  unsigned part[4];
  memcpy(part, from, sizeof part);
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(__cvta_generic_to_global(to)), "r"(part[0]), "r"(part[1]), "r"(part[2]), "r"(part[3])
               : "memory");
}
