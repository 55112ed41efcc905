// The innermost loops of convolution: a matrix product whose left operand is read through tables of offsets.
#pragma once

#include "simd.h"

namespace conv {

constexpr int kPanelVectors = simd::kRegisters / 8;

// A tile of one vector needs more rows to have enough sums in flight.
constexpr int tile_rows(int64_t vectors) { return vectors == 1 ? 8 : 6; }

// A stretch of the sum along which the elements of a are `a_step` apart.
struct Run {
    int64_t offset, length;
};

// Row i of the result is at c + targets[i]. It sums, over the steps j of each run, the product of
// a[sources[i] + run.offset + j * a_step] and the next row of b.
template <class T>
struct Tiles {
    int64_t columns;    // at most a panel's; b's rows are padded to whole vectors
    bool is_depthwise;  // each column has its own element of a, next to that of the column before
    const T* a;
    int64_t a_step;
    const int64_t *sources, *targets;
    const Run *runs, *runs_end;
    const T* b;
    T* c;
    const T *addend, *bias;  // either may be null; the addend lies as c does, and may be c
    bool relu;
    // Memory that later tiles will read. Each step of each tile fetches a little more of it.
    const char* ahead;
    int64_t ahead_step;
};

template <class T>
void multiply_rows(Tiles<T> tiles, int64_t rows);

}  // namespace conv
