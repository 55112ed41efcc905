// Draws from NumPy's bit generators. See Note [Draws] in primitives/draws.py.
//
// `function` is the running NumPy's own. What that does not export is written out here, and takes the same bits.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "abi.h"

namespace {

// NumPy's `bitgen_t`.
struct BitGenerator {
    void* state;
    uint64_t (*next_uint64)(void*);
    uint32_t (*next_uint32)(void*);
    double (*next_double)(void*);
    uint64_t (*next_raw)(void*);
};

struct Parameter {
    int64_t address, stride;

    template <class T>
    T at(int64_t index) const {
        return pointer<const T>(address)[index * stride];
    }
};

// A word of the state that points to another. Both are given by their places in it.
struct Link {
    int64_t from, to;
};

struct Draw {
    int64_t state;
    BitGenerator bits;  // its `state` is a place in the state
    int64_t link_count;
    Link links[2];
    int64_t function, option, out, count;
    int64_t extra;  // the last output, or a workspace
    Parameter parameters[3];

    template <class Function>
    Function* numpy() const {
        return reinterpret_cast<Function*>(function);
    }
};

// The state may be a copy, so while `sample` runs its links point into it, and not into the generator.
template <class Sample>
int with_bits(const int64_t* words, Sample sample) {
    const Draw& draw = *reinterpret_cast<const Draw*>(words);
    int64_t* state = pointer<int64_t>(draw.state);
    int64_t originals[2];
    for (int64_t at = 0; at < draw.link_count; ++at) {
        const Link link = draw.links[at];
        originals[at] = std::exchange(state[link.from], reinterpret_cast<intptr_t>(state + link.to));
    }
    BitGenerator bits = draw.bits;
    bits.state = state + reinterpret_cast<intptr_t>(bits.state);
    sample(draw, &bits);
    for (int64_t at = 0; at < draw.link_count; ++at) state[draw.links[at].from] = originals[at];
    return kDone;
}

double next_double(BitGenerator* bits) { return bits->next_double(bits->state); }

template <class T>
void fill_integers(const Draw& draw, BitGenerator* bits) {
    const Parameter &lowest = draw.parameters[0], &highest = draw.parameters[1];
    const int64_t run = lowest.stride || highest.stride ? 1 : draw.count;
    const auto fill = draw.numpy<void(BitGenerator*, T offset, T range, intptr_t count, bool masked, T* out)>();
    for (int64_t at = 0; at < draw.count; at += run) {
        const int64_t low = lowest.at<int64_t>(at);
        fill(bits, low, highest.at<int64_t>(at) - low, run, draw.option, pointer<T>(draw.out) + at);
    }
}

// Marsaglia's polar method gives two normals at a time, and a RandomState keeps the second.
struct SpareNormal {
    int is_there;
    double value;

    double next(BitGenerator* bits) {
        if (std::exchange(is_there, 0)) return std::exchange(value, 0.0);
        double x, y, square;
        do {
            x = 2 * next_double(bits) - 1;
            y = 2 * next_double(bits) - 1;
            square = x * x + y * y;
        } while (square >= 1 || square == 0);
        const double factor = std::sqrt(-2 * std::log(square) / square);
        is_there = 1;
        value = factor * x;
        return factor * y;
    }
};

// A RandomState's binomial where few successes or few failures are expected: a search along the distribution.
struct Inversion {
    int64_t trials = -1, bound = 0;
    double chance = 0, of_none = 0;

