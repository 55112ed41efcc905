// Writes the machine code of one chain: its constants, then a function that walks the lines of a tile.
// The function's parameters are those of `Code` in loop_chain.cpp. See Note [Emitting].
#pragma once

#include <map>

#include "emit_registers.h"
#include "loop.h"

namespace emit {

// A body, and how many whole vectors it takes at a time. With 0 it takes the partial vector that ends a line.
struct Section {
    int vectors;
    Body body;
};

struct Total {
    int node, identity;
};

class Function {
public:
    Assembler code;
    Spills spills;
    int64_t entry;

    // The widest section comes first. `outputs` are the views whose cache lines another core may hold.
    Function(const Graph& graph, const std::vector<Section>& sections, const std::vector<Total>& totals,
             const std::vector<int64_t>& outputs)
        : graph_(graph), opcodes_(graph.opcodes), totals_(totals), locations_(graph.nodes.size()) {
        place_pointers();
        place_invariants(sections[0].body);
        write_constants();
        entry = code.here();
        enter();
        const int64_t next_line = code.here();
        start_line();
        for (const Section& section : sections) write_section(section, outputs);
        end_line();
        code.jump(Assembler::kGreater, next_line);
        for (int index = pointer_registers_ - 1; index >= kFreePointers; --index) code.pop(kPointers[index]);
        code.leave();
        code.align(64);
    }

private:
    using A = Assembler;
    static constexpr General kPlace = rcx, kLeft = rdx;  // in elements of the line. rax and rsi are for any use.
    static constexpr General kPointers[] = {r8, r9, r10, r11, rbx, rbp, r12, r13, r14, r15};
    static constexpr int kFreePointers = 4;  // the caller expects the others back
    static constexpr int kTestMask = 1, kLastMask = 2;
    static constexpr int kFewestRegisters = 6;  // a step's operands and result, and one to spare
    static constexpr int64_t kBytesAhead = 1024;

    static bool is_access(Kind kind) {
        return kind == Kind::kLoad || kind == Kind::kLoadBytes || kind == Kind::kStore || kind == Kind::kStoreBytes;
    }

    static Operand data_of(int64_t view) { return memory(kViews, view * sizeof(loop::View)); }
    static Operand pitch_of(int64_t view) {
        return memory(kViews, view * sizeof(loop::View) + offsetof(loop::View, outer));
    }

    // Each view's current line. Those that are used for every vector get the registers.
    void place_pointers() {
        for (const bool per_vector : {true, false}) {
            for (const Node& node : graph_.nodes) {
                const bool per_line = Kind::kLineScalar <= node.kind && node.kind <= Kind::kTotal;
                if (!(per_vector ? is_access(node.kind) : per_line) || pointers_.count(node.detail)) continue;
                const bool has_room = pointer_registers_ < int(std::size(kPointers));
                pointers_[node.detail] = has_room ? kPointers[pointer_registers_++] : spills.take(8);
            }
        }
    }

    // The totals have registers of their own. So do the most used of the others, as far as the body leaves any.
    void place_invariants(const Body& widest) {
        std::vector<int> uses(graph_.nodes.size());
        for (const Body::Step& step : widest.steps) {
            for (const int argument : graph_.nodes[step.node].arguments) {
                if (argument != kNone) ++uses[argument];
            }
        }
        for (size_t at = 0; at < graph_.nodes.size(); ++at) {
            if (graph_.nodes[at].is_invariant()) invariants_.push_back(at);
        }
        std::stable_sort(invariants_.begin(), invariants_.end(), [&](int a, int b) { return uses[a] > uses[b]; });
        for (const Total& total : totals_) locations_[total.node].number = --registers_;
        for (const int at : invariants_) {
            const Kind kind = graph_.nodes[at].kind;
            if (kind == Kind::kTotal) continue;
            if (kAvx512 && kind == Kind::kLastLanes) {
                locations_[at].number = simd::kRegisters - 1;  // it is in kLastMask, and needs no other place
            } else if (uses[at] != 0 && registers_ > std::max(kFewestRegisters, widest.most_live + 1)) {
                locations_[at].number = --registers_;
            } else if (kind != Kind::kConstant) {
                locations_[at].home = spills.take(simd::kVectorBytes);
            }
        }
    }

