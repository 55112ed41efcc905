// One matrix product, and the parts that it can be cut into.
#pragma once

#include "simd.h"
#include "threads.h"

namespace gemm {

using threads::Range;

// A tile of c is computed in registers: kTileRows by kTileVectors sums, a row of b and an element of a.
constexpr int kTileRows = 6;
constexpr int kTileVectors = simd::kRegisters / 8;

// A panel is the columns of b that one tile reads. Packed, its rows follow one another, padded with zeros.
template <class T>
constexpr int64_t kPanel = kTileVectors * simd::kLanes<T>;

// What one operand may take of the smallest caches that are usual with this instruction set.
constexpr int64_t kLevel1Bytes = 24 * 1024;
constexpr int64_t kLevel2Bytes = (simd::kVectorBytes == 64 ? 512 : 224) * 1024;
constexpr int64_t kLevel3Bytes = 6 << 20;

// Whether `count` lines that are `stride` elements apart can stay in the level 1 cache together.
// Strides with a large power of two in them reach only a few of its sets.
template <class T>
bool stays_in_level_1(int64_t count, int64_t stride) {
    const int64_t bytes = stride * int64_t{sizeof(T)};
    return count * std::clamp<int64_t>(bytes & -bytes, 64, 4096) <= kLevel1Bytes;
}

// The length of the fewest equal pieces of `size` that are at most `limit` long.
inline int64_t even_piece(int64_t size, int64_t limit, int64_t grain) {
    return size <= limit ? size : round_up(ceil_div(size, ceil_div(size, limit)), grain);
}

template <class T>
struct Matrix {
    T* data;
    int64_t row_stride, column_stride;

    T* at(int64_t row, int64_t column) const {
        return displaced(data, (row * row_stride + column * column_stride) * int64_t{sizeof(T)});
    }
    Matrix from(int64_t row, int64_t column) const { return {at(row, column), row_stride, column_stride}; }
    Matrix transposed() const { return {data, column_stride, row_stride}; }
};

// Where a product goes: c = product + addend, then maximum(c, 0) if relu.
template <class T>
struct Output {
    Matrix<T> c;
    Matrix<const T> addend;  // all zeros if there is none
    bool relu;
    int64_t diagonal = INT64_MIN / 4;  // the elements left of column `row + diagonal` may be left out, or wrong

    Output from(int64_t row, int64_t column) const {
        return {c.from(row, column), addend.from(row, column), relu, diagonal + row - column};
    }
    Output transposed() const { return {c.transposed(), addend.transposed(), relu}; }

    // The tiles can then store it themselves.
    bool has_adjacent_columns() const { return c.column_stride == 1 && (!addend.data || addend.column_stride == 1); }

    // The output of one of several products that are summed.
    Output term(bool first, bool last) const {
        return {c, first ? addend : Matrix<const T>{c.data, c.row_stride, c.column_stride}, relu && last, diagonal};
    }
};

constexpr int64_t kBlockDepth = 512;

// A b that was packed beforehand: all panels of its first block of rows, then of the next.
template <class T>
struct Packed {
    const T* data;  // null if there is none
    int64_t padded_columns, first_column;

    const T* at(int64_t level, int64_t levels, int64_t column) const {
        return data + level * padded_columns + (first_column + column) * levels;
    }
};

template <class T>
struct Problem {
    int64_t rows, columns, depth;
    Matrix<const T> a, b;
    Output<T> out;
    Packed<T> packed;

    // If b is packed, this must have the whole depth and start at a panel.
    Problem part(Range some_rows, Range some_columns, Range some_depth) const {
        const int64_t row = some_rows.begin, column = some_columns.begin, level = some_depth.begin;
        return {some_rows.end - row,
                some_columns.end - column,
                some_depth.end - level,
                a.from(row, level),
                b.from(level, column),
                out.from(row, column),
                {packed.data, packed.padded_columns, packed.first_column + column}};
    }

    Problem transposed() const { return {columns, rows, depth, b.transposed(), a.transposed(), out.transposed(), {}}; }
};

// Writes out a product that is in memory, with adjacent columns. This takes any strides and any width.
template <class T>
__attribute__((noinline)) void finish(const T* product, int64_t stride, int64_t rows, int64_t columns,
                                      const Output<T>& to) {
    constexpr int64_t lanes = simd::kLanes<T>;
    const Output<T> out = to;
    const int64_t addend_step = out.addend.column_stride;
    if (out.c.column_stride != 1 || (addend_step != 0 && addend_step != 1)) {
        for (int64_t column = 0; column < columns; ++column) {
            for (int64_t row = 0; row < rows; ++row) {
                T value = product[row * stride + column];
                if (out.addend.data) value += *out.addend.at(row, column);
                *out.c.at(row, column) = out.relu ? simd::rectify(value) : value;
            }
        }
        return;
    }
    const int64_t whole = columns / lanes * lanes;
    const simd::FirstLanes<T> tail(columns - whole);
    for (int64_t row = 0; row < rows; ++row, product += stride) {
        const T* addend = out.addend.at(row, 0);
        T* c = out.c.at(row, 0);
        const auto value_at = [&](int64_t column, auto load) {
            simd::Vec<T> value = load(product + column);
            if (addend) value += addend_step ? load(addend + column) : simd::splat(*addend);
            return out.relu ? simd::rectify(value) : value;
        };
        for (int64_t column = 0; column < whole; column += lanes) {
            simd::store(c + column, value_at(column, [](const T* from) { return simd::load(from); }));
        }
        if (whole < columns) tail.store(c + whole, value_at(whole, [&](const T* from) { return tail.load(from); }));
    }
}

}  // namespace gemm
