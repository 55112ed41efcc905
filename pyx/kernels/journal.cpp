// What a run has overwritten in one of the caller's arrays. See Note [Journals] in passes/journals.py.
#include <cstdlib>
#include <cstring>

#include "strided.h"

namespace {

using strided::Axis;

// An entry takes about as long to make as this many bytes take to copy: within the caches, and to fresh pages.
constexpr int64_t kEntryCost = 2048, kEntryCostIfLarge = 128, kLargeBytes = 16 << 20;
// Once the entries cost this fraction of the array, one more saves all of it.
constexpr int64_t kFraction = 4;

// Elements of the array. Their axes follow.
struct Region {
    int64_t start, rank;

    strided::Axes axes() const { return {reinterpret_cast<const Axis*>(this + 1), rank}; }
    const int64_t* end() const { return reinterpret_cast<const int64_t*>(axes().items + rank); }
    Axis run() const { return axes().run(); }
};

// The region is taken at `count` offsets, each of which is a sum over the indices, as in a scatter.
struct Picks {
    int64_t count, index_count;

    int64_t offset_of(int64_t pick) const {
        const auto* indices = reinterpret_cast<const strided::Index*>(this + 1);
        int64_t offset = 0;
        for (int64_t axis = 0; axis < index_count; ++axis) offset += indices[axis].offset(pick);
        return offset;
    }
};

// The address of each run follows it, and then their contents.
struct Entry {
    Entry* earlier;
    int64_t itemsize, runs;
    Axis run;

    char** places() { return reinterpret_cast<char**>(this + 1); }

    template <class Move>
    void for_each_piece(const Move& move) {
        const int64_t pieces = run.stride == itemsize ? 1 : run.size, bytes = run.size * itemsize / pieces;
        char* kept = reinterpret_cast<char*>(places() + runs);
        for (int64_t number = 0; number < runs; ++number) {
            for (int64_t piece = 0; piece < pieces; ++piece, kept += bytes) {
                move(places()[number] + piece * run.stride, kept, bytes);
            }
        }
    }
};

// All zero between runs.
struct Journal {
    int64_t holds_all, cost;
    Entry* last;

    int add(const Region& region, const Picks& picks, int64_t itemsize) {
        const int64_t runs = region.axes().runs(), count = runs * picks.count;
        void* memory = std::malloc(sizeof(Entry) + count * (sizeof(char*) + region.run().size * itemsize));
        if (memory == nullptr) return kOutOfMemory;
        *static_cast<Entry*>(memory) = {last, itemsize, count, region.run()};
        last = static_cast<Entry*>(memory);
        for (int64_t number = 0; number < count; ++number) {
            const int64_t offset = picks.offset_of(number / runs) + region.axes().offset_of(number % runs);
            last->places()[number] = pointer<char>(region.start + offset);
        }
        last->for_each_piece([](const char* place, char* kept, int64_t bytes) { std::memcpy(kept, place, bytes); });
        return kDone;
    }

    void empty(bool restores) {
        while (Entry* entry = last) {
            if (restores) {
                entry->for_each_piece([](char* place, char* kept, int64_t bytes) { std::memcpy(place, kept, bytes); });
            }
            last = entry->earlier;
            std::free(entry);
        }
        *this = {};
    }
};

}  // namespace

// Words: the journal, the item size, the whole array, the part that is about to be written, and its picks.
OPRUNTIME_KERNEL(journal_save) {
    Journal& journal = *pointer<Journal>(words[0]);
    if (journal.holds_all) return kDone;
    const int64_t itemsize = words[1];
    const Region& whole = *reinterpret_cast<const Region*>(words + 2);
    const Region& part = *reinterpret_cast<const Region*>(whole.end());
    const Picks& picks = *reinterpret_cast<const Picks*>(part.end());
    const int64_t runs = part.axes().runs() * picks.count;
    if (runs * part.run().size == 0) return kDone;
    const int64_t bytes = whole.axes().runs() * whole.run().size * itemsize;
    journal.cost += bytes < kLargeBytes ? kEntryCost : kEntryCostIfLarge;
    journal.cost += runs * (sizeof(char*) + part.run().size * itemsize);
    if (kFraction * journal.cost < bytes) return journal.add(part, picks, itemsize);
    journal.holds_all = true;
    return journal.add(whole, {1, 0}, itemsize);
}

// Words: a count, and that many journals.
OPRUNTIME_KERNEL(journal_forget) {
    for (int64_t number = 1; number <= words[0]; ++number) pointer<Journal>(words[number])->empty(false);
    return kDone;
}

OPRUNTIME_EXPORT void journal_undo(void* journal) { static_cast<Journal*>(journal)->empty(true); }
