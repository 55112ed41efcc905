// Casts between dtypes. A pair that is missing here goes through a third: see `cast_stopover` in routines.py.
#include <algorithm>

#include "elements.h"
#include "loop.h"
#include "vector_bytes.h"

namespace loop {
namespace {

using elements::Complex;
using elements::Half;
using simd::kLanes;
using simd::Vec;

template <class From, class To, class Convert>
OPRUNTIME_INLINE void cast_elements(const Step& step, const Frame& frame, Extent extent, const Convert& convert) {
    for_each_run<2>(step, frame, extent, [&](auto data, auto strides, int64_t count) {
        for (; count > 0; --count, data[0] += strides[0], data[1] += strides[1]) {
            *reinterpret_cast<To*>(data[1]) = convert(*reinterpret_cast<const From*>(data[0]));
        }
    });
}

// `convert` takes and gives vectors of as many lanes as the wider type fills.
template <class From, class To, class Convert>
OPRUNTIME_INLINE void cast_vectors(const Step& step, const Frame& frame, Extent extent, const Convert& convert) {
    constexpr int lanes = std::min(kLanes<From>, kLanes<To>);
    for_each_run<2>(step, frame, extent, [&](auto data, auto strides, int64_t count) {
        const bool contiguous = strides[0] == sizeof(From) && strides[1] == sizeof(To);
        for (; contiguous && count >= lanes; count -= lanes) {
            Vec<From, lanes> values;
            std::memcpy(&values, data[0], sizeof values);
            const Vec<To, lanes> results = convert(values);
            std::memcpy(data[1], &results, sizeof results);
            data[0] += sizeof values;
            data[1] += sizeof results;
        }
        for (; count > 0; --count, data[0] += strides[0], data[1] += strides[1]) {
            *reinterpret_cast<To*>(data[1]) = convert(Vec<From, lanes>{*reinterpret_cast<const From*>(data[0])})[0];
        }
    });
}

template <class To, class V>
OPRUNTIME_INLINE auto convert(V values) {
    return __builtin_convertvector(values, Vec<To, sizeof values / sizeof values[0]>);
}

template <class To, class Bytes>
OPRUNTIME_INLINE Vec<To> widen(Bytes bytes) {
    return simd::widen_bytes<To>(simd::load_low<sizeof bytes>(reinterpret_cast<const int8_t*>(&bytes)));
}

using Halves = Vec<uint16_t, kLanes<float>>;

OPRUNTIME_INLINE Halves round_to_bfloat16(Vec<float> values) {
    const auto bits = Vec<uint32_t>(values);
    const Vec<uint32_t> rounded = bits + 0x7FFF + (bits >> 16 & 1), quiet_nan = (bits & 0x80000000) | 0x7FC00000;
    return convert<uint16_t>((values != values ? quiet_nan : rounded) >> 16);
}

// Rounding twice can differ from rounding once, unless the bits that the first rounding drops leave a mark.
template <int Dropped, class Bits>
OPRUNTIME_INLINE Bits gather_low_bits(Bits bits) {
    constexpr uint64_t low = (uint64_t{1} << Dropped) - 1;
    return (bits | ((bits & low) + low)) & ~low;
}

OPRUNTIME_INLINE Half round_to_half(double value) {
    return Half::narrow(simd::bit_cast<double>(gather_low_bits<29>(simd::bit_cast<uint64_t>(value))));
}

// Each half becomes the low bits of a large double, which is exact. Only their sum rounds.
OPRUNTIME_INLINE Vec<double> unsigned_to_double(Vec<uint64_t> values) {
    const auto low = Vec<double>((values & UINT32_MAX) | Vec<uint64_t>(simd::splat(0x1p52)));
    const auto high = Vec<double>(values >> 32 | Vec<uint64_t>(simd::splat(0x1p84)));
    return (high - (0x1p84 + 0x1p52)) + low;
}

OPRUNTIME_INLINE auto unsigned_to_float(Vec<uint64_t> values) {
    return convert<float>(unsigned_to_double(values >> 53 == 0 ? values : gather_low_bits<11>(values)));
}

}  // namespace

// In `result`, `x` is one element, or a vector of them.
#define CAST(how, name, From, To, result)                                                                        \
    OPRUNTIME_ROUTINE(cast_##name) {                                                                             \
        cast_##how<From, To>(step, frame, extent, [](auto x) __attribute__((always_inline)) { return result; }); \
    }

#define INTEGER_CASTS(name)                                             \
    CAST(vectors, name##_int64, name##_t, int64_t, convert<int64_t>(x)) \
    CAST(vectors, int64_##name, int64_t, name##_t, convert<name##_t>(x))

INTEGER_CASTS(int8)
INTEGER_CASTS(int16)
INTEGER_CASTS(int32)
INTEGER_CASTS(uint8)
INTEGER_CASTS(uint16)
INTEGER_CASTS(uint32)
INTEGER_CASTS(uint64)
CAST(vectors, bool_int64, uint8_t, int64_t, (widen<int64_t>(x) != 0) & 1)
CAST(vectors, bool_int32, uint8_t, int32_t, (widen<int32_t>(x) != 0) & 1)
CAST(vectors, bool_int8, uint8_t, int8_t, Vec<int8_t>((x != 0) & 1))
CAST(vectors, bool_uint8, uint8_t, uint8_t, Vec<uint8_t>((x != 0) & 1))
CAST(vectors, uint8_int32, uint8_t, int32_t, widen<int32_t>(x))
CAST(vectors, int32_uint8, int32_t, uint8_t, convert<uint8_t>(x))

CAST(vectors, uint8_float64, uint8_t, double, convert<double>(convert<int32_t>(widen<int64_t>(x))))
CAST(vectors, uint8_float32, uint8_t, float, convert<float>(widen<int32_t>(x)))
CAST(vectors, int32_float32, int32_t, float, convert<float>(x))
CAST(vectors, int32_float64, int32_t, double, convert<double>(x))
CAST(vectors, int64_float32, int64_t, float, convert<float>(x))
CAST(vectors, int64_float64, int64_t, double, convert<double>(x))
CAST(vectors, uint64_float32, uint64_t, float, unsigned_to_float(x))
CAST(vectors, uint64_float64, uint64_t, double, unsigned_to_double(x))
CAST(vectors, float32_int32, float, int32_t, convert<int32_t>(x))
CAST(vectors, float64_int32, double, int32_t, convert<int32_t>(x))
CAST(vectors, float32_int64, float, int64_t, convert<int64_t>(x))
CAST(vectors, float64_int64, double, int64_t, convert<int64_t>(x))
CAST(elements, float32_uint64, float, uint64_t, x < 0 ? uint64_t(int64_t(x)) : uint64_t(x))
CAST(elements, float64_uint64, double, uint64_t, x < 0 ? uint64_t(int64_t(x)) : uint64_t(x))

CAST(vectors, float32_float64, float, double, convert<double>(x))
CAST(vectors, float64_float32, double, float, convert<float>(x))
CAST(vectors, bfloat16_float32, uint16_t, float, Vec<float>(convert<uint32_t>(x) << 16))
CAST(vectors, float32_bfloat16, float, uint16_t, round_to_bfloat16(x))
CAST(elements, float64_float16, double, Half, round_to_half(x))
#if defined(OPRUNTIME_AVX512)
CAST(vectors, float16_float32, uint16_t, float, _mm512_maskz_cvtph_ps(-1, __m256i(x)))
CAST(vectors, float32_float16, float, uint16_t, Halves(_mm512_maskz_cvtps_ph(-1, x, _MM_FROUND_TO_NEAREST_INT)))
#elif defined(OPRUNTIME_AVX2)
CAST(vectors, float16_float32, uint16_t, float, _mm256_cvtph_ps(__m128i(x)))
CAST(vectors, float32_float16, float, uint16_t, Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)))
#else
CAST(elements, float16_float32, Half, float, x.widen())
CAST(elements, float32_float16, float, Half, Half::narrow(x))
#endif

CAST(elements, float32_complex64, float, Complex<float>, (Complex<float>{x, 0}))
CAST(elements, float64_complex128, double, Complex<double>, (Complex<double>{x, 0}))
CAST(elements, complex64_float32, Complex<float>, float, x.real)
CAST(elements, complex128_float64, Complex<double>, double, x.real)
CAST(elements, complex64_complex128, Complex<float>, Complex<double>, (Complex<double>{x.real, x.imag}))
CAST(elements, complex128_complex64, Complex<double>, Complex<float>, (Complex<float>{float(x.real), float(x.imag)}))

}  // namespace loop
