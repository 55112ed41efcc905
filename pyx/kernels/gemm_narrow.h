// Many rows times a b that fits in a few registers, as when points are rotated or a few features are weighed.
// A tile would spend longer on its masked stores than on its sums.
#pragma once

#include <array>
#include <utility>

#include "matrix_copy.h"

namespace gemm {

constexpr int kMostNarrowDepth = 8;

template <class T>
bool suits_narrow_rows(const Problem<T>& problem) {
    const auto& [rows, columns, depth, a, b, out, packed] = problem;
    const bool is_dense = out.c.row_stride == columns && (columns == 1 || out.has_adjacent_columns());
    const bool fits = columns <= simd::kLanes<T> && 0 < depth && depth <= kMostNarrowDepth;
    return fits && is_dense && rows >= 128 && (!out.addend.data || out.addend.row_stride == 0);
}

// A row's store reaches into the rows after it, which are stored next. Only the last few need a mask.
template <class T, int Depth>
void multiply_narrow_rows(const Problem<T>& problem) {
    using V = simd::Vec<T>;
    const int64_t rows = problem.rows, columns = problem.columns;
    const Matrix<const T> a = problem.a;
    const simd::FirstLanes<T> present(columns);
    T padded[Depth][simd::kLanes<T>] = {};
    copy_matrix<T>(problem.b, {padded[0], simd::kLanes<T>, 1}, Depth, columns);
    V lines[Depth];
    OPRUNTIME_UNROLL for (int level = 0; level < Depth; ++level) lines[level] = simd::load(padded[level]);
    const V addend = problem.out.addend.data ? present.load(problem.out.addend.data) : V{};
    const bool relu = problem.out.relu;
    const auto product = [&](int64_t row) __attribute__((always_inline)) {
        V sum = addend;
        OPRUNTIME_UNROLL for (int level = 0; level < Depth; ++level) {
            sum = simd::multiply_add(simd::splat(*a.at(row, level)), lines[level], sum);
        }
        return relu ? simd::rectify(sum) : sum;
    };
    T* c = problem.out.c.data;
    int64_t row = 0;
    for (; row < rows - simd::kLanes<T>; ++row, c += columns) {
        const V sum = product(row);
        if (2 * columns <= simd::kLanes<T>) std::memcpy(c, &sum, sizeof sum / 2);  // which crosses fewer cache lines
        else simd::store(c, sum);
    }
    for (; row < rows; ++row, c += columns) present.store(c, product(row));
}

template <class T, int... Depths>
constexpr auto narrow_kernels(std::integer_sequence<int, Depths...>) {
    return std::array{multiply_narrow_rows<T, Depths + 1>...};
}

template <class T>
void multiply_narrow(const Problem<T>& problem) {
    static constexpr auto kernels = narrow_kernels<T>(std::make_integer_sequence<int, kMostNarrowDepth>{});
    kernels[problem.depth - 1](problem);
}

}  // namespace gemm
