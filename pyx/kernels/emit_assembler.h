// Encodes the few x86-64 instructions that emitted chains use: with EVEX for AVX-512, and with VEX for AVX2.
#pragma once

#include <initializer_list>
#include <vector>

#include "simd.h"

namespace emit {

constexpr bool kAvx512 = simd::kVectorBytes == 64;

enum General { rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15, kCodeStart };
constexpr int kNone = -1;

// A register of any kind, or else memory at base + index * scale + offset.
struct Operand {
    int number = kNone;
    int base = kNone, index = kNone, scale = 1;
    int64_t offset = 0;
    bool broadcast = false;  // one element stands for every lane, which only AVX-512 can do

    Operand(int number = kNone) : number(number) {}
    bool is_register() const { return number != kNone; }
    bool is_memory() const { return base != kNone; }
};

inline Operand memory(int base, int64_t offset, int index = kNone, int scale = 1) {
    Operand operand;
    operand.base = base, operand.offset = offset, operand.index = index, operand.scale = scale;
    return operand;
}

enum Prefix : uint8_t { kNoPrefix, k66, kF3, kF2 };
enum Map : uint8_t { k0F = 1, k0F38, k0F3A };

// A vector instruction, in the notation of Intel's manual.
struct Opcode {
    Prefix prefix;
    Map map;
    uint8_t byte;
    bool evex_w = false, vex_w = false;
};

// The vector instructions for floats of one size.
struct Opcodes {
    int itemsize;

    int lanes() const { return simd::kVectorBytes / itemsize; }
    bool is_double() const { return itemsize == 8; }
    Opcode on_floats(uint8_t byte) const { return {is_double() ? k66 : kNoPrefix, k0F, byte, is_double()}; }
    Opcode by_size(Map map, uint8_t single, uint8_t twice) const {
        return {k66, map, is_double() ? twice : single, is_double()};
    }

    Opcode load() const { return on_floats(0x10); }
    Opcode store() const { return on_floats(0x11); }
    Opcode copy() const { return on_floats(0x28); }
    Opcode sqrt() const { return on_floats(0x51); }
    Opcode bitwise_and() const { return on_floats(0x54); }
    Opcode bitwise_or() const { return on_floats(0x56); }
    Opcode bitwise_xor() const { return on_floats(0x57); }
    Opcode add() const { return on_floats(0x58); }
    Opcode multiply() const { return on_floats(0x59); }
    Opcode subtract() const { return on_floats(0x5C); }
    Opcode smaller() const { return on_floats(0x5D); }
    Opcode divide() const { return on_floats(0x5E); }
    Opcode larger() const { return on_floats(0x5F); }
    Opcode compare() const { return on_floats(0xC2); }
    Opcode add_integers() const { return by_size(k0F, 0xFE, 0xD4); }
    Opcode subtract_integers() const { return by_size(k0F, 0xFA, 0xFB); }
    Opcode greater_integers() const { return by_size(is_double() ? k0F38 : k0F, 0x66, 0x37); }
    Opcode shift() const { return by_size(k0F, 0x72, 0x73); }
    Opcode broadcast() const { return by_size(k0F38, 0x18, 0x19); }
    Opcode widen_bytes() const { return by_size(k0F38, 0x31, 0x32); }
    // The digits name the operands in a * b + c. The first operand is overwritten, and the third may be memory.
    Opcode multiply_add_132() const { return {k66, k0F38, 0x98, is_double(), is_double()}; }
    Opcode multiply_add_213() const { return {k66, k0F38, 0xA8, is_double(), is_double()}; }
    Opcode multiply_add_231() const { return {k66, k0F38, 0xB8, is_double(), is_double()}; }
    Opcode blend() const { return kAvx512 ? by_size(k0F38, 0x65, 0x65) : by_size(k0F3A, 0x4A, 0x4B); }

    // AVX-512 alone
    Opcode mask_to_lanes() const { return {kF3, k0F38, 0x38, is_double()}; }
    Opcode signs_to_mask() const { return {kF3, k0F38, 0x39, is_double()}; }
    Opcode store_low_bytes() const { return {kF3, k0F38, uint8_t(is_double() ? 0x32 : 0x31)}; }
    Opcode set_mask() const { return {kNoPrefix, k0F, 0x92}; }

    // AVX2 alone
    Opcode load_masked() const { return by_size(k0F38, 0x2C, 0x2D); }
    Opcode permute_quadwords() const { return {k66, k0F3A, 0x00, true, true}; }
    Opcode pack_doublewords() const { return {k66, k0F, 0x6B}; }
    Opcode pack_words() const { return {k66, k0F, 0x63}; }
    Opcode store_packed_bytes() const { return by_size(k0F, 0xD6, 0x7E); }
};

// What only some vector instructions have.
struct Extras {
    int immediate = kNone;
    int mask = 0;  // a mask register
    bool zeroes = false;
    int bytes = simd::kVectorBytes;  // of the memory operand
};

class Assembler {
public:
    enum Arithmetic { kAdd = 0, kSubtractBorrow = 3, kAnd = 4, kSubtract = 5, kCompare = 7 };
    enum Condition { kEqual = 0x4, kLess = 0xC, kGreaterOrEqual = 0xD, kGreater = 0xF, kAlways = 0x10 };

