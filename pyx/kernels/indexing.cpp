// scatter, true_positions, and filling and copying bytes. A gather is a step of a loop: see loop_copies.cpp.
#include "elements.h"
#include "strided.h"
#include "threads.h"

namespace {

using strided::Axis;
using strided::Index;
using threads::Range;

constexpr double kNanosecondsPerByte = 0.04, kNanosecondsPerSlice = 2, kNanosecondsPerElement = 0.6;

// The slices of `x` that `count` tuples of indices pick, and the row-major array `dense` of them all,
// or of just one if that serves for each.
struct Selection {
    int64_t x, dense, has_one_slice, itemsize, count, index_count, rank;

    const Index* indices() const { return reinterpret_cast<const Index*>(this + 1); }
    strided::Axes axes() const { return {reinterpret_cast<const Axis*>(indices() + index_count), rank}; }
    Axis run() const { return axes().run(); }

    double nanoseconds() const {
        if (picks_elements()) return count * kNanosecondsPerElement;
        return double(count) * axes().runs() * (kNanosecondsPerSlice + run().size * itemsize * kNanosecondsPerByte);
    }

    bool picks_elements() const { return rank == 1 && run().size == 1; }

    // As `for_each_run`, where each slice is one element. Nothing but the loads of the indices comes between visits.
    template <class Visit>
    OPRUNTIME_INLINE void for_each_element(int64_t bytes, const Visit& visit) const {
        char *const start = pointer<char>(x), *const packed = pointer<char>(dense);
        if (has_one_slice) bytes = 0;
        const auto each = [&](const auto& offset) __attribute__((always_inline)) {
#pragma GCC unroll 4
            for (int64_t at = 0; at < count; ++at) visit(start + offset(at), packed + at * bytes);
        };
        const Index first = indices()[0], last = indices()[index_count - 1];
        if (index_count == 1) return each([=](int64_t at) { return first.offset(at); });
        if (index_count == 2) return each([=](int64_t at) { return first.offset(at) + last.offset(at); });
        each([&](int64_t at) { return first.offset(at) + further_offset(at, 0); });
    }

    // Calls visit(place in x, place in dense) for the runs of each slice, from column `first` on.
    template <class Visit>
    OPRUNTIME_INLINE void for_each_run(int64_t first, const Visit& visit) const {
        const int64_t runs = axes().runs(), run_bytes = run().size * itemsize;
        char* const start = pointer<char>(x) + first * run().stride;
        const int64_t slice_bytes = has_one_slice ? 0 : runs * run_bytes;
        char* const first_slice = pointer<char>(dense) + first * itemsize;
        const int64_t* const leading = pointer<const int64_t>(indices()[0].values);
        const int64_t leading_stride = indices()[0].stride;
        const bool is_plain = index_count == 1 && runs == 1;
        for (int64_t slice = 0; slice < count; ++slice) {
            char* packed = first_slice + slice * slice_bytes;
            for (int64_t number = 0; number < runs; ++number, packed += run_bytes) {
                visit(start + leading[slice] * leading_stride + (is_plain ? 0 : further_offset(slice, number)), packed);
            }
        }
    }

private:
    __attribute__((noinline)) int64_t further_offset(int64_t slice, int64_t run_number) const {
        int64_t offset = axes().offset_of(run_number);
        for (int64_t axis = 1; axis < index_count; ++axis) offset += indices()[axis].offset(slice);
        return offset;
    }
};

// `itemsize` is a std::integral_constant for the usual sizes, which turns each copy into one move.
template <class Bytes>
void move_items(const Selection& selection, Range columns, Bytes itemsize) {
    const int64_t length = columns.end - columns.begin, stride = selection.run().stride;
    const bool is_one_block = stride == int64_t{itemsize} && length > 4;
    if (selection.picks_elements()) {
        return selection.for_each_element(itemsize, [=](char* x, char* dense) { std::memcpy(x, dense, itemsize); });
    }
    selection.for_each_run(columns.begin, [=](char* x, char* dense) {
        if (is_one_block) return void(std::memcpy(x, dense, length * itemsize));
#pragma GCC unroll 4
        for (int64_t item = 0; item < length; ++item) std::memcpy(x + item * stride, dense + item * itemsize, itemsize);
    });
}

void move(const Selection& selection, Range columns) {
    switch (selection.itemsize) {
        case 1: return move_items(selection, columns, std::integral_constant<int64_t, 1>{});
        case 2: return move_items(selection, columns, std::integral_constant<int64_t, 2>{});
        case 4: return move_items(selection, columns, std::integral_constant<int64_t, 4>{});
        case 8: return move_items(selection, columns, std::integral_constant<int64_t, 8>{});
        default: return move_items(selection, columns, selection.itemsize);
    }
}

template <class T, elements::Combiner How>
void combine_into(const Selection& selection, Range columns) {
    const int64_t length = columns.end - columns.begin, step = selection.run().stride / int64_t{sizeof(T)};
    if constexpr (std::is_arithmetic_v<T> && sizeof(T) >= 4 &&
                  How == elements::Combiner::kAdd) {  // counts and gradients
        if (selection.picks_elements()) {
            return selection.for_each_element(sizeof(T), [](char* place, const char* dense) {
                *reinterpret_cast<T*>(place) += *reinterpret_cast<const T*>(dense);
            });
        }
    }
    selection.for_each_run(columns.begin, [=](char* place, const char* dense) {
        T* x = reinterpret_cast<T*>(place);
        const T* values = reinterpret_cast<const T*>(dense);
        int64_t item = 0;
        if constexpr (std::is_floating_point_v<T>) {
            for (; step == 1 && item + simd::kLanes<T> <= length; item += simd::kLanes<T>) {
                simd::store(x + item, elements::combine<How>(simd::load(x + item), simd::load(values + item)));
            }
        }
        for (; item < length; ++item) x[item * step] = elements::combine<How>(x[item * step], values[item]);
    });
}

// Indices may repeat, so threads share out a scatter's columns: each element then sees its writes in order.
template <class Scatter>
int scatter_by_columns(const Selection& selection, const Scatter& scatter) {
    constexpr int64_t kLeastBytes = 512, kGrain = 32;
    const int64_t length = selection.run().size;
    const int64_t tasks =
        std::clamp<int64_t>(length * selection.itemsize / kLeastBytes, 1, threads::worthwhile(selection.nanoseconds()));
    threads::parallel_for(tasks, [&](int64_t task) { scatter(threads::share(length, task, tasks, kGrain)); });
    return kDone;
}

// A bit for each of 64 bytes that is not 0, the first byte's lowest.
OPRUNTIME_INLINE uint64_t true_bits(const uint8_t* bytes) {
#if defined(OPRUNTIME_AVX512)
    const __m512i block = _mm512_loadu_si512(bytes);
    return _mm512_test_epi8_mask(block, block);
#elif defined(OPRUNTIME_AVX2)
    const auto half = [&](int at) { return uint32_t(_mm256_movemask_epi8(__m256i(simd::load(bytes + at) != 0))); };
    return half(0) | uint64_t{half(32)} << 32;
#else
    constexpr uint64_t kLowBits = 0x7f7f7f7f7f7f7f7f, kGatherTopBits = 0x0002040810204081;
    uint64_t bits = 0;
    OPRUNTIME_UNROLL for (int at = 0; at < 64; at += 8) {
        uint64_t word;
        std::memcpy(&word, bytes + at, sizeof word);
        bits |= (((word | ((word & kLowBits) + kLowBits)) & ~kLowBits) * kGatherTopBits) >> 56 << at;
    }
    return bits;
#endif
}

// Writes `first + bit` for each bit that is set, and returns where it stopped. There must be room for 64.
OPRUNTIME_INLINE int64_t* write_positions(uint64_t bits, int64_t first, int64_t* out) {
#if defined(OPRUNTIME_AVX512)
    if (__builtin_popcountll(bits) > 4) {
        simd::Vec<int64_t> positions = simd::Vec<int64_t>{0, 1, 2, 3, 4, 5, 6, 7} + first;
        OPRUNTIME_UNROLL for (int part = 0; part < 8; ++part, bits >>= 8, positions += 8) {
            _mm512_storeu_si512(out, _mm512_maskz_compress_epi64(__mmask8(bits), __m512i(positions)));
            out += __builtin_popcount(uint8_t(bits));
        }
        return out;
    }
#endif
    for (; bits != 0; bits &= bits - 1) *out++ = first + __builtin_ctzll(bits);
    return out;
}

}  // namespace

