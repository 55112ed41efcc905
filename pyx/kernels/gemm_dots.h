// The product of a few rows and a b whose columns are contiguous, as in a matrix times a vector.
// Transposing b for the tiles would cost more than the product.
#pragma once

#include <array>
#include <utility>

#include "matrix_copy.h"

namespace gemm {

constexpr int64_t kMostDotRows = 16;
template <class T>
constexpr int64_t kDotDepth = 8192 / sizeof(T);                            // for that many rows
constexpr int kDotRows = simd::kRegisters == 32 ? 6 : 3, kDotColumns = 4;  // of the dot products that are made at once

template <class T>
struct Dots {
    int64_t depth;
    const T* x;
    int64_t x_stride;
    const T* columns[kDotColumns];
    int64_t ahead, ahead_step;  // in bytes from each column: what later ones will read
    T* results;
    int64_t results_stride;
};

template <class T, int Rows>
void dot_products(const Dots<T>& dots) {
    constexpr int64_t lanes = simd::kLanes<T>;
    constexpr int chains = Rows == 1 ? 2 : 1;  // enough sums in flight to hide their latency
    const auto [depth, x, x_stride, columns, first_ahead, ahead_step, results, results_stride] = dots;
    simd::Vec<T> sums[chains][Rows][kDotColumns] = {};
    int64_t ahead = first_ahead;
    const auto add = [&, x = x, x_stride = x_stride](int chain, int64_t level,
                                                     auto load) __attribute__((always_inline)) {
        OPRUNTIME_UNROLL for (int column = 0; column < kDotColumns; ++column) {
            const simd::Vec<T> line = load(dots.columns[column] + level);
            if (Rows > 1) __builtin_prefetch(displaced(dots.columns[column], ahead), 0, 2);
            OPRUNTIME_UNROLL for (int row = 0; row < Rows; ++row) {
                sums[chain][row][column] =
                    simd::multiply_add(load(x + row * x_stride + level), line, sums[chain][row][column]);
            }
        }
        ahead += dots.ahead_step;
    };
    const auto load_whole = [](const T* from) { return simd::load(from); };
    int64_t level = 0;
    for (; level + chains * lanes <= depth; level += chains * lanes) {
        OPRUNTIME_UNROLL for (int chain = 0; chain < chains; ++chain) add(chain, level + chain * lanes, load_whole);
    }
    for (; level < depth; level += lanes) {
        const simd::FirstLanes<T> present(std::min(lanes, depth - level));
        add(0, level, [&](const T* from) { return present.load(from); });
    }
    OPRUNTIME_UNROLL for (int row = 0; row < Rows; ++row) {
        OPRUNTIME_UNROLL for (int column = 0; column < kDotColumns; ++column) {
            if (chains == 2) sums[0][row][column] += sums[chains - 1][row][column];
            results[row * results_stride + column] = simd::sum(sums[0][row][column]);
        }
    }
}

template <class T, int... Heights>
constexpr auto dot_kernels(std::integer_sequence<int, Heights...>) {
    return std::array{dot_products<T, Heights + 1>...};
}

// Adding up the lanes must cost less than transposing b would.
template <class T>
bool suits_dot_products(const Problem<T>& problem) {
    const int64_t least_depth = (problem.rows <= 3 ? 2 : problem.rows) * simd::kLanes<T>;
    return !problem.packed.data && problem.rows <= kMostDotRows && problem.depth >= least_depth &&
           problem.b.row_stride == 1;
}

// `scratch` has room for kMostDotRows * (kDotDepth + 32) elements.
template <class T>
void multiply_by_dot_products(const Problem<T>& problem, T* scratch) {
    constexpr int64_t kColumns = 16, size = sizeof(T);
    static constexpr auto kernels = dot_kernels<T>(std::make_integer_sequence<int, kDotRows>{});
    const auto& [rows, columns, depth, a, b, out, packed] = problem;
    const int64_t passes = ceil_div(rows, kDotRows);
    const int64_t deepest = even_piece(depth, kMostDotRows / round_up(rows, 4) * kDotDepth<T>, 16);
    for (int64_t level = 0; level < depth; level += deepest) {
        Dots<T> dots;
        dots.depth = std::min(deepest, depth - level);
        dots.ahead_step = simd::kVectorBytes / passes;
        dots.results_stride = kColumns;
        Matrix<const T> x = a.from(0, level);
        if (x.column_stride != 1 || (rows > 1 && columns > 4 * kColumns)) {  // aligned, it is read twice as fast
            const int64_t stride = round_up(dots.depth, 16) | 16;
            copy_matrix<T>(x, {scratch, stride, 1}, rows, dots.depth);
            x = {scratch, stride, 1};
        }
        dots.x_stride = x.row_stride;
        for (int64_t first = 0; first < columns; first += kColumns) {
            const int64_t width = std::min(kColumns, columns - first);
            T products[kMostDotRows * kColumns];
            for (int64_t column = 0; column < width; column += kDotColumns) {
                for (int64_t index = 0; index < kDotColumns; ++index) {  // those that are missing repeat the last
                    dots.columns[index] = b.at(level, first + std::min(column + index, width - 1));
                }
                for (int64_t pass = 0, row = 0; pass < passes; ++pass) {
                    const int64_t height = passes == 1 ? rows : (rows - row) / (passes - pass);
                    dots.x = x.at(row, 0);
                    dots.ahead =
                        kDotColumns * b.column_stride * size + pass * dots.ahead_step * (dots.depth / simd::kLanes<T>);
                    dots.results = products + row * kColumns + column;
                    kernels[height - 1](dots);
                    row += height;
                }
            }
            const Output<T> term = out.from(0, first).term(level == 0, level + dots.depth == depth);
            finish(products, kColumns, rows, width, term);
        }
    }
}

}  // namespace gemm
