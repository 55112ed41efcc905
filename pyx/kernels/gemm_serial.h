// One thread's matrix product.
//
// b is cut into blocks that stay in the level 2 cache. Each strip of a, which stays in level 1, meets
// every panel of the block in turn, so c is written along its rows and a row-major a is never copied.
#pragma once

#include <cstdlib>

#include "gemm_packing.h"

namespace gemm {

inline int64_t knob(const char* name, int64_t v) { const char* s = getenv(name); return s ? atol(s) : v; }
#define KNOB(name, v) static const int64_t name = knob(#name, v)

constexpr int64_t kLevel1Bytes = 24 * 1024;  // what one operand may take of the smallest usual caches
KNOB(kBlockBytes, 192 * 1024);
KNOB(kBlockDepth, 256);
KNOB(kPackRows, 24);
KNOB(kPackPanels, 4);
KNOB(kShallow, 32);
constexpr int64_t kScratchBytes = 1024 * 1024;
constexpr int64_t kDotDepth = 4096;

// The length of the fewest equal pieces of `size` that are at most `limit` long.
inline int64_t even_piece(int64_t size, int64_t limit, int64_t grain) {
    return size <= limit ? size : round_up(ceil_div(size, ceil_div(size, limit)), grain);
}

// A last strip of very few rows has too few sums in flight, so the last two share their rows.
inline int64_t strip_height(int64_t rows_left) {
    return rows_left <= kTileRows ? rows_left : rows_left < kTileRows + 4 ? (rows_left + 1) / 2 : kTileRows;
}

// Whether `count` lines that are `stride` elements apart can stay in the level 1 cache together.
// Strides with a large power of two in them reach only a few of its sets.
template <class T>
bool stays_in_level_1(int64_t count, int64_t stride) {
    const int64_t bytes = stride * int64_t{sizeof(T)};
    return count * std::clamp<int64_t>(bytes & -bytes, 64, 4096) <= kLevel1Bytes;
}

template <class T>
void multiply_blocked(const Problem<T>& problem, T* scratch) {
    constexpr int64_t panel = kPanel<T>, size = sizeof(T);
    const auto& [rows, columns, depth, a, b, out, packed_b, packed_stride] = problem;
    const bool b_is_small = depth * columns * size <= kLevel1Bytes;
    const bool reads_b_in_place = !packed_b && b.column_stride == 1 &&
                                  (rows <= kPackRows || (b_is_small && stays_in_level_1<T>(depth, b.row_stride)));
    // Reading a large b in place, a few rows at a time, gives the prefetcher streams that it can follow.
    const bool is_shallow = reads_b_in_place && depth * columns * size > kBlockBytes;
    const int64_t block_depth = even_piece(depth, is_shallow ? kShallow : kBlockDepth, kGroup<T>);
    const int64_t block_columns = block_depth * columns * size <= kBlockBytes
                                      ? columns
                                      : even_piece(columns, kBlockBytes / size / block_depth / panel * panel, panel);
    const bool packs_a = a.column_stride != 1 && block_columns >= kPackPanels * panel &&
                         !stays_in_level_1<T>(block_depth, a.column_stride);
    T *const a_scratch = scratch, *const b_scratch = scratch + round_up(kTileRows * kBlockDepth, 64);

    for (int64_t column = 0; column < columns; column += block_columns) {
        const int64_t width = std::min(block_columns, columns - column), whole = width / panel * panel;
        for (int64_t level = 0; level < depth; level += block_depth) {
            const int64_t levels = std::min(block_depth, depth - level);
            const Output<T> term = out.from(0, column).term(level == 0, level + levels == depth);
            Strip<T> body{levels, whole, {}, b_scratch, panel, levels * panel, term};
            if (packed_b) {
                body.b = packed_b + column / panel * packed_stride + level * panel;
                body.b_panel_stride = packed_stride;
            } else if (reads_b_in_place) {
                body.b = b.at(level, column);
                body.b_row_stride = b.row_stride;
                body.b_panel_stride = panel;
            } else {
                pack_panels(b.from(level, column), levels, width, b_scratch);
            }
            Strip<T> edge = body;
            edge.columns = width - whole;
            edge.b += whole / panel * body.b_panel_stride;
            if (reads_b_in_place && edge.columns % simd::kLanes<T> != 0) {
                pack_panels(b.from(level, column + whole), levels, edge.columns, b_scratch);
                edge.b = b_scratch;
                edge.b_row_stride = panel;
            }
            for (int64_t row = 0, height; row < rows; row += height) {
                height = strip_height(rows - row);
                body.a = packs_a ? pack_strip(a.from(row, level), height, levels, a_scratch) : a.from(row, level);
                if (whole != 0) {
                    body.out = term.from(row, 0);
                    multiply_strip(body, height);
                }
                if (edge.columns != 0) {
                    edge.a = body.a;
                    edge.out = term.from(row, whole);
                    multiply_strip(edge, height);
                }
            }
        }
    }
}

// For very few rows and a b whose columns are contiguous: transposing b would cost more than the product.
template <class T>
bool suits_dot_products(const Problem<T>& problem) {
    return !problem.packed_b && problem.rows <= 3 && problem.depth >= 2 * simd::kLanes<T> &&
           (problem.b.row_stride == 1);
}

template <class T>
void multiply_by_dot_products(const Problem<T>& problem, T* scratch) {
    constexpr int64_t kColumns = 16;
    const auto& [rows, columns, depth, a, b, out, packed_b, packed_stride] = problem;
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
            T products[3 * kColumns];
            for (int64_t column = 0, count; column < width; column += count) {
                count = width - column >= 4 ? 4 : 1;
                for (int64_t row = 0; row < rows; ++row) {
                    (count == 4 ? dot_products<T, 4> : dot_products<T, 1>)(
                        x.at(row, 0), b.at(level, first + column), b.column_stride, levels, products + row * kColumns + column);
                }
            }
            finish(products, kColumns, rows, width, out.from(0, first).term(level == 0, level + levels == depth));
        }
    }
}

// `scratch` has kScratchBytes.
template <class T>
void multiply_serially(const Problem<T>& problem, T* scratch) {
    if (problem.depth == 0) {
        const T zeros[kPanel<T>] = {};
        for (int64_t column = 0; column < problem.columns; column += kPanel<T>) {
            finish(zeros, 0, problem.rows, std::min(kPanel<T>, problem.columns - column), problem.out.from(0, column));
        }
    } else if (suits_dot_products(problem)) {
        multiply_by_dot_products(problem, scratch);
    } else {
        multiply_blocked(problem, scratch);
    }
}

}  // namespace gemm
