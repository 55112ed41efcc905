// Winograd's F(4x4, 3x3): 16 outputs of a 3x3 convolution from 36 multiplications instead of 144.
//
// Along each axis, 6 pixels and 3 weights are evaluated as polynomials at the points 0, ±a, ±b and infinity, multiplied
// there, and interpolated to 4 outputs. These points round several times less than the usual ±1 and ±2.
#pragma once

#include "simd.h"

namespace winograd {

using V = simd::Vec<float>;

constexpr int kTaps = 3, kOutputs = 4, kPixels = 6, kPoints = kPixels * kPixels;
constexpr float kA = 0.625f, kB = 1.5f, kAA = kA * kA, kBB = kB * kB;
constexpr float kOverZero = 1 / (kAA * kBB), kOverA = 1 / (2 * kAA * (kAA - kBB)), kOverB = 1 / (2 * kBB * (kBB - kAA));

OPRUNTIME_INLINE V plus(V sum, float factor, V x) { return simd::multiply_add(simd::splat(factor), x, sum); }

struct FromPixels {
    static constexpr int kFrom = kPixels, kTo = kPixels;

    OPRUNTIME_INLINE static void apply(const V* d, V* to) {
        const V even_a = plus(d[4], -kBB, d[2]), odd_a = plus(d[3], -kBB, d[1]);
        const V even_b = plus(d[4], -kAA, d[2]), odd_b = plus(d[3], -kAA, d[1]);
        to[0] = plus(plus(d[4], -kAA - kBB, d[2]), kAA * kBB, d[0]);
        to[1] = plus(even_a, kA, odd_a), to[2] = plus(even_a, -kA, odd_a);
        to[3] = plus(even_b, kB, odd_b), to[4] = plus(even_b, -kB, odd_b);
        to[5] = plus(plus(d[5], -kAA - kBB, d[3]), kAA * kBB, d[1]);
    }
};

struct FromWeights {
    static constexpr int kFrom = kTaps, kTo = kPixels;

    OPRUNTIME_INLINE static void apply(const V* g, V* to) {
        const V even_a = plus(g[0], kAA, g[2]), even_b = plus(g[0], kBB, g[2]);
        to[0] = g[0] * kOverZero;
        to[1] = plus(even_a, kA, g[1]) * kOverA, to[2] = plus(even_a, -kA, g[1]) * kOverA;
        to[3] = plus(even_b, kB, g[1]) * kOverB, to[4] = plus(even_b, -kB, g[1]) * kOverB;
        to[5] = g[2];
    }
};

struct ToOutputs {
    static constexpr int kFrom = kPixels, kTo = kOutputs;

    OPRUNTIME_INLINE static void apply(const V* m, V* to) {
        const V even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
        to[0] = m[0] + even_a + even_b;
        to[1] = plus(odd_a * kA, kB, odd_b);
        to[2] = plus(even_a * kAA, kBB, even_b);
        to[3] = plus(plus(m[5], kAA * kA, odd_a), kBB * kB, odd_b);
    }
};

// The transposes of the last two, for the weights' gradient.
struct FromOutputs {
    static constexpr int kFrom = kOutputs, kTo = kPixels;

    OPRUNTIME_INLINE static void apply(const V* y, V* to) {
        const V even_a = plus(y[0], kAA, y[2]), odd_a = plus(y[1], kAA, y[3]);
        const V even_b = plus(y[0], kBB, y[2]), odd_b = plus(y[1], kBB, y[3]);
        to[0] = y[0];
        to[1] = plus(even_a, kA, odd_a), to[2] = plus(even_a, -kA, odd_a);
        to[3] = plus(even_b, kB, odd_b), to[4] = plus(even_b, -kB, odd_b);
        to[5] = y[3];
    }
};

struct ToWeights {
    static constexpr int kFrom = kPixels, kTo = kTaps;

    OPRUNTIME_INLINE static void apply(const V* m, V* to) {
        const V even_a = (m[1] + m[2]) * kOverA, even_b = (m[3] + m[4]) * kOverB;
        to[0] = plus(even_a + even_b, kOverZero, m[0]);
        to[1] = plus((m[1] - m[2]) * (kA * kOverA), kB * kOverB, m[3] - m[4]);
        to[2] = plus(plus(m[5], kAA, even_a), kBB, even_b);
    }
};

// A square of vectors in memory.
template <class T>
struct Square {
    T* data;
    int64_t row_stride, column_stride;
};

// Along both axes.
template <class Transform>
OPRUNTIME_INLINE void transform(Square<const float> from, Square<float> to) {
    constexpr int before = Transform::kFrom, after = Transform::kTo;
    V halfway[before][after];
    OPRUNTIME_UNROLL for (int row = 0; row < before; ++row) {
        V line[before];
        OPRUNTIME_UNROLL for (int at = 0; at < before; ++at) line[at] = simd::load(from.data + at * from.column_stride);
        Transform::apply(line, halfway[row]);
        from.data += from.row_stride;
    }
    OPRUNTIME_UNROLL for (int column = 0; column < after; ++column) {
        V line[before], done[after];
        OPRUNTIME_UNROLL for (int at = 0; at < before; ++at) line[at] = halfway[at][column];
        Transform::apply(line, done);
        OPRUNTIME_UNROLL for (int at = 0; at < after; ++at) simd::store(to.data + at * to.row_stride, done[at]);
        to.data += to.column_stride;
    }
}

}  // namespace winograd
