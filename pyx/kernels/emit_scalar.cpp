// Makes x86-64 machine code of a scalar program. See Note [Scalar programs] in scalar_program.h.
#include "simd.h"

#if defined(OPRUNTIME_AVX2) || defined(OPRUNTIME_AVX512)
#include <cstddef>

#include "emit_scalar_registers.h"

namespace scalar {
namespace {

using namespace emit;

constexpr int kScratch = 15, kMask = 14;  // vector registers
constexpr General kSaved[] = {rbx, rbp, r12, r13, r14, r15};

class Emitter : public Assembler {
public:
    explicit Emitter(const Program& program)
        : program_(program), types_(program.types), registers_(program), starts_(program.count + 1) {
        mark_entry();
        for (const General number : kSaved) push(number);
        push(rsi);  // the status, which also aligns the stack
        load(rbx, rdi);
        emit_range(0, program.count);
        starts_[program.count] = here();
        set(rax, kDone);
        exit_ = here();
        pop(rsi);
        for (int index = std::size(kSaved); index-- > 0;) pop(kSaved[index]);
        leave();
        for (size_t index = 0; index < detours_.size(); ++index) {  // which may add more
            const Detour detour = detours_[index];
            land(detour.jump);
            emit_range(detour.begin, detour.end);
            jumps_.push_back({jump(kAlways), detour.end});
        }
        for (const Overflow overflow : overflows_) land(overflow.jump), fail(overflow.code, kAbsent, kAbsent);
        for (const Link link : jumps_) aim(link.jump, link.target == kAbsent ? exit_ : starts_[link.target]);
    }

private:
    // The low bit negates a condition.
    enum Flags { kOverflow, kBelow = 2, kNotBelow, kZero, kNotZero, kAbove = 7, kSmaller = 12, kNotLarger = 14 };

    struct Link {
        int64_t jump, target;  // an instruction, or kAbsent for the exit
    };
    struct Overflow {
        int64_t jump, code;
    };
    struct Detour {  // what a kSkip skips lies after the rest
        int64_t jump, begin, end;
    };

    void aim(int64_t jump, int64_t target) {
        const int32_t distance = target - jump;
        std::memcpy(&code[jump - 4], &distance, 4);
    }

    void emit_range(int64_t begin, int64_t end) {
        for (int64_t at = begin; at < end;) {
            const Instruction& step = program_.instructions[at];
            starts_[at] = here();
            if (step.op == kSkip) {
                detours_.push_back({jump(Condition(compare(step) ^ 1)), at + 1, step.detail});
                at = step.detail;
            } else {
                emit(step, at++);
            }
        }
    }

    void emit(const Instruction& step, int64_t at) {
        const bool gives_float = step.out != kAbsent && is_float(types_[step.out]);
        const int64_t value = step.op == kStore ? step.c : step.out;
        is_wide_ = value != kAbsent && program_.are_vectors[value];
        switch (step.op) {
            case kConstant: return set(rax, step.number), from_bits(step.out, rax);
            case kMove: return gives_float ? keep(step.out, fetched(step.a, target(step))) : move(step);
            case kWord: return load(target(step), word(step.number)), keep(step.out, target(step));
            case kSetWord: return store(word(step.number), fetched(step.a, rax));
            case kLoad: return load_element(step);
            case kStore: return store_element(step);
            case Op::kAdd: return gives_float ? on_floats(step, 0x58) : on_integers(step, 0, true);
            case Op::kSubtract: return gives_float ? on_floats(step, 0x5C) : on_integers(step, 5, false);
            case kMultiply: return gives_float ? on_floats(step, 0x59) : multiply(step);
            case kDivide: return gives_float ? on_floats(step, 0x5E) : divide(step);
            case Op::kAnd: return gives_float ? on_float_bits(step, 0x54) : on_integers(step, 4, true);
            case kOr: return gives_float ? on_float_bits(step, 0x56) : on_integers(step, 1, true);
            case kXor: return gives_float ? on_float_bits(step, 0x57) : on_integers(step, 6, true);
            case kShiftLeft: return shift(step, 4);
            case kShiftRight: return shift(step, 7);
            case kSqrt: return on_one_float(step, float_opcode(step.a, 0x51), kNone);
            case kRound: return on_one_float(step, {k66, k0F3A, uint8_t(10 + is_double(step.a))}, step.number | 8);
            case kConvert: return convert(step);
            case kSelect: return gives_float ? select_float(step) : select_integer(step);
            case kFunction: return function(step, at);
            case kUfunc: return ufunc(step, at);
            case kCall: return call_kernel(step, at);
            case kFail: return fail(step.number, step.a, step.b);
            case kSpread: return spread(step);
            case kLeaveVectors: return put(0x77F8C5, 3);  // vzeroupper
            case kJump:
            case kSkip: jumps_.push_back({jump(step.a == kAbsent ? kAlways : Condition(compare(step))), step.detail});
        }
    }

