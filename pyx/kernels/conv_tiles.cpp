#include "conv_tiles.h"

#include <algorithm>
#include <array>
#include <utility>

namespace conv {
namespace {

// Writes out one row whose last vector is not full.
template <class T>
__attribute__((noinline)) void finish_ragged(const Tiles<T>& tiles, const simd::Vec<T>* sums, int64_t target) {
    for (int64_t column = 0; column < tiles.columns; column += simd::kLanes<T>) {
        const simd::FirstLanes<T> present(std::min<int64_t>(simd::kLanes<T>, tiles.columns - column));
        simd::Vec<T> sum = *sums++;
        if (tiles.bias) sum += present.load(tiles.bias + column);
        if (tiles.addend) sum += present.load(tiles.addend + target + column);
        present.store(tiles.c + target + column, tiles.relu ? simd::rectify(sum) : sum);
    }
}

// Leaves `tiles` at the rows that follow.
template <class T, bool Depthwise, int Rows, int Vectors>
void multiply_strips(Tiles<T>& tiles, int64_t strips) {
    using simd::for_each_sum;
    using V = simd::Vec<T>;
    constexpr int64_t lanes = simd::kLanes<T>;
    const int64_t a_step = tiles.a_step, ahead_step = tiles.ahead_step;
    const char* ahead = tiles.ahead;
    for (; strips != 0; --strips, tiles.sources += Rows, tiles.targets += Rows) {
        V sums[Rows][Vectors];
        for_each_sum(sums, [](V& sum, int, int) { sum = V{}; });

        const T* a[Rows];
        OPRUNTIME_UNROLL for (int row = 0; row < Rows; ++row) a[row] = tiles.a + tiles.sources[row];
        const T* b = tiles.b;
        for (const Run* run = tiles.runs; run != tiles.runs_end; ++run) {
            int64_t at = run->offset;
            const T* const end = b + run->length * Vectors * lanes;
            do {
                for_each_sum(sums, [&](V& sum, int row, int lane) {
                    const V left = Depthwise ? simd::load(a[row] + at + lane) : simd::splat(a[row][at]);
                    sum = simd::multiply_add(left, simd::load(b + lane), sum);
                });
                __builtin_prefetch(ahead, 0, 2);
                ahead += ahead_step;
                at += a_step;
                b += Vectors * lanes;
            } while (b != end);
        }

        const int64_t* targets = tiles.targets;
        if (tiles.columns != Vectors * lanes) {
            V spilled[Rows][Vectors];
            for_each_sum(sums, [&](V& sum, int row, int lane) { spilled[row][lane / lanes] = sum; });
            for (int row = 0; row < Rows; ++row) finish_ragged(tiles, spilled[row], targets[row]);
            continue;
        }
        if (const T* bias = tiles.bias) {
            for_each_sum(sums, [&](V& sum, int, int lane) { sum += simd::load(bias + lane); });
        }
        if (const T* addend = tiles.addend) {
            for_each_sum(sums, [&](V& sum, int row, int lane) { sum += simd::load(addend + targets[row] + lane); });
        }
        if (tiles.relu) for_each_sum(sums, [](V& sum, int, int) { sum = simd::rectify(sum); });
        T* const c = tiles.c;
        for_each_sum(sums, [&](V& sum, int row, int lane) { simd::store(c + targets[row] + lane, sum); });
    }
    tiles.ahead = ahead;
}

constexpr int kMostRows = tile_rows(1);

template <class T, bool Depthwise, int... Shapes>
constexpr auto strip_kernels(std::integer_sequence<int, Shapes...>) {
    return std::array{multiply_strips<T, Depthwise, std::min(Shapes % kMostRows + 1, tile_rows(Shapes / kMostRows + 1)),
                                      Shapes / kMostRows + 1>...};
}

}  // namespace

// Cuts the rows into the fewest strips, whose heights differ by at most one.
template <class T>
void multiply_rows(Tiles<T> tiles, int64_t rows) {
    constexpr auto shapes = std::make_integer_sequence<int, kMostRows * kPanelVectors>{};
    static constexpr std::array kernels{strip_kernels<T, false>(shapes), strip_kernels<T, true>(shapes)};
    const int64_t vectors = ceil_div(tiles.columns, simd::kLanes<T>), strips = ceil_div(rows, tile_rows(vectors));
    const int64_t height = rows / strips, taller = rows % strips;
    const auto* by_height = kernels[tiles.is_depthwise].data() + (vectors - 1) * kMostRows;
    if (taller != 0) by_height[height](tiles, taller);
    by_height[height - 1](tiles, strips - taller);
}

template void multiply_rows(Tiles<float>, int64_t);
template void multiply_rows(Tiles<double>, int64_t);

}  // namespace conv
