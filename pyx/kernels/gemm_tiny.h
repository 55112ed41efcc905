// Products so small that choosing blocks and packing edges would take longer than multiplying.
#pragma once

#include "gemm_tiles.h"
#include "matrix_copy.h"

namespace gemm {

// Masked loads read the ragged edge of b where it lies, and are slow where they have to be imitated.
#if defined(OPRUNTIME_AVX512) || defined(OPRUNTIME_AVX2)
constexpr int64_t kTinyMultiplies = 512;  // of vectors
#else
constexpr int64_t kTinyMultiplies = 64;
#endif
constexpr int64_t kMostTinyCopied = 256;  // elements of a b whose rows are not contiguous

template <class T>
OPRUNTIME_INLINE bool is_tiny(const Problem<T>& problem) {
    const auto& [rows, columns, depth, a, b, out, packed] = problem;
    if (columns != 1 && (out.c.column_stride != 1 || (out.addend.data && out.addend.column_stride != 1))) return false;
    if (columns != 1 && b.column_stride != 1 && depth * columns > kMostTinyCopied) return false;
    if (std::max({rows, columns, depth}) > kTinyMultiplies) return false;
    return round_up(rows, 4) * ceil_div(columns, simd::kLanes<T>) * (depth + 4) <= kTinyMultiplies;
}

// One vector's columns of up to `Rows` rows. Rows that are missing repeat the last, and are not stored.
template <class T, int Rows>
OPRUNTIME_INLINE void multiply_tiny_tile(const Problem<T>& problem, int64_t first_row, int64_t column) {
    const auto& [rows, columns, depth, a, b, out, packed] = problem;
    const simd::FirstLanes<T> present(std::min<int64_t>(simd::kLanes<T>, columns - column));
    const T* factors[Rows];
    simd::Vec<T> sums[Rows];
    OPRUNTIME_UNROLL for (int row = 0; row < Rows; ++row) {
        factors[row] = a.at(std::min(first_row + row, rows - 1), 0);
        sums[row] = simd::Vec<T>{};
    }
    for (int64_t level = 0; level < depth; ++level) {
        const simd::Vec<T> line = present.load(b.at(level, column));
        OPRUNTIME_UNROLL for (int row = 0; row < Rows; ++row) {
            sums[row] = simd::multiply_add(simd::splat(factors[row][level * a.column_stride]), line, sums[row]);
        }
    }
    OPRUNTIME_UNROLL for (int row = 0; row < Rows; ++row) {
        if (first_row + row >= rows) return;
        if (out.addend.data) sums[row] += present.load(out.addend.at(first_row + row, column));
        present.store(out.c.at(first_row + row, column), out.relu ? simd::rectify(sums[row]) : sums[row]);
    }
}

template <class T>
OPRUNTIME_INLINE void multiply_tiny(const Problem<T>& problem) {
    for (int64_t column = 0; column < problem.columns; column += simd::kLanes<T>) {
        int64_t row = 0;
        for (; problem.rows - row > 4; row += 8) multiply_tiny_tile<T, 8>(problem, row, column);
        if (row < problem.rows) multiply_tiny_tile<T, 4>(problem, row, column);
    }
}

// Into adjacent rows, without the cost of a call.
template <class T>
OPRUNTIME_INLINE void copy_small(const Matrix<const T>& b, T* to, int64_t depth, int64_t columns) {
    constexpr int64_t group = simd::kGroup<T>;
    if (b.row_stride == 1 && std::min(depth, columns) >= group)
        return transpose_matrix<T, group>(b, {to, columns, 1}, depth, columns);
    for (int64_t row = 0; row < depth; ++row) {
        for (int64_t column = 0; column < columns; ++column) *to++ = *b.at(row, column);
    }
}

// Of problem_at(index) for some indices. If b must be copied, several are copied before any is read: a load that
// spans several recent stores waits until all of them have reached the cache.
template <class T, class ProblemAt>
OPRUNTIME_INLINE void multiply_tiny_stack(const Problem<T>& first, Range some, const ProblemAt& problem_at) {
    constexpr int64_t kAtOnce = 8;
    const int64_t depth = first.depth, columns = first.columns;
    const bool copies = columns != 1 && first.b.column_stride != 1;
    T rows[kAtOnce][kMostTinyCopied];
    for (int64_t start = some.begin; start < some.end; start += kAtOnce) {
        const int64_t count = std::min(kAtOnce, some.end - start);
        for (int64_t index = 0; copies && index < count; ++index) {
            copy_small(problem_at(start + index).b, rows[index], depth, columns);
        }
        for (int64_t index = 0; index < count; ++index) {
            Problem<T> problem = problem_at(start + index);
            if (copies) problem.b = {rows[index], columns, 1};
            multiply_tiny(problem);
        }
    }
}

// Whether it is one panel that stays in the level 1 cache, and that the tiles can store themselves.
template <class T>
OPRUNTIME_INLINE bool is_one_panel(const Problem<T>& problem) {
    const auto& [rows, columns, depth, a, b, out, packed] = problem;
    const bool stores_directly = out.c.column_stride == 1 && (!out.addend.data || out.addend.column_stride == 1);
    const bool fits = kTileRows <= rows && rows <= 64 && 0 < depth && depth <= 64 && columns <= kPanel<T>;
    return stores_directly && fits && columns % simd::kLanes<T> == 0 && !packed.data;
}

// A stack of those. `room` holds a b, for which it is used unless b's rows are adjacent as they lie.
template <class T, class ProblemAt>
OPRUNTIME_INLINE void multiply_panel_stack(const Problem<T>& first, Range some, const ProblemAt& problem_at, T* room) {
    const bool copies = first.b.column_stride != 1 || first.b.row_stride != first.columns;
    Tiles<T> tiles{};
    tiles.panels = 1;
    tiles.depth = first.depth;
    tiles.b_row_stride = first.columns;
    tiles.c_stride = first.out.c.row_stride;
    tiles.addend_stride = first.out.addend.row_stride;
    tiles.relu = first.out.relu;
    for (int64_t index = some.begin; index < some.end; ++index) {
        const Problem<T> problem = problem_at(index);
        if (copies) copy_matrix<T>(problem.b, {room, first.columns, 1}, first.depth, first.columns);
        tiles.a = problem.a;
        tiles.b = copies ? room : problem.b.data;
        tiles.c = problem.out.c.data;
        tiles.addend = problem.out.addend.data;
        multiply_rows(tiles, first.rows, first.columns / simd::kLanes<T>);
    }
}

}  // namespace gemm