    void write_constants() {
        for (int byte = 0; !kAvx512 && byte < 64; ++byte) code.put(byte < 32 ? 0xFF : 0);  // see `find_last_lanes`
        for (const int at : invariants_) {
            if (!graph_.is_constant(at)) continue;
            locations_[at].home = memory(kCodeStart, code.here());
            locations_[at].home.broadcast = kAvx512;
            for (int lane = 0; lane < (kAvx512 ? 1 : opcodes_.lanes()); ++lane) {
                code.put(graph_.nodes[at].detail, opcodes_.itemsize);
            }
        }
        code.align(64);
    }

    void enter() {
        code.mark_entry();
        for (int index = kFreePointers; index < pointer_registers_; ++index) code.push(kPointers[index]);
        code.store(lines_, rsi);
        code.store(count_, rdx);
        code.store(first_, rcx);
        code.store(has_company_, r8);
        for (const auto& [view, pointer] : pointers_) {
            code.load(pointer.is_register() ? pointer.number : rax, data_of(view));
            if (pointer.is_memory()) code.store(pointer, rax);
        }
        for (const int at : invariants_) {
            const Node& node = graph_.nodes[at];
            if (node.kind == Kind::kConstant && locations_[at].number != kNone) {
                registers().copy(locations_[at].number, locations_[at].home);
            } else if (node.kind == Kind::kTileScalar) {
                code.load(rax, data_of(node.detail));
                set_invariant(at, opcodes_.broadcast(), memory(rax, 0));
            } else if (node.kind == Kind::kLastLanes) {
                find_last_lanes(at);
            }
        }
    }

    void find_last_lanes(int node) {
        code.apply_number(A::kAnd, rdx, opcodes_.lanes() - 1);
        if (kAvx512) {
            code.apply(A::kSubtract, rax, rax);
            code.set_bit(rax, rdx);
            code.apply_number(A::kSubtract, rax, 1);
            code.narrow(opcodes_.set_mask(), kLastMask, rax);
        } else {  // a window onto the vector of ones and the vector of zeros with which the code starts
            code.address(rax, memory(kCodeStart, simd::kVectorBytes));
            code.negate(rdx);
            set_invariant(node, opcodes_.load(), memory(rax, 0, rdx, opcodes_.itemsize));
        }
    }

    void set_invariant(int node, Opcode load, Operand from) {
        const Location& location = locations_[node];
        code.vector(load, std::max(location.number, 0), 0, from, {kNone, 0, false, opcodes_.itemsize});
        if (location.number == kNone) code.vector(opcodes_.store(), 0, 0, location.home);
    }

    void start_line() {
        for (const int at : invariants_) {
            const Node& node = graph_.nodes[at];
            if (node.kind == Kind::kLineScalar) {
                set_invariant(at, opcodes_.broadcast(), memory(line_of(node.detail), 0));
            } else if (node.kind == Kind::kLineBoolean) {
                code.load(rax, memory(line_of(node.detail), 0), 1);
                code.negate(rax);
                code.apply(A::kSubtractBorrow, rax, rax);
                code.store(staging_, rax);
                set_invariant(at, opcodes_.broadcast(), staging_);
            }
        }
        for (const auto [node, identity] : totals_)
            registers().copy(locations_[node].number, locations_[identity].home);
        code.load(kPlace, first_);
        code.load(kLeft, count_);
    }

    // Leaves the flags as a comparison of the lines that remain with 0.
    void end_line() {
        for (const Total& total : totals_) {
            code.load(kPlace, first_);
            const Operand to = element(graph_.nodes[total.node].detail, opcodes_.itemsize, 0);
            code.vector(opcodes_.store(), locations_[total.node].number, 0, to);
        }
        for (const auto& [view, pointer] : pointers_) {
            const int number = line_of(view);
            code.apply(A::kAdd, number, pitch_of(view));
            if (pointer.is_memory()) code.store(pointer, number);
        }
        code.apply_number(A::kSubtract, lines_, 1);
    }

