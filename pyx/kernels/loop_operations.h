// What a chain can do to vectors. Links run these, and the emitter traces them. Booleans are lane masks.
#pragma once

#include "vector_math.h"

namespace loop {

using simd::bits;
using simd::filled;
using simd::select;
using simd::sqrt;

template <class V>
OPRUNTIME_INLINE V choose(V mask, V yes, V no) {
    return decltype(mask < mask)(mask) < 0 ? yes : no;
}

// In `result`, `a`, `x` and `y` are the arguments. A link finds `a` in its accumulator.
#define OPERATION(Name, result)                          \
    struct Name {                                        \
        template <class V>                               \
        OPRUNTIME_INLINE static V apply(V a, V x, V y) { \
            return V(result);                            \
        }                                                \
    }

OPERATION(Load, x);
OPERATION(Negative, -a);
OPERATION(Absolute, simd::absolute(a));
OPERATION(Square, (a * a));
OPERATION(Sign, select(a > 0, filled<V>(1), select(a < 0, filled<V>(-1), a + 0)));
OPERATION(Sqrt, sqrt(a));
OPERATION(Exp, simd::exp(a));
OPERATION(Expm1, simd::expm1(a));
OPERATION(Log, simd::log(a));
OPERATION(Log1p, simd::log1p(a));
OPERATION(Tanh, simd::tanh(a));
OPERATION(Erf, simd::erf(a));
OPERATION(MaskToNumber, bits(a) & bits(filled<V>(1)));
OPERATION(Not, ~bits(a));
OPERATION(And, bits(a) & bits(x));
OPERATION(Or, bits(a) | bits(x));
OPERATION(Xor, bits(a) ^ bits(x));
OPERATION(Add, a + x);
OPERATION(Subtract, a - x);
OPERATION(Multiply, (a * x));
OPERATION(Divide, a / x);
OPERATION(Maximum, simd::maximum(a, x));
OPERATION(Minimum, simd::minimum(a, x));
OPERATION(Less, a < x);
OPERATION(LessEqual, a <= x);
OPERATION(Equal, a == x);
OPERATION(NotEqual, a != x);
// One link for two operations. The product is rounded, as in NumPy: fused, `x * x - x * x` would not be zero.
OPERATION(MultiplyAdd, (a * x + y));
OPERATION(MultiplySubtract, (y - a * x));
OPERATION(Where, choose(a, x, y));

}  // namespace loop
