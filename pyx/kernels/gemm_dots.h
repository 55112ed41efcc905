// The product of very few rows and a b whose columns are contiguous, as in a matrix times a vector.
// Transposing b for the tiles would cost more than the product.
#pragma once

#include "gemm_problem.h"

namespace gemm {

constexpr int64_t kDotRows = 3, kDotDepth = 4096;

// `Count` dot products of x with rows that are `stride` apart.
template <class T, int Count>
void dot_products(const T* x, const T* rows, int64_t stride, int64_t depth, T* results) {
    constexpr int64_t lanes = simd::kLanes<T>, chains = 8 / Count;  // enough sums in flight to hide their latency
    simd::Vec<T> sums[Count][chains] = {};
    const auto add = [&](int chain, int64_t level, auto load) __attribute__((always_inline)) {
        const simd::Vec<T> factor = load(x + level);
        OPRUNTIME_UNROLL for (int row = 0; row < Count; ++row) {
            sums[row][chain] = simd::multiply_add(factor, load(rows + row * stride + level), sums[row][chain]);
        }
    };
    const auto load_whole = [](const T* from) { return simd::load(from); };
    int64_t level = 0;
    for (; level + chains * lanes <= depth; level += chains * lanes) {
        OPRUNTIME_UNROLL for (int chain = 0; chain < chains; ++chain) add(chain, level + chain * lanes, load_whole);
    }
    for (; level + lanes <= depth; level += lanes) add(0, level, load_whole);
    if (level < depth) add(1, level, [&](const T* from) { return simd::FirstLanes<T>(depth - level).load(from); });
    OPRUNTIME_UNROLL for (int row = 0; row < Count; ++row) {
        OPRUNTIME_UNROLL for (int chain = 1; chain < chains; ++chain) sums[row][0] += sums[row][chain];
        results[row] = simd::sum(sums[row][0]);
    }
}

template <class T>
bool suits_dot_products(const Problem<T>& problem) {
    return !problem.packed.data && problem.rows <= kDotRows && problem.depth >= 2 * simd::kLanes<T> &&
           problem.b.row_stride == 1;
}

// `scratch` has room for kDotRows * kDotDepth elements.
template <class T>
void multiply_by_dot_products(const Problem<T>& problem, T* scratch) {
    constexpr int64_t kColumns = 16;
    const auto& [rows, columns, depth, a, b, out, packed] = problem;
    for (int64_t level = 0; level < depth; level += kDotDepth) {
        const int64_t levels = std::min(kDotDepth, depth - level);
        Matrix<const T> x = a.from(0, level);
        if (x.column_stride != 1) {
            for (int64_t row = 0; row < rows; ++row) {
                for (int64_t item = 0; item < levels; ++item) scratch[row * levels + item] = *x.at(row, item);
            }
            x = {scratch, levels, 1};
        }
        for (int64_t first = 0; first < columns; first += kColumns) {
            const int64_t width = std::min(kColumns, columns - first);
            T products[kDotRows * kColumns];
            for (int64_t column = 0, count; column < width; column += count) {
                count = width - column >= 4 ? 4 : 1;
                const auto multiply = count == 4 ? dot_products<T, 4> : dot_products<T, 1>;
                for (int64_t row = 0; row < rows; ++row) {
                    multiply(x.at(row, 0), b.at(level, first + column), b.column_stride, levels,
                             products + row * kColumns + column);
                }
            }
            finish(products, kColumns, rows, width, out.from(0, first).term(level == 0, level + levels == depth));
        }
    }
}

}  // namespace gemm
