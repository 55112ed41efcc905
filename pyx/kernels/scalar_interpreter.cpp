// Runs a scalar program, by its machine code if it has any. See Note [Scalar programs] in scalar_program.h.
#include <cstring>

#include "scalar_program.h"

namespace scalar {
namespace {

template <class T>
T from_bits(int64_t bits) {
    T value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
}

template <class T>
int64_t to_bits(T value) {
    int64_t bits = 0;
    std::memcpy(&bits, &value, sizeof value);
    return bits;
}

// Calls `function` with the numbers that two variables of one type hold, and gives the bits of its result.
template <class Function>
OPRUNTIME_INLINE int64_t on_numbers(Type type, int64_t a, int64_t b, const Function& function) {
    if (type == Type::f4) return to_bits(function(from_bits<float>(a), from_bits<float>(b)));
    if (type == Type::f8) return to_bits(function(from_bits<double>(a), from_bits<double>(b)));
    return to_bits(function(a, b));
}

OPRUNTIME_INLINE int64_t widened(Type type, int64_t bits) {
    const int unused = 64 - 8 * itemsize_of(type);
    const uint64_t high = static_cast<uint64_t>(bits) << unused;
    return is_signed(type) ? static_cast<int64_t>(high) >> unused : high >> unused;
}

template <class Function>
OPRUNTIME_INLINE void for_itemsize(Type type, const Function& function) {
    switch (itemsize_of(type)) {
        case 1: return function(uint8_t{});
        case 2: return function(uint16_t{});
        case 4: return function(uint32_t{});
        default: return function(uint64_t{});
    }
}

OPRUNTIME_INLINE bool holds(int64_t relation, Type type, int64_t a, int64_t b) {
    if (relation == kUnsignedLess) return static_cast<uint64_t>(a) < static_cast<uint64_t>(b);
    return on_numbers(type, a, b, [=](auto x, auto y) {
        return relation == kEqual ? x == y : relation == kNotEqual ? x != y : relation == kLess ? x < y : x <= y;
    });
}

int64_t converted(Type from, Type to, int64_t bits) {
    if (!is_float(from) && !is_float(to)) return widened(to, bits);
    return on_numbers(from, bits, bits, [=](auto x, auto) -> int64_t {
        if (to == Type::f4) return to_bits(static_cast<float>(x));
        if (to == Type::f8) return to_bits(static_cast<double>(x));
        return to == Type::i4 ? static_cast<int32_t>(x) : static_cast<int64_t>(x);
    });
}

int64_t rounded(int64_t how, Type type, int64_t bits) {
    return on_numbers(type, bits, bits, [=](auto x, auto) {
        return how == kDown        ? std::floor(x)
               : how == kUp        ? std::ceil(x)
               : how == kToNearest ? std::rint(x)
                                   : std::trunc(x);
    });
}

int fail(const Instruction& step, Status* status, int64_t index = 0, int64_t size = 0) {
    *status = {step.number, index, size};
    return kFault;
}

int interpret(const Program& program, int64_t* frame, Status* status) {
    int64_t* const words = frame + program.variables;
    const Type* const types = program.types;
    for (int64_t next = 0; next < program.count;) {
        const Instruction& step = program.instructions[next++];
        const int64_t a = step.a == kAbsent ? 0 : frame[step.a], b = step.b == kAbsent ? 0 : frame[step.b];
        const auto compute = [&](const auto& function) { frame[step.out] = on_numbers(types[step.a], a, b, function); };
        switch (step.op) {
            case kConstant: frame[step.out] = step.number; break;
            case kMove: frame[step.out] = a; break;
            case kWord: frame[step.out] = words[step.number]; break;
            case kSetWord: words[step.number] = a; break;
            case kLoad:
                for_itemsize(types[step.out], [&](auto item) {
                    std::memcpy(&item, pointer<char>(a + step.number + b * int64_t{sizeof item}), sizeof item);
                    frame[step.out] = widened(types[step.out], item);
                });
                break;
            case kStore:
                for_itemsize(types[step.c], [&](auto item) {
                    std::memcpy(pointer<char>(a + step.number + b * int64_t{sizeof item}), frame + step.c, sizeof item);
                });
                break;
            case kAdd:
                if (step.number && __builtin_add_overflow(a, b, frame + step.out)) return fail(step, status);
                compute([](auto x, auto y) { return x + y; });
                break;
            case kSubtract: compute([](auto x, auto y) { return x - y; }); break;
            case kMultiply:
                if (step.number && __builtin_mul_overflow(a, b, frame + step.out)) return fail(step, status);
                compute([](auto x, auto y) { return x * y; });
                break;
            case kDivide: compute([](auto x, auto y) { return x / y; }); break;
            case kAnd: frame[step.out] = a & b; break;
            case kOr: frame[step.out] = a | b; break;
            case kXor: frame[step.out] = a ^ b; break;
            case kShiftLeft: frame[step.out] = static_cast<uint64_t>(a) << step.number; break;
            case kShiftRight: frame[step.out] = a >> step.number; break;
            case kSqrt: compute([](auto x, auto) { return std::sqrt(x); }); break;
            case kRound: frame[step.out] = rounded(step.number, types[step.a], a); break;
            case kConvert: frame[step.out] = converted(types[step.a], types[step.out], a); break;
            case kSelect: frame[step.out] = frame[holds(step.number, types[step.a], a, b) ? step.c : step.d]; break;
            case kFunction:
                compute([&](auto x, auto y) {
                    using T = decltype(x);
                    if (step.b == kAbsent) return reinterpret_cast<T (*)(T)>(step.number)(x);
                    return reinterpret_cast<T (*)(T, T)>(step.number)(x, y);
                });
                break;
            case kUfunc:
                frame[step.out] = apply_ufunc(a, b, step.number, step.detail, ufunc_arguments(step, types));
                frame[step.out] = widened(types[step.out], frame[step.out]);
                break;
            case kJump:
            case kSkip:
                if (step.a == kAbsent || holds(step.number, types[step.a], a, b)) next = step.detail;
                break;
            case kCall:
                if (const int outcome = reinterpret_cast<Kernel>(step.number)(words + step.detail, status))
                    return outcome;
                break;
            case kSpread:
            case kLeaveVectors: break;
            case kFail: return fail(step, status, a, b);
        }
    }
    return kDone;
}

}  // namespace

int64_t apply_ufunc(int64_t a, int64_t b, int64_t loop, int64_t extra, int64_t arguments) {
    using InnerLoop = void (*)(char** data, const intptr_t* count, const intptr_t* strides, void* extra);
    // NumPy's vector code steps aside for operands that lie close together.
    int64_t values[3][16];
    values[0][0] = a, values[1][0] = b;
    char* data[] = {reinterpret_cast<char*>(values[0]), reinterpret_cast<char*>(values[1]),
                    reinterpret_cast<char*>(values[2])};
    const intptr_t count = 1, itemsize = arguments % 256, strides[] = {itemsize, itemsize, itemsize};
    values[2][0] = 0;
    reinterpret_cast<InnerLoop>(loop)(data, &count, strides, pointer<void>(extra));
    return values[arguments / 256][0];
}

// Words: the program, its machine code or 0, the frame, a count, and that many words for the program.
OPRUNTIME_KERNEL(run_scalar_program) {
    const Program& program = *pointer<const Program>(words[0]);
    int64_t* const frame = pointer<int64_t>(words[2]);
    std::memcpy(frame + program.variables, words + 4, words[3] * sizeof(int64_t));
    return words[1] ? reinterpret_cast<MachineCode>(words[1])(frame, status) : interpret(program, frame, status);
}

}  // namespace scalar
