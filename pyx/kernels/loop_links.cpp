// The links of a chain, and the names by which Python finds them. See Note [Chains].
#include <string_view>

#include "loop_chain.h"
#include "loop_operations.h"

namespace loop {
namespace {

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