    std::vector<uint8_t> code;

    int64_t here() const { return code.size(); }

    __attribute__((noinline)) void put(uint64_t value, int bytes = 1) {
        for (int index = 0; index < bytes; ++index) code.push_back(value >> 8 * index);
    }

    void align(int bytes) {
        while (here() % bytes != 0) put(0x90);
    }

    // `first` is the destination, except in a store. `second` is 0 where the instruction has none.
    __attribute__((noinline)) void vector(Opcode opcode, int first, int second, Operand last, Extras extras = {}) {
        if (!kAvx512) return vex(opcode, first, second, last, extras.immediate, true);
        const int high = last.is_register() ? last.number >> 3 : extension(last);
        put(0x62);
        put((~((first & 8) << 4 | high << 5 | (first & 16)) & 0xF0) | opcode.map);
        put(opcode.evex_w << 7 | (~second & 15) << 3 | 4 | opcode.prefix);
        put(extras.zeroes << 7 | 0x40 | last.broadcast << 4 | (~second & 16) >> 1 | extras.mask);
        put(opcode.byte);
        finish(first, last, extras.immediate, last.broadcast ? (opcode.evex_w ? 8 : 4) : extras.bytes);
    }

    // An instruction on 16 bytes or on mask registers.
    void narrow(Opcode opcode, int first, Operand last) { vex(opcode, first, 0, last, kNone, false); }

    void load(int to, Operand from, int bytes = 8) {
        if (bytes < 4) general({0x0F, uint8_t(bytes == 1 ? 0xB6 : 0xB7)}, to, from);
        else general({0x8B}, to, from, bytes == 8);
    }

    void store(Operand to, int from, int bytes = 8) {
        if (bytes == 2) put(0x66);
        general({uint8_t(bytes == 1 ? 0x88 : 0x89)}, from, to, bytes == 8);
    }

    void address(int to, Operand from) { general({0x8D}, to, from); }
    void apply(Arithmetic how, int to, Operand from) { general({uint8_t(how << 3 | 3)}, to, from); }
    void apply_number(Arithmetic how, Operand to, int32_t number) {  // `to` must not lie in the code
        const bool is_short = number == int8_t(number);
        general({uint8_t(is_short ? 0x83 : 0x81)}, how, to);
        put(number, is_short ? 1 : 4);
    }
    void negate(int number) { general({0xF7}, 3, number); }
    void set_bit(int to, int position) { general({0x0F, 0xAB}, position, to); }
    void prefetch_to_write(Operand line) { general({0x0F, 0x0D}, 1, line, false); }
    void push(int number) { general({0xFF}, 6, number, false); }
    void pop(int number) { general({0x8F}, 0, number, false); }
    void mark_entry() { put(0xFA1E0FF3, 4); }  // endbr64, for systems that check indirect calls
    void leave() { put(0xC3); }

    // Returns what `land` needs to aim a jump whose target is still ahead.
    int64_t jump(Condition condition, int64_t target = 0) {
        if (condition == kAlways) put(0xE9);
        else put(0x800F | condition << 8, 2);
        put(target - (here() + 4), 4);
        return here();
    }

    void land(int64_t jump) {
        const int32_t distance = here() - jump;
        std::memcpy(&code[jump - 4], &distance, 4);
    }

protected:
    // The fourth bits of the index and of the base.
    static int extension(Operand operand) {
        if (operand.is_register()) return operand.number >> 3;
        return (operand.index >= 8) << 1 | (operand.base >> 3 & 1);
    }

    void vex(Opcode opcode, int first, int second, Operand last, int immediate, bool is_full) {
        put(0xC4);
        put((~((first & 8) << 4 | extension(last) << 5) & 0xE0) | opcode.map);
        put(opcode.vex_w << 7 | (~second & 15) << 3 | is_full << 2 | opcode.prefix);
        put(opcode.byte);
        finish(first, last, immediate, 1);
    }

    __attribute__((noinline)) void general(std::initializer_list<uint8_t> opcode, int first, Operand last,
                                           bool is_wide = true) {
        put(0x40 | is_wide << 3 | (first & 8) >> 1 | extension(last));
        for (const uint8_t byte : opcode) put(byte);
        finish(first, last, kNone, 1);
    }

    // The ModRM byte and all that follows it. A one-byte offset counts in steps of `unit`.
    void finish(int first, Operand last, int immediate, int unit) {
        const int field = (first & 7) << 3;
        if (last.is_register()) {
            put(0xC0 | field | (last.number & 7));
        } else if (last.base == kCodeStart) {
            put(field | 5);
            put(last.offset - (here() + 4 + (immediate != kNone)), 4);
        } else {
            const bool is_short = last.offset % unit == 0 && last.offset / unit == int8_t(last.offset / unit);
            const bool has_sib = last.index != kNone || (last.base & 7) == rsp;
            const int index = last.index == kNone ? rsp : last.index & 7;
            put((is_short ? 0x40 : 0x80) | field | (has_sib ? rsp : last.base & 7));
            if (has_sib) put(__builtin_ctz(last.scale) << 6 | index << 3 | (last.base & 7));
            put(is_short ? last.offset / unit : last.offset, is_short ? 1 : 4);
        }
        if (immediate != kNone) put(immediate);
    }
};

}  // namespace emit