    int64_t successes(BitGenerator* bits, int64_t n, double p) {
        const double q = 1 - p;
        if (n != trials || p != chance) {
            *this = {n, static_cast<int64_t>(std::min<double>(n, n * p + 10 * std::sqrt(n * p * q + 1))), p,
                     std::exp(n * std::log(q))};
        }
        for (;;) {
            double rest = next_double(bits), mass = of_none;
            for (int64_t found = 0; found <= bound; ++found) {
                if (!(rest > mass)) return found;
                rest -= mass;
                mass = (n - found) * p * mass / ((found + 1) * q);
            }
        }
    }
};

// Fisher and Yates' shuffle from the end, which stops at `first`.
template <class UpTo>
void shuffle(int64_t* items, int64_t count, int64_t first, UpTo up_to) {
    for (int64_t at = count - 1; at >= std::max<int64_t>(first, 1); --at) std::swap(items[at], items[up_to(at)]);
}

auto by_lemires_method(const Draw& draw, BitGenerator* bits) {
    const auto bounded = draw.numpy<uint64_t(BitGenerator*, uint64_t, uint64_t range, uint64_t, bool masked)>();
    return [=](int64_t highest) -> int64_t { return bounded(bits, 0, highest, 0, false); };
}

// Whether NumPy takes these for probabilities.
bool is_distribution(const double* chances, int64_t count, double tolerance) {
    double sum = 0, lost = 0;  // Kahan's summation
    for (int64_t at = 0; at < count; ++at) {
        if (chances[at] < 0) return false;
        const double term = chances[at] - lost, total = sum + term;
        lost = total - sum - term;
        sum = total;
    }
    return std::abs(sum - 1) <= tolerance;
}

}  // namespace

OPRUNTIME_KERNEL(draw_standard) {
    return with_bits(words, [](const Draw& draw, BitGenerator* bits) {
        draw.numpy<void(BitGenerator*, intptr_t, void*)>()(bits, draw.count, pointer<void>(draw.out));
    });
}

OPRUNTIME_KERNEL(draw_scaled) {
    return with_bits(words, [](const Draw& draw, BitGenerator* bits) {
        const auto sample = draw.numpy<double(BitGenerator*, double, double)>();
        const Parameter place = draw.parameters[0], scale = draw.parameters[1];
        double* out = pointer<double>(draw.out);
        for (int64_t at = 0; at < draw.count; ++at) out[at] = sample(bits, place.at<double>(at), scale.at<double>(at));
    });
}

OPRUNTIME_KERNEL(draw_polar_normal) {
    return with_bits(words, [](const Draw& draw, BitGenerator* bits) {
        const Parameter mean = draw.parameters[0], scale = draw.parameters[1];
        double* out = pointer<double>(draw.out);
        std::copy_n(pointer<const char>(draw.parameters[2].address), sizeof(SpareNormal), pointer<char>(draw.extra));
        SpareNormal& spare = *pointer<SpareNormal>(draw.extra);
        for (int64_t at = 0; at < draw.count; ++at) {
            out[at] = mean.at<double>(at) + scale.at<double>(at) * spare.next(bits);
        }
    });
}

OPRUNTIME_KERNEL(draw_exponential_by_inversion) {
    return with_bits(words, [](const Draw& draw, BitGenerator* bits) {
        for (int64_t at = 0; at < draw.count; ++at) {
            pointer<double>(draw.out)[at] = draw.parameters[0].at<double>(at) * -std::log(1 - next_double(bits));
        }
    });
}

OPRUNTIME_KERNEL(draw_poisson) {
    return with_bits(words, [](const Draw& draw, BitGenerator* bits) {
        const auto sample = draw.numpy<int64_t(BitGenerator*, double)>();
        for (int64_t at = 0; at < draw.count; ++at) {
            pointer<int64_t>(draw.out)[at] = sample(bits, draw.parameters[0].at<double>(at));
        }
    });
}

OPRUNTIME_KERNEL(draw_uint8) { return with_bits(words, fill_integers<uint8_t>); }
OPRUNTIME_KERNEL(draw_uint16) { return with_bits(words, fill_integers<uint16_t>); }
OPRUNTIME_KERNEL(draw_uint32) { return with_bits(words, fill_integers<uint32_t>); }
OPRUNTIME_KERNEL(draw_uint64) { return with_bits(words, fill_integers<uint64_t>); }

