// Gives vector registers to the nodes of one straight-line body. See Note [Emitting].
//
// When none is free, the value whose next use is furthest off goes to memory (Belady's rule). An instruction that can
// take its operand from there does so.
#pragma once

#include <algorithm>
#include <array>
#include <climits>
#include <utility>

#include "emit_tracing.h"

namespace emit {

constexpr General kViews = rdi;

// The memory below the views. It is a thread's scratch and not its stack, which a long formula could overflow.
class Spills {
public:
    Operand take(int bytes) {
        used_ = round_up(used_ + bytes, bytes);
        return memory(kViews, -used_);
    }

    int64_t bytes() const { return round_up(used_, 64); }

    std::vector<Operand> vacant_vectors;

private:
    int64_t used_ = 0;
};

// Where a value is: in a register, in memory, or both.
struct Location {
    int number = kNone;
    Operand home;
};

// The nodes that compute some vectors of a line, and when each value is needed.
struct Body {
    static constexpr int kNever = INT_MAX;

    struct Step {
        int node, first_use;
        std::array<int, 4> next_uses;  // of its arguments
    };

    std::vector<Step> steps;
    int most_live = 0;

    // Takes the nodes from `begin` on, but for those that nothing needs.
    Body(const Graph& graph, int begin) {
        std::vector<int> next_use(graph.nodes.size(), kNever);
        int live = 0;
        for (int at = graph.nodes.size() - 1; at >= begin; --at) {
            const Node& node = graph.nodes[at];
            if (node.is_invariant() || (node.has_result() && next_use[at] == kNever)) continue;
            Step step{at, next_use[at], {}};
            live -= node.has_result();
            for (int index = 0; index < 4 && node.arguments[index] != kNone; ++index) {
                step.next_uses[index] = next_use[node.arguments[index]];
            }
            for (const int argument : node.arguments) {
                if (argument == kNone) break;
                live += next_use[argument] == kNever && !graph.nodes[argument].is_invariant();
                next_use[argument] = at;
            }
            most_live = std::max(most_live, live);
            steps.push_back(step);
        }
        std::reverse(steps.begin(), steps.end());
    }
};

// The registers from `count` up belong to invariants. For each step: `start`, ask for its operands, `result`, `finish`.
class Registers {
public:
    Registers(const Graph& graph, Assembler& assembler, Spills& spills, std::vector<Location>& locations, int count)
        : graph_(graph), assembler_(assembler), spills_(spills), locations_(locations), count_(count) {
        std::fill_n(holds_, simd::kRegisters, kNone);
    }

    void start(const Body::Step& step) {
        step_ = &step;
        in_use_ = 0;
        for (const int argument : node().arguments) {
            if (argument != kNone && is_loaded(argument)) in_use_ |= uint32_t{1} << locations_[argument].number;
        }
    }

    bool is_loaded(int value) const { return locations_[value].number != kNone; }

    // Whether this step may overwrite the register of its argument with this index. That must be one that `hold` gave
    // it: AVX-512's last lanes have a register's number in name only, while another value may be there.
    bool can_overwrite(int index) const {
        const int value = node().arguments[index];
        return step_->next_uses[index] == Body::kNever && is_loaded(value) && holds_[locations_[value].number] == value;
    }

    Operand anywhere(int value) const { return is_loaded(value) ? locations_[value].number : locations_[value].home; }

    int loaded(int value) {
        if (!is_loaded(value)) {
            const int number = vacate();
            copy(number, locations_[value].home);
            hold(number, value);
        }
        return locations_[value].number;
    }

    void copy(int to, Operand from) {
        const Opcodes& opcodes = graph_.opcodes;
        if (!from.broadcast)
            return assembler_.vector(from.is_register() ? opcodes.copy() : opcodes.load(), to, 0, from);
        from.broadcast = false;
        assembler_.vector(opcodes.broadcast(), to, 0, from, {kNone, 0, false, opcodes.itemsize});
    }

    // A register for the result, which may be that of an argument that is needed no more.
    int result() {
        for (int index = 0; index < 4 && node().arguments[index] != kNone; ++index) {
            if (can_overwrite(index)) return locations_[node().arguments[index]].number;
        }
        return vacate();
    }

    // A register that holds nothing, and none of this step's arguments.
    int vacate() {
        int best = kNone;
        for (int number = 0; number < count_; ++number) {
            if (in_use_ >> number & 1) continue;
            if (holds_[number] == kNone) return number;
            if (best == kNone || next_use_[number] > next_use_[best]) best = number;
        }
        Location& victim = locations_[holds_[best]];
        if (!victim.home.is_memory()) {
            if (spills_.vacant_vectors.empty()) spills_.vacant_vectors.push_back(spills_.take(simd::kVectorBytes));
            victim.home = spills_.vacant_vectors.back();
            spills_.vacant_vectors.pop_back();
            assembler_.vector(graph_.opcodes.store(), best, 0, victim.home);
        }
        victim.number = holds_[best] = kNone;
        return best;
    }

    // `number` is the register of the result, if there is one.
    void finish(int number) {
        for (int index = 0; index < 4 && node().arguments[index] != kNone; ++index) {
            const int value = node().arguments[index];
            Location& location = locations_[value];
            if (is_loaded(value)) next_use_[location.number] = step_->next_uses[index];
            if (step_->next_uses[index] != Body::kNever) continue;
            if (can_overwrite(index)) holds_[std::exchange(location.number, kNone)] = kNone;
            if (location.home.is_memory() && !graph_.nodes[value].is_invariant()) {
                spills_.vacant_vectors.push_back(std::exchange(location.home, {}));
            }
        }
        if (number == kNone) return;
        hold(number, step_->node);
        next_use_[number] = step_->first_use;
    }

private:
    const Node& node() const { return graph_.nodes[step_->node]; }

    void hold(int number, int value) {
        holds_[number] = value;
        locations_[value].number = number;
        in_use_ |= uint32_t{1} << number;
    }

    const Graph& graph_;
    Assembler& assembler_;
    Spills& spills_;
    std::vector<Location>& locations_;
    const int count_;
    const Body::Step* step_ = nullptr;
    uint32_t in_use_ = 0;
    int holds_[simd::kRegisters], next_use_[simd::kRegisters];
};

}  // namespace emit
