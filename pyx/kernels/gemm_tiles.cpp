#include "gemm_tiles.h"

#include <array>
#include <utility>

namespace gemm {
namespace {

// Leaves `tiles` at the rows that follow.
template <class T, int Rows, int Vectors>
void multiply_tiles(Tiles<T>& tiles) {
    using simd::for_each_sum;
    using V = simd::Vec<T>;
    const int64_t a_stride = tiles.a.row_stride, a_step = tiles.a.column_stride, b_step = tiles.b_row_stride;
    for (int64_t strip = 0; strip < tiles.strips; ++strip) {
        for (int64_t panel = 0; panel < tiles.panels; ++panel) {
            V sums[Rows][Vectors];
            for_each_sum(sums, [](V& sum, int, int) { sum = V{}; });

            const T *a = tiles.a.data, *b = tiles.b + panel * tiles.b_panel_stride;
            T* const c = tiles.c + panel * kPanel<T>;
            for (int row = 0; tiles.fetches_c && row < Rows; ++row) {
                simd::prepare_to_write<Vectors * simd::kVectorBytes>(c + row * tiles.c_stride);
            }
            const bool fetches = tiles.ahead.tiles-- > 0;
            const void* ahead = fetches ? tiles.ahead.start : a;
            const int64_t ahead_step = fetches ? tiles.ahead.step_stride : 0;
            tiles.ahead.start = displaced(tiles.ahead.start, tiles.ahead.tile_stride);
            int64_t left = tiles.depth;
            do {
                for_each_sum(sums, [&](V& sum, int row, int lane) {
                    sum = simd::multiply_add(simd::splat(a[row * a_stride]), simd::load(b + lane), sum);
                });
                __builtin_prefetch(ahead, 0, 2);
                ahead = displaced(ahead, ahead_step);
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
}

template <class T, int... Shapes>
constexpr auto tile_kernels(std::integer_sequence<int, Shapes...>) {
    return std::array{multiply_tiles<T, Shapes / kTileVectors + 1, Shapes % kTileVectors + 1>...};
}

}  // namespace

template <class T>
void multiply_rows(Tiles<T>& tiles, int64_t rows, int64_t vectors) {
    static constexpr auto kernels = tile_kernels<T>(std::make_integer_sequence<int, kTileRows * kTileVectors>{});
    for_each_strip_height(rows, [&](int64_t strips, int64_t height) {
        tiles.strips = strips;
        kernels[(height - 1) * kTileVectors + vectors - 1](tiles);
    });
}

template <class T>
void multiply_padded(int64_t rows, int64_t columns, int64_t depth, const Matrix<const T>& a, const T* b,
                     int64_t b_stride, T* c, int64_t c_stride, bool accumulates) {
    for (int64_t column = 0; column < columns; column += kPanel<T>) {
        Tiles<T> tiles{};
        tiles.panels = 1;
        tiles.depth = depth;
        tiles.a = a;
        tiles.b = b + column;
        tiles.b_row_stride = b_stride;
        tiles.c = c + column;
        tiles.c_stride = c_stride;
        if (accumulates) tiles.addend = tiles.c, tiles.addend_stride = c_stride;
        multiply_rows(tiles, rows, ceil_div(std::min(kPanel<T>, columns - column), simd::kLanes<T>));
    }
}

#define INSTANTIATE(T)                                                                                               \
    template void multiply_rows(Tiles<T>&, int64_t, int64_t);                                                        \
    template void multiply_padded(int64_t, int64_t, int64_t, const Matrix<const T>&, const T*, int64_t, T*, int64_t, \
                                  bool);
INSTANTIATE(float)
INSTANTIATE(double)

}  // namespace gemm
