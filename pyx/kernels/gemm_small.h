// Products so small that choosing blocks and threads would take about as long as multiplying.
#pragma once

#include "gemm_dots.h"
#include "gemm_narrow.h"
#include "gemm_tiles.h"

namespace gemm {

constexpr int64_t kTinyMultiplies = 1024, kSmallMultiplies = 16384;  // of vectors
constexpr int64_t kSmallCopyBytes = 16 * 1024;

template <class T>
OPRUNTIME_INLINE bool must_copy_b(const Problem<T>& problem) {
    if (problem.packed.data) return false;
    if (!simd::kMasksLoads && problem.columns % simd::kLanes<T> != 0) return true;
    return problem.columns != 1 && problem.b.column_stride != 1;
}

// Whether the tiles can take it as it is, or with a copy of b that stays in the level 1 cache.
template <class T>
OPRUNTIME_INLINE bool is_small(const Problem<T>& problem) {
    const auto& [rows, columns, depth, a, b, out, packed] = problem;
    if (columns != 1 && !out.has_adjacent_columns()) return false;
    if (std::max({rows, columns, depth}) > kSmallMultiplies || depth == 0) return false;
    if (packed.data && depth > kBlockDepth) return false;
    const int64_t vectors = ceil_div(columns, simd::kLanes<T>), multiplies = round_up(rows, 4) * vectors * (depth + 4);
    if (multiplies > kSmallMultiplies || depth * vectors * simd::kVectorBytes > kSmallCopyBytes) return false;
    if (suits_narrow_rows(problem)) return false;
    if (multiplies <= kTinyMultiplies && !must_copy_b(problem)) return true;
    // Otherwise the transposed product may fill more lanes, or dot products may spare the copy.
    return (multiplies <= kTinyMultiplies || 2 * columns > simd::kLanes<T>) && !suits_dot_products(problem);
}

// A stack of matrices into rows that are `stride` apart, without the cost of a call for each.
template <class T>
void copy_stack(Matrix<const T> b, int64_t step, int64_t count, int64_t depth, int64_t columns, T* to, int64_t stride) {
    constexpr int64_t lanes = simd::kLanes<T>, group = simd::kGroup<T>;
    const auto for_each = [&](auto copy) __attribute__((always_inline)) {
        for (int64_t index = 0; index < count; ++index) {
            copy(Matrix<const T>{b.data + index * step, b.row_stride, b.column_stride},
                 Matrix<T>{to + index * depth * stride, stride, 1});
        }
    };
    if (!simd::kMasksLoads && columns != stride) std::fill_n(to, count * depth * stride, T{});  // no denormals
    if (b.row_stride == 1 && group <= std::min(depth, columns) && columns < lanes) {
        for_each([&](auto from, auto rows) { transpose_matrix<T, group>(from, rows, depth, columns); });
    } else if (b.column_stride != 1 && std::min(depth, columns) < group && count > columns) {
        for (int64_t column = 0; column < columns; ++column) {
            for (int64_t level = 0; level < depth; ++level)
                for_each([&](auto from, auto rows) { *rows.at(level, column) = *from.at(level, column); });
        }
    } else {
        for_each([&](auto from, auto rows) { copy_matrix(from, rows, depth, columns); });
    }
}

// `count` problems, `steps` apart. The tiles take several at once, as if they were panels. That also separates the
// copy of a b from its use: a load that spans several recent stores waits until all of them have reached the cache.
template <class T>
OPRUNTIME_INLINE void multiply_small(const Problem<T>& first, int64_t count, Steps steps) {
    const auto& [rows, columns, depth, a, b, out, packed] = first;
    const bool b_would_leave_cache = !packed.data && rows > 2 * kTileRows && !stays_in_level_1<T>(depth, b.row_stride);
    const bool copies = must_copy_b(first) || b_would_leave_cache;
    const int64_t stride = round_up(columns, simd::kLanes<T>), each = depth * stride;
    constexpr int64_t kRoom = kSmallCopyBytes / sizeof(T);
    const int64_t at_once = count == 1 ? 1 : std::max<int64_t>(1, kRoom / (each + rows * (depth + columns)));
    alignas(64) T room[kRoom];
    Tiles<T> tiles;
    tiles.depth = depth;
    tiles.a_strip_stride = 0;
    tiles.b_row_stride = copies ? stride : packed.data ? kPanel<T> : b.row_stride;
    tiles.c_stride = out.c.row_stride;
    tiles.addend_stride = out.addend.row_stride;
    tiles.panel_steps = {steps.a, copies ? each : steps.b, steps.c, steps.addend};
    tiles.relu = out.relu;
    tiles.fetches_c = false;
    for (int64_t start = 0; start < count; start += at_once) {
        tiles.panels = std::min(at_once, count - start);
        const Matrix<const T> right{b.data + start * steps.b, b.row_stride, b.column_stride};
        if (copies) copy_stack(right, steps.b, tiles.panels, depth, columns, room, stride);
        for (int64_t column = 0; column < columns; column += kPanel<T>) {
            tiles.a = {a.data + start * steps.a, a.row_stride, a.column_stride};
            tiles.b = packed.data ? packed.at(0, depth, column) : (copies ? room : right.data) + column;
            tiles.c = out.c.data + start * steps.c + column;
            tiles.addend = out.addend.at(0, column) + start * steps.addend;
            multiply_rows(tiles, rows, std::min(kPanel<T>, columns - column));
        }
    }
}

}  // namespace gemm