// The words are the mask, its size, room for as many positions, and the address of their count.
OPRUNTIME_KERNEL(true_positions) {
    const uint8_t* mask = pointer<const uint8_t>(words[0]);
    const int64_t size = words[1];
    int64_t *const first = pointer<int64_t>(words[2]), *out = first, at = 0;
    for (; at + 64 <= size; at += 64) out = write_positions(true_bits(mask + at), at, out);
    for (; at < size; ++at) {
        *out = at;
        out += mask[at] != 0;
    }
    *pointer<int64_t>(words[3]) = out - first;
    simd::leave_wide_code();
    return kDone;
}

OPRUNTIME_KERNEL(scatter) {
    const Selection& selection = *reinterpret_cast<const Selection*>(words);
    return scatter_by_columns(selection, [&](Range columns) { move(selection, columns); });
}

OPRUNTIME_KERNEL(scatter_combine) {
    const Selection& selection = *reinterpret_cast<const Selection*>(words + 2);
    void (*combine)(const Selection&, Range) = nullptr;
    elements::visit(elements::Type{words[0]}, elements::Combiner{words[1]}, [&](auto value, auto how) {
        combine = combine_into<decltype(value), decltype(how)::value>;
        return kDone;
    });
    return scatter_by_columns(selection, [&](Range columns) { combine(selection, columns); });
}

OPRUNTIME_KERNEL(zero_fill) {
    const int64_t bytes = words[1], tasks = threads::worthwhile(bytes * kNanosecondsPerByte / 2);
    if (bytes == 0) return kDone;
    threads::parallel_for(tasks, [&](int64_t task) {
        const Range part = threads::share(bytes, task, tasks, 64);
        std::memset(pointer<char>(words[0]) + part.begin, 0, part.end - part.begin);
    });
    return kDone;
}

// The words are the source, the target and the number of bytes.
OPRUNTIME_KERNEL(copy_bytes) {
    const int64_t bytes = words[2], tasks = threads::worthwhile(bytes * kNanosecondsPerByte / 2);
    threads::parallel_for(tasks, [&](int64_t task) {
        const Range part = threads::share(bytes, task, tasks, 64);
        std::memcpy(pointer<char>(words[1]) + part.begin, pointer<char>(words[0]) + part.begin, part.end - part.begin);
    });
    return kDone;
}