OPRUNTIME_KERNEL(draw_binomial) {
    return with_bits(words, [](const Draw& draw, BitGenerator* bits) {
        const auto sample = draw.numpy<int64_t(BitGenerator*, double, int64_t, void* cache)>();
        const Parameter trials = draw.parameters[0], chance = draw.parameters[1];
        int64_t cache[64] = {};  // room for NumPy's `binomial_t`, which has 17 words
        for (int64_t at = 0; at < draw.count; ++at) {
            pointer<int64_t>(draw.out)[at] = sample(bits, chance.at<double>(at), trials.at<int64_t>(at), cache);
        }
    });
}

OPRUNTIME_KERNEL(draw_binomial_by_inversion) {
    return with_bits(words, [](const Draw& draw, BitGenerator* bits) {
        Inversion inversion;
        for (int64_t at = 0; at < draw.count; ++at) {
            const int64_t n = draw.parameters[0].at<int64_t>(at);
            const double p = draw.parameters[1].at<double>(at);
            pointer<int64_t>(draw.out)[at] =
                p <= 0.5 ? inversion.successes(bits, n, p) : n - inversion.successes(bits, n, 1 - p);
        }
    });
}

OPRUNTIME_KERNEL(draw_permutation) {
    return with_bits(words, [](const Draw& draw, BitGenerator* bits) {
        const auto up_to = draw.numpy<uint64_t(BitGenerator*, uint64_t)>();
        int64_t* out = pointer<int64_t>(draw.out);
        std::iota(out, out + draw.count, int64_t{0});
        shuffle(out, draw.count, 1, [&](int64_t highest) { return up_to(bits, highest); });
    });
}

// The parameter says how many places at the end hold the sample.
OPRUNTIME_KERNEL(draw_shuffled_tail) {
    return with_bits(words, [](const Draw& draw, BitGenerator* bits) {
        int64_t* out = pointer<int64_t>(draw.out);
        std::iota(out, out + draw.count, int64_t{0});
        shuffle(out, draw.count, draw.count - draw.parameters[0].at<int64_t>(0), by_lemires_method(draw, bits));
    });
}

// Floyd's sample of a population whose size is the parameter. The workspace has four words for each pick.
OPRUNTIME_KERNEL(draw_subset) {
    return with_bits(words, [](const Draw& draw, BitGenerator* bits) {
        const auto up_to = by_lemires_method(draw, bits);
        int64_t *out = pointer<int64_t>(draw.out), *picked = pointer<int64_t>(draw.extra), slots = 1;
        while (slots < 2 * draw.count) slots *= 2;
        std::fill_n(picked, slots, -1);
        const auto insert = [&](int64_t item) {
            int64_t slot = (item * 0x9E3779B97F4A7C15u) >> 32 & (slots - 1);
            while (picked[slot] >= 0 && picked[slot] != item) slot = (slot + 1) & (slots - 1);
            return std::exchange(picked[slot], item) < 0;
        };
        for (int64_t at = 0; at < draw.count; ++at) {
            const int64_t highest = draw.parameters[0].at<int64_t>(0) - draw.count + at;
            if (!insert(out[at] = up_to(highest))) insert(out[at] = highest);
        }
        if (draw.option) shuffle(out, draw.count, 1, up_to);
    });
}

// The parameters are the probabilities, their number, and how far their sum may be from 1. The workspace is as
// long as they are. Where NumPy would refuse them, each pick is out of range.
OPRUNTIME_KERNEL(draw_weighted) {
    return with_bits(words, [](const Draw& draw, BitGenerator* bits) {
        const double* chances = pointer<const double>(draw.parameters[0].address);
        const int64_t length = draw.parameters[1].at<int64_t>(0);
        int64_t* out = pointer<int64_t>(draw.out);
        if (!is_distribution(chances, length, draw.parameters[2].at<double>(0))) {
            return void(std::fill_n(out, draw.count, length));
        }
        double* sums = pointer<double>(draw.extra);
        const double total = *(std::partial_sum(chances, chances + length, sums) - 1);
        const auto is_below = [&](double fraction, double sum) { return fraction < sum / total; };
        for (int64_t at = 0; at < draw.count; ++at) {
            out[at] = std::upper_bound(sums, sums + length, next_double(bits), is_below) - sums;
        }
    });
}
