// Reductions of a floating-point tile into running totals. The tile is contiguous along its inner axis.
#include <cmath>

#include "loop.h"
#include "vector_math.h"

namespace loop {
namespace {

using simd::kLanes;
using simd::Vec;

struct Add {
    template <class T>
    static constexpr T kIdentity = 0;
    template <class V>
    OPRUNTIME_INLINE V operator()(V a, V b) const { return a + b; }
};

struct Multiply {
    template <class T>
    static constexpr T kIdentity = 1;
    template <class V>
    OPRUNTIME_INLINE V operator()(V a, V b) const { return a * b; }
};

struct Maximum {
    template <class T>
    static constexpr T kIdentity = -std::numeric_limits<T>::infinity();
    template <class V>
    OPRUNTIME_INLINE V operator()(V a, V b) const { return simd::maximum(a, b); }
};

struct Minimum {
    template <class T>
    static constexpr T kIdentity = std::numeric_limits<T>::infinity();
    template <class V>
    OPRUNTIME_INLINE V operator()(V a, V b) const { return simd::minimum(a, b); }
};

template <class T>
constexpr int64_t kLongestRun = 64 * kLanes<T>;  // longer ones are halved, which keeps sums as accurate as NumPy's

template <class T, class Op>
OPRUNTIME_INLINE Vec<T> fold_short_run(const T* values, int64_t count) {
    constexpr int64_t lanes = kLanes<T>;
    const Op op;
    Vec<T> total = simd::splat(Op::template kIdentity<T>);
    if (const int64_t rest = count % uint64_t{lanes}; rest != 0) {
        Vec<T> lane;
#pragma GCC unroll 16
        for (int index = 0; index < lanes; ++index) lane[index] = index;
        count -= rest;
        total = lane < T(rest) ? simd::FirstLanes<T>(rest).load(values + count) : total;
    }
    const T* const end = values + count;
    for (; end - values >= 4 * lanes; values += 4 * lanes) {
        total = op(total, op(op(simd::load(values), simd::load(values + lanes)),
                             op(simd::load(values + 2 * lanes), simd::load(values + 3 * lanes))));
    }
    for (; values != end; values += lanes) total = op(total, simd::load(values));
    return total;
}

template <class T, class Op>
Vec<T> fold_long_run(const T* values, int64_t count) {
    if (count <= kLongestRun<T>) return fold_short_run<T, Op>(values, count);
    const int64_t half = round_up(count / 2, 4 * kLanes<T>);
    return Op()(fold_long_run<T, Op>(values, half), fold_long_run<T, Op>(values + half, count - half));
}

template <class T, class Op>
OPRUNTIME_INLINE T fold_run(const T* values, int64_t count) {
    return simd::fold(count <= kLongestRun<T> ? fold_short_run<T, Op>(values, count) : fold_long_run<T, Op>(values, count),
                      Op());
}

// One total takes a whole line.
template <class T, class Op>
void fold_inner(const Step& step, const Frame& frame, Extent extent) {
    const View tile = frame.views[step.views[0]], totals = frame.views[step.views[1]];
    if (totals.outer == 0 && tile.outer == extent.inner * tile.inner) extent = {1, extent.outer * extent.inner};
    for (int64_t line = 0; line < extent.outer; ++line) {
        T& total = *totals.line<T>(line);
        total = Op()(total, fold_run<T, Op>(tile.line<T>(line), extent.inner));
    }
}

// For rows of many chunks: what rounding drops from a total is carried over to its next chunk.
template <class T>
void sum_inner_compensated(const Step& step, const Frame& frame, Extent extent) {
    const View tile = frame.views[step.views[0]], errors = frame.views[step.views[1]];
    const View totals = frame.views[step.views[2]];
    for (int64_t line = 0; line < extent.outer; ++line) {
        T &total = *totals.line<T>(line), &error = *errors.line<T>(line);
        const T term = fold_run<T, Add>(tile.line<T>(line), extent.inner) + error, sum = total + term;
        const T dropped = term - (sum - total);
        error = std::isfinite(dropped) ? dropped : 0;
        total = sum;
    }
}

// Folds `lines` lines, `Vectors` vectors wide, into as many totals.
template <class T, class Op, int Vectors>
OPRUNTIME_INLINE void fold_strip(View tile, int64_t lines, int64_t start, T* totals) {
    Vec<T> strip[Vectors];
#pragma GCC unroll 8
    for (int index = 0; index < Vectors; ++index) strip[index] = simd::load(tile.line<T>(0) + start + index * kLanes<T>);
    for (int64_t line = 1; line < lines; ++line) {
        const T* values = tile.line<T>(line) + start;
#pragma GCC unroll 8
        for (int index = 0; index < Vectors; ++index) {
            strip[index] = Op()(strip[index], simd::load(values + index * kLanes<T>));
        }
    }
#pragma GCC unroll 8
    for (int index = 0; index < Vectors; ++index) {
        T* total = totals + start + index * kLanes<T>;
        simd::store(total, Op()(simd::load(total), strip[index]));
    }
}

template <class T, class Op>
void fold_lines(View tile, int64_t lines, int64_t width, T* totals) {
    constexpr int64_t lanes = kLanes<T>;
    int64_t at = 0;
    for (; at + 8 * lanes <= width; at += 8 * lanes) fold_strip<T, Op, 8>(tile, lines, at, totals);
    for (; at + 2 * lanes <= width; at += 2 * lanes) fold_strip<T, Op, 2>(tile, lines, at, totals);
    for (; at < width; at += lanes) {
        const simd::FirstLanes<T> first(std::min(lanes, width - at));
        Vec<T> strip = first.load(tile.line<T>(0) + at);
        for (int64_t line = 1; line < lines; ++line) strip = Op()(strip, first.load(tile.line<T>(line) + at));
        first.store(totals + at, Op()(first.load(totals + at), strip));
    }
}

// Each place along the inner axis has a total of its own, which the lines share unless the totals have lines too.
template <class T, class Op>
void fold_outer(const Step& step, const Frame& frame, Extent extent) {
    constexpr int64_t most_lines = 64;  // summing in batches loses less to rounding
    const View tile = frame.views[step.views[0]], totals = frame.views[step.views[1]];
    const int64_t batch = totals.outer == 0 ? most_lines : 1;
    if (totals.outer == tile.outer && tile.outer == extent.inner * tile.inner) extent = {1, extent.outer * extent.inner};
    for (int64_t line = 0; line < extent.outer; line += batch) {
        const View lines{tile.line<char>(line), tile.outer, tile.inner};
        fold_lines<T, Op>(lines, std::min(batch, extent.outer - line), extent.inner, totals.line<T>(line));
    }
}

template <class T, class Op>
void fold(const Step& step, const Frame& frame, Extent extent) {
    if (frame.views[step.views[1]].inner == 0) fold_inner<T, Op>(step, frame, extent);
    else fold_outer<T, Op>(step, frame, extent);
}

}  // namespace

OPRUNTIME_ROUTINE(fold_add_float32) { fold<float, Add>(step, frame, extent); }
OPRUNTIME_ROUTINE(fold_add_float64) { fold<double, Add>(step, frame, extent); }
OPRUNTIME_ROUTINE(fold_multiply_float32) { fold<float, Multiply>(step, frame, extent); }
OPRUNTIME_ROUTINE(fold_multiply_float64) { fold<double, Multiply>(step, frame, extent); }
OPRUNTIME_ROUTINE(fold_maximum_float32) { fold<float, Maximum>(step, frame, extent); }
OPRUNTIME_ROUTINE(fold_maximum_float64) { fold<double, Maximum>(step, frame, extent); }
OPRUNTIME_ROUTINE(fold_minimum_float32) { fold<float, Minimum>(step, frame, extent); }
OPRUNTIME_ROUTINE(fold_minimum_float64) { fold<double, Minimum>(step, frame, extent); }
OPRUNTIME_ROUTINE(fold_compensated_float32) { sum_inner_compensated<float>(step, frame, extent); }
OPRUNTIME_ROUTINE(fold_compensated_float64) { sum_inner_compensated<double>(step, frame, extent); }

}  // namespace loop
