// The innermost loops of the matrix product.
#pragma once

#include <array>
#include <utility>

#include "gemm_problem.h"

namespace gemm {

// A rectangle of whole tiles: each strip of a's rows meets each panel of b, which may be packed or lie where it is.
template <class T>
struct Tiles {
    int64_t strips, panels, depth;
    Matrix<const T> a;
    int64_t a_strip_stride;  // 0 unless the strips are packed
    const T* b;
    int64_t b_row_stride, b_panel_stride;
    T* c;
    int64_t c_stride;
    const T* addend;
    int64_t addend_stride;
    bool relu;
    bool has_company;  // other cores may hold lines of c
    // Memory that later tiles will read. Each step of each tile fetches a little more of it.
    const char* ahead;
    int64_t ahead_step;
};

// Leaves `tiles` at the rows that follow.
template <class T, int Rows, int Vectors>
void multiply_tiles(Tiles<T>& tiles) {
    using simd::for_each_sum;
    using V = simd::Vec<T>;
    const int64_t a_stride = tiles.a.row_stride, a_step = tiles.a.column_stride, b_step = tiles.b_row_stride;
    const int64_t ahead_step = tiles.ahead_step;
    const char* ahead = tiles.ahead;
    for (int64_t strip = 0; strip < tiles.strips; ++strip) {
        for (int64_t panel = 0; panel < tiles.panels; ++panel) {
            V sums[Rows][Vectors];
            for_each_sum(sums, [](V& sum, int, int) { sum = V{}; });

            const T *a = tiles.a.data, *b = tiles.b + panel * tiles.b_panel_stride;
            T* const c = tiles.c + panel * kPanel<T>;
            for (int row = 0; tiles.has_company && row < Rows; ++row) {
                simd::prepare_to_write<Vectors * simd::kVectorBytes>(c + row * tiles.c_stride);
            }
            int64_t left = tiles.depth;
            do {
                for_each_sum(sums, [&](V& sum, int row, int lane) {
                    sum = simd::multiply_add(simd::splat(a[row * a_stride]), simd::load(b + lane), sum);
                });
                __builtin_prefetch(ahead, 0, 2);
                ahead += ahead_step;
                a += a_step;
                b += b_step;
            } while (--left);

            if (tiles.addend) {
                const T* addend = tiles.addend + panel * kPanel<T>;
                const int64_t stride = tiles.addend_stride;
                for_each_sum(sums, [&](V& sum, int row, int lane) { sum += simd::load(addend + row * stride + lane); });
            }
            if (tiles.relu) for_each_sum(sums, [](V& sum, int, int) { sum = simd::rectify(sum); });
            const int64_t stride = tiles.c_stride;
            for_each_sum(sums, [&](V& sum, int row, int lane) { simd::store(c + row * stride + lane, sum); });
        }
        tiles.a.data += tiles.a_strip_stride ? tiles.a_strip_stride : Rows * a_stride;
        tiles.c += Rows * tiles.c_stride;
        tiles.addend += Rows * tiles.addend_stride;
    }
    tiles.ahead = ahead;
}

template <class T, int... Shapes>
constexpr auto tile_kernels(std::integer_sequence<int, Shapes...>) {
    return std::array{multiply_tiles<T, Shapes / kTileVectors + 1, Shapes % kTileVectors + 1>...};
}

// Calls visit(how many strips, their height) until `rows` are used up.
// A last strip of very few rows would have too few sums in flight, so the last two then share their rows.
template <class Visit>
OPRUNTIME_INLINE void for_each_strip_height(int64_t rows, const Visit& visit) {
    int64_t full = rows / kTileRows, rest = rows % kTileRows;
    if (full != 0 && rest != 0 && rest < 4) --full, rest += kTileRows;
    if (full != 0) visit(full, kTileRows);
    if (rest > kTileRows) visit(1, rest / 2), rest -= rest / 2;
    if (rest != 0) visit(1, rest);
}

// Each panel is `vectors` wide.
template <class T>
OPRUNTIME_INLINE void multiply_rows(Tiles<T>& tiles, int64_t rows, int64_t vectors) {
    static constexpr auto kernels = tile_kernels<T>(std::make_integer_sequence<int, kTileRows * kTileVectors>{});
    for_each_strip_height(rows, [&](int64_t strips, int64_t height) {
        tiles.strips = strips;
        kernels[(height - 1) * kTileVectors + vectors - 1](tiles);
    });
}

}  // namespace gemm