    // Where variables lie

    bool is_double(int64_t variable) const { return types_[variable] == Type::f8; }
    Operand home(int64_t variable) const { return memory(rbx, 8 * variable); }
    Operand word(int64_t index) const { return home(program_.variables + index); }

    Operand place(int64_t variable) const {
        return registers_[variable].number == kNone ? home(variable) : Operand(registers_[variable].number);
    }

    // The register in which to compute the result: its own, or else scratch.
    int target(const Instruction& step) const {
        const int number = registers_[step.out].number;
        return number != kNone ? number : is_float(types_[step.out]) ? kScratch : rax;
    }

    Opcode float_opcode(int64_t variable, uint8_t byte) const {
        return {is_wide_ ? (is_double(variable) ? k66 : kNoPrefix) : is_double(variable) ? kF2 : kF3, k0F, byte};
    }

    void floats(Opcode opcode, int to, int first, Operand last, int immediate = kNone) {
        vex(opcode, to, first, last, immediate, is_wide_);
    }

    void set(int to, int64_t number) {
        const bool is_short = number == uint32_t(number);
        put(0x40 | !is_short << 3 | to >> 3);
        put(0xB8 | (to & 7));
        put(number, is_short ? 4 : 8);
    }

    // Copies the variable into a register of its kind.
    void fetch(int64_t variable, int to) {
        const Operand from = place(variable);
        if (from.number == to) return;
        if (registers_[variable].is_immediate) set(to, registers_[variable].immediate);
        else if (!is_float(types_[variable])) load(to, from);
        else floats(from.is_register() ? Opcode{kNoPrefix, k0F, 0x28} : float_opcode(variable, 0x10), to, 0, from);
    }

    // A register that holds the variable: its own, or else `scratch`.
    int fetched(int64_t variable, int scratch) {
        if (place(variable).is_register()) return place(variable).number;
        return fetch(variable, scratch), scratch;
    }

    void keep(int64_t variable, int from) {
        const Operand to = place(variable);
        if (to.number == from) return;
        if (!is_float(types_[variable])) store(to, from);
        else if (to.is_register()) floats({kNoPrefix, k0F, 0x28}, to.number, 0, from);
        else floats(float_opcode(variable, 0x11), from, 0, to);
    }

    void to_bits(int64_t variable, int to) {
        if (!is_float(types_[variable])) return fetch(variable, to);
        floats({k66, k0F, 0x7E, false, is_double(variable)}, fetched(variable, kScratch), 0, to);
    }

    void from_bits(int64_t variable, int from) {
        if (!is_float(types_[variable]) || !place(variable).is_register()) return store(place(variable), from);
        floats({k66, k0F, 0x6E, false, true}, place(variable).number, 0, from);
    }

    void move(const Instruction& step) { keep(step.out, fetched(step.a, target(step))); }

    // Memory

    Operand element(const Instruction& step, int64_t value) {
        const int base = fetched(step.a, rcx);
        if (step.b == kAbsent) return memory(base, step.number);
        return memory(base, step.number, fetched(step.b, rdx), itemsize_of(types_[value]));
    }

    void widen(int to, Operand from, Type type) {
        const int bytes = itemsize_of(type);
        if (!is_signed(type) || bytes == 8) load(to, from, bytes);
        else if (bytes == 4) general({0x63}, to, from);
        else general({0x0F, uint8_t(bytes == 1 ? 0xBE : 0xBF)}, to, from);
    }

    void load_element(const Instruction& step) {
        const Operand from = element(step, step.out);
        if (is_float(types_[step.out])) floats(float_opcode(step.out, 0x10), target(step), 0, from);
        else widen(target(step), from, types_[step.out]);
        keep(step.out, target(step));
    }

    void store_element(const Instruction& step) {
        const Operand to = element(step, step.c);
        if (is_float(types_[step.c])) floats(float_opcode(step.c, 0x11), fetched(step.c, kScratch), 0, to);
        else store(to, fetched(step.c, rax), itemsize_of(types_[step.c]));
    }

    // Arithmetic

    void apply_variable(int how, int to, int64_t variable) {
        if (registers_[variable].is_immediate) apply_number(Arithmetic(how), to, registers_[variable].immediate);
        else apply(Arithmetic(how), to, place(variable));
    }

