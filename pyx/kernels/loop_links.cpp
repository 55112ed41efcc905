// The operations of a chain, and the names by which Python finds them. See Note [Chains].
#include <string_view>

#include "loop_chain.h"

namespace loop {
namespace {

using simd::bits;

template <class V>
OPRUNTIME_INLINE V filled(simd::LaneOf<V> value) {
    return simd::splat(value);
}

template <class V>
OPRUNTIME_INLINE V choose(V mask, V yes, V no) {
    return decltype(mask < mask)(mask) < 0 ? yes : no;
}

// In `result`, `a` is the accumulator, and `x` and `y` are the link's operands.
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
OPERATION(Sign, a > 0 ? filled<V>(1) : a < 0 ? filled<V>(-1) : a + 0);
OPERATION(Sqrt, simd::sqrt(a));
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

// The accumulator as an operation's second argument, or its third.
template <class Op>
OPERATION(Second, Op::apply(x, a, y));
template <class Op>
OPERATION(Third, Op::apply(x, y, a));

enum Kind { kAbsent, kTile, kSpill, kScalar, kBoolTile, kBoolScalar };

// Finds the handlers of an operation for the kinds of operand asked for.
template <class T>
struct Finder {
    int64_t first, second;

    template <class Op, template <class> class First = Absent, template <class> class Second = Absent>
    static const Handlers* only() {
        static const Handlers handlers = {
            reinterpret_cast<Handler>(LinksOf<T, 1>::template handle<Op, First, Second>),
            reinterpret_cast<Handler>(LinksOf<T, 2>::template handle<Op, First, Second>),
            reinterpret_cast<Handler>(LinksOf<T, 4>::template handle<Op, First, Second>),
            reinterpret_cast<Handler>(LinksOf<T, 8>::template handle<Op, First, Second>),
        };
        return &handlers;
    }

    template <class Op, template <class> class Second = Absent>
    const Handlers* any_first() const {
        if (first == kTile) return only<Op, Tile, Second>();
        return first == kSpill ? only<Op, Spill, Second>() : only<Op, Scalar, Second>();
    }

    template <class Op, template <class> class First>
    const Handlers* any_second() const {
        if (second == kTile) return only<Op, First, Tile>();
        return second == kSpill ? only<Op, First, Spill>() : only<Op, First, Scalar>();
    }

    template <class Op>
    const Handlers* any_two() const {
        if (first == kTile) return any_second<Op, Tile>();
        return first == kSpill ? any_second<Op, Spill>() : any_second<Op, Scalar>();
    }

    const Handlers* load() const {
        if (first == kBoolTile) return only<Load, BoolTile>();
        return first == kBoolScalar ? only<Load, BoolScalar>() : any_first<Load>();
    }

    const Handlers* store() const {
        if (first == kBoolTile) return only<Store, BoolTile>();
        if (second == kAbsent) return first == kTile ? only<Store, Tile>() : only<Store, Spill>();
        return first == kTile ? any_second<Store, Tile>() : any_second<Store, Spill>();
    }

    // An operand that is a mask is always a spill.
    const Handlers* find(std::string_view name) const {
        if (name == "load") return load();
        if (name == "store") return store();
        if (name == "store_last") return first == kTile ? only<StoreLast, Tile>() : only<StoreLast, BoolTile>();
        if (name == "negative") return only<Negative>();
        if (name == "absolute") return only<Absolute>();
        if (name == "square") return only<Square>();
        if (name == "sign") return only<Sign>();
        if (name == "sqrt") return only<Sqrt>();
        if (name == "exp") return only<Exp>();
        if (name == "expm1") return only<Expm1>();
        if (name == "log") return only<Log>();
        if (name == "log1p") return only<Log1p>();
        if (name == "tanh") return only<Tanh>();
        if (name == "erf") return only<Erf>();
        if (name == "cast") return only<MaskToNumber>();
        if (name == "logical_not") return only<Not>();
        if (name == "logical_and") return only<And, Spill>();
        if (name == "logical_or") return only<Or, Spill>();
        if (name == "logical_xor") return only<Xor, Spill>();
        if (name == "add") return any_first<Add>();
        if (name == "subtract") return any_first<Subtract>();
        if (name == "subtract:1") return any_first<Second<Subtract>>();
        if (name == "multiply") return any_first<Multiply>();
        if (name == "divide") return any_first<Divide>();
        if (name == "divide:1") return any_first<Second<Divide>>();
        if (name == "maximum") return any_first<Maximum>();
        if (name == "maximum:1") return any_first<Second<Maximum>>();
        if (name == "minimum") return any_first<Minimum>();
        if (name == "minimum:1") return any_first<Second<Minimum>>();
        if (name == "less") return any_first<Less>();
        if (name == "less:1") return any_first<Second<Less>>();
        if (name == "less_equal") return any_first<LessEqual>();
        if (name == "less_equal:1") return any_first<Second<LessEqual>>();
        if (name == "equal") return any_first<Equal>();
        if (name == "not_equal") return any_first<NotEqual>();
        if (name == "multiply_add") return any_two<MultiplyAdd>();
        if (name == "multiply_add:2") return any_two<Third<MultiplyAdd>>();
        if (name == "multiply_subtract") return any_two<MultiplySubtract>();
        if (name == "multiply_subtract:2") return any_two<Third<MultiplySubtract>>();
        if (name == "where") return any_two<Where>();
        if (name == "where:1") return any_second<Second<Where>, Spill>();
        if (name == "where:2") return any_second<Third<Where>, Spill>();
        return nullptr;
    }
};

}  // namespace
}  // namespace loop

// A name that ends in ":N" takes the accumulator as its argument N, counting from 0, and not as its first.
OPRUNTIME_EXPORT const loop::Handlers* loop_find_link(const char* name, int itemsize, int first, int second) {
    return itemsize == 4 ? loop::Finder<float>{first, second}.find(name)
                         : loop::Finder<double>{first, second}.find(name);
}
