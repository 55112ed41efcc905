// Vectors that record what is done to them, a node for each machine instruction. See Note [Emitting].
#pragma once

#include <unordered_map>

#include "emit_assembler.h"
#include "vector_math.h"

namespace emit {

enum class Kind : uint8_t {
    // These stay in one place throughout a line.
    kConstant,    // `detail` has its bits
    kTileScalar,  // from here to kStore, `detail` is a view
    kLineScalar,
    kLineBoolean,
    kTotal,
    kLastLanes,  // the mask of the lanes in a line's last, partial vector
    // These are computed for each vector.
    kLoad,
    kLoadBytes,
    kUnary,
    kBinary,
    kCommutative,
    kShift,  // `detail` is the direction
    kCompare,
    kMultiplyAdd,
    kSelect,         // yes, no, and the mask
    kCompareSelect,  // yes, no, and the two sides. AVX-512 then needs no mask in a vector register.
    // These have no result.
    kStore,
    kStoreBytes,
    kSetTotal,  // the value, and the total
    kFold,      // the value, and the total. It becomes a kSetTotal when its body is unrolled.
};

struct Node {
    Kind kind;
    Opcode opcode{};
    int arguments[4] = {kNone, kNone, kNone, kNone};
    int immediate = kNone;
    int64_t detail = 0;
    int vector = 0;  // which of a body's vectors it is for

    bool is_invariant() const { return kind <= Kind::kLastLanes; }
    bool has_result() const { return kind < Kind::kStore; }
};

struct Graph {
    Opcodes opcodes;
    std::vector<Node> nodes;
    std::unordered_map<uint64_t, int> constants;

    __attribute__((noinline)) int add(const Node& node) {
        nodes.push_back(node);
        return nodes.size() - 1;
    }

    __attribute__((noinline)) int add(Kind kind, Opcode opcode, int a, int b = kNone, int immediate = kNone) {
        return add({kind, opcode, {a, b, kNone, kNone}, immediate});
    }

    int add_with_detail(Kind kind, int64_t detail, int a = kNone, int b = kNone) {
        return add({kind, {}, {a, b, kNone, kNone}, kNone, detail});
    }

    __attribute__((noinline)) int constant(uint64_t bits) {
        if (opcodes.itemsize == 4) bits = uint32_t(bits);
        const auto [entry, is_new] = constants.try_emplace(bits, nodes.size());
        return is_new ? add_with_detail(Kind::kConstant, bits) : entry->second;
    }

    bool is_constant(int node) const { return nodes[node].kind == Kind::kConstant; }

    __attribute__((noinline)) int select(int mask, int yes, int no) {
        const Node test = nodes[mask];
        if (!kAvx512 || test.kind != Kind::kCompare) return add({Kind::kSelect, {}, {yes, no, mask, kNone}});
        return add(
            {Kind::kCompareSelect, test.opcode, {yes, no, test.arguments[0], test.arguments[1]}, test.immediate});
    }
};

inline thread_local Graph* graph;  // the one that `Traced` vectors add to

// T is a float, or the unsigned integer of its size.
template <class T>
class Traced {
    using Integer = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
    using Mask = Traced<Integer>;
    static constexpr bool kIsFloat = std::is_floating_point_v<T>;
    static constexpr Opcodes kOpcodes{sizeof(T)};
    enum Predicate { kEqual = 0, kLess = 1, kLessOrEqual = 2, kNotEqual = 4 };
    enum Direction { kRight = 2, kLeft = 6 };

public:
    int node;

    struct Existing {};
    Traced() = default;
    Traced(Existing, int node) : node(node) {}
    Traced(T value) : node(graph->constant(simd::bit_cast<Integer>(value))) {}
    template <class Other>
    explicit Traced(Traced<Other> same_bits) : node(same_bits.node) {}
    T operator[](int) const;  // for `LaneOf`

    static Traced of(int node) { return {Existing{}, node}; }

    friend Traced operator+(Traced a, Traced b) {
        return commutative(kIsFloat ? kOpcodes.add() : kOpcodes.add_integers(), a, b);
    }
    friend Traced operator-(Traced a, Traced b) {
        if (!kIsFloat && a.is_constant() && b.is_constant()) return of(graph->constant(a.known() - b.known()));
        return binary(kIsFloat ? kOpcodes.subtract() : kOpcodes.subtract_integers(), a, b);
    }
    friend Traced operator*(Traced a, Traced b) { return commutative(kOpcodes.multiply(), a, b); }
    friend Traced operator/(Traced a, Traced b) { return binary(kOpcodes.divide(), a, b); }
    friend Traced operator&(Traced a, Traced b) { return commutative(kOpcodes.bitwise_and(), a, b); }
    friend Traced operator|(Traced a, Traced b) { return commutative(kOpcodes.bitwise_or(), a, b); }
    friend Traced operator^(Traced a, Traced b) { return commutative(kOpcodes.bitwise_xor(), a, b); }
    friend Traced operator-(Traced a) { return a ^ T(-0.0); }
    friend Traced operator~(Traced a) { return a.is_constant() ? of(graph->constant(~a.known())) : a ^ ~T{}; }
    friend Traced operator<<(Traced a, int count) { return shifted(a, kLeft, count); }
    friend Traced operator>>(Traced a, int count) { return shifted(a, kRight, count); }
    friend Mask operator<(Traced a, Traced b) { return compared(kLess, a, b); }
    friend Mask operator>(Traced a, Traced b) { return compared(kLess, b, a); }
    friend Mask operator<=(Traced a, Traced b) { return compared(kLessOrEqual, a, b); }
    friend Mask operator==(Traced a, Traced b) { return compared(kEqual, a, b); }
    friend Mask operator!=(Traced a, Traced b) { return compared(kNotEqual, a, b); }

    // These take the place of the templates in simd.h, vector_math.h and loop_operations.h.
    friend Mask bits(Traced a) { return Mask(a); }
    friend Traced larger(Traced a, Traced b) { return binary(kOpcodes.larger(), a, b); }
    friend Traced smaller(Traced a, Traced b) { return binary(kOpcodes.smaller(), a, b); }
    friend Traced sqrt(Traced a) { return of(graph->add(Kind::kUnary, kOpcodes.sqrt(), a.node)); }
    friend Traced select(Mask mask, Traced yes, Traced no) { return of(graph->select(mask.node, yes.node, no.node)); }
    friend Traced choose(Traced mask, Traced yes, Traced no) { return select(Mask(mask), yes, no); }
    friend Traced multiply_add(Traced a, Traced b, Traced c) {
        return of(graph->add({Kind::kMultiplyAdd, {}, {a.node, b.node, c.node, kNone}}));
    }

private:
    bool is_constant() const { return graph->is_constant(node); }
    uint64_t known() const { return graph->nodes[node].detail; }

    static Traced binary(Opcode opcode, Traced a, Traced b) {
        return of(graph->add(Kind::kBinary, opcode, a.node, b.node));
    }

    static Traced commutative(Opcode opcode, Traced a, Traced b) {
        return of(graph->add(Kind::kCommutative, opcode, a.node, b.node));
    }

    static Traced shifted(Traced a, Direction direction, int count) {
        return of(graph->add({Kind::kShift, kOpcodes.shift(), {a.node, kNone, kNone, kNone}, count, direction}));
    }

    static Mask compared(Predicate predicate, Traced a, Traced b) {
        return Mask::of(graph->add(Kind::kCompare, kOpcodes.compare(), a.node, b.node, predicate));
    }
};

}  // namespace emit
