// What NVRTC declares without being asked, for g++. It includes no system header, which keeps a compile short.
#pragma once
#include "scheduler.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one at a time
#define __builtin_assume(condition)
#define memcpy __builtin_memcpy
#define __ffs __builtin_ffs
#define __popcll __builtin_popcountll

#define UNWATCHED __attribute__((no_sanitize("thread")))  // by accesses.cpp

using size_t = decltype(sizeof 0);
constexpr int warpSize = 32;

#define MATH(name, parameters, arguments)                                 \
  extern "C" double name parameters(double) noexcept;                     \
  extern "C" float name##f parameters(float) noexcept;                    \
  inline float name parameters(float) { return name##f arguments; }
#define ONE(T) (T a)
#define TWO(T) (T a, T b)
#define THREE(T) (T a, T b, T c)
#define WITH_INT(T) (T a, int b)
#define UNARY(name) MATH(name, ONE, (a))
#define BINARY(name) MATH(name, TWO, (a, b))
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(sinh) UNARY(cosh) UNARY(tanh)
UNARY(asinh) UNARY(acosh) UNARY(atanh) UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10)
UNARY(log1p) UNARY(sqrt) UNARY(cbrt) UNARY(erf) UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint)
BINARY(atan2) BINARY(hypot) BINARY(pow) BINARY(fmod) BINARY(copysign) BINARY(nextafter) BINARY(fmax) BINARY(fmin)
MATH(ldexp, WITH_INT, (a, b))
MATH(fma, THREE, (a, b, c))
#undef MATH
#undef ONE
#undef TWO
#undef THREE
#undef WITH_INT
#undef UNARY
#undef BINARY

template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a > b ? a : b; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return (__uint128_t)a * b >> 64; }

// Fibers switch only at barriers and shuffles, so these are atomic as they stand.
template <class T> UNWATCHED T atomicExch(T* target, T value) {
  const T old = *target;
  *target = value;
  return old;
}
template <class T> UNWATCHED T atomicAdd(T* target, T value) { return atomicExch(target, T(*target + value)); }
template <class T> UNWATCHED T atomicMax(T* target, T value) { return atomicExch(target, max(*target, value)); }
template <class T> UNWATCHED T atomicCAS(T* target, T expected, T value) {
  return atomicExch(target, *target == expected ? value : *target);
}
inline void __threadfence_system() {}
inline void __syncthreads() { simulated_barrier(); }

template <class T> T __shfl_sync(unsigned mask, T value, int lane) {
  unsigned long long bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = simulated_shuffle(mask, bits, lane);
  memcpy(&value, &bits, sizeof value);
  return value;
}
inline int simulated_lane() { return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % warpSize; }
template <class T> T __shfl_xor_sync(unsigned mask, T x, int by) { return __shfl_sync(mask, x, simulated_lane() ^ by); }
template <class T> T __shfl_up_sync(unsigned mask, T x, int by) { return __shfl_sync(mask, x, simulated_lane() - by); }
template <class T> T __shfl_down_sync(unsigned mask, T x, int by) { return __shfl_sync(mask, x, simulated_lane() + by); }

// Exports, for one kernel, the size of each parameter and a function that calls it on the driver's argument array.
template <class Kernel> struct SimulatedSignature;
template <class... Parameters> struct SimulatedSignature<void(Parameters...)> {
  static constexpr int sizes[] = {sizeof(Parameters)..., 0};
  template <int... AT> UNWATCHED static void call(void (*kernel)(Parameters...), void** values) {
    if constexpr (sizeof...(AT) < sizeof...(Parameters)) call<AT..., sizeof...(AT)>(kernel, values);
    else kernel(*static_cast<Parameters*>(values[AT])...);
  }
};

#define SIMULATED_EXPORT extern "C" __attribute__((visibility("default")))
#define SIMULATED_KERNEL(name)                                                                             \
  SIMULATED_EXPORT void run_##name(void** values) { SimulatedSignature<decltype(name)>::call(name, values); } \
  SIMULATED_EXPORT const int* sizes_##name() { return SimulatedSignature<decltype(name)>::sizes; }
