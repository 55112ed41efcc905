// Moves between bytes and wider lanes, which compilers do badly on their own.
#pragma once

#include "simd.h"

namespace simd {

// A vector whose first `Count` bytes come from memory. The rest are zero.
template <int Count>
OPRUNTIME_INLINE Vec<int8_t> load_low(const int8_t* from) {
    Vec<int64_t> words{};
#pragma GCC unroll 2
    for (int index = 0; index * 8 < Count; ++index) {
        int64_t word = 0;
        std::memcpy(&word, from + index * 8, Count < 8 ? Count : 8);
        words[index] = word;
    }
    return Vec<int8_t>(words);
}

// The first bytes, unsigned, in lanes of 4 or 8 bytes.
template <class T>
OPRUNTIME_INLINE Vec<T> widen_bytes(Vec<int8_t> bytes) {
#if defined(OPRUNTIME_AVX512)
    const __m128i low = _mm512_maskz_extracti32x4_epi32(-1, __m512i(bytes), 0);
    return Vec<T>(sizeof(T) == 4 ? _mm512_maskz_cvtepu8_epi32(-1, low) : _mm512_maskz_cvtepu8_epi64(-1, low));
#elif defined(OPRUNTIME_AVX2)
    const __m128i low = _mm256_castsi256_si128(__m256i(bytes));
    return Vec<T>(sizeof(T) == 4 ? _mm256_cvtepu8_epi32(low) : _mm256_cvtepu8_epi64(low));
#else
    Vec<uint8_t, kLanes<T> > low;
    std::memcpy(&low, &bytes, sizeof low);
    return __builtin_convertvector(low, Vec<T>);
#endif
}

// A vector that starts with the value of each lane, which must fit a signed byte.
template <class V>
OPRUNTIME_INLINE Vec<int8_t> low_bytes(V lanes) {
    constexpr int count = sizeof lanes / sizeof lanes[0];
#if defined(OPRUNTIME_AVX2)
    __m128i low = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(lanes)), _mm256_extracti128_si256(__m256i(lanes), 1));
    if constexpr (count == 4) low = _mm_packs_epi32(low, low);
    return Vec<int8_t>(_mm256_castsi128_si256(_mm_packs_epi16(low, low)));
#else
    const auto low = __builtin_convertvector(lanes, Vec<int8_t, count>);
    Vec<int8_t> bytes{};
    std::memcpy(&bytes, &low, sizeof low);
    return bytes;
#endif
}

}  // namespace simd
