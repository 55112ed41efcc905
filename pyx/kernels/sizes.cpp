// Launches a kernel with words that depend on late sizes. See Note [Sizes on the device] in kernels/device_sizes.py.
#include <algorithm>
#include <cstring>

#include "abi.h"

namespace {

using Wide = __int128;  // Python's ints do not overflow, and a slice's bound may be any of them until it is clamped

// backends/cpu/sizes.py follows this.
enum class Operator : int64_t {
    kNumber, kLoad, kAdd, kMultiply, kFloorDivide, kRemainder, kMinimum, kMaximum, kFromEnd,
    kEqual, kNotEqual, kLess, kLessEqual, kGreater, kGreaterEqual,
};

// `a` and `b` are the positions of earlier terms. But `a` is the number itself, or the address to load.
struct Term {
    Operator op;
    int64_t a, b;
};

// Adds a multiple of a term to a word.
struct Patch {
    int64_t word, term, factor;
};

// The terms, the patches and the kernel's words follow it.
struct Header {
    Kernel kernel;
    int64_t scratch;  // room for a Wide for each term, and then for the words
    int64_t term_count, patch_count, word_count;
    int64_t work;  // the term that is 0 if there is nothing to launch
    int64_t fault_code;
};

bool fits_word(Wide value) { return value == static_cast<int64_t>(value); }

int64_t floor_remainder(int64_t a, int64_t b) {
    const int64_t rest = b == -1 ? 0 : a % b;
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

// False if the result does not exist, or might not fit.
bool evaluate(const Term& term, const Wide* values, Wide& result) {
    if (term.op == Operator::kNumber) return result = term.a, true;
    if (term.op == Operator::kLoad) return result = *pointer<const int64_t>(term.a), true;
    const Wide a = values[term.a], b = values[term.b];
    switch (term.op) {
        case Operator::kAdd: return !__builtin_add_overflow(a, b, &result);
        case Operator::kMultiply: return result = a * b, fits_word(a) && fits_word(b);
        case Operator::kFloorDivide:
        case Operator::kRemainder:
            if (b == 0 || !fits_word(a) || !fits_word(b)) return false;
            result = floor_remainder(a, b);
            if (term.op == Operator::kFloorDivide) result = (a - result) / b;
            return true;
        case Operator::kMinimum: return result = std::min(a, b), true;
        case Operator::kMaximum: return result = std::max(a, b), true;
        case Operator::kFromEnd: return result = a < 0 ? a + b : a, true;
        case Operator::kEqual: return result = a == b, true;
        case Operator::kNotEqual: return result = a != b, true;
        case Operator::kLess: return result = a < b, true;
        case Operator::kLessEqual: return result = a <= b, true;
        case Operator::kGreater: return result = a > b, true;
        default: return result = a >= b, true;
    }
}

}  // namespace

OPRUNTIME_KERNEL(with_late_sizes) {
    const Header& header = *reinterpret_cast<const Header*>(words);
    const Term* terms = reinterpret_cast<const Term*>(&header + 1);
    const Patch* patches = reinterpret_cast<const Patch*>(terms + header.term_count);
    Wide* values = pointer<Wide>(header.scratch);
    const auto fault = [&] { return *status = {header.fault_code, 0, 0}, kFault; };
    for (int64_t index = 0; index < header.term_count; ++index) {
        if (!evaluate(terms[index], values, values[index])) return fault();
    }
    if (values[header.work] == 0) return kDone;
    int64_t* patched = reinterpret_cast<int64_t*>(values + header.term_count);
    std::memcpy(patched, patches + header.patch_count, header.word_count * sizeof(int64_t));
    for (const Patch* patch = patches; patch != patches + header.patch_count; ++patch) {
        if (!fits_word(values[patch->term])) return fault();
        patched[patch->word] += static_cast<int64_t>(values[patch->term]) * patch->factor;
    }
    return header.kernel(patched, status);
}
