// Elementary functions on vectors of float or double, good to a few ulp over the whole range.
//
// Each polynomial is a weighted minimax fit on the interval named beside it, lowest power first.
//
// The emitter runs these same functions on `emit::Traced` vectors, which is why its code gives the same bits.
// So they choose with `select`, and make their constants with `filled`.
#pragma once

#include <limits>

#include "simd.h"

namespace simd {

template <class V>
using LaneOf = std::decay_t<decltype(std::declval<V>()[0])>;

template <class T>
struct Constants;

template <>
struct Constants<float> {
    using Bits = uint32_t;
    static constexpr int kFractionBits = 23, kBias = 127;
    // The high part ends in zero bits, so that its product with an exponent is exact.
    static constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
    static constexpr float kExpIsZero = -176, kExpIsInfinite = 90, kTanhIsOne = 10, kErfIsOne = 4;
    // exp(r), for |r| <= log(2)
    static constexpr float kExp[] = {
        1, 1, 0.500000348f, 0.16666614f, 0.0416612515f, 0.00833610817f, 0.00141047812f, 0.000196116483f};
    // (exp(r) - 1 - r) / r^2, for |r| <= log(2) / 2
    static constexpr float kExpm1[] = {0.499999981f, 0.166665431f, 0.0416672037f, 0.00836658737f, 0.00138823766f};
    // (2 atanh(s) / s - 2) / s^2 in s^2, for |s| <= 0.1716
    static constexpr float kLog[] = {0.666667765f, 0.399775291f, 0.298720387f};
    // erf(x) / x - 1 in x^2, for |x| <= 1
    static constexpr float kErf[] = {0.128379166f,   -0.376126271f,    0.112836001f,   -0.0268544415f,
                                     0.00518952928f, -0.000802078727f, 7.88893909e-05f};
    // log(erfc(x)) in x - 1, for 1 <= x <= kErfIsOne
    static constexpr float kLogErfc[] = {-1.84960551f,  -2.63896751f,    -0.84310708f,    -0.0415634931f,
                                         0.0100464823f, -0.00201200049f, 0.000289545863f, -2.16902847e-05f};
};

template <>
struct Constants<double> {
    using Bits = uint64_t;
    static constexpr int kFractionBits = 52, kBias = 1023;
    static constexpr double kLn2High = 6.93147180369123816490e-01, kLn2Low = 1.90821492927058770002e-10;
    static constexpr double kExpIsZero = -1418, kExpIsInfinite = 711, kTanhIsOne = 20, kErfIsOne = 6;
    static constexpr double kExp[] = {1,
                                      1,
                                      0.4999999999999993,
                                      0.1666666666666694,
                                      0.04166666666670244,
                                      0.008333333333269365,
                                      0.001388888888353561,
                                      0.00019841269893117094,
                                      2.4801590850127808e-05,
                                      2.7557300565363755e-06,
                                      2.755615368830503e-07,
                                      2.5055041337252522e-08,
                                      2.1062675092048336e-09,
                                      1.593552113001634e-10};
    static constexpr double kExpm1[] = {0.5,
                                        0.16666666666666677,
                                        0.041666666666666505,
                                        0.0083333333333216,
                                        0.0013888888888963062,
                                        0.00019841269886225084,
                                        2.4801587171541625e-05,
                                        2.7557244088592037e-06,
                                        2.755740318777538e-07,
                                        2.5109086397249563e-08,
                                        2.0875254566274024e-09};
    static constexpr double kLog[] = {0.6666666666666734,  0.3999999999941393,  0.28571428742545985, 0.2222219855725549,
                                      0.18183565150206243, 0.15314029370842244, 0.14796163816817529};
    static constexpr double kErf[] = {0.12837916709551256,     -0.3761263890318355,     0.11283791670945248,
                                      -0.026866170643275507,   0.00522397760741807,     -0.0008548325989456189,
                                      0.00012055295313783212,  -1.4924744542687338e-05, 1.6447516280372176e-06,
                                      -1.6209165833559908e-07, 1.3722935097100751e-08,  -7.801116100595348e-10};
    static constexpr double kLogErfc[] = {
        -1.8496055099332482,    -2.638967514234788,      -0.8431072563586843,     -0.041561098041688296,
        0.010033825373330724,   -0.0019779025617164348,  0.0002373224571313183,   2.6277942547949784e-05,
        -2.715924710825295e-05, 9.60909766742023e-06,    -2.0599853290707952e-06, 1.4304663355758613e-07,
        9.744520839055195e-08,  -5.19928758943536e-08,   1.4897047011236705e-08,  -2.860789912712345e-09,
        3.677588979375677e-10,  -2.8771567766227813e-11, 1.0373140253545707e-12};
};

template <class V>
OPRUNTIME_INLINE V filled(LaneOf<V> value) {
    if constexpr (std::is_class_v<V>) return V(value);
    else return splat(value);
}

template <class Mask, class V>
OPRUNTIME_INLINE V select(Mask mask, V yes, V no) {
    return mask ? yes : no;
}

template <class V>
OPRUNTIME_INLINE auto bits(V x) {
    return Vec<typename Constants<LaneOf<V>>::Bits>(x);
}

template <class V>
OPRUNTIME_INLINE auto sign_bit(V x) {
    return bits(x) & bits(filled<V>(-0.0));
}

template <class V>
OPRUNTIME_INLINE V absolute(V x) {
    return V(bits(x) & ~bits(filled<V>(-0.0)));
}

// These two give `b` if either is NaN, which makes each one instruction on x86.
template <class V>
OPRUNTIME_INLINE V larger(V a, V b) {
#if defined(OPRUNTIME_AVX512)
    if constexpr (std::is_same_v<V, Vec<float>>) return _mm512_maskz_max_ps(-1, a, b);
    if constexpr (std::is_same_v<V, Vec<double>>) return _mm512_maskz_max_pd(-1, a, b);
#elif defined(OPRUNTIME_AVX2)
    if constexpr (std::is_same_v<V, Vec<float>>) return _mm256_max_ps(a, b);
    if constexpr (std::is_same_v<V, Vec<double>>) return _mm256_max_pd(a, b);
#endif
    return a > b ? a : b;
}

template <class V>
OPRUNTIME_INLINE V smaller(V a, V b) {
#if defined(OPRUNTIME_AVX512)
    if constexpr (std::is_same_v<V, Vec<float>>) return _mm512_maskz_min_ps(-1, a, b);
    if constexpr (std::is_same_v<V, Vec<double>>) return _mm512_maskz_min_pd(-1, a, b);
#elif defined(OPRUNTIME_AVX2)
    if constexpr (std::is_same_v<V, Vec<float>>) return _mm256_min_ps(a, b);
    if constexpr (std::is_same_v<V, Vec<double>>) return _mm256_min_pd(a, b);
#endif
    return a < b ? a : b;
}

// As in NumPy, a NaN on either side is the result.
template <class V>
OPRUNTIME_INLINE V maximum(V a, V b) {
    return select(a != a, a, larger(a, b));
}

template <class V>
OPRUNTIME_INLINE V minimum(V a, V b) {
    return select(a != a, a, smaller(a, b));
}

template <class V>
OPRUNTIME_INLINE V sqrt(V x) {
    constexpr bool single = std::is_same_v<V, Vec<float>>;
#if defined(OPRUNTIME_AVX512)
    if constexpr (single) return _mm512_maskz_sqrt_ps(-1, x);
    else return _mm512_maskz_sqrt_pd(-1, x);
#elif defined(OPRUNTIME_AVX2)
    if constexpr (single) return _mm256_sqrt_ps(x);
    else return _mm256_sqrt_pd(x);
#elif defined(__x86_64__) && OPRUNTIME_VECTOR_BYTES == 16
    if constexpr (single) return _mm_sqrt_ps(x);
    else return _mm_sqrt_pd(x);
#elif defined(__aarch64__)
    if constexpr (single) return V(vsqrtq_f32(float32x4_t(x)));
    else return V(vsqrtq_f64(float64x2_t(x)));
#else
    for (int lane = 0; lane < kLanes<LaneOf<V>>; ++lane) {
        x[lane] = single ? __builtin_sqrtf(x[lane]) : __builtin_sqrt(x[lane]);
    }
    return x;
#endif
}

template <class V, class T, int Count>
OPRUNTIME_INLINE V polynomial(V x, const T (&coefficients)[Count]) {
    V sum = filled<V>(coefficients[Count - 1]);
#pragma GCC unroll 32
    for (int power = Count - 2; power >= 0; --power) sum = multiply_add(sum, x, filled<V>(coefficients[power]));
    return sum;
}

// exp(x) = power^Factors * exp(rest), where `power` is 2^n and `rest` is as small as it can be.
template <class V, int Factors = 1>
struct Reduced {
    using T = LaneOf<V>;
    using C = Constants<T>;
    V power, rest;

