// Copies operands into the order in which the tiles read them.
#pragma once

#include "gemm_tiles.h"

namespace gemm {

// Shuffles are cheap within a 16-byte group of lanes, so a transposition works on such groups side by side.
template <class T>
constexpr int kGroup = 16 / sizeof(T);

// A vector whose groups come from addresses `stride` apart.
template <class T>
OPRUNTIME_INLINE simd::Vec<T> load_groups(const T* from, int64_t stride) {
    [[maybe_unused]] const auto group = [&](int index) {
        return reinterpret_cast<const float*>(from + index * stride);
    };
#if defined(OPRUNTIME_AVX512)
    __m512 value = _mm512_castps128_ps512(_mm_loadu_ps(group(0)));
    value = _mm512_insertf32x4(value, _mm_loadu_ps(group(1)), 1);
    value = _mm512_insertf32x4(value, _mm_loadu_ps(group(2)), 2);
    return simd::Vec<T>(_mm512_insertf32x4(value, _mm_loadu_ps(group(3)), 3));
#elif defined(OPRUNTIME_AVX2)
    return simd::Vec<T>(
        _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(group(0))), _mm_loadu_ps(group(1)), 1));
#else
    simd::Vec<T> value;
    for (int index = 0; index < simd::kVectorBytes / 16; ++index) {
        std::memcpy(reinterpret_cast<char*>(&value) + 16 * index, group(index), 16);
    }
    return value;
#endif
}

// In each group, lanes of x and y in turn, from the group's lower half or its upper.
template <class T, int Half, int... Lane>
OPRUNTIME_INLINE simd::Vec<T> interleave(simd::Vec<T> x, simd::Vec<T> y, std::integer_sequence<int, Lane...>) {
    constexpr int group = kGroup<T>;
#define SOURCE(lane) (lane % 2 * simd::kLanes<T> + lane / group * group + Half * group / 2 + lane % group / 2)
#if defined(__clang__)
    return __builtin_shufflevector(x, y, SOURCE(Lane)...);
#else
    return __builtin_shuffle(x, y, decltype(x < y){SOURCE(Lane)...});
#endif
#undef SOURCE
}

// Reads kGroup elements from each of kLanes lines, and writes them as kGroup vectors.
template <class T>
OPRUNTIME_INLINE void transpose(const T* from, int64_t from_stride, T* to, int64_t to_stride) {
    constexpr int group = kGroup<T>;
    constexpr auto lanes = std::make_integer_sequence<int, simd::kLanes<T>>{};
    simd::Vec<T> lines[group], mixed[group];
    OPRUNTIME_UNROLL for (int line = 0; line < group; ++line) {
        lines[line] = load_groups(from + line * from_stride, group * from_stride);
    }
    OPRUNTIME_UNROLL for (int round = 0; round < group / 2; ++round) {
        OPRUNTIME_UNROLL for (int pair = 0; pair < group / 2; ++pair) {
            mixed[2 * pair] = interleave<T, 0>(lines[pair], lines[pair + group / 2], lanes);
            mixed[2 * pair + 1] = interleave<T, 1>(lines[pair], lines[pair + group / 2], lanes);
        }
        OPRUNTIME_UNROLL for (int line = 0; line < group; ++line) lines[line] = mixed[line];
    }
    OPRUNTIME_UNROLL for (int line = 0; line < group; ++line) simd::store(to + line * to_stride, lines[line]);
}

// Fills one vector's columns of a panel, of which `columns` exist, from row `level` on.
template <class T>
OPRUNTIME_INLINE void pack_vector(const Matrix<const T>& b, int64_t level, int64_t depth, int64_t columns, T* to) {
    if (b.column_stride == 1) {
        const simd::FirstLanes<T> present(columns);
        for (; level < depth; ++level) simd::store(to + level * kPanel<T>, present.load(b.at(level, 0)));
    } else if (b.row_stride == 1 && columns == simd::kLanes<T>) {
        for (; level + kGroup<T> <= depth; level += kGroup<T>) {
            transpose(b.data + level, b.column_stride, to + level * kPanel<T>, kPanel<T>);
        }
    }
    for (; level < depth; ++level) {
        simd::store(to + level * kPanel<T>, simd::Vec<T>{});
        for (int64_t column = 0; column < columns; ++column) to[level * kPanel<T> + column] = *b.at(level, column);
    }
}

