// A fused loop's program, as backends/cpu/loops encodes it.
//
// Note [Tiles]. A loop runs one tile at a time. A tile is a small box along two of the loop's axes:
// the inner one, which is vectorised, and the outer one. A program is a list of steps, each of which
// runs one precompiled routine over the tile. Steps pass values to one another through views, which
// show either the tile's part of an operand or a slot of scratch memory that stays in the cache.
// A value that is constant along a tile axis has stride 0 there, and its step does not span that axis.
#pragma once

#include <array>
#include <cstddef>

#include "abi.h"

namespace loop {

struct View {
    char* data;
    int64_t outer, inner;  // strides in bytes

    template <class T>
    T* line(int64_t index) const {
        return reinterpret_cast<T*>(displaced(data, index * outer));
    }
};

struct Extent {
    int64_t outer, inner;
};

// What the steps of one task share.
struct Frame {
    View* views;       // the spills of chains lie just before them
    const char* code;  // the machine code of the loop's chains, if they have any
    bool has_company;  // other cores are working on the same long loop
    bool faulted;
    Status fault;
};

// A fold takes a line in runs of this many bytes, whose totals it combines pairwise to be as accurate as NumPy.
constexpr int64_t kRunBytes = 64 * OPRUNTIME_VECTOR_BYTES;

struct Step;
using Routine = void (*)(const Step& step, Frame& frame, Extent extent);

#define OPRUNTIME_ROUTINE(name) \
    OPRUNTIME_EXPORT void loop_##name(const loop::Step& step, loop::Frame& frame, loop::Extent extent)

struct Step {
    Routine routine;
    int64_t spans_outer, spans_inner;
    int64_t views[4];    // the arguments, then the result
    int64_t details[2];  // whatever else the routine needs
};

template <class T>
struct List {
    const T* items;
    int64_t size;

    const T* begin() const { return items; }
    const T* end() const { return items + size; }
};

// Calls `body(pointers, strides, count)` on the step's first `Count` views, in as few straight runs as they allow.
template <int Count, class Body>
OPRUNTIME_INLINE void for_each_run(const Step& step, const Frame& frame, Extent extent, const Body& body) {
    View views[Count];
    std::array<char*, Count> pointers;
    std::array<int64_t, Count> strides;
    bool one_run = true;
    for (int index = 0; index < Count; ++index) {
        const View& view = views[index] = frame.views[step.views[index]];
        strides[index] = extent.inner == 1 ? view.outer : view.inner;
        one_run &= view.outer == strides[index] * extent.inner;
    }
    if (one_run) extent = {1, extent.outer * extent.inner};
    for (int64_t line = 0; line < extent.outer; ++line) {
        for (int index = 0; index < Count; ++index) pointers[index] = views[index].template line<char>(line);
        body(pointers, strides, extent.inner);
    }
}

}  // namespace loop
