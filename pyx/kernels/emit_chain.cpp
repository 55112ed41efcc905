// Turns a chain into machine code, on AVX2 and AVX-512. The other builds have none of this, and run links.
//
// Note [Emitting]. The chain's operations run once on vectors that only record (emit_tracing.h). They are the very
// templates that the links run, so both give the same bits. The record is unrolled into bodies: for four vectors, and
// at times eight, whose instructions alternate so that none waits for the one before it; for one vector; and for the
// partial vector that ends a line. Each body gets its registers (emit_registers.h), and a function walks the tile's
// lines with them (emit_function.h). The code holds no address and no size, so it runs wherever it is copied to.
#include "simd.h"

#if defined(OPRUNTIME_AVX2) || defined(OPRUNTIME_AVX512)
#include <string_view>

#include "emit_function.h"
#include "loop_operations.h"

namespace emit {
namespace {

constexpr int kWideBody = 4;  // `fold_short_runs` adds as many vectors at a time

// backends/cpu/loops/_emitting.pyx writes these. An argument is the position of an earlier instruction.
struct Instruction {
    enum : int64_t {
        kApply,    // `detail` is the operation
        kLiteral,  // `detail` has its bits
        kLoad,     // from here on, `detail` is a view
        kLoadBooleans,
        kTileScalar,
        kLineScalar,
        kLineBoolean,
        kStore,
        kStoreOutput,  // to an operand, not to scratch
        kStoreBooleans,
        kFold,  // its arguments are the value and the identity, and then comes the operation
    } kind;
    int64_t detail, arguments[3];
};

struct Operation {
    using Trace = int (*)(int a, int x, int y);
    std::string_view name;
    Trace on_floats, on_doubles;

    template <class Op, class T>
    static int trace(int a, int x, int y) {
        return Op::apply(Traced<T>::of(a), Traced<T>::of(x), Traced<T>::of(y)).node;
    }

    int operator()(int a, int x, int y = kNone) const {
        return (graph->opcodes.is_double() ? on_doubles : on_floats)(a, x, y);
    }
};

template <class Op>
constexpr Operation named(std::string_view name) {
    return {name, Operation::trace<Op, float>, Operation::trace<Op, double>};
}

using namespace loop;

constexpr Operation kOperations[] = {
    named<Negative>("negative"),
    named<Absolute>("absolute"),
    named<Square>("square"),
    named<Sign>("sign"),
    named<Sqrt>("sqrt"),
    named<Exp>("exp"),
    named<Expm1>("expm1"),
    named<Log>("log"),
    named<Log1p>("log1p"),
    named<Tanh>("tanh"),
    named<Erf>("erf"),
    named<MaskToNumber>("cast"),
    named<Not>("logical_not"),
    named<And>("logical_and"),
    named<Or>("logical_or"),
    named<Xor>("logical_xor"),
    named<Add>("add"),
    named<Subtract>("subtract"),
    named<Multiply>("multiply"),
    named<Divide>("divide"),
    named<Maximum>("maximum"),
    named<Minimum>("minimum"),
    named<Less>("less"),
    named<LessEqual>("less_equal"),
    named<Equal>("equal"),
    named<NotEqual>("not_equal"),
    named<MultiplyAdd>("multiply_add"),
    named<MultiplySubtract>("multiply_subtract"),
    named<Where>("where"),
};

class Emitter {
public:
    Emitter(List<Instruction> instructions, int itemsize) : graph_{{itemsize}, {}, {}} {
        graph = &graph_;
        for (const Instruction& instruction : instructions) values_.push_back(trace(instruction));
        traced_ = graph_.nodes.size();
        last_lanes_ = graph_.add({Kind::kLastLanes});
    }

    ~Emitter() { graph = nullptr; }

    Function function(bool is_scalar) {
        std::vector<Section> sections;
        if (kAvx512 && !is_scalar && waits_on_itself()) sections.push_back({2 * kWideBody, unrolled(2 * kWideBody)});
        for (const int vectors : {kWideBody, 1, 0}) {
            if (!is_scalar || vectors == 0) sections.push_back({vectors, unrolled(vectors)});
        }
        return {graph_, sections, totals_, outputs_};
    }

private:
    // Whether most instructions lie on one path that is too long for the processor to overlap with the next
    // iteration. More vectors at a time then hide the latency, as long as their code stays in the cache.
    bool waits_on_itself() const {
        constexpr int kShortestPath = 16, kMostInstructions = 400;
        std::vector<int> depths(traced_);
        int count = 0, deepest = 0;
        for (int at = 0; at < traced_; ++at) {
            if (graph_.nodes[at].is_invariant()) continue;
            for (const int argument : graph_.nodes[at].arguments) {
                if (argument != kNone) depths[at] = std::max(depths[at], depths[argument]);
            }
            deepest = std::max(deepest, ++depths[at]);
            ++count;
        }
        return deepest >= kShortestPath && 2 * deepest >= count && count <= kMostInstructions;
    }