    void write_section(const Section& section, const std::vector<int64_t>& outputs) {
        const int elements = std::max(section.vectors * opcodes_.lanes(), 1);
        code.apply_number(A::kCompare, kLeft, elements);
        const int64_t skip = code.jump(A::kLess), again = code.here();
        if (section.vectors > 1 && !outputs.empty()) prepare_outputs(outputs, section.vectors);
        is_partial_ = section.vectors == 0;
        Registers in_body = registers();
        for (const Body::Step& step : section.body.steps) {
            in_body.start(step);
            in_body.finish(write_node(graph_.nodes[step.node], in_body));
        }
        if (!is_partial_) {
            code.apply_number(A::kAdd, kPlace, elements);
            code.apply_number(A::kSubtract, kLeft, elements);
            code.apply_number(A::kCompare, kLeft, elements);
            code.jump(A::kGreaterOrEqual, again);
        }
        code.land(skip);
    }

    // See `simd::prepare_to_write`.
    void prepare_outputs(const std::vector<int64_t>& outputs, int vectors) {
        code.apply_number(A::kCompare, has_company_, 0);
        const int64_t skip = code.jump(A::kEqual);
        for (const int64_t view : outputs) {
            Operand line = element(view, opcodes_.itemsize, 0);
            for (line.offset = kBytesAhead; line.offset < kBytesAhead + vectors * simd::kVectorBytes;
                 line.offset += 64) {
                code.prefetch_to_write(line);
            }
        }
        code.land(skip);
    }

    // Returns the register of the result.
    int write_node(const Node& node, Registers& registers) {
        int a = node.arguments[0], b = node.arguments[1];
        switch (node.kind) {
            case Kind::kLoad:
            case Kind::kLoadBytes: return write_load(node, registers);
            case Kind::kStore:
            case Kind::kStoreBytes: write_store(node, registers.loaded(a)); return kNone;
            case Kind::kSetTotal: registers.copy(locations_[b].number, registers.anywhere(a)); return kNone;
            case Kind::kMultiplyAdd: return write_multiply_add(node, registers);
            case Kind::kSelect:
            case Kind::kCompareSelect: return write_select(node, registers);
            case Kind::kUnary:
            case Kind::kShift: {
                const int source = registers.loaded(a), result = registers.result();
                if (node.kind == Kind::kShift) code.vector(node.opcode, node.detail, result, source, {node.immediate});
                else code.vector(node.opcode, result, 0, source, {node.immediate});
                return result;
            }
            default: {
                if (node.kind == Kind::kCommutative && !registers.is_loaded(a)) std::swap(a, b);
                const int first = registers.loaded(a), result = registers.result();
                const bool through_mask = kAvx512 && node.kind == Kind::kCompare;
                code.vector(node.opcode, through_mask ? kTestMask : result, first, registers.anywhere(b),
                            {node.immediate});
                if (through_mask) code.vector(opcodes_.mask_to_lanes(), result, 0, kTestMask);
                return result;
            }
        }
    }

    int write_multiply_add(const Node& node, Registers& registers) {
        int a = node.arguments[0], b = node.arguments[1];
        const int c = node.arguments[2];
        if (registers.can_overwrite(0) || registers.can_overwrite(1)) {
            if (!registers.can_overwrite(0)) std::swap(a, b);
            const int result = registers.loaded(a);
            const bool swaps = registers.is_loaded(c) && !registers.is_loaded(b);
            const int second = registers.loaded(swaps ? c : b);
            const Opcode opcode = swaps ? opcodes_.multiply_add_132() : opcodes_.multiply_add_213();
            code.vector(opcode, result, second, registers.anywhere(swaps ? b : c));
            return result;
        }
        if (!registers.is_loaded(a)) std::swap(a, b);
        const int second = registers.loaded(a),
                  result = registers.can_overwrite(2) ? registers.loaded(c) : registers.vacate();
        if (registers.anywhere(c).number != result) registers.copy(result, registers.anywhere(c));
        code.vector(opcodes_.multiply_add_231(), result, second, registers.anywhere(b));
        return result;
    }

    int write_select(const Node& node, Registers& registers) {
        const auto [yes, no, test, other] = node.arguments;
        const int otherwise = registers.loaded(no), tested = registers.loaded(test), result = registers.result();
        Extras extras{kNone, kTestMask};
        if (!kAvx512) extras = {tested << 4};
        else if (graph_.nodes[test].kind == Kind::kLastLanes) extras.mask = kLastMask;
        else if (node.kind == Kind::kSelect) code.vector(opcodes_.signs_to_mask(), kTestMask, 0, tested);
        else code.vector(node.opcode, kTestMask, tested, registers.anywhere(other), {node.immediate});
        code.vector(opcodes_.blend(), result, otherwise, registers.anywhere(yes), extras);
        return result;
    }

