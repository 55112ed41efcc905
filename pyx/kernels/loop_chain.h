// Runs of floating-point arithmetic whose running value never leaves the vector registers.
//
// Note [Chains]. A chain is one step of a loop, and is itself a list of links. It works on a block of up
// to eight vectors at a time, the accumulator. Each link is a function that takes the accumulator as its
// arguments, combines it with at most two operands in memory, and tail-calls the next link. So most
// intermediate values cost no load and no store, and the processor overlaps one link's divisions or
// cache misses with the other links' arithmetic, much as in a compiled loop. Booleans are lane masks.
//
// A block is two halves. Where a line ends within a block, the second half is moved back to overlap the
// first, and the lanes that they share are computed twice. Only a block of one vector needs masks.
#pragma once

#include <utility>

#include "loop.h"
#include "vector_bytes.h"
#include "vector_math.h"

namespace loop {

constexpr int kBlockSizes = 4;  // of 1, 2, 4 and 8 vectors

using Handler = void (*)();  // its true type depends on the size of the block
using Handlers = std::array<Handler, kBlockSizes>;

struct Link {
    Handlers handlers;
    int64_t operands[2];  // byte offsets from the first view, negative for spills
};

template <class T, int Vectors>
struct Block {
    using Element = T;
    using V = simd::Vec<T>;
    static constexpr int kVectors = Vectors, kLanes = simd::kLanes<T>;

    char* views;
    int64_t line;
    int64_t start, second;  // of each half, in bytes; for a single vector, `second` is how many lanes it has

    template <class Item>
    OPRUNTIME_INLINE Item* line_of(int64_t operand) const {
        return reinterpret_cast<const View*>(views + operand)->line<Item>(line);
    }

    template <class Item>
    OPRUNTIME_INLINE Item* find(Item* line, int vector) const {
        const bool first = 2 * vector < Vectors;
        const uint64_t offset = uint64_t(first ? start : second) / (sizeof(T) / sizeof(Item));
        return reinterpret_cast<Item*>(reinterpret_cast<char*>(line) + offset) +
               (first ? vector : vector - Vectors / 2) * kLanes;
    }
};

// The kinds of operand. Each is made from a block and one of a link's operands, and yields the block's vectors.

template <class B>
struct Tile {
    using T = typename B::Element;
    const B& block;
    T* line;

    OPRUNTIME_INLINE Tile(const B& block, int64_t operand) : block(block), line(block.template line_of<T>(operand)) {}

    OPRUNTIME_INLINE auto operator[](int vector) const {
        if constexpr (B::kVectors == 1) return simd::FirstLanes<T>(block.second).load(block.find(line, 0));
        else return simd::load(block.find(line, vector));
    }

    OPRUNTIME_INLINE void set(int vector, typename B::V value) const {
        if constexpr (B::kVectors == 1) simd::FirstLanes<T>(block.second).store(block.find(line, 0), value);
        else simd::store(block.find(line, vector), value);
    }
};

// A value that the chain keeps for later in the same block.
template <class B>
struct Spill {
    typename B::V* vectors;

    OPRUNTIME_INLINE Spill(const B& block, int64_t operand)
        : vectors(reinterpret_cast<typename B::V*>(block.views + operand)) {}
    OPRUNTIME_INLINE auto operator[](int vector) const { return vectors[vector]; }
    OPRUNTIME_INLINE void set(int vector, typename B::V value) const { vectors[vector] = value; }
};

// One value for the whole line.
template <class B>
struct Scalar {
    typename B::V value;

    OPRUNTIME_INLINE Scalar(const B& block, int64_t operand)
        : value(simd::splat(*block.template line_of<typename B::Element>(operand))) {}
    OPRUNTIME_INLINE auto operator[](int) const { return value; }
};

// NumPy's booleans, a byte each.
template <class B>
struct BoolTile {
    using V = typename B::V;
    using Mask = decltype(V{} < V{});
    const B& block;
    int8_t* line;

