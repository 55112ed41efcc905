// Turns rows of memory into vectors of its columns, for the kernels that pack their operands.
#pragma once

#include <utility>

#include "simd.h"

namespace simd {

// Shuffles are cheap within a 16-byte group of lanes, so a transposition works on such groups side by side.
template <class T>
constexpr int kGroup = 16 / sizeof(T);

// A vector whose groups come from addresses `stride` apart.
template <class T>
OPRUNTIME_INLINE Vec<T> load_groups(const T* from, int64_t stride) {
    [[maybe_unused]] const auto group = [&](int index) {
        return reinterpret_cast<const float*>(from + index * stride);
    };
#if defined(OPRUNTIME_AVX512)
    __m512 value = _mm512_castps128_ps512(_mm_loadu_ps(group(0)));
    value = _mm512_insertf32x4(value, _mm_loadu_ps(group(1)), 1);
    value = _mm512_insertf32x4(value, _mm_loadu_ps(group(2)), 2);
    return Vec<T>(_mm512_insertf32x4(value, _mm_loadu_ps(group(3)), 3));
#elif defined(OPRUNTIME_AVX2)
    return Vec<T>(_mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(group(0))), _mm_loadu_ps(group(1)), 1));
#else
    Vec<T> value;
    for (int index = 0; index < kVectorBytes / 16; ++index) {
        std::memcpy(reinterpret_cast<char*>(&value) + 16 * index, group(index), 16);
    }
    return value;
#endif
}

// In each group, lanes of x and y in turn, from the group's lower half or its upper.
template <class T, int Half, class V, int... Lane>
OPRUNTIME_INLINE V interleave(V x, V y, std::integer_sequence<int, Lane...>) {
    constexpr int group = kGroup<T>;
#define SOURCE(lane) (lane % 2 * int{sizeof...(Lane)} + lane / group * group + Half * group / 2 + lane % group / 2)
#if defined(__clang__)
    return __builtin_shufflevector(x, y, SOURCE(Lane)...);
#else
    return __builtin_shuffle(x, y, decltype(x < y){SOURCE(Lane)...});
#endif
#undef SOURCE
}

// Reads kGroup elements from each of `Lanes` lines, and writes them as kGroup vectors. `Lanes` may be kGroup too.
template <class T, int Lanes = kLanes<T>>
OPRUNTIME_INLINE void transpose(const T* from, int64_t from_stride, T* to, int64_t to_stride) {
    constexpr int group = kGroup<T>;
    constexpr auto lanes = std::make_integer_sequence<int, Lanes>{};
    Vec<T, Lanes> lines[group], mixed[group];
    OPRUNTIME_UNROLL for (int line = 0; line < group; ++line) {
        if constexpr (Lanes == group) std::memcpy(lines + line, from + line * from_stride, 16);
        else lines[line] = load_groups(from + line * from_stride, group * from_stride);
    }
    OPRUNTIME_UNROLL for (int round = 0; round < group / 2; ++round) {
        OPRUNTIME_UNROLL for (int pair = 0; pair < group / 2; ++pair) {
            mixed[2 * pair] = interleave<T, 0>(lines[pair], lines[pair + group / 2], lanes);
            mixed[2 * pair + 1] = interleave<T, 1>(lines[pair], lines[pair + group / 2], lanes);
        }
        OPRUNTIME_UNROLL for (int line = 0; line < group; ++line) lines[line] = mixed[line];
    }
    OPRUNTIME_UNROLL for (int line = 0; line < group; ++line)
        std::memcpy(to + line * to_stride, lines + line, sizeof *lines);
}

}  // namespace simd
