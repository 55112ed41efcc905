// Copies operands into the order in which the tiles read them.
#pragma once

#include "gemm_tiles.h"
#include "matrix_copy.h"

namespace gemm {

// Fills one vector's columns of a panel, of which `columns` exist, from row `level` on.
template <class T>
OPRUNTIME_INLINE void pack_vector(const Matrix<const T>& b, int64_t level, int64_t depth, int64_t columns, T* to) {
    if (b.column_stride == 1) {
        const simd::FirstLanes<T> present(columns);
        for (; level < depth; ++level) simd::store(to + level * kPanel<T>, present.load(b.at(level, 0)));
    } else {
        for (int64_t row = level; row < depth && columns != simd::kLanes<T>; ++row)
            simd::store(to + row * kPanel<T>, simd::Vec<T>{});
        copy_matrix<T>(b.from(level, 0), {to + level * kPanel<T>, kPanel<T>, 1}, depth - level, columns);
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
                OPRUNTIME_UNROLL for (int level = 0; level < line; level += simd::kGroup<T>) {
                    simd::transpose(from + level, stride, place + level * panel, panel);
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
    for_each_strip_height<kTileRows>(rows, [&](int64_t strips, int64_t height) {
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