    OPRUNTIME_INLINE BoolTile(const B& block, int64_t operand)
        : block(block), line(block.template line_of<int8_t>(operand)) {}

    OPRUNTIME_INLINE V operator[](int vector) const {
        simd::Vec<int8_t> bytes{};
        if constexpr (B::kVectors == 1) bytes = simd::FirstLanes<int8_t>(block.second).load(block.find(line, 0));
        else bytes = simd::load_low<B::kLanes>(block.find(line, vector));
        return V(simd::widen_bytes<simd::LaneOf<Mask>>(bytes) != 0);
    }

    OPRUNTIME_INLINE void set(int vector, V mask) const {
        const simd::Vec<int8_t> bytes = simd::low_bytes(Mask(mask) & 1);
        if constexpr (B::kVectors == 1) simd::FirstLanes<int8_t>(block.second).store(block.find(line, 0), bytes);
        else std::memcpy(block.find(line, vector), &bytes, B::kLanes);
    }
};

template <class B>
struct BoolScalar {
    using V = typename B::V;
    V mask;

    OPRUNTIME_INLINE BoolScalar(const B& block, int64_t operand)
        : mask(V(simd::splat<typename B::Element>(*block.template line_of<int8_t>(operand)) != 0)) {}
    OPRUNTIME_INLINE V operator[](int) const { return mask; }
};

template <class B>
struct Absent {
    OPRUNTIME_INLINE Absent(const B&, int64_t) {}
    OPRUNTIME_INLINE auto operator[](int) const { return typename B::V{}; }
};

// An operation's `apply` gives the new accumulator from the old one and the two operands. These have none.
struct Store {};  // to the first operand; then loads the second, if there is one
struct StoreLast {};

template <class T, size_t>
using Repeat = simd::Vec<T>;

template <class T, class Indices>
struct Links;

template <class T, size_t... I>
struct Links<T, std::index_sequence<I...>> {
    using B = Block<T, sizeof...(I)>;
    static constexpr int kSizeIndex = __builtin_ctz(sizeof...(I));

    OPRUNTIME_INLINE static void call(const Link* link, B block, Repeat<T, I>... accumulator) {
        const auto handler = reinterpret_cast<decltype(&handle<Store, Spill, Absent>)>(link->handlers[kSizeIndex]);
        handler(link, block.views, block.line, block.start, block.second, accumulator...);
    }

    OPRUNTIME_INLINE static void start(const Link* link, B block) { call(link, block, Repeat<T, I>{}...); }

    // Every parameter is passed in a register, and stays in it from link to link.
    template <class Op, template <class> class First, template <class> class Second>
    static void handle(const Link* link, char* views, int64_t line, int64_t start, int64_t second,
                       Repeat<T, I>... accumulator) {
        apply<Op, First, Second>(*link, {views, line, start, second}, accumulator...);
        if constexpr (!std::is_same_v<Op, StoreLast>) call(link + 1, {views, line, start, second}, accumulator...);
    }

    template <class Op, template <class> class First, template <class> class Second>
    OPRUNTIME_INLINE static void apply(const Link& link, B block, Repeat<T, I>&... accumulator) {
        [[maybe_unused]] const First<B> x(block, link.operands[0]);
        [[maybe_unused]] const Second<B> y(block, link.operands[1]);
        if constexpr (std::is_same_v<Op, Store> || std::is_same_v<Op, StoreLast>) {
            (x.set(I, accumulator), ...);
            if constexpr (!std::is_same_v<Second<B>, Absent<B>>) ((accumulator = y[I]), ...);
        } else {
            ((accumulator = Op::apply(accumulator, x[I], y[I])), ...);
        }
    }
};

template <class T, int Vectors>
using LinksOf = Links<T, std::make_index_sequence<Vectors>>;

}  // namespace loop
