// Copies a matrix from one layout to another.
#pragma once

#include "gemm_problem.h"
#include "vector_transpose.h"

namespace gemm {

// From contiguous columns to contiguous rows. The last piece along each axis overlaps the one before it.
template <class T, int64_t Lanes>
OPRUNTIME_INLINE void transpose_matrix(Matrix<const T> from, Matrix<T> to, int64_t rows, int64_t columns) {
    constexpr int64_t group = simd::kGroup<T>;
    for (int64_t next_column = 0; next_column < columns; next_column += Lanes) {
        for (int64_t next_row = 0; next_row < rows; next_row += group) {
            const int64_t row = std::min(next_row, rows - group), column = std::min(next_column, columns - Lanes);
            simd::transpose<T, Lanes>(from.data + column * from.column_stride + row, from.column_stride,
                                      to.data + row * to.row_stride + column, to.row_stride);
        }
    }
}

template <class T>
__attribute__((noinline)) void copy_matrix(Matrix<const T> from, Matrix<T> to, int64_t rows, int64_t columns) {
    constexpr int64_t lanes = simd::kLanes<T>, group = simd::kGroup<T>;
    if (to.column_stride != 1) from = from.transposed(), to = to.transposed(), std::swap(rows, columns);
    if (to.column_stride == 1 && (from.column_stride == 1 || from.column_stride == 0)) {
        const int64_t whole = columns / lanes * lanes;
        const simd::FirstLanes<T> tail(columns - whole);
        const bool repeats = from.column_stride == 0;
        if (!repeats && whole == columns) {
            for (int64_t row = 0; row < rows; ++row) {
                for (int64_t column = 0; column < whole; column += lanes)
                    simd::store(to.at(row, 0) + column, simd::load(from.at(row, 0) + column));
            }
            return;
        }
        for (int64_t row = 0; row < rows && columns != 0; ++row) {
            const T* source = from.at(row, 0);
            T* target = to.at(row, 0);
            for (int64_t column = 0; column < whole; column += lanes) {
                simd::store(target + column, repeats ? simd::splat(*source) : simd::load(source + column));
            }
            if (whole < columns) tail.store(target + whole, repeats ? simd::splat(*source) : tail.load(source + whole));
        }
    } else if (to.column_stride == 1 && from.row_stride == 1 && columns >= group && rows >= group) {
        columns >= lanes ? transpose_matrix<T, lanes>(from, to, rows, columns)
                         : transpose_matrix<T, group>(from, to, rows, columns);
    } else {
        for (int64_t row = 0; row < rows; ++row) {
#pragma GCC unroll 4
            for (int64_t column = 0; column < columns; ++column) *to.at(row, column) = *from.at(row, column);
        }
    }
}

// The largest magnitude among some adjacent numbers, or NaN if one is NaN.
template <class T>
T magnitude(const T* numbers, int64_t count) {
    using Bits = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;  // which are ordered as the magnitudes are
    constexpr int64_t lanes = simd::kLanes<T>;
    constexpr Bits kUnsigned = ~std::make_unsigned_t<Bits>{0} >> 1;
    const auto larger = [](auto a, auto b) { return a > b ? a : b; };
    const auto bits = [](simd::Vec<T> value) { return simd::Vec<Bits>(value) & kUnsigned; };
    const int64_t whole = count / lanes * lanes;
    simd::Vec<Bits> most = bits(simd::FirstLanes<T>(count - whole).load(numbers + whole));
    int64_t at = 0;
    for (; at + 4 * lanes <= whole; at += 4 * lanes) {
        const auto next = [&](int index) { return bits(simd::load(numbers + at + index * lanes)); };
        most = larger(most, larger(larger(next(0), next(1)), larger(next(2), next(3))));
    }
    for (; at < whole; at += lanes) most = larger(most, bits(simd::load(numbers + at)));
    return simd::bit_cast<T>(simd::fold(most, larger));
}

}  // namespace gemm
