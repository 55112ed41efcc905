// The product of a few rows and a large b whose rows are contiguous, as in a vector times a matrix.
// It takes as long as reading b, so that is read once, in order, and the sums wait in the cache instead of in
// registers.
#pragma once

#include "matrix_copy.h"

namespace gemm {

constexpr int64_t kMostStreamedRows = 24, kStreamedSumsBytes = 128 * 1024;
constexpr int kStreams = simd::kRegisters == 32 ? 8 : 6;  // rows of b that are read together

template <class T>
bool suits_streams(const Problem<T>& problem) {
    const auto& [rows, columns, depth, a, b, out, packed] = problem;
    const int64_t b_bytes = depth * columns * int64_t{sizeof(T)};
    // With more rows, tiles are faster on a b that is in some cache, unless they must transpose c again and again.
    const bool has_few_rows = rows <= (b_bytes > kLevel3Bytes || out.c.column_stride != 1 ? kMostStreamedRows : 8);
    return !packed.data && has_few_rows && b.column_stride == 1 && columns >= 4 * kPanel<T> && depth >= kStreams &&
           b_bytes > kLevel2Bytes;
}

// Adds to `Vectors` vectors of each row of sums. Each row has kStreams factors.
template <class T, int Vectors, class Load>
OPRUNTIME_INLINE void add_lines(const T* factors, int64_t rows, const T* b, int64_t b_stride, int64_t ahead, T* sums,
                                int64_t stride, const Load& load) {
    simd::Vec<T> lines[kStreams][Vectors];
    simd::for_each_sum(lines, [&](simd::Vec<T>& line, int stream, int lane) {
        line = load(b + stream * b_stride + lane, stream);
        if (lane * sizeof(T) % 64 == 0) __builtin_prefetch(displaced(b + stream * b_stride + lane, ahead), 0, 2);
    });
    for (int64_t row = 0; row < rows; ++row, factors += kStreams, sums += stride) {
        OPRUNTIME_UNROLL for (int vector = 0; vector < Vectors; ++vector) {
            simd::Vec<T> sum = factors[0] * lines[0][vector];
            OPRUNTIME_UNROLL for (int stream = 1; stream < kStreams; ++stream) {
                sum = simd::multiply_add(simd::splat(factors[stream]), lines[stream][vector], sum);
            }
            simd::store(sums + vector * simd::kLanes<T>, simd::load(sums + vector * simd::kLanes<T>) + sum);
        }
    }
}

// The same for whole vectors of one row, which leaves the processor's own prefetcher time enough.
template <class T>
void add_lines_to_one_row(const T* factors, const T* b, int64_t b_stride, T* sums, int64_t width) {
    simd::Vec<T> splats[kStreams];
    OPRUNTIME_UNROLL for (int stream = 0; stream < kStreams; ++stream) splats[stream] = simd::splat(factors[stream]);
    for (int64_t column = 0; column < width; column += simd::kLanes<T>) {
        simd::Vec<T> sum = splats[0] * simd::load(b + column);
        OPRUNTIME_UNROLL for (int stream = 1; stream < kStreams; ++stream) {
            sum = simd::multiply_add(splats[stream], simd::load(b + stream * b_stride + column), sum);
        }
        simd::store(sums + column, simd::load(sums + column) + sum);
    }
}

// `scratch` has kStreamedSumsBytes, and a few cache lines for each row.
template <class T>
void multiply_by_streams(const Problem<T>& problem, T* scratch) {
    constexpr int64_t lanes = simd::kLanes<T>, size = sizeof(T), line = 64 / size;
    const auto& [rows, columns, depth, a, b, out, packed] = problem;
    const int64_t widest = even_piece(columns, kStreamedSumsBytes / size / rows / (2 * line) * (2 * line), 2 * line);
    const int64_t stride = round_up(widest + 2 * line, line) | line, b_stride = b.row_stride;
    for (int64_t first = 0; first < columns; first += widest) {
        const int64_t width = std::min(widest, columns - first);
        // The columns before the first aligned one go apart. That changes no sum.
        const int64_t lead =
            std::min<int64_t>(width, -reinterpret_cast<uintptr_t>(b.at(0, first)) % simd::kVectorBytes / size);
        T* const sums = scratch + (lanes - lead) % lanes;
        std::fill_n(scratch, rows * stride, 0);
        for (int64_t next = 0; next < depth; next += kStreams) {
            const int64_t level = std::min(next, depth - kStreams);
            const int repeated = next - level;  // the last streams overlap those before them
            T factors[kMostStreamedRows * kStreams];
            for (int64_t row = 0; row < rows; ++row) {
                for (int at = 0; at < kStreams; ++at)
                    factors[row * kStreams + at] = at < repeated ? 0 : *a.at(row, level + at);
            }
            const T* const lines = b.at(level, first);
            const int64_t ahead = kStreams * b_stride * size;
            const auto add_some = [&](int64_t column, int64_t count) {
                const simd::FirstLanes<T> present(count);
                add_lines<T, 1>(
                    factors, problem.rows, lines + column, b_stride, ahead, sums + column, stride,
                    [&](const T* from, int stream) { return stream < repeated ? simd::Vec<T>{} : present.load(from); });
            };
            int64_t column = 0;
            if (lead != 0) add_some(0, column = lead);
            if (rows == 1 && repeated == 0) {
                const int64_t whole = (width - column) / lanes * lanes;
                add_lines_to_one_row(factors, lines + column, b_stride, sums + column, whole);
                column += whole;
            }
            for (; repeated == 0 && column + 2 * lanes <= width; column += 2 * lanes) {
                add_lines<T, 2>(factors, rows, lines + column, b_stride, ahead, sums + column, stride,
                                [](const T* from, int) { return simd::load(from); });
            }
            for (; column < width; column += lanes) add_some(column, std::min(lanes, width - column));
        }
        finish(sums, stride, rows, width, out.from(0, first));
    }
}

}  // namespace gemm