    int trace(const Instruction& instruction) {
        const int64_t detail = instruction.detail;
        const auto argument = [&](int index) { return values_[instruction.arguments[index]]; };
        switch (instruction.kind) {
            case Instruction::kApply: return kOperations[detail](argument(0), argument(1), argument(2));
            case Instruction::kLiteral: return graph_.constant(detail);
            case Instruction::kLoad: return graph_.add_with_detail(Kind::kLoad, detail);
            case Instruction::kLoadBooleans: {
                const int bytes = graph_.add_with_detail(Kind::kLoadBytes, detail);
                return graph_.add(Kind::kCompare, graph_.opcodes.greater_integers(), bytes, graph_.constant(0));
            }
            case Instruction::kTileScalar: return graph_.add_with_detail(Kind::kTileScalar, detail);
            case Instruction::kLineScalar: return graph_.add_with_detail(Kind::kLineScalar, detail);
            case Instruction::kLineBoolean: return graph_.add_with_detail(Kind::kLineBoolean, detail);
            case Instruction::kStoreOutput: outputs_.push_back(detail); [[fallthrough]];
            case Instruction::kStore: return graph_.add_with_detail(Kind::kStore, detail, argument(0));
            case Instruction::kStoreBooleans:
                return graph_.add_with_detail(Kind::kStoreBytes, detail, bytes_of(argument(0)));
            case Instruction::kFold:
                totals_.push_back({graph_.add_with_detail(Kind::kTotal, detail), argument(1)});
                return graph_.add({Kind::kFold,
                                   {},
                                   {argument(0), totals_.back().node, argument(1), kNone},
                                   kNone,
                                   instruction.arguments[2]});
        }
        __builtin_unreachable();
    }

    // A mask as 0 or 1. AVX-512 narrows the lanes as it stores them; AVX2 must pack them into the first bytes.
    int bytes_of(int mask) {
        const Opcodes& opcodes = graph_.opcodes;
        int bytes = graph_.add(Kind::kCommutative, opcodes.bitwise_and(), mask, graph_.constant(1));
        if (kAvx512) return bytes;
        const int upper_half = graph_.add(Kind::kUnary, opcodes.permute_quadwords(), bytes, kNone, 0xEE);
        bytes = graph_.add(Kind::kBinary, opcodes.pack_doublewords(), bytes, upper_half);
        if (opcodes.is_double()) bytes = graph_.add(Kind::kBinary, opcodes.pack_doublewords(), bytes, bytes);
        return graph_.add(Kind::kBinary, opcodes.pack_words(), bytes, bytes);
    }

    Body unrolled(int vectors) {
        const int begin = graph_.nodes.size();
        std::vector<int> first_copy(traced_);
        const auto copy_of = [&](int node, int vector) {
            return node == kNone || graph_.nodes[node].is_invariant() ? node : first_copy[node] + vector;
        };
        for (int at = 0; at < traced_; ++at) {
            const Node original = graph_.nodes[at];
            if (original.is_invariant()) continue;
            if (original.kind == Kind::kFold) {
                fold(original, vectors, [&](int vector) { return copy_of(original.arguments[0], vector); });
                continue;
            }
            first_copy[at] = graph_.nodes.size();
            for (Node node = original; node.vector < std::max(vectors, 1); ++node.vector) {
                for (int index = 0; index < 4; ++index)
                    node.arguments[index] = copy_of(original.arguments[index], node.vector);
                if (vectors == 0 && (node.kind == Kind::kLoad || node.kind == Kind::kLoadBytes))
                    node.arguments[0] = last_lanes_;
                graph_.add(node);
            }
        }
        return {graph_, begin};
    }

    // In the order of `fold_short_runs`.
    template <class Values>
    void fold(const Node& node, int vectors, const Values& value) {
        const Operation& combine = kOperations[node.detail];
        const int total = node.arguments[1], identity = node.arguments[2];
        int result = total;
        for (int at = 0; at + kWideBody <= vectors; at += kWideBody) {
            const int front = combine(value(at), value(at + 1));
            result = combine(result, combine(front, combine(value(at + 2), value(at + 3))));
        }
        if (vectors <= 1) result = combine(total, vectors ? value(0) : graph_.select(last_lanes_, value(0), identity));
        graph_.add_with_detail(Kind::kSetTotal, 0, result, total);
    }

    Graph graph_;
    std::vector<int> values_;
    std::vector<Total> totals_;
    std::vector<int64_t> outputs_;
    int traced_, last_lanes_;
};

// The code lasts until this thread emits again. Its size is a multiple of 64, and so should its address be.
struct Emitted {
    const uint8_t* code;
    int64_t size, entry, spill_bytes;
};

}  // namespace

// Returns -1 for a name that it does not know.
OPRUNTIME_EXPORT int loop_find_operation(const char* name) {
    for (const Operation& operation : kOperations) {
        if (operation.name == name) return &operation - kOperations;
    }
    return -1;
}

// A scalar chain is one that never has more than one element.
OPRUNTIME_EXPORT void loop_emit(const void* instructions, int count, int itemsize, int is_scalar, void* emitted) {
    thread_local std::vector<uint8_t> code;
    Emitter emitter({static_cast<const Instruction*>(instructions), count}, itemsize);
    Function function = emitter.function(is_scalar);
    code = std::move(function.code.code);
    *static_cast<Emitted*>(emitted) = {code.data(), int64_t(code.size()), function.entry, function.spills.bytes()};
}

}  // namespace emit
#endif