    // An integer instruction overwrites its first operand, so that is fetched to a register that the other is not in.
    template <class Combine>
    void overwriting(const Instruction& step, bool commutes, const Combine& combine) {
        int64_t a = step.a, b = step.b;
        if (commutes && (place(b).number == target(step) || registers_[a].is_immediate)) std::swap(a, b);
        const int to = a != b && place(b).number == target(step) ? rax : target(step);
        fetch(a, to), combine(to, b), keep(step.out, to);
        if (step.number) overflows_.push_back({jump(Condition(kOverflow)), step.number});
    }

    void on_integers(const Instruction& step, int how, bool commutes) {
        overwriting(step, commutes, [&](int to, int64_t other) { apply_variable(how, to, other); });
    }

    void multiply(const Instruction& step) {
        overwriting(step, true, [&](int to, int64_t other) {
            if (!registers_[other].is_immediate) return general({0x0F, 0xAF}, to, place(other));
            general({0x69}, to, to), put(registers_[other].immediate, 4);
        });
    }

    void divide(const Instruction& step) {
        fetch(step.a, rax);
        put(0x9948, 2);                     // cqo
        general({0xF7}, 7, place(step.b));  // idiv
        keep(step.out, rax);
    }

    void shift(const Instruction& step, int how) {
        fetch(step.a, target(step));
        general({0xC1}, how, target(step)), put(step.number);
        keep(step.out, target(step));
    }

    void on_floats(const Instruction& step, uint8_t byte) {
        floats(float_opcode(step.a, byte), target(step), fetched(step.a, kScratch), place(step.b));
        keep(step.out, target(step));
    }

    void on_float_bits(const Instruction& step, uint8_t byte) {
        const int a = fetched(step.a, kScratch), b = fetched(step.b, kMask);
        floats({kNoPrefix, k0F, byte}, target(step), a, b), keep(step.out, target(step));
    }

    void on_one_float(const Instruction& step, Opcode opcode, int immediate) {
        const int a = fetched(step.a, kScratch);
        floats(opcode, target(step), is_wide_ ? 0 : a, a, immediate), keep(step.out, target(step));
    }

    void spread(const Instruction& step) {
        floats({k66, k0F38, uint8_t(0x18 + is_double(step.a))}, target(step), 0, place(step.a));
        keep(step.out, target(step));
    }

    void convert(const Instruction& step) {
        const Type from = types_[step.a], to = types_[step.out];
        if (is_float(from) && is_float(to)) return on_one_float(step, float_opcode(step.a, 0x5A), kNone);
        Opcode opcode = is_float(to) ? float_opcode(step.out, 0x2A) : float_opcode(step.a, 0x2C);
        opcode.vex_w = to != Type::i4;
        if (is_float(to)) {
            floats({kNoPrefix, k0F, 0x57}, kMask, kMask, kMask);  // or it would wait for the register's last use
            floats(opcode, target(step), kMask, place(step.a));
        } else if (is_float(from)) {
            floats(opcode, target(step), 0, place(step.a));
            if (to == Type::i4) widen(target(step), target(step), to);
        } else {
            widen(target(step), place(step.a), to);
        }
        keep(step.out, target(step));
    }

    // Comparisons

    void compare_floats_to_mask(const Instruction& step) {
        constexpr int kPredicates[] = {0, 4, 1, 2};
        floats(float_opcode(step.a, 0xC2), kMask, fetched(step.a, kMask), place(step.b), kPredicates[step.number]);
    }

    // Sets the flags, and gives the condition that stands for the step's relation. It may overwrite rdx and kMask.
    int compare(const Instruction& step) {
        if (!is_float(types_[step.a])) {
            constexpr Flags kConditions[] = {kZero, kNotZero, kSmaller, kNotLarger, kBelow};
            apply_variable(kCompare, fetched(step.a, rdx), step.b);
            return kConditions[step.number];
        }
        if (step.number == scalar::kLess || step.number == kLessOrEqual) {  // a NaN counts as below
            floats({is_double(step.a) ? k66 : kNoPrefix, k0F, 0x2E}, fetched(step.b, kMask), 0, place(step.a));
            return step.number == scalar::kLess ? kAbove : kNotBelow;
        }
        compare_floats_to_mask(step);
        floats({k66, k0F, 0x7E}, kMask, 0, rdx);
        general({0x85}, rdx, rdx);  // test
        return kNotZero;
    }

