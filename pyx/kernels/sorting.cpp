// argsort and searchsorted. Both compare keys whose plain order is NumPy's order of the values.
#include <cstdlib>
#include <limits>
#include <tuple>
#include <utility>

#include "elements.h"
#include "threads.h"

namespace {

using threads::Range;

template <class T>
uint64_t key_of(T value) {
    if constexpr (std::is_floating_point_v<T>) {
        using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
        constexpr Bits sign = Bits{1} << (8 * sizeof(T) - 1);
        if (std::isnan(value)) return ~Bits{0};
        const Bits bits = simd::bit_cast<Bits>(value + T{0});  // -0.0 equals 0.0
        return bits & sign ? Bits(~bits) : bits | sign;
    } else {
        return static_cast<uint64_t>(value) - static_cast<uint64_t>(std::numeric_limits<T>::min());
    }
}

uint64_t key_of(elements::Bool value) { return value.byte != 0; }
uint64_t key_of(elements::Half value) { return key_of(value.widen()); }

// Numbers with a NaN in either part come after all others.
template <class T>
std::tuple<bool, uint64_t, uint64_t> key_of(elements::Complex<T> value) {
    return {std::isnan(value.real) || std::isnan(value.imag), key_of(value.real), key_of(value.imag)};
}

template <class Key>
using Entry = std::pair<Key, int64_t>;  // the position breaks ties, which makes any sort stable

// Sorts by one byte after another, passing over those in which no keys differ. Returns one of its two arrays.
Entry<uint64_t>* radix_sort(Entry<uint64_t>* entries, Entry<uint64_t>* spare, int64_t length) {
    uint64_t differing = 0;
    for (int64_t item = 0; item < length; ++item) differing |= entries[item].first ^ entries[0].first;
    for (int shift = 0; shift < 64; shift += 8) {
        if ((differing >> shift & 255) == 0) continue;
        int64_t places[257] = {};
        for (int64_t item = 0; item < length; ++item) ++places[(entries[item].first >> shift & 255) + 1];
        for (int digit = 1; digit < 256; ++digit) places[digit] += places[digit - 1];
        for (int64_t item = 0; item < length; ++item)
            spare[places[entries[item].first >> shift & 255]++] = entries[item];
        std::swap(entries, spare);
    }
    return entries;
}

template <class Key>
Entry<Key>* sort(Entry<Key>* entries, int64_t length) {
    constexpr int64_t kLeastForRadix = 96;
    if constexpr (std::is_same_v<Key, uint64_t>) {
        if (length >= kLeastForRadix) return radix_sort(entries, entries + length, length);
    }
    std::sort(entries, entries + length);
    return entries;
}

struct Argsort {
    elements::Type type;
    int64_t x, out, rows, length;
};

template <class T>
bool sort_rows(const Argsort& job, Range rows) {
    using Key = decltype(key_of(T{}));
    const int64_t length = job.length;
    // Not a thread's scratch, which would stay as large as the longest row ever sorted.
    auto* entries = static_cast<Entry<Key>*>(std::malloc(2 * length * sizeof(Entry<Key>)));
    if (entries == nullptr) return false;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
        const T* x = pointer<const T>(job.x) + row * length;
        int64_t* out = pointer<int64_t>(job.out) + row * length;
        for (int64_t item = 0; item < length; ++item) entries[item] = {key_of(x[item]), item};
        const Entry<Key>* sorted = sort(entries, length);
        for (int64_t item = 0; item < length; ++item) out[item] = sorted[item].second;
    }
    std::free(entries);
    return true;
}

struct Search {
    elements::Type type;
    int64_t table, length, x, out, count, right;
};

// Searches for several keys at once and without branches, so that their loads overlap and none is mispredicted.
// Returns how far it got.
template <class T, class ComesBefore>
int64_t search_numbers(const Search& job, Range items, ComesBefore comes_before) {
    constexpr int64_t kBatch = 8, kLanes = simd::kLanes<T>, kLongestCounted = 4 * kLanes;
    const T *table = pointer<const T>(job.table), *x = pointer<const T>(job.x);
    const int64_t length = job.length;
    int64_t *out = pointer<int64_t>(job.out), item = items.begin;
    for (; length <= kLongestCounted && item + kLanes <= items.end; item += kLanes) {
        const simd::Vec<T> keys = simd::load(x + item);
        decltype(keys < keys) counts{};
        for (int64_t entry = 0; entry < length; ++entry) counts -= comes_before(simd::splat(table[entry]), keys);
        const auto wide = __builtin_convertvector(counts, simd::Vec<int64_t, kLanes>);
        std::memcpy(out + item, &wide, sizeof wide);
    }
    for (; length > 0 && item + kBatch <= items.end; item += kBatch) {
        int64_t firsts[kBatch] = {};
        for (int64_t left = length; left > 0;) {
            const int64_t half = (left + 1) / 2;
            OPRUNTIME_UNROLL for (int64_t key = 0; key < kBatch; ++key) {
                firsts[key] += half & -int64_t(comes_before(table[firsts[key] + half - 1], x[item + key]));
            }
            left -= half;
        }
        std::memcpy(out + item, firsts, sizeof firsts);
    }
    return item;
}

template <class T>
void search(const Search& job, Range items) {
    const T* table = pointer<const T>(job.table);
    if constexpr (std::is_arithmetic_v<T> && sizeof(T) >= 4) {
        // These two put a NaN after all that they search, which on the left must leave out the table's own NaNs.
        const auto is_less = [](auto entry, auto key) { return !(entry >= key); };
        const auto is_at_most = [](auto entry, auto key) { return (entry <= key) | (key != key); };
        const auto is_number = [](T entry) { return entry == entry; };
        Search left = job;
        left.length = std::partition_point(table, table + job.length, is_number) - table;
        items.begin = job.right ? search_numbers<T>(job, items, is_at_most) : search_numbers<T>(left, items, is_less);
    }
    for (int64_t item = items.begin; item < items.end; ++item) {
        const auto key = key_of(pointer<const T>(job.x)[item]);
        const auto comes_before = [&](T entry) { return job.right ? key_of(entry) <= key : key_of(entry) < key; };
        pointer<int64_t>(job.out)[item] = std::partition_point(table, table + job.length, comes_before) - table;
    }
}

}  // namespace

OPRUNTIME_KERNEL(argsort) {
    const Argsort& job = *reinterpret_cast<const Argsort*>(words);
    if (job.length == 0) return kDone;
    const int64_t tasks = std::min<int64_t>(job.rows, threads::worthwhile(15.0 * job.rows * job.length));
    return elements::visit(job.type, [&](auto value) {
        return threads::run_tasks(tasks, [&](int64_t task) {
            return sort_rows<decltype(value)>(job, threads::share(job.rows, task, tasks));
        });
    });
}

OPRUNTIME_KERNEL(searchsorted) {
    const Search& job = *reinterpret_cast<const Search*>(words);
    const int64_t tasks = threads::worthwhile(std::log2(job.length + 2.0) * job.count);
    return elements::visit(job.type, [&](auto value) {
        threads::parallel_for(
            tasks, [&](int64_t task) { search<decltype(value)>(job, threads::share(job.count, task, tasks)); });
        return kDone;
    });
}
