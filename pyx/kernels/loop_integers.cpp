// Routines on integers that NumPy has no loop for, or none that is fast or is safe without the GIL.
#include <algorithm>

#include "loop.h"
#include "vector_bytes.h"

namespace loop {
namespace {

using Words = simd::Vec<uint64_t>;
constexpr int64_t kLanes = simd::kLanes<uint64_t>;

template <class T>
OPRUNTIME_INLINE T& item(char* data, int64_t stride, int64_t index) {
    return *reinterpret_cast<T*>(data + index * stride);
}

// The full products of the lanes' low halves.
OPRUNTIME_INLINE Words multiply_low_halves(Words a, Words b) {
#if defined(OPRUNTIME_AVX512)
    return Words(_mm512_maskz_mul_epu32(-1, __m512i(a), __m512i(b)));
#elif defined(OPRUNTIME_AVX2)
    return Words(_mm256_mul_epu32(__m256i(a), __m256i(b)));
#elif defined(__x86_64__) && OPRUNTIME_VECTOR_BYTES == 16
    return Words(_mm_mul_epu32(__m128i(a), __m128i(b)));
#else
    return (a & UINT32_MAX) * (b & UINT32_MAX);
#endif
}

// Philox2x32-10, in place, on several vectors so that their multiplications overlap.
// Each 32-bit word lies in a lane's low half, with anything above it.
template <int Vectors>
OPRUNTIME_INLINE void philox(Words key, Words (&low)[Vectors]) {
    const Words multiplier = simd::splat<uint64_t>(0xD256D193);
    key ^= key >> 32;
    Words high[Vectors];
#pragma GCC unroll 8
    for (int index = 0; index < Vectors; ++index) high[index] = low[index] >> 32;
#pragma GCC unroll 10
    for (int round = 0; round < 10; ++round, key += 0x9E3779B9) {
#pragma GCC unroll 8
        for (int index = 0; index < Vectors; ++index) {
            const Words product = multiply_low_halves(low[index], multiplier);
            low[index] = (product >> 32) ^ (key ^ high[index]);
            high[index] = product;
        }
    }
#pragma GCC unroll 8
    for (int index = 0; index < Vectors; ++index) low[index] = high[index] << 32 | (low[index] & UINT32_MAX);
}

// NumPy vectorises these only if neither argument is a scalar.
template <class T, bool Largest>
void extreme(const Step& step, const Frame& frame, Extent extent) {
    for_each_run<3>(step, frame, extent, [](auto data, auto strides, int64_t count) {
        const auto pick = [](auto a, auto b) { return (Largest ? a > b : a < b) ? a : b; };
        const auto fits = [&](int index) { return strides[index] == 0 || strides[index] == sizeof(T); };
        const auto vector_at = [&](int index, int64_t at) {
            const T& first = item<T>(data[index], strides[index], at);
            return strides[index] == 0 ? simd::splat(first) : simd::load(&first);
        };
        int64_t at = 0;
        for (; fits(0) && fits(1) && strides[2] == sizeof(T) && at + simd::kLanes<T> <= count; at += simd::kLanes<T>) {
            simd::store(&item<T>(data[2], sizeof(T), at), pick(vector_at(0, at), vector_at(1, at)));
        }
        for (; at < count; ++at) {
            item<T>(data[2], strides[2], at) = pick(item<T>(data[0], strides[0], at), item<T>(data[1], strides[1], at));
        }
    });
}

// Wraps as many whole vectors of indices as hold no bad one, and returns how far it got.
int64_t wrap_vectors(const int64_t* indices, int64_t size, int64_t* wrapped, int64_t count) {
    int64_t at = 0;
    for (; at + 4 * kLanes <= count; at += 4 * kLanes) {
        simd::Vec<int64_t> block[4], is_bad{};
        OPRUNTIME_UNROLL for (int vector = 0; vector < 4; ++vector) {
            const simd::Vec<int64_t> index = simd::load(indices + at + vector * kLanes);
            block[vector] = index + ((index < 0) & size);
            is_bad |= block[vector] | (size - 1 - block[vector]);
        }
        if (simd::fold(is_bad, [](auto a, auto b) { return a | b; }) < 0) break;
        OPRUNTIME_UNROLL for (int vector = 0; vector < 4; ++vector)
            simd::store(wrapped + at + vector * kLanes, block[vector]);
    }
    return at;
}

// A byte for each lane is a counter that cannot overflow within a block.
int64_t count_true(const uint8_t* bytes, int64_t count) {
    constexpr int64_t lanes = simd::kLanes<uint8_t>, kLongestBlock = 255 * lanes;
    int64_t total = 0;
    while (count >= lanes) {
        const int64_t block = std::min(count / lanes * lanes, kLongestBlock);
        simd::Vec<uint8_t> counters{};
        for (int64_t at = 0; at < block; at += lanes) counters -= simd::Vec<uint8_t>(simd::load(bytes + at) != 0);
        const Words pairs = (Words(counters) & 0x00ff00ff00ff00ff) + (Words(counters) >> 8 & 0x00ff00ff00ff00ff);
        const Words fours = pairs + (pairs >> 16);
        total += simd::sum((fours + (fours >> 32)) & 0xffff);
        bytes += block, count -= block;
    }
    for (; count > 0; --count) total += *bytes++ != 0;
    return total;
}

}  // namespace

// Adds bools to int64 totals.
OPRUNTIME_ROUTINE(fold_count) {
    for_each_run<2>(step, frame, extent, [](auto data, auto strides, int64_t count) {
        const auto* bools = reinterpret_cast<const uint8_t*>(data[0]);
        if (strides[0] == 1 && strides[1] == 0) return void(item<int64_t>(data[1], 0, 0) += count_true(bools, count));
        int64_t at = 0;
        for (; strides[0] == 1 && strides[1] == 8 && at + kLanes <= count; at += kLanes) {
            const auto wide = simd::widen_bytes<int64_t>(simd::load_low<kLanes>(&item<int8_t>(data[0], 1, at)));
            int64_t* totals = &item<int64_t>(data[1], 8, at);
            simd::store(totals, simd::load(totals) - simd::Vec<int64_t>(wide != 0));
        }
        for (; at < count; ++at) item<int64_t>(data[1], strides[1], at) += bools[at * strides[0]] != 0;
    });
}

OPRUNTIME_ROUTINE(maximum_int32) { extreme<int32_t, true>(step, frame, extent); }
OPRUNTIME_ROUTINE(maximum_int64) { extreme<int64_t, true>(step, frame, extent); }
OPRUNTIME_ROUTINE(minimum_int32) { extreme<int32_t, false>(step, frame, extent); }
OPRUNTIME_ROUTINE(minimum_int64) { extreme<int64_t, false>(step, frame, extent); }

OPRUNTIME_ROUTINE(random_bits) {
    for_each_run<3>(step, frame, extent, [](auto data, auto strides, int64_t count) {
        int64_t at = 0;
        if (strides[0] == 0 && strides[1] == 8 && strides[2] == 8) {
            const Words key = simd::splat(item<uint64_t>(data[0], 0, 0));
            for (Words block[4]; at + 4 * kLanes <= count; at += 4 * kLanes) {
#pragma GCC unroll 4
                for (int index = 0; index < 4; ++index) {
                    block[index] = simd::load(&item<uint64_t>(data[1], 8, at + index * kLanes));
                }
                philox(key, block);
#pragma GCC unroll 4
                for (int index = 0; index < 4; ++index) {
                    simd::store(&item<uint64_t>(data[2], 8, at + index * kLanes), block[index]);
                }
            }
        }
        for (; at < count; ++at) {
            Words one[] = {simd::splat(item<uint64_t>(data[1], strides[1], at))};
            philox(simd::splat(item<uint64_t>(data[0], strides[0], at)), one);
            item<uint64_t>(data[2], strides[2], at) = one[0][0];
        }
    });
}

// The first view's address is the first value, and its strides are the steps.
OPRUNTIME_ROUTINE(iota) {
    for_each_run<2>(step, frame, extent, [](auto data, auto strides, int64_t count) {
        const int64_t first = reinterpret_cast<intptr_t>(data[0]);
        int64_t at = 0;
        if (strides[1] == 8 && count >= kLanes) {
            simd::Vec<int64_t> values;
#pragma GCC unroll 8
            for (int lane = 0; lane < kLanes; ++lane) values[lane] = first + lane * strides[0];
            for (; at + kLanes <= count; at += kLanes, values += kLanes * strides[0]) {
                simd::store(&item<int64_t>(data[1], 8, at), values);
            }
        }
        for (; at < count; ++at) item<int64_t>(data[1], strides[1], at) = first + at * strides[0];
    });
}

// The first detail is the fault code.
OPRUNTIME_ROUTINE(check_index) {
    for_each_run<3>(step, frame, extent, [&](auto data, auto strides, int64_t count) {
        int64_t at = 0;
        if (strides[0] == 8 && strides[1] == 0 && strides[2] == 8) {
            at = wrap_vectors(&item<int64_t>(data[0], 0, 0), item<int64_t>(data[1], 0, 0),
                              &item<int64_t>(data[2], 0, 0), count);
        }
        for (; at < count; ++at) {
            const int64_t index = item<int64_t>(data[0], strides[0], at), size = item<int64_t>(data[1], strides[1], at);
            int64_t wrapped = index < 0 ? index + size : index;
            if (wrapped < 0 || wrapped >= size) {
                if (!frame.faulted) frame.fault = {step.details[0], index, size};
                frame.faulted = true;
                wrapped = 0;
            }
            item<int64_t>(data[2], strides[2], at) = wrapped;
        }
    });
}

// NumPy's loop would set a Python error for a negative exponent. Here such a power is merely meaningless.
OPRUNTIME_ROUTINE(integer_power) {
    for_each_run<3>(step, frame, extent, [](auto data, auto strides, int64_t count) {
        for (int64_t at = 0; at < count; ++at) {
            uint64_t base = item<uint64_t>(data[0], strides[0], at), power = 1;
            for (uint64_t exponent = item<uint64_t>(data[1], strides[1], at); exponent != 0; exponent >>= 1) {
                if (exponent & 1) power *= base;
                base *= base;
            }
            item<uint64_t>(data[2], strides[2], at) = power;
        }
    });
}

}  // namespace loop