    void move_if(int condition, int to, Operand from) { general({0x0F, uint8_t(0x40 | condition)}, to, from); }

    void select_integer(const Instruction& step) {
        const int condition = compare(step), to = target(step);
        if (place(step.c).number == to) {
            move_if(condition ^ 1, to, place(step.d));
        } else {
            fetch(step.d, to);
            move_if(condition, to, place(step.c));
        }
        keep(step.out, to);
    }

    void select_float(const Instruction& step) {
        if (is_float(types_[step.a])) {
            compare_floats_to_mask(step);
            if (!is_double(step.a) && is_double(step.out)) floats({kF3, k0F, 0x12}, kMask, 0, kMask);  // vmovsldup
        } else {
            const int condition = compare(step);
            set(rax, 0), set(rcx, -1), move_if(condition, rax, rcx);
            floats({k66, k0F, 0x6E, false, true}, kMask, 0, rax);
        }
        // It may read 16 bytes of the frame, which has words after the last variable.
        const Opcode blend{k66, k0F3A, uint8_t(0x4A + is_double(step.out))};
        floats(blend, target(step), fetched(step.d, kScratch), place(step.c), kMask << 4);
        keep(step.out, target(step));
    }

    // Calls

    void save_registers(int64_t at) {
        registers_.for_each_exposed(at, [&](int64_t variable) {
            const int number = place(variable).number;
            if (is_float(types_[variable])) floats(float_opcode(variable, 0x11), number, 0, home(variable));
            else store(home(variable), number);
        });
    }

    void call(int64_t function) { set(rax, function), general({0xFF}, 2, rax, false); }

    void restore_registers(int64_t at) {
        registers_.for_each_exposed(at, [&](int64_t variable) {
            const int number = place(variable).number;
            if (is_float(types_[variable])) floats(float_opcode(variable, 0x10), number, 0, home(variable));
            else load(number, home(variable));
        });
    }

    void function(const Instruction& step, int64_t at) {
        save_registers(at);
        if (step.b != kAbsent) fetch(step.b, kScratch);
        fetch(step.a, 0);
        if (step.b != kAbsent) floats({kNoPrefix, k0F, 0x28}, 1, 0, kScratch);
        call(step.number);
        floats({kNoPrefix, k0F, 0x28}, kScratch, 0, 0);
        restore_registers(at), keep(step.out, kScratch);
    }

    void ufunc(const Instruction& step, int64_t at) {
        save_registers(at);
        to_bits(step.a, rax);
        if (step.b != kAbsent) to_bits(step.b, rsi);
        load(rdi, rax), set(rdx, step.number), set(rcx, step.detail), set(r8, ufunc_arguments(step, types_));
        call(reinterpret_cast<intptr_t>(&apply_ufunc)), restore_registers(at);
        if (!is_float(types_[step.out])) widen(rax, rax, types_[step.out]);
        from_bits(step.out, rax);
    }

    void call_kernel(const Instruction& step, int64_t at) {
        save_registers(at);
        address(rdi, word(step.detail)), load(rsi, memory(rsp, 0));
        call(step.number), restore_registers(at);
        general({0x85}, rax, rax, false);  // test
        jumps_.push_back({jump(Condition(kNotZero)), kAbsent});
    }

    void fail(int64_t fault_code, int64_t index, int64_t size) {
        load(rcx, memory(rsp, 0)), set(rax, 0);
        store(memory(rcx, offsetof(Status, index)), index == kAbsent ? rax : fetched(index, rax));
        store(memory(rcx, offsetof(Status, size)), size == kAbsent ? rax : fetched(size, rax));
        set(rax, fault_code), store(memory(rcx, offsetof(Status, code)), rax);
        set(rax, kFault);
        jumps_.push_back({jump(kAlways), kAbsent});
    }

    const Program& program_;
    const Type* const types_;
    const Registers registers_;
    std::vector<int64_t> starts_;  // of each instruction's code
    std::vector<Link> jumps_;
    std::vector<Detour> detours_;
    std::vector<Overflow> overflows_;
    int64_t exit_ = 0;
    bool is_wide_ = false;  // whether the current instruction is on vectors
};

}  // namespace

// The code lasts until this thread's next call.
OPRUNTIME_EXPORT void scalar_emit(const void* program, int64_t* address_and_size) {
    thread_local std::vector<uint8_t> code;
    code = Emitter(*static_cast<const Program*>(program)).code;
    address_and_size[0] = reinterpret_cast<intptr_t>(code.data()), address_and_size[1] = code.size();
}

}  // namespace scalar
#endif
