// NumPy's ufuncs, where they differ from an operator or a function of C. float16 goes through float unless it is here.
#pragma once
#include "common.cuh"

namespace np {

// Integer arithmetic is unsigned, since it has to wrap and signed overflow is undefined.
template <class T> DEVICE auto wrapping(T x) {
  if constexpr (is_float<T>) return x;
  else if constexpr (sizeof(T) == 8) return u64(x);
  else return u32(x);
}

template <class T> DEVICE T add(T a, T b) { return T(wrapping(a) + wrapping(b)); }
template <class T> DEVICE T subtract(T a, T b) { return T(wrapping(a) - wrapping(b)); }
template <class T> DEVICE T multiply(T a, T b) { return T(wrapping(a) * wrapping(b)); }
template <class T> DEVICE T negative(T x) { return T(-wrapping(x)); }
template <class T> DEVICE T square(T x) { return multiply(x, x); }
template <class T> DEVICE T sign(T x) { return x != x ? x : T((x > T(0)) - (x < T(0))); }

template <class T> DEVICE T absolute(T x) {
  if constexpr (is_float<T>) return ::fabs(x);
  else return x < T(0) ? negative(x) : x;
}

template <class T> DEVICE T reciprocal(T x) {
  if constexpr (is_float<T>) return 1 / x;
  else return convert<T>(1.0 / x);
}

// CUDA's may be off by an ulp or two, which next to the largest number is infinite.
template <class T> DEVICE T hypot(T a, T b) {
  const T x = ::fabs(a), y = ::fabs(b);
  return x * T(0x1p-28) > y ? x : y * T(0x1p-28) > x ? y : ::hypot(a, b);
}

template <class T> DEVICE T fmod(T a, T b) {
  if constexpr (is_float<T>) return ::fmod(a, b);
  else return b == 0 || (is_signed<T> && b == T(-1)) ? T(0) : T(a % b);
}

template <class T> DEVICE T remainder(T a, T b) {
  const T rest = fmod(a, b);
  if constexpr (is_float<T>) if (rest == 0) return ::copysign(T(0), b);
  return rest != 0 && (rest < T(0)) != (b < T(0)) ? T(rest + b) : rest;
}

template <class T> DEVICE T floor_divide(T a, T b) {
  const T rest = fmod(a, b);
  const bool rounded_up = rest != 0 && (rest < T(0)) != (b < T(0));
  if constexpr (is_float<T>) {
    if (b == 0) return a / b;
    const T quotient = (a - rest) / b - T(rounded_up);  // a whole number, but for rounding
    if (quotient == 0) return ::copysign(T(0), a / b);
    const T whole = ::floor(quotient);
    return quotient - whole > T(0.5) ? whole + 1 : whole;
  } else {
    if (b == 0) return 0;
    return is_signed<T> && b == T(-1) ? negative(a) : T(a / b - rounded_up);
  }
}

template <class T> DEVICE T power(T base, T exponent) {
  if constexpr (is_float<T>) return exponent == 2 ? base * base : ::pow(base, exponent);
  else {
    if (exponent < T(0) && absolute(base) != 1) return 0;
    T result = 1;
    for (auto bits = wrapping(exponent); bits; bits >>= 1, base = square(base)) {
      if (bits & 1) result = multiply(result, base);
    }
    return result;
  }
}

template <class T> DEVICE auto magnitude(T x) { return x < T(0) ? -wrapping(x) : wrapping(x); }

template <class T> DEVICE T gcd(T a, T b) {
  auto larger = magnitude(a);
  for (auto smaller = magnitude(b); smaller;) {
    const auto rest = larger % smaller;
    larger = smaller;
    smaller = rest;
  }
  return T(larger);
}

template <class T> DEVICE T lcm(T a, T b) {
  return a == 0 || b == 0 ? T(0) : T(magnitude(a) / gcd(magnitude(a), magnitude(b)) * magnitude(b));
}

template <class T> DEVICE T invert(T x) { return is_same<T, bool> ? T(!x) : T(~wrapping(x)); }
template <class T> DEVICE T left_shift(T x, T by) { return u64(by) < 8 * sizeof(T) ? T(wrapping(x) << by) : T(0); }
template <class T> DEVICE T right_shift(T x, T by) { return u64(by) < 8 * sizeof(T) ? T(x >> by) : T(-(x < T(0))); }
template <class T> DEVICE u8 bitwise_count(T x) { return u8(__popcll(magnitude(x))); }

// int64 and uint64 meet without a common type.
template <class T> DEVICE bool less(T a, T b) { return a < b; }
template <class T> DEVICE bool equal(T a, T b) { return a == b; }
DEVICE bool less(i64 a, u64 b) { return a < 0 || u64(a) < b; }
DEVICE bool less(u64 a, i64 b) { return b > 0 && a < u64(b); }
DEVICE bool equal(i64 a, u64 b) { return a >= 0 && u64(a) == b; }
DEVICE bool equal(u64 a, i64 b) { return equal(b, a); }
template <class A, class B> DEVICE bool less_equal(A a, B b) { return less(a, b) || equal(a, b); }

template <class T> DEVICE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> DEVICE T minimum(T a, T b) { return a < b || a != a ? a : b; }
template <class T> DEVICE T fmax(T a, T b) { return a > b || b != b ? a : b; }
template <class T> DEVICE T fmin(T a, T b) { return a < b || b != b ? a : b; }
template <class T> DEVICE T clip(T x, T low, T high) { return minimum(maximum(x, low), high); }
template <class T> DEVICE T heaviside(T x, T at_zero) { return x != x ? x : x == 0 ? at_zero : T(x > 0); }

template <class T> DEVICE bool isinf(T x) { return is_float<T> && absolute(x) == highest<T>(); }
template <class T> DEVICE bool isfinite(T x) { return x == x && !isinf(x); }
DEVICE bool signbit(Half x) { return x.bits >> 15; }
DEVICE bool signbit(float x) { return bits_as<i32>(x) < 0; }
DEVICE bool signbit(double x) { return bits_as<i64>(x) < 0; }
DEVICE Half copysign(Half x, Half sign) { return Half{u16((x.bits & 0x7fff) | (sign.bits & 0x8000))}; }
template <class T> DEVICE T copysign(T x, T sign) { return ::copysign(x, sign); }

template <class T> DEVICE T radians(T x) { return x * T(3.141592653589793 / 180); }
template <class T> DEVICE T degrees(T x) { return x * T(180 / 3.141592653589793); }
template <class T> DEVICE T ldexp(T x, i64 exponent) { return ::ldexp(x, int(clip<i64>(exponent, -9999, 9999))); }

// Equal arguments are apart because the difference of two infinities is NaN.
template <class T> DEVICE T logaddexp(T a, T b) {
  return maximum(a, b) + (a == b ? T(0.6931471805599453) : ::log1p(::exp(-::fabs(a - b))));
}

template <class T> DEVICE T logaddexp2(T a, T b) {
  return maximum(a, b) + (a == b ? T(1) : ::log1p(::exp2(-::fabs(a - b))) * T(1.4426950408889634));
}

template <class T> DEVICE T nextafter(T from, T to) { return ::nextafter(from, to); }

DEVICE Half nextafter(Half from, Half to) {
  const float a = convert<float>(from), b = convert<float>(to);
  if (a != a || b != b) return Half{0x7e00};
  if (a == b) return from;
  if (a == 0) return copysign(Half{1}, to);
  return Half{u16((a < b) == (a > 0) ? from.bits + 1 : from.bits - 1)};
}

template <class T> DEVICE T spacing(T x) { return ::nextafter(x, x < 0 ? lowest<T>() : highest<T>()) - x; }

// NumPy measures float16 upwards, and the other floats away from zero.
DEVICE Half spacing(Half x) {
  const float value = convert<float>(x);
  return isinf(value) ? Half{0x7e00} : convert<Half>(convert<float>(nextafter(x, Half{0x7c00})) - value);
}

// Philox2x32-10.
DEVICE u64 random_bits(u64 wide_key, u64 counter) {
  u32 key = u32(wide_key) ^ u32(wide_key >> 32), low = u32(counter), high = u32(counter >> 32);
  for (int round = 0; round < 10; ++round, key += 0x9E3779B9) {
    const u64 product = u64(0xD256D193) * low;
    low = u32(product >> 32) ^ key ^ high;
    high = u32(product);
  }
  return u64(high) << 32 | low;
}

}  // namespace np

// The associative ufuncs, for reductions, scans and scatters.
struct Add {
  template <class T> static DEVICE T identity() { return T(0); }
  template <class T> static DEVICE T apply(T a, T b) { return np::add(a, b); }
};

struct Multiply {
  template <class T> static DEVICE T identity() { return T(1); }
  template <class T> static DEVICE T apply(T a, T b) { return np::multiply(a, b); }
};

struct Maximum {
  template <class T> static DEVICE T identity() { return lowest<T>(); }
  template <class T> static DEVICE T apply(T a, T b) { return np::maximum(a, b); }
};

struct Minimum {
  template <class T> static DEVICE T identity() { return highest<T>(); }
  template <class T> static DEVICE T apply(T a, T b) { return np::minimum(a, b); }
};
