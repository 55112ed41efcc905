// What every kernel needs: the element types, conversions between them, and the form of the arguments.
#pragma once
#include "ptx.cuh"

#define DEVICE __device__ __forceinline__

// Lets a kernel index its arguments where they lie, instead of copying them for each thread.
#if __CUDA_ARCH__ >= 700
#define GRID_CONSTANT __grid_constant__
#else
#define GRID_CONSTANT
#endif

constexpr int BLOCK = 256;  // threads in every block, as in kernel.py
constexpr int WARP = 32;
constexpr unsigned WHOLE_WARP = 0xffffffff;

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
struct Half { u16 bits; };
struct BFloat { u16 bits; };

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T> constexpr bool is_float = is_same<T, float> || is_same<T, double>;
template <class T> constexpr bool is_signed = T(-1) < T(0);

// The leading bytes of `value`, read as another type.
template <class To, class From> DEVICE To bits_as(From value) {
  To result;
  memcpy(&result, &value, sizeof(To));
  return result;
}

template <class T> DEVICE T highest() {
  if constexpr (is_float<T>) return T(bits_as<float>(0x7f800000));
  else return T(~0ull >> (64 - 8 * sizeof(T) + is_signed<T>));
}

template <class T> DEVICE T lowest() {
  if constexpr (is_float<T>) return -highest<T>();
  else return is_signed<T> ? T(-1 - highest<T>()) : T(0);
}

// The GPU saturates a float that is out of range. NumPy on x86-64 wraps it, or gives the lowest integer.
template <class To, class From> DEVICE To float_to_integer(From x) {
  if constexpr (sizeof(To) < 4 || is_same<To, i32>) return To(fabs(x) < From(0x1p31) ? i32(x) : lowest<i32>());
  else if (is_same<To, u64> && x >= From(0x1p63)) return x < From(0x1p64) ? To(x) : To(0);
  else return To(fabs(x) < From(0x1p63) ? i64(x) : lowest<i64>());
}

// NumPy's astype.
template <class To, class From> DEVICE To convert(From x) {
  if constexpr (is_same<To, From>) return x;
  else if constexpr (is_same<From, Half>) return convert<To>(half_bits_to_float(x.bits));
  else if constexpr (is_same<From, BFloat>) return convert<To>(bits_as<float>(u32(x.bits) << 16));
  else if constexpr (is_same<To, Half> && is_same<From, double>) return Half{to_half_bits(x)};
  else if constexpr (is_same<To, Half>) return Half{to_half_bits(float(x))};
  else if constexpr (is_same<To, BFloat>) {
    const u32 bits = bits_as<u32>(float(x));
    return BFloat{u16(x != x ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};  // ties go to even
  } else if constexpr (is_float<From> && !is_float<To> && !is_same<To, bool>) return float_to_integer<To>(x);
  else return To(x);
}

// Tells kernels that a bounds check has failed, and the host which one. Pointers that a kernel does not need are null.
struct Status {
  const u64* guard;      // the flag, if this kernel must not run after a fault
  u64* flag;             // cleared before each run
  volatile i64* report;  // in host memory: whether it is filled, the fault code, the index and the size

  DEVICE bool has_faulted() const { return guard && *guard; }

  DEVICE i64 check_index(i64 index, i64 size, i64 code) const {
    if (-size <= index && index < size) return index < 0 ? index + size : index;
    if (atomicCAS(flag, 0ull, 1ull) == 0 && !report[0]) {
      report[1] = code;
      report[2] = index;
      report[3] = size;
      __threadfence_system();
      report[0] = 1;
    }
    return 0;
  }
};

// The one parameter of every kernel: sizes, strides, addresses and the bits of literals.
template <int COUNT> struct Words {
  Status status;
  i64 at[COUNT];

  // A fixed kernel names its words by a struct that holds only int64.
  template <class Named> DEVICE const Named& as() const {
    static_assert(sizeof(Named) <= sizeof(at), "too few words");
    return *reinterpret_cast<const Named*>(at);
  }
};

template <class T> DEVICE T* pointer(i64 address) {
  T* result = reinterpret_cast<T*>(address);
  __builtin_assume(__isGlobal(result));
  return result;
}

DEVICE i64 thread_index() { return i64(blockIdx.x) * BLOCK + threadIdx.x; }
DEVICE i64 thread_count() { return i64(gridDim.x) * BLOCK; }

// `peel` for numbers below 2**32, whose division is several times cheaper.
DEVICE i64 peel_narrow(i64& index, i64 size) {
  const u32 inner = u32(index) % u32(size);
  index = u32(index) / u32(size);
  return inner;
}

// Splits the innermost coordinate off a flat index.
DEVICE i64 peel(i64& index, i64 size) {
  if ((index | size) >> 32 == 0) return peel_narrow(index, size);
  const i64 outer = index / size, inner = index - outer * size;
  index = outer;
  return inner;
}

// Where a flat index lies, given a (size, stride) pair for each axis.
DEVICE i64 strided_offset(i64 index, const i64* axes, int rank) {
  i64 offset = 0;
  for (int axis = rank - 1; axis > 0; --axis) offset += peel(index, axes[2 * axis]) * axes[2 * axis + 1];
  return rank ? offset + index * axes[1] : 0;
}