// Takes a few rows at a time, for several streams of reads and whole runs of writes.
template <class T>
void copy_panels(const T* b, int64_t stride, int64_t depth, int64_t columns, T* to) {
    constexpr int64_t panel = kPanel<T>, kRowsAtOnce = 8;
    for (int64_t first = 0; first < depth; first += kRowsAtOnce) {
        const int64_t last = std::min(depth, first + kRowsAtOnce);
        for (int64_t column = 0; column < columns; column += panel) {
            for (int64_t level = first; level < last; ++level) {
                const T* from = b + level * stride + column;
                T* row = to + column * depth + level * panel;
                OPRUNTIME_UNROLL for (int lane = 0; lane < panel; lane += simd::kLanes<T>) {
                    simd::store(row + lane, simd::load(from + lane));
                }
            }
        }
    }
}

// Reads and writes whole cache lines. Returns how many rows that covers.
template <class T>
int64_t transpose_panels(const T* b, int64_t stride, int64_t depth, int64_t columns, T* to) {
    constexpr int64_t panel = kPanel<T>, line = 64 / sizeof(T);
    for (int64_t column = 0; column < columns; column += panel) {
        for (int64_t first = 0; first + line <= depth; first += line) {
            for (int64_t lane = 0; lane < panel; lane += simd::kLanes<T>) {
                const T* from = b + (column + lane) * stride + first;
                T* place = to + column * depth + first * panel + lane;
                OPRUNTIME_UNROLL for (int level = 0; level < line; level += kGroup<T>) {
                    transpose(from + level, stride, place + level * panel, panel);
                }
            }
        }
    }
    return depth / line * line;
}

template <class T>
void pack_panels(const Matrix<const T>& b, int64_t depth, int64_t columns, T* to) {
    constexpr int64_t lanes = simd::kLanes<T>, panel = kPanel<T>;
    const int64_t whole = columns / panel * panel;
    int64_t done = 0;  // rows of the whole panels
    if (whole != 0 && b.column_stride == 1) copy_panels(b.data, b.row_stride, depth, whole, to), done = depth;
    else if (whole != 0 && b.row_stride == 1) done = transpose_panels(b.data, b.column_stride, depth, whole, to);
    for (int64_t column = done == depth ? whole : 0; column < columns; column += lanes) {
        T* place = to + column / panel * panel * depth + column % panel;
        pack_vector(b.from(0, column), column < whole ? done : 0, depth, std::min(lanes, columns - column), place);
    }
}

// The gap keeps the strips out of each other's cache sets.
constexpr int64_t strip_stride(int64_t depth) { return kTileRows * depth + 16; }

// Copies strips of a so that the elements of each column of a strip are adjacent.
template <class T>
void pack_strips(Matrix<const T> a, int64_t rows, int64_t depth, T* to) {
    for_each_strip_height(rows, [&](int64_t strips, int64_t height) {
        const bool moves_whole_columns = a.row_stride == 1 && height == kTileRows;
        for (int64_t level = 0; level < depth; ++level) {
            for (int64_t row = 0; row < strips * height; row += 64 / sizeof(T))
                __builtin_prefetch(a.at(row, level + 8));
            for (int64_t strip = 0; strip < strips; ++strip) {
                const T* from = a.at(strip * height, level);
                T* column = to + strip * strip_stride(depth) + level * kTileRows;
                if (moves_whole_columns) {
                    std::memcpy(column, from, kTileRows * sizeof(T));
                } else {
                    OPRUNTIME_UNROLL for (int row = 0; row < kTileRows; ++row) {
                        if (row < height) column[row] = from[row * a.row_stride];
                    }
                }
            }
        }
        a = a.from(strips * height, 0);
        to += strips * strip_stride(depth);
    });
}

}  // namespace gemm
