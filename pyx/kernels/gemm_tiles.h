// The innermost loops of the matrix product.
#pragma once

#include "gemm_problem.h"

namespace gemm {

// Memory that later tiles will read. Each of the next `tiles` fetches some at each step. The strides count bytes.
struct Lookahead {
    const void* start;
    int64_t step_stride, tile_stride, tiles;
};

// How far each operand moves on from one panel, or one problem of a stack, to the next.
struct Steps {
    int64_t a, b, c, addend;
};

// A rectangle of whole tiles: each strip of a's rows meets each panel of b, which may be packed or lie where it is.
template <class T>
struct Tiles {
    int64_t panels, depth;
    Matrix<const T> a;
    int64_t a_strip_stride;  // 0 unless the strips are packed
    const T* b;
    int64_t b_row_stride;
    T* c;
    int64_t c_stride;
    const T* addend;
    int64_t addend_stride;
    Steps panel_steps;
    bool relu;
    bool fetches_c;  // other cores may hold its lines, or no cache at all
    Lookahead ahead{};
};

// Calls visit(how many strips, their height) until `rows` are used up.
// A last strip of very few rows would have too few sums in flight, so the last two then share their rows.
template <int64_t Tallest, class Visit>
OPRUNTIME_INLINE void for_each_strip_height(int64_t rows, const Visit& visit) {
    int64_t full = uint64_t(rows) / Tallest, rest = uint64_t(rows) % Tallest;
    if (full != 0 && rest != 0 && rest < 4) --full, rest += Tallest;
    if (full != 0) visit(full, Tallest);
    if (rest > Tallest) visit(1, rest / 2), rest -= rest / 2;
    if (rest != 0) visit(1, rest);
}

// Each panel is `columns` wide. Unless `simd::kMasksLoads`, the rows of b must be padded to whole vectors.
template <class T>
void multiply_rows(Tiles<T>& tiles, int64_t rows, int64_t columns);

// A product within the caches, for other kernels. The rows of b and c are padded to whole vectors, and depth > 0.
template <class T>
void multiply_padded(int64_t rows, int64_t columns, int64_t depth, const Matrix<const T>& a, const T* b,
                     int64_t b_stride, T* c, int64_t c_stride, bool accumulates);

}  // namespace gemm