    OPRUNTIME_INLINE explicit Reduced(V x) {
        // Adding this rounds to a whole number, and leaves the biased exponent in the lowest bits.
        constexpr T rounder = T(3 * (uint64_t{1} << (C::kFractionBits - 1)) + C::kBias);
        const V rounded = multiply_add(x, filled<V>(1.4426950408889634 / Factors), filled<V>(rounder));
        const V n = rounded - rounder;
        power = V(bits(rounded) << C::kFractionBits);
        rest = multiply_add(n, filled<V>(-Factors * C::kLn2Low), multiply_add(n, filled<V>(-Factors * C::kLn2High), x));
    }

    OPRUNTIME_INLINE V expm1_of_rest() const { return multiply_add(rest * rest, polynomial(rest, C::kExpm1), rest); }
};

// With two factors, each stays in range while their product overflows or underflows. At kExpIsZero they are
// zero themselves: underflow is slow on some processors, and a masked softmax would meet it all the time.
template <class V>
OPRUNTIME_INLINE V exp(V x) {
    using C = Constants<LaneOf<V>>;
    const Reduced<V, 2> reduced(smaller(filled<V>(C::kExpIsInfinite), larger(filled<V>(C::kExpIsZero), x)));
    return polynomial(reduced.rest, C::kExp) * reduced.power * reduced.power;
}

template <class V>
OPRUNTIME_INLINE V expm1(V x) {
    using T = LaneOf<V>;
    using C = Constants<T>;
    const Reduced<V> reduced(smaller(filled<V>(C::kExpIsInfinite), larger(filled<V>(-40), x)));
    // Near overflow 2^n itself is out of range, so a factor is held back. The 1 no longer counts there.
    const auto large = x > 60;
    const V power = select(large, V(bits(reduced.power) - (typename C::Bits{4} << C::kFractionBits)), reduced.power);
    const V result = multiply_add(power, reduced.expm1_of_rest(), power - 1);
    return V(bits(select(large, result * 16, result)) | sign_bit(x));
}

template <class V>
OPRUNTIME_INLINE V tanh(V x) {
    const V size = smaller(filled<V>(Constants<LaneOf<V>>::kTanhIsOne), absolute(x));
    const Reduced<V> twice(size + size);
    const V excess = multiply_add(twice.power, twice.expm1_of_rest(), twice.power - 1);
    return V(bits(excess / (excess + 2)) | sign_bit(x));
}

template <class V>
OPRUNTIME_INLINE V log(V x) {
    using T = LaneOf<V>;
    using C = Constants<T>;
    using Limits = std::numeric_limits<T>;
    constexpr T whole = T(uint64_t{1} << C::kFractionBits);  // its lowest bit counts 1
    const auto denormal = x < Limits::min();
    const auto root_half = bits(filled<V>(0.7071067811865476));

    // x = 2^n (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
    const auto shifted = bits(select(denormal, x * T(0x1p64), x)) + (bits(filled<V>(1)) - root_half);
    const V n = V(shifted >> C::kFractionBits | bits(filled<V>(whole))) -
                select(denormal, filled<V>(whole + C::kBias + 64), filled<V>(whole + C::kBias));
    const V f = V((shifted & ((typename C::Bits{1} << C::kFractionBits) - 1)) + root_half) - 1;

    // log(1 + f) = 2 atanh(s), arranged so that the exact f carries most of it.
    const V s = f / (f + 2), s2 = s * s;
    const V small = multiply_add(s, multiply_add(s2, polynomial(s2, C::kLog), -f), n * C::kLn2Low);
    V result = multiply_add(n, filled<V>(C::kLn2High), f + small);
    result = select(x < Limits::infinity(), result, x);
    result = select(x == 0, filled<V>(-Limits::infinity()), result);
    return select(x < 0, filled<V>(Limits::quiet_NaN()), result);
}

template <class V>
OPRUNTIME_INLINE V log1p(V x) {
    const V sum = x + 1, correction = (x - (sum - 1)) / sum;  // for what the sum has lost of x
    return V(bits(log(sum) + select(correction == correction, correction, filled<V>(0))) | sign_bit(x));
}

template <class V>
OPRUNTIME_INLINE V erf(V x) {
    using C = Constants<LaneOf<V>>;
    const V size = smaller(filled<V>(C::kErfIsOne), absolute(x));
    const V near = multiply_add(size, polynomial(size * size, C::kErf), size);
    const Reduced<V> erfc(polynomial(size - 1, C::kLogErfc));
    const V far = 1 - multiply_add(erfc.power, erfc.expm1_of_rest(), erfc.power);
    return V(bits(select(size < 1, near, far)) | sign_bit(x));
}

}  // namespace simd
