// NumPy's element types one at a time, for kernels that chase indices and so gain little from vectors.
#pragma once

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "simd.h"

namespace elements {

// backends/cpu/indexing.py follows these two.
enum class Type : int64_t { b1, i1, i2, i4, i8, u1, u2, u4, u8, f2, f4, f8, c8, c16 };
enum class Combiner : int64_t { kAdd, kMultiply, kMaximum, kMinimum };

// Any byte but 0 is true, which C++'s bool does not allow.
struct Bool {
    uint8_t byte;
};

struct Half {
    uint16_t bits;

    // No denormal float may arise on the way, since the thread may be flushing those to zero.
    float widen() const {
        const uint32_t rest = (bits & 0x7fffu) << 13, sign = (bits & 0x8000u) << 16;
        if (rest >= 0x0f800000u) return simd::bit_cast<float>(sign | rest | 0x7f800000u);
        const float if_normal = simd::bit_cast<float>(rest + 0x38000000u), if_denormal = 2 * if_normal - 0x1p-14f;
        return simd::bit_cast<float>(sign | simd::bit_cast<uint32_t>(std::min(if_normal, if_denormal)));
    }

    static Half narrow(float value) {
        const uint32_t whole = simd::bit_cast<uint32_t>(value), rest = whole & 0x7fffffffu;
        uint32_t bits;
        if (rest >= 0x47800000u) bits = rest > 0x7f800000u ? 0x7e00 : 0x7c00;
        else if (rest < 0x38800000u) bits = simd::bit_cast<uint32_t>(std::fabs(value) + 0.5f) - 0x3f000000u;
        else bits = (rest - 0x38000000u + 0xfff + (rest >> 13 & 1)) >> 13;  // to nearest, ties to even
        return {static_cast<uint16_t>(bits | (whole >> 16 & 0x8000u))};
    }
};

template <class T>
struct Complex {
    T real, imag;
};

// Calls `visitor` with a value of the type.
template <class Visitor>
int visit(Type type, const Visitor& visitor) {
    switch (type) {
        case Type::b1: return visitor(Bool{});
        case Type::i1: return visitor(int8_t{});
        case Type::i2: return visitor(int16_t{});
        case Type::i4: return visitor(int32_t{});
        case Type::i8: return visitor(int64_t{});
        case Type::u1: return visitor(uint8_t{});
        case Type::u2: return visitor(uint16_t{});
        case Type::u4: return visitor(uint32_t{});
        case Type::u8: return visitor(uint64_t{});
        case Type::f2: return visitor(Half{});
        case Type::f4: return visitor(float{});
        case Type::f8: return visitor(double{});
        case Type::c8: return visitor(Complex<float>{});
        case Type::c16: return visitor(Complex<double>{});
    }
    __builtin_unreachable();
}

// Calls `visitor` with a value of the type, and the combiner as a compile-time constant.
template <class Visitor>
int visit(Type type, Combiner how, const Visitor& visitor) {
    return visit(type, [&](auto value) {
        switch (how) {
            case Combiner::kAdd: return visitor(value, std::integral_constant<Combiner, Combiner::kAdd>{});
            case Combiner::kMultiply: return visitor(value, std::integral_constant<Combiner, Combiner::kMultiply>{});
            case Combiner::kMaximum: return visitor(value, std::integral_constant<Combiner, Combiner::kMaximum>{});
            case Combiner::kMinimum: return visitor(value, std::integral_constant<Combiner, Combiner::kMinimum>{});
        }
        __builtin_unreachable();
    });
}

// For numbers and for vectors of them. A NaN wins a maximum or a minimum.
template <Combiner How, class T>
OPRUNTIME_INLINE T combine(T a, T b) {
    if constexpr (How == Combiner::kAdd) return a + b;
    else if constexpr (How == Combiner::kMultiply) return a * b;
    else if constexpr (How == Combiner::kMaximum) return a > b || a != a ? a : b;
    else return a < b || a != a ? a : b;
}

template <Combiner How>
Bool combine(Bool a, Bool b) {
    return {How == Combiner::kAdd || How == Combiner::kMaximum ? a.byte || b.byte : a.byte && b.byte};
}

template <Combiner How>
Half combine(Half a, Half b) {
    return Half::narrow(combine<How>(a.widen(), b.widen()));
}

template <Combiner How, class T>
Complex<T> combine(Complex<T> a, Complex<T> b) {
    if (How == Combiner::kAdd) return {a.real + b.real, a.imag + b.imag};
    if (How == Combiner::kMultiply) return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
    if (std::isnan(a.real) || std::isnan(a.imag)) return a;
    if (std::isnan(b.real) || std::isnan(b.imag)) return b;
    const Complex<T> low = How == Combiner::kMaximum ? a : b, high = How == Combiner::kMaximum ? b : a;
    return low.real < high.real || (low.real == high.real && low.imag < high.imag) ? b : a;
}

}  // namespace elements