    // A partial vector's load has kLastLanes as its argument. Memory past the line's end is never touched.
    int write_load(const Node& node, Registers& registers) {
        const int itemsize = node.kind == Kind::kLoad ? opcodes_.itemsize : 1;
        const Opcode opcode = node.kind == Kind::kLoad ? opcodes_.load() : opcodes_.widen_bytes();
        const int mask = is_partial_ ? registers.loaded(node.arguments[0]) : 0, result = registers.vacate();
        const Operand from = element(node.detail, itemsize, node.vector);
        if (kAvx512 || !is_partial_) {
            code.vector(opcode, result, 0, from,
                        {kNone, is_partial_ * kLastMask, is_partial_, itemsize * opcodes_.lanes()});
        } else if (node.kind == Kind::kLoad) {
            code.vector(opcodes_.load_masked(), result, mask, from);
        } else {
            code.address(rax, from);
            copy_what_is_left(staging_, memory(rax, 0), 1);
            code.vector(opcode, result, 0, staging_);
        }
        return result;
    }

    void write_store(const Node& node, int value) {
        const int itemsize = node.kind == Kind::kStore ? opcodes_.itemsize : 1;
        const Operand to = element(node.detail, itemsize, node.vector);
        if (kAvx512) {
            const Opcode opcode = node.kind == Kind::kStore ? opcodes_.store() : opcodes_.store_low_bytes();
            code.vector(opcode, value, 0, to, {kNone, is_partial_ * kLastMask, false, itemsize * opcodes_.lanes()});
        } else if (is_partial_) {  // AMD's processors run the masked store far slower than these few moves
            code.vector(opcodes_.store(), value, 0, staging_);
            code.address(rax, to);
            copy_what_is_left(memory(rax, 0), staging_, itemsize);
        } else if (node.kind == Kind::kStore) {
            code.vector(opcodes_.store(), value, 0, to);
        } else {
            code.narrow(opcodes_.store_packed_bytes(), value, to);
        }
    }

    // Copies the elements of a partial vector as two pieces, which may overlap: from their start, and up to their end.
    void copy_what_is_left(Operand to, Operand from, int itemsize) {
        const auto copy = [&](int bytes, int offset, int index) {
            for (int done = 0; done < bytes; done += 8) {
                code.load(rsi, memory(from.base, from.offset + offset + done, index, itemsize), std::min(bytes, 8));
                code.store(memory(to.base, to.offset + offset + done, index, itemsize), rsi, std::min(bytes, 8));
            }
        };
        std::vector<int64_t> exits;
        for (int piece = opcodes_.lanes() / 2; piece > 1; piece /= 2) {
            code.apply_number(A::kCompare, kLeft, piece);
            const int64_t smaller = code.jump(A::kLess);
            copy(piece * itemsize, 0, kNone);
            copy(piece * itemsize, -piece * itemsize, kLeft);
            exits.push_back(code.jump(A::kAlways));
            code.land(smaller);
        }
        copy(itemsize, 0, kNone);
        for (const int64_t exit : exits) code.land(exit);
    }

    // The register that points to the view's current line, which may be rax.
    int line_of(int64_t view) {
        const Operand pointer = pointers_[view];
        if (pointer.is_register()) return pointer.number;
        code.load(rax, pointer);
        return rax;
    }

    Operand element(int64_t view, int itemsize, int vector) {
        return memory(line_of(view), vector * opcodes_.lanes() * itemsize, kPlace, itemsize);
    }

    Registers registers() { return {graph_, code, spills, locations_, registers_}; }

    const Graph& graph_;
    const Opcodes opcodes_;
    const std::vector<Total>& totals_;
    std::vector<Location> locations_;
    std::vector<int> invariants_;
    std::map<int64_t, Operand> pointers_;
    int pointer_registers_ = 0, registers_ = simd::kRegisters;
    bool is_partial_ = false;
    const Operand lines_ = spills.take(8), count_ = spills.take(8), first_ = spills.take(8);
    const Operand has_company_ = spills.take(8), staging_ = spills.take(32);
};

}  // namespace emit
