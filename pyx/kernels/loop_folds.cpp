// Reductions of a tile into running totals. The tile is contiguous along its inner axis.
//
// An emitted chain may have folded each run of a line into the run's first vector already, which the step's first
// detail tells. It keeps the order of `fold_short_runs`: change the two together.
#include <cmath>

#include "loop.h"
#include "vector_math.h"

namespace loop {
namespace {

using simd::kLanes;
using simd::Vec;

template <class T>
using Limits = std::numeric_limits<T>;

struct Add {
    template <class T>
    static constexpr T kIdentity = 0;
    template <class V>
    OPRUNTIME_INLINE V operator()(V a, V b) const {
        return a + b;
    }
};

struct Multiply {
    template <class T>
    static constexpr T kIdentity = 1;
    template <class V>
    OPRUNTIME_INLINE V operator()(V a, V b) const {
        return a * b;
    }
};

struct Maximum {
    template <class T>
    static constexpr T kIdentity = Limits<T>::has_infinity ? -Limits<T>::infinity() : Limits<T>::min();
    template <class V>
    OPRUNTIME_INLINE V operator()(V a, V b) const {
        return simd::maximum(a, b);
    }
};

struct Minimum {
    template <class T>
    static constexpr T kIdentity = Limits<T>::has_infinity ? Limits<T>::infinity() : Limits<T>::max();
    template <class V>
    OPRUNTIME_INLINE V operator()(V a, V b) const {
        return simd::minimum(a, b);
    }
};

template <class T>
constexpr int64_t kLongestRun = kRunBytes / sizeof(T);

template <class T, size_t... Lane>
constexpr Vec<T> lane_numbers(std::index_sequence<Lane...>) {
    return Vec<T>{T(Lane)...};
}

// Folds each of `Lines` lines into a vector. Doing several at once shares the work of the loop.
template <class T, class Op, int Lines>
OPRUNTIME_INLINE std::array<Vec<T>, Lines> fold_short_runs(View tile, int64_t count, bool is_folded) {
    constexpr int64_t lanes = kLanes<T>;
    const Op op;
    std::array<Vec<T>, Lines> totals;
    const auto for_each_line = [&](const auto& update) __attribute__((always_inline)) {
#pragma GCC unroll 4
        for (int line = 0; line < Lines; ++line) totals[line] = update(tile.line<T>(line), totals[line]);
    };
    const Vec<T> identity = simd::splat(Op::template kIdentity<T>);
    for_each_line([&](const T*, Vec<T>&) { return identity; });
    if (is_folded) count = std::min(count, lanes);
    int64_t at = 0;
    for (; count - at >= 4 * lanes; at += 4 * lanes) {
        for_each_line([&](const T* values, Vec<T>& total) {
            const Vec<T> front = op(simd::load(values + at), simd::load(values + at + lanes));
            return op(total, op(front, op(simd::load(values + at + 2 * lanes), simd::load(values + at + 3 * lanes))));
        });
    }
    for (; count - at >= lanes; at += lanes) {
        for_each_line([&](const T* values, Vec<T>& total) { return op(total, simd::load(values + at)); });
    }
    if (at != count) {
        const auto wanted = lane_numbers<T>(std::make_index_sequence<lanes>()) < T(count - at);
        const simd::FirstLanes<T> first(count - at);
        for_each_line(
            [&](const T* values, Vec<T>& total) { return op(total, wanted ? first.load(values + at) : identity); });
    }
    return totals;
}

template <class T, class Op>
Vec<T> fold_run(T* values, int64_t count, bool is_folded) {
    if (count <= kLongestRun<T>) {
        return fold_short_runs<T, Op, 1>({reinterpret_cast<char*>(values), 0, 0}, count, is_folded)[0];
    }
    const int64_t half = round_up(count / 2, kLongestRun<T>);
    return Op()(fold_run<T, Op>(values, half, is_folded), fold_run<T, Op>(values + half, count - half, is_folded));
}

template <class Op, class V>
OPRUNTIME_INLINE auto fold_to_16_bytes(V vector) {
    if constexpr (sizeof vector == 16) {
        return vector;
    } else {
        Vec<simd::LaneOf<V>, sizeof vector / sizeof vector[0] / 2> halves[2];
        std::memcpy(halves, &vector, sizeof vector);
        return fold_to_16_bytes<Op>(Op()(halves[0], halves[1]));
    }
}

// Lane i of the result is the fold of vector i.
template <class Op, class V, size_t Count>
OPRUNTIME_INLINE auto fold_each(std::array<V, Count> vectors) {
    const Op op;
    using Line = Vec<simd::LaneOf<V>, Count>;
    const Line a = fold_to_16_bytes<Op>(vectors[0]), b = fold_to_16_bytes<Op>(vectors[1]);
    if constexpr (Count == 2) {
        return op(Line{a[0], b[0]}, Line{a[1], b[1]});
    } else {
        const Line c = fold_to_16_bytes<Op>(vectors[2]), d = fold_to_16_bytes<Op>(vectors[3]);
        const Line ab = op(Line{a[0], b[0], a[1], b[1]}, Line{a[2], b[2], a[3], b[3]});
        const Line cd = op(Line{c[0], d[0], c[1], d[1]}, Line{c[2], d[2], c[3], d[3]});
        return op(Line{ab[0], ab[1], cd[0], cd[1]}, Line{ab[2], ab[3], cd[2], cd[3]});
    }
}

// `a` and `b` consist of segments of `Length` lanes. Folds each in half, and returns those of `a` and then those of
// `b`.
template <class Op, size_t Length, class V, size_t... Lane>
OPRUNTIME_INLINE V halve_segments(V a, V b, std::index_sequence<Lane...>) {
    constexpr size_t lanes = sizeof...(Lane), half = Length / 2;
    const auto pick = [&](size_t lane)
                          __attribute__((always_inline)) { return lane < lanes ? a[lane % lanes] : b[lane % lanes]; };
    return Op()(V{pick(Lane / half * Length + Lane % half)...}, V{pick(Lane / half * Length + Lane % half + half)...});
}

// Folds `Lines` lines into a segment each. With as many lines as lanes, that is a lane each.
template <class T, class Op, int Lines>
OPRUNTIME_INLINE Vec<T> fold_to_segments(const Vec<T>* lines) {
    if constexpr (Lines == 1) {
        return *lines;
    } else {
        const Vec<T> front = fold_to_segments<T, Op, Lines / 2>(lines);
        const Vec<T> back = fold_to_segments<T, Op, Lines / 2>(lines + Lines / 2);
        return halve_segments<Op, 2 * kLanes<T> / Lines>(front, back, std::make_index_sequence<kLanes<T>>());
    }
}

// As many lines at a time as there are lanes, which takes the fewest shuffles. Returns how many lines it did.
template <class T, class Op>
int64_t fold_many_lines(View tile, Extent extent, bool is_folded, T* totals) {
    constexpr int lanes = kLanes<T>;
    int64_t line = 0;
    for (Vec<T> vectors[lanes]; line + lanes <= extent.outer; line += lanes) {
        for (int index = 0; index < lanes; index += 4) {
            const View lines{tile.line<char>(line + index), tile.outer, tile.inner};
            const auto four = fold_short_runs<T, Op, 4>(lines, extent.inner, is_folded);
            OPRUNTIME_UNROLL for (int each = 0; each < 4; ++each) vectors[index + each] = four[each];
        }
        simd::store(totals + line, Op()(simd::load(totals + line), fold_to_segments<T, Op, lanes>(vectors)));
    }
    return line;
}

// One total takes a whole line.
template <class T, class Op>
void fold_inner(const Step& step, const Frame& frame, Extent extent) {
    constexpr int group = 16 / sizeof(T);
    const View tile = frame.views[step.views[0]], totals = frame.views[step.views[1]];
    const bool is_folded = step.details[0];
    if (totals.outer == 0 && tile.outer == extent.inner * tile.inner) extent = {1, extent.outer * extent.inner};
    int64_t line = 0;
    if (totals.outer == sizeof(T) && extent.inner <= kLongestRun<T>) {
#if defined(OPRUNTIME_AVX512)  // which has any shuffle of two vectors as one instruction
        line = fold_many_lines<T, Op>(tile, extent, is_folded, totals.line<T>(0));
#endif
        for (Vec<T, group> sums; line + group <= extent.outer; line += group) {
            const View lines{tile.line<char>(line), tile.outer, tile.inner};
            std::memcpy(&sums, totals.line<T>(line), sizeof sums);
            sums = Op()(sums, fold_each<Op>(fold_short_runs<T, Op, group>(lines, extent.inner, is_folded)));
            std::memcpy(totals.line<T>(line), &sums, sizeof sums);
        }
    }
    // The same order of lanes as above, so that a row's result does not depend on where it lies.
    for (; line < extent.outer; ++line) {
        T& total = *totals.line<T>(line);
        total = Op()(total, simd::fold(fold_run<T, Op>(tile.line<T>(line), extent.inner, is_folded), Op()));
    }
}

// For rows of many chunks: what rounding drops from a total is carried over to its next chunk.
template <class T>
void sum_inner_compensated(const Step& step, const Frame& frame, Extent extent) {
    const View tile = frame.views[step.views[0]], errors = frame.views[step.views[1]];
    const View totals = frame.views[step.views[2]];
    for (int64_t line = 0; line < extent.outer; ++line) {
        T &total = *totals.line<T>(line), &error = *errors.line<T>(line);
        const T term = simd::sum(fold_run<T, Add>(tile.line<T>(line), extent.inner, step.details[0])) + error;
        const T sum = total + term, dropped = term - (sum - total);
        error = std::isfinite(dropped) ? dropped : 0;
        total = sum;
    }
}

// Folds `lines` lines, `Vectors` vectors wide, into as many totals.
template <class T, class Op, int Vectors>
OPRUNTIME_INLINE void fold_strip(View tile, int64_t lines, int64_t start, T* totals) {
    Vec<T> strip[Vectors];
#pragma GCC unroll 8
    for (int index = 0; index < Vectors; ++index)
        strip[index] = simd::load(tile.line<T>(0) + start + index * kLanes<T>);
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
    if (totals.outer == tile.outer && tile.outer == extent.inner * tile.inner)
        extent = {1, extent.outer * extent.inner};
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

#define FOLDS(name, T)                                                                  \
    OPRUNTIME_ROUTINE(fold_add_##name) { fold<T, Add>(step, frame, extent); }           \
    OPRUNTIME_ROUTINE(fold_multiply_##name) { fold<T, Multiply>(step, frame, extent); } \
    OPRUNTIME_ROUTINE(fold_maximum_##name) { fold<T, Maximum>(step, frame, extent); }   \
    OPRUNTIME_ROUTINE(fold_minimum_##name) { fold<T, Minimum>(step, frame, extent); }

FOLDS(float32, float)
FOLDS(float64, double)
FOLDS(int64, int64_t)
OPRUNTIME_ROUTINE(fold_compensated_float32) { sum_inner_compensated<float>(step, frame, extent); }
OPRUNTIME_ROUTINE(fold_compensated_float64) { sum_inner_compensated<double>(step, frame, extent); }

}  // namespace loop
