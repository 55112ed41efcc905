// Gives the variables of a scalar program their registers, the most used first. The others stay in the frame.
#pragma once

#include <map>

#include "emit_assembler.h"
#include "scalar_program.h"

namespace scalar {

// Those that a call keeps come last. rbx holds the frame, and rax, rcx, rdx, xmm14 and xmm15 are scratch.
constexpr int kGeneral[] = {emit::rsi, emit::rdi, emit::r8,  emit::r9,  emit::r10, emit::r11,
                            emit::rbp, emit::r12, emit::r13, emit::r14, emit::r15};
constexpr int kGeneralCount = 11, kFirstKept = 6, kFloatCount = 14;

class Registers {
public:
    struct Variable {
        // Instruction k reads at time 2k and writes at time 2k + 1.
        int64_t first = INT64_MAX, last = -1;
        double uses = 0;  // weighted by how often they are likely to run
        int number = emit::kNone;
        bool is_immediate = false;  // an integer constant that fits in an instruction
        bool survives_calls = false;
        int32_t immediate = 0;
    };

    explicit Registers(const Program& program) : program_(program), variables_(program.variables) {
        const std::vector<double> weights = frequencies();
        calls_before_.assign(program.count + 1, 0);
        for (int64_t at = 0; at < program.count; ++at) {
            const Instruction& step = program.instructions[at];
            for (const int64_t read : {step.a, step.b, step.c, step.d}) mention(read, 2 * at, weights[at]);
            mention(step.out, 2 * at + 1, weights[at]);
            const bool calls = step.op == kCall || step.op == kFunction || step.op == kUfunc;
            calls_before_[at + 1] = calls_before_[at] + calls * weights[at];
            if (step.op == kConstant && !is_float(program.types[step.out]) && step.number == int32_t(step.number)) {
                variables_[step.out].is_immediate = true, variables_[step.out].immediate = step.number;
            }
            if (step.op == kJump && step.detail <= at) keep_through_loop(2 * step.detail, 2 * at + 1);
        }
        assign();
    }

    const Variable& operator[](int64_t variable) const { return variables_[variable]; }

    // Calls `visit` with each variable whose register the call at this instruction would overwrite.
    template <class Visit>
    void for_each_exposed(int64_t at, const Visit& visit) const {
        for (const Occupants& occupants : occupants_) {
            const auto found = occupants.lower_bound(2 * at + 2);
            if (found == occupants.end()) continue;
            const Variable& variable = variables_[found->second];
            if (variable.first <= 2 * at && !variable.survives_calls) visit(found->second);
        }
    }

private:
    using Occupants = std::map<int64_t, int64_t>;  // the variables of one register, by their last time

    std::vector<double> frequencies() const {
        std::vector<double> weights(program_.count, 1);
        for (int64_t at = 0; at < program_.count; ++at) {
            const Instruction& step = program_.instructions[at];
            if (step.op == kSkip) std::fill(weights.begin() + at + 1, weights.begin() + step.detail, 0);
            if (step.op != kJump) continue;
            for (int64_t repeated = step.detail; repeated <= at; ++repeated) weights[repeated] *= 8;
        }
        return weights;
    }

    void mention(int64_t number, int64_t time, double weight) {
        if (number == kAbsent) return;
        Variable& variable = variables_[number];
        variable.first = std::min(variable.first, time), variable.last = time, variable.uses += weight;
    }

    // What enters a loop is needed again by its next iteration.
    void keep_through_loop(int64_t start, int64_t end) {
        for (Variable& variable : variables_) {
            if (variable.first < start && variable.last >= start) variable.last = end;
        }
    }

    void assign() {
        std::vector<int64_t> order;
        for (int64_t number = 0; number < program_.variables; ++number) {
            if (variables_[number].last >= 0 && !variables_[number].is_immediate) order.push_back(number);
        }
        const auto merit = [&](int64_t number) {
            const Variable& variable = variables_[number];
            return variable.uses / std::sqrt(variable.last - variable.first + 1.0);
        };
        std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return merit(a) > merit(b); });
        for (const int64_t number : order) {
            Variable& variable = variables_[number];
            const double calls = calls_before_[variable.last / 2] - calls_before_[(variable.first + 1) / 2];
            const bool is_worth_saving = variable.uses > 2 * calls;
            if (is_float(program_.types[number])) {
                for (int each = 0; each < kFloatCount && is_worth_saving; ++each) {
                    if (take(number, kGeneralCount + each, each)) break;
                }
                continue;
            }
            for (int tried = 0; tried < kGeneralCount; ++tried) {
                const int each = calls > 0 ? kGeneralCount - 1 - tried : tried;
                variable.survives_calls = each >= kFirstKept;
                if ((variable.survives_calls || is_worth_saving) && take(number, each, kGeneral[each])) break;
            }
        }
    }

    bool take(int64_t number, int place, int register_number) {
        Variable& variable = variables_[number];
        const auto next = occupants_[place].lower_bound(variable.first);
        if (next != occupants_[place].end() && variables_[next->second].first <= variable.last) return false;
        occupants_[place][variable.last] = number;
        variable.number = register_number;
        return true;
    }

    const Program& program_;
    std::vector<Variable> variables_;
    std::vector<double> calls_before_;
    Occupants occupants_[kGeneralCount + kFloatCount];
};

}  // namespace scalar
