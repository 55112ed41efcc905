// A loop of small kernels as one program over scalars, as backends/cpu/scalar encodes it.
//
// Note [Scalar programs]. Launching a kernel takes as long as a hundred additions, so a loop over elements or tiny
// arrays would do little else. Its kernels are spelled out element by element instead, and those too large for that
// are called. The program works on numbered variables. One for an integer or a bool holds it widened to 64 bits. A
// frame has a word for each variable, and then the words of the launch, from which the called kernels take theirs.
// scalar_interpreter.cpp says what each instruction means, and emit_scalar.cpp makes machine code with the same bits.
#pragma once

#include "abi.h"
#include "elements.h"

namespace scalar {

using elements::Type;

// backends/cpu/scalar/builder.py follows these two. Integer arithmetic is on 64 bits, and wraps around.
enum Op : int64_t {
    kConstant,    // out = the bits in `number`
    kMove,        // out = a
    kWord,        // out = the word at `number`
    kSetWord,     // the word at `number` = a
    kLoad,        // out = element b, or 0 without one, from `number` bytes past the address a
    kStore,       // that element = c
    kAdd,         // out = a + b. If `number` is not 0, integers that overflow end the program with that fault code
    kSubtract,    //
    kMultiply,    // `number` is as for kAdd
    kDivide,      // for integers it truncates, and b is neither 0 nor -1
    kAnd,         // of floats too
    kOr,          //
    kXor,         //
    kShiftLeft,   // by `number` bits
    kShiftRight,  // it keeps the sign
    kSqrt,        //
    kRound,       // `number` is a Rounding
    kConvert,     // out = a, cast as in C. A float becomes no integer but int32 or int64
    kSelect,      // out = c if the Relation in `number` holds of a and b, else d
    kFunction,    // out = the C function `number` of the float a, and of any b
    kUfunc,       // out = what NumPy's inner loop `number` makes of a, and of any b. `detail` is its extra argument
    kJump,        // on to instruction `detail`, if the Relation in `number` holds of a and b, or if there are none
    kSkip,        // a kJump forwards that is nearly always taken
    kCall,        // the kernel `number`, on the words from `detail` on. Any outcome but kDone ends the program
    kFail,        // it ends with the fault code `number`, the index a and the size b
    // Only machine code has vectors, of 32 bytes. Loads, stores, kSelect and the floats' arithmetic take them too.
    kSpread,        // out = the float a in every lane
    kLeaveVectors,  // none is used from here on
};

// Floats have the first four alone.
enum Relation : int64_t { kEqual, kNotEqual, kLess, kLessOrEqual, kUnsignedLess };
enum Rounding : int64_t { kToNearest, kDown, kUp, kTowardsZero };

constexpr int64_t kAbsent = -1;

struct Instruction {
    Op op;
    int64_t out, a, b, c, d;  // variables
    int64_t number, detail;
};

struct Program {
    const Instruction* instructions;
    int64_t count;
    const Type* types;  // of each variable
    int64_t variables;
    const int64_t* are_vectors;
};

using MachineCode = int (*)(int64_t* frame, Status* status);

inline bool is_float(Type type) { return type == Type::f4 || type == Type::f8; }
inline bool is_signed(Type type) { return type >= Type::i1 && type <= Type::i8; }

inline int itemsize_of(Type type) {
    constexpr int kSizes[] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8};
    return kSizes[static_cast<int>(type)];
}

// The bits of the result, in the low bytes. `arguments` is their number times 256, plus their item size.
int64_t apply_ufunc(int64_t a, int64_t b, int64_t loop, int64_t extra, int64_t arguments);

inline int64_t ufunc_arguments(const Instruction& step, const Type* types) {
    return (step.b == kAbsent ? 256 : 512) + itemsize_of(types[step.a]);
}

}  // namespace scalar
