#include "gemm_tiles.h"

#include <array>
#include <utility>

namespace gemm {
namespace {

// A tile of fewer vectors has registers for more rows, and needs them to hide the latency of its sums.
constexpr int kNarrowTileRows = 8;

// Leaves `tiles` at the rows that follow. If it is ragged, its last vector has `last_lanes` columns.
template <class T, int Rows, int Vectors, bool IsRagged>
void multiply_tiles(Tiles<T>& tiles, int64_t strips, int64_t last_lanes) {
    using simd::for_each_sum;
    using V = simd::Vec<T>;
    constexpr int kMaskedLane = IsRagged ? (Vectors - 1) * simd::kLanes<T> : -1;
    const simd::FirstLanes<T> last(last_lanes);
    const auto load = [&](const T* from, bool is_masked) { return is_masked ? last.load(from) : simd::load(from); };
    const int64_t a_stride = tiles.a.row_stride, a_step = tiles.a.column_stride, b_step = tiles.b_row_stride;
    for (int64_t strip = 0; strip < strips; ++strip) {
        for (int64_t panel = 0; panel < tiles.panels; ++panel) {
            V sums[Rows][Vectors];
            for_each_sum(sums, [](V& sum, int, int) { sum = V{}; });

            const T *a = tiles.a.data + panel * tiles.panel_steps.a, *b = tiles.b + panel * tiles.panel_steps.b;
            T* const c = tiles.c + panel * tiles.panel_steps.c;
            for (int row = 0; tiles.fetches_c && row < Rows; ++row) {
                simd::prepare_to_write<Vectors * simd::kVectorBytes>(c + row * tiles.c_stride);
            }
            const bool fetches = tiles.ahead.tiles-- > 0;
            const void* ahead = fetches ? tiles.ahead.start : a;
            const int64_t ahead_step = fetches ? tiles.ahead.step_stride : 0;
            tiles.ahead.start = displaced(tiles.ahead.start, tiles.ahead.tile_stride);
            const auto add_level = [&](V(&to)[Rows][Vectors]) __attribute__((always_inline)) {
                for_each_sum(to, [&](V& sum, int row, int lane) {
                    const V line = load(b + lane, simd::kMasksLoads && lane == kMaskedLane);
                    sum = simd::multiply_add(simd::splat(a[row * a_stride]), line, sum);
                });
                __builtin_prefetch(ahead, 0, 2);
                ahead = displaced(ahead, ahead_step);
                a += a_step;
                b += b_step;
            };
            int64_t left = tiles.depth;
            if constexpr (Rows * Vectors <= 3) {  // so few sums would wait for themselves, so each is made in parts
                V parts[3][Rows][Vectors] = {};
                for (; left > 4; left -= 4)
                    add_level(sums), add_level(parts[0]), add_level(parts[1]), add_level(parts[2]);
                for_each_sum(sums, [&](V& sum, int row, int lane) {
                    const int vector = lane / simd::kLanes<T>;
                    sum = (sum + parts[0][row][vector]) + (parts[1][row][vector] + parts[2][row][vector]);
                });
            }
            do add_level(sums);
            while (--left);

            if (tiles.addend) {
                const T* addend = tiles.addend + panel * tiles.panel_steps.addend;
                const int64_t stride = tiles.addend_stride;
                for_each_sum(sums, [&](V& sum, int row, int lane) {
                    sum += load(addend + row * stride + lane, lane == kMaskedLane);
                });
            }
            if (tiles.relu) for_each_sum(sums, [](V& sum, int, int) { sum = simd::rectify(sum); });
            const int64_t stride = tiles.c_stride;
            for_each_sum(sums, [&](V& sum, int row, int lane) {
                if (lane == kMaskedLane) last.store(c + row * stride + lane, sum);
                else simd::store(c + row * stride + lane, sum);
            });
        }
        tiles.a.data += tiles.a_strip_stride ? tiles.a_strip_stride : Rows * a_stride;
        tiles.c += Rows * tiles.c_stride;
        tiles.addend += Rows * tiles.addend_stride;
    }
}

// By height, then by vectors, then whole before ragged.
template <class T, int... Shapes>
constexpr auto tile_kernels(std::integer_sequence<int, Shapes...>) {
    constexpr auto vectors = [](int shape) { return shape / 2 % kTileVectors + 1; };
    constexpr auto rows = [=](int shape) {
        return std::min(shape / 2 / kTileVectors + 1, vectors(shape) == kTileVectors ? kTileRows : kNarrowTileRows);
    };
    return std::array{multiply_tiles<T, rows(Shapes), vectors(Shapes), Shapes % 2 != 0>...};
}

}  // namespace

template <class T>
void multiply_rows(Tiles<T>& tiles, int64_t rows, int64_t columns) {
    constexpr int kWidths = 2 * kTileVectors;
    static constexpr auto kernels = tile_kernels<T>(std::make_integer_sequence<int, kNarrowTileRows * kWidths>{});
    const uint64_t whole = uint64_t(columns - 1) / simd::kLanes<T>, last_lanes = columns - whole * simd::kLanes<T>;
    const auto* by_height = &kernels[2 * whole + (last_lanes != simd::kLanes<T>)];
    const auto multiply = [&](int64_t strips, int64_t height) {
        by_height[(height - 1) * kWidths](tiles, strips, last_lanes);
    };
    if (whole + 1 == kTileVectors || tiles.a_strip_stride != 0) for_each_strip_height<kTileRows>(rows, multiply);
    else for_each_strip_height<kNarrowTileRows>(rows, multiply);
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
        multiply_rows(tiles, rows, round_up(std::min(kPanel<T>, columns - column), simd::kLanes<T>));
    }
}

#define INSTANTIATE(T)                                                                                               \
    template void multiply_rows(Tiles<T>&, int64_t, int64_t);                                                        \
    template void multiply_padded(int64_t, int64_t, int64_t, const Matrix<const T>&, const T*, int64_t, T*, int64_t, \
                                  bool);
INSTANTIATE(float)
INSTANTIATE(double)

}  // namespace gemm
