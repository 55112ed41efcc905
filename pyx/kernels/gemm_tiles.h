// The innermost loops of the matrix product.
#pragma once

#include <array>
#include <utility>

#include "gemm_problem.h"

#define OPRUNTIME_UNROLL _Pragma("GCC unroll 16")

namespace gemm {

// A few rows of a, times some panels of b, which may be packed or lie where they are.
template <class T>
struct Strip {
    int64_t depth, columns;
    Matrix<const T> a;
    const T* b;
    int64_t b_row_stride, b_panel_stride;
    Output<T> out;
};

// Each tile is `Vectors` wide. b must be readable to the end of the last vector.
template <class T, int Rows, int Vectors>
void multiply_strip(const Strip<T>& strip) {
    using V = simd::Vec<T>;
    constexpr int64_t lanes = simd::kLanes<T>, width = Vectors * lanes;
    const Output<T>& out = strip.out;
    const bool is_plain = out.c.column_stride == 1 && (!out.addend.data || out.addend.column_stride == 1);
    const int64_t a_row_stride = strip.a.row_stride, a_step = strip.a.column_stride, b_step = strip.b_row_stride;
    const T* panel = strip.b;
    for (int64_t column = 0; column < strip.columns; column += width, panel += strip.b_panel_stride) {
        V sums[Rows][Vectors];
        const auto for_each_sum = [&](auto action) __attribute__((always_inline)) {
            OPRUNTIME_UNROLL for (int row = 0; row < Rows; ++row) {
                OPRUNTIME_UNROLL for (int vector = 0; vector < Vectors; ++vector) {
                    action(sums[row][vector], row, vector * lanes);
                }
            }
        };
        for_each_sum([](V& sum, int, int) { sum = V{}; });

        const T *a = strip.a.data, *b = panel;
        int64_t left = strip.depth;
        do {
            V across[Vectors];
            OPRUNTIME_UNROLL for (int vector = 0; vector < Vectors; ++vector) across[vector] = simd::load(b + vector * lanes);
            for_each_sum([&](V& sum, int row, int lane) {
                sum = simd::multiply_add(simd::splat(a[row * a_row_stride]), across[lane / lanes], sum);
            });
            a += a_step;
            b += b_step;
        } while (--left);

        if (is_plain && column + width <= strip.columns) {
            if (out.addend.data) {
                const T* addend = out.addend.data + column;
                const int64_t stride = out.addend.row_stride;
                for_each_sum([&](V& sum, int row, int lane) { sum += simd::load(addend + row * stride + lane); });
            }
            if (out.relu) for_each_sum([](V& sum, int, int) { sum = rectify(sum); });
            T* c = out.c.data + column;
            const int64_t stride = out.c.row_stride;
            for_each_sum([&](V& sum, int row, int lane) { simd::store(c + row * stride + lane, sum); });
        } else {
            alignas(64) T tile[Rows * width];
            for_each_sum([&](V& sum, int row, int lane) { simd::store(tile + row * width + lane, sum); });
            finish(tile, width, Rows, std::min(width, strip.columns - column), out.from(0, column));
        }
    }
}

template <class T, int... Shapes>
constexpr auto strip_kernels(std::integer_sequence<int, Shapes...>) {
    return std::array{multiply_strip<T, Shapes / kTileVectors + 1, Shapes % kTileVectors + 1>...};
}

// Unless the strip is of whole panels, it must be narrower than one.
template <class T>
OPRUNTIME_INLINE void multiply_strip(const Strip<T>& strip, int64_t rows) {
    static constexpr auto kernels = strip_kernels<T>(std::make_integer_sequence<int, kTileRows * kTileVectors>{});
    const int64_t vectors = ceil_div(std::min(strip.columns, kPanel<T>), simd::kLanes<T>);
    kernels[(rows - 1) * kTileVectors + vectors - 1](strip);
}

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

}  // namespace gemm
