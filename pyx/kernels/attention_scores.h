// The steps between the product of queries and keys and the softmax: scales and masks.
//
// They act on a tile of scores, which has a row for each key and a lane for each query. They also act on the interval
// in which a tile's scores must lie, which tells before any product whether its weights will all be zero.
#pragma once

#include <tuple>

#include "matrix_copy.h"
#include "vector_math.h"

namespace attention {

using gemm::Matrix;
using threads::Range;

constexpr int kBatchAxes = 3;
constexpr int kMostSteps = 6;  // as in passes/attention.py

constexpr int64_t kTileKeys = 64;
template <class T>
constexpr int64_t kTileQueries = 256 / sizeof(T);

struct Head {
    int64_t at[kBatchAxes];
};

// A matrix for each head. Strides count elements.
struct Stack {
    int64_t address, strides[kBatchAxes], row_stride, column_stride;

    template <class T>
    Matrix<T> of(const Head& head) const {
        int64_t offset = 0;
        for (int axis = 0; axis < kBatchAxes; ++axis) offset += head.at[axis] * strides[axis];
        return {displaced(pointer<T>(address), offset * int64_t{sizeof(T)}), row_stride, column_stride};
    }
};

struct Step {
    enum Kind : int64_t { kMultiply, kDivide, kAdd, kKeep, kHide, kCausal } kind;
    int64_t is_differentiated;
    int64_t number;  // the address of the factor, or of what takes a hidden score's place
    Stack mask;

    bool has_mask() const { return kind == kAdd || kind == kKeep || kind == kHide; }
};

// The words that `attention_words` in backends/attention.py gives.
struct Arguments {
    int64_t batch[kBatchAxes], queries, keys, depth, features, blind_gives_zeros;
    Stack q, k, v, out, statistics, cotangent, dq, dk, dv;
    int64_t step_count;

    const Step& step(int64_t index) const { return reinterpret_cast<const Step*>(this + 1)[index]; }
    int64_t heads() const { return batch[0] * batch[1] * batch[2]; }
};

inline Head head_at(int64_t index, const int64_t (&sizes)[kBatchAxes]) {
    return {{index / (sizes[1] * sizes[2]), index / sizes[2] % sizes[1], index % sizes[2]}};
}

struct Tile {
    Head head;
    int64_t first_query, queries, first_key, keys;
};

// Both ends are NaN if it may hold a NaN.
template <class T>
struct Interval {
    T low, high;

    Interval joined(Interval other) const {
        if (low != low || high != high) return {low + high, low + high};
        if (other.low != other.low) return other;
        return {std::min(low, other.low), std::max(high, other.high)};
    }
    bool is(T number) const { return low == number && high == number; }
};

template <class T>
class Steps {
public:
    struct Room {
        alignas(64) T numbers[kTileQueries<T> * kTileKeys], turned[kTileKeys * kTileQueries<T>];
        std::tuple<int64_t, const void*, int64_t, int64_t>
            source{};  // of `turned`: the step, the address and the sizes
    };

    explicit Steps(const Arguments& arguments)
        : arguments_(arguments), key_tiles_(ceil_div(arguments.keys, kTileKeys)) {
        for (int64_t index = 0; index < arguments.step_count; ++index) {
            const Step& step = arguments.step(index);
            Prepared& own = prepared_[index] = {};
            if (step.number) own.number = *pointer<const T>(step.number);
            if (step.kind == Step::kDivide) own.number = 1 / own.number;
            if (step.kind <= Step::kDivide && step.is_differentiated) gradient_factor *= own.number;
            if (!step.has_mask()) continue;
            for (int axis = 0; axis < kBatchAxes; ++axis) {
                own.batch[axis] = step.mask.strides[axis] != 0 ? arguments.batch[axis] : 1;
            }
            own.query_tiles = step.mask.row_stride != 0 ? ceil_div(arguments.queries, kTileQueries<T>) : 1;
            own.first_band = bands_;
            bands_ += own.bands = own.batch[0] * own.batch[1] * own.batch[2] * own.query_tiles;
        }
    }

    int64_t summary_bytes() const { return round_up(bands_ * key_tiles_ * sizeof(Interval<T>), 64); }

    // Finds the range of each tile of each mask, once for all the heads that share it.
    void summarise(void* memory) {
        summaries_ = static_cast<Interval<T>*>(memory);
        if (bands_ == 0) return;
        const double nanoseconds = 0.1 * bands_ * kTileQueries<T> * arguments_.keys;
        const int64_t tasks = std::min<int64_t>(bands_, threads::worthwhile(nanoseconds));
        threads::parallel_for(tasks, [this, tasks](int64_t task) {
            for (int64_t index = 0; index < arguments_.step_count; ++index) {
                const Range some = threads::share(prepared_[index].bands, task, tasks);
                for (int64_t band = some.begin; band < some.end; ++band) summarise_band(index, band);
            }
        });
    }

    // No score of the tile is higher, if no product's magnitude passes `reach`. It may be NaN.
    T bound(const Tile& tile, T reach) const {
        Interval<T> scores{-reach, reach};
        for (int64_t index = 0; index < arguments_.step_count; ++index) {
            const Step::Kind kind = arguments_.step(index).kind;
            const T number = prepared_[index].number;
            if (kind <= Step::kDivide) {
                scores = {scores.low * number, scores.high * number};
                if (number < 0) std::swap(scores.low, scores.high);
            } else if (kind == Step::kAdd) {
                const Interval<T> added = summary(index, tile);
                scores = {scores.low + added.low, scores.high + added.high};
            } else if (const Hidden hidden = hidden_in(index, tile); hidden != kNone) {
                scores = hidden == kAll ? Interval<T>{number, number} : scores.joined({number, number});
            }
        }
        return scores.low != scores.low ? scores.low : scores.high;
    }

    // A factor waits for the next pass over the tile.
    void apply(const Tile& tile, T* scores, Room& room) const {
        T factor = 1;
        for (int64_t index = 0; index < arguments_.step_count; ++index) {
            const Step::Kind kind = arguments_.step(index).kind;
            const T number = prepared_[index].number;
            if (kind <= Step::kDivide) {
                if (factor != 1) update(tile, scores, [factor](V score, int64_t) { return score * factor; });
                factor = number;
            } else if (kind != Step::kAdd) {
                if (hidden_in(index, tile) != kNone) hide(index, tile, scores, std::exchange(factor, 1), number, room);
            } else if (!summary(index, tile).is(0)) {
                const T* const added = turned(index, tile, room);
                update(tile, scores, [=](V score, int64_t at) { return score * factor + simd::load(added + at); });
                factor = 1;
            }
        }
        if (factor != 1) update(tile, scores, [factor](V score, int64_t) { return score * factor; });
    }

    // A score that was replaced has no gradient. `gradient_factor` is the rest of the way back.
    void clear_hidden(const Tile& tile, T* gradients, Room& room) const {
        for (int64_t index = 0; index < arguments_.step_count; ++index) {
            const Step& step = arguments_.step(index);
            if (step.kind >= Step::kKeep && step.is_differentiated) hide(index, tile, gradients, 1, 0, room);
        }
    }

    T gradient_factor = 1;

private:
    using V = simd::Vec<T>;
    static constexpr int64_t kLanes = simd::kLanes<T>, kWidth = kTileQueries<T>;
    enum Hidden { kNone, kSome, kAll };

    // A band is the tiles of some queries. A mask has no more of them along an axis that it is broadcast along.
    struct Prepared {
        T number;
        int64_t batch[kBatchAxes], query_tiles, first_band, bands;
    };

    template <class Element>
    Matrix<const Element> mask_of(int64_t index, const Tile& tile) const {
        return arguments_.step(index).mask.of<const Element>(tile.head).from(tile.first_query, tile.first_key);
    }

    void summarise_band(int64_t index, int64_t band) const {
        const Prepared& own = prepared_[index];
        const Step& step = arguments_.step(index);
        Tile tile{head_at(band / own.query_tiles, own.batch), band % own.query_tiles * kWidth, 1, 0, 0};
        if (step.mask.row_stride != 0) tile.queries = std::min(kWidth, arguments_.queries - tile.first_query);
        Interval<T>* summary = summaries_ + (own.first_band + band) * key_tiles_;
        for (; tile.first_key < arguments_.keys; tile.first_key += kTileKeys) {
            tile.keys = std::min(kTileKeys, arguments_.keys - tile.first_key);
            *summary++ = step.kind == Step::kAdd ? range_of(mask_of<T>(index, tile), tile)
                                                 : range_of(mask_of<uint8_t>(index, tile), tile);
        }
    }

    template <class Element>
    static Interval<T> range_of(const Matrix<const Element>& mask, const Tile& tile) {
        using Elements = simd::Vec<Element>;
        constexpr int64_t lanes = simd::kLanes<Element>;
        Elements low = simd::splat(*mask.data), high = low;
        auto is_nan = low != low;
        const auto take = [&](Elements some) {
            low = some < low ? some : low, high = some > high ? some : high, is_nan |= some != some;
        };
        for (int64_t query = 0; query < tile.queries; ++query) {
            if (mask.column_stride == 1 && tile.keys >= lanes) {
                for (int64_t key = 0; key < tile.keys; key += lanes) {
                    __builtin_prefetch(mask.at(query, key + kTileKeys), 0, 2);
                    take(simd::load(mask.at(query, std::min(key, tile.keys - lanes))));
                }
            } else {
                for (int64_t key = 0; key < tile.keys; ++key) take(simd::splat(*mask.at(query, key)));
            }
        }
        if (simd::fold(is_nan, [](auto a, auto b) { return a | b; })) return {T(NAN), T(NAN)};
        return {T(simd::fold(low, [](auto a, auto b) { return a < b ? a : b; })),
                T(simd::fold(high, [](auto a, auto b) { return a > b ? a : b; }))};
    }

    Interval<T> summary(int64_t index, const Tile& tile) const {
        const Prepared& own = prepared_[index];
        int64_t band = 0;
        for (int axis = 0; axis < kBatchAxes; ++axis) {
            band = band * own.batch[axis] + (own.batch[axis] != 1 ? tile.head.at[axis] : 0);
        }
        band = band * own.query_tiles + (own.query_tiles != 1 ? tile.first_query / kWidth : 0);
        return summaries_[(own.first_band + band) * key_tiles_ + tile.first_key / kTileKeys];
    }

    Hidden hidden_in(int64_t index, const Tile& tile) const {
        const Step::Kind kind = arguments_.step(index).kind;
        if (kind == Step::kCausal) {
            if (tile.first_key >= tile.first_query + tile.queries) return kAll;
            return tile.first_key + tile.keys - 1 > tile.first_query ? kSome : kNone;
        }
        const Interval<T> flags = summary(index, tile);
        if (flags.low == 0 && flags.high != 0) return kSome;
        return (flags.high == 0) == (kind == Step::kKeep) ? kAll : kNone;
    }

    template <class Change>
    OPRUNTIME_INLINE static void update(const Tile& tile, T* scores, const Change& change) {
        for (int64_t lane = 0, lanes = tile.queries, end = tile.keys * kWidth; lane < lanes; lane += kLanes) {
            for (int64_t at = lane; at < end; at += kWidth)
                simd::store(scores + at, change(simd::load(scores + at), at));
        }
    }

    // A tile of a mask, laid out as the scores are. Short sequences meet the same one in every head.
    const T* turned(int64_t index, const Tile& tile, Room& room) const {
        const bool is_added = arguments_.step(index).kind == Step::kAdd;
        const void* const start =
            is_added ? static_cast<const void*>(mask_of<T>(index, tile).data) : mask_of<uint8_t>(index, tile).data;
        const std::tuple source{index, start, tile.queries, tile.keys};
        if (std::exchange(room.source, source) == source) return room.turned;
        const Matrix<const T> mask =
            is_added ? mask_of<T>(index, tile) : as_numbers(mask_of<uint8_t>(index, tile), tile, room);
        const int64_t last = (tile.queries - 1) / kLanes * kLanes;
        for (int64_t key = 0; key < tile.keys; ++key) simd::store(room.turned + key * kWidth + last, V{});
        gemm::copy_matrix<T>(mask, {room.turned, 1, kWidth}, tile.queries, tile.keys);
        return room.turned;
    }

    static Matrix<const T> as_numbers(const Matrix<const uint8_t>& flags, const Tile& tile, Room& room) {
        const bool has_one_row = flags.row_stride == 0;
        for (int64_t query = 0; query < (has_one_row ? 1 : tile.queries); ++query) {
            T* const row = room.numbers + query * kTileKeys;
            if (flags.column_stride == 1 && tile.keys == kTileKeys) {  // so that the compiler uses vectors
                uint8_t copy[kTileKeys];
                std::memcpy(copy, flags.at(query, 0), kTileKeys);
                for (int key = 0; key < kTileKeys; ++key) row[key] = copy[key];
            } else {
                for (int64_t key = 0; key < tile.keys; ++key) row[key] = *flags.at(query, key);
            }
        }
        return {room.numbers, has_one_row ? 0 : kTileKeys, 1};
    }

    void hide(int64_t index, const Tile& tile, T* scores, T factor, T number, Room& room) const {
        const Step::Kind kind = arguments_.step(index).kind;
        const Hidden hidden = hidden_in(index, tile);
        const V fill = simd::splat(number);
        if (hidden == kAll) {
            update(tile, scores, [fill](V, int64_t) { return fill; });
        } else if (hidden == kSome && kind == Step::kCausal) {
            V lanes;
            for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
            const int64_t lead = tile.first_key - tile.first_query;
            update(tile, scores, [=](V score, uint64_t at) {
                return lanes < T(lead + int(at / kWidth - at % kWidth)) ? fill : score * factor;
            });
        } else if (hidden == kSome) {
            const T* const mask = turned(index, tile, room);
            update(tile, scores, [=](V score, int64_t at) {
                const V flags = simd::load(mask + at);
                score *= factor;
                return kind == Step::kKeep ? (flags != 0 ? score : fill) : (flags != 0 ? fill : score);
            });
        }
    }

    const Arguments& arguments_;
    const int64_t key_tiles_;
    int64_t bands_ = 0;
    Prepared prepared_[kMostSteps];
    Interval<T>* summaries_ = nullptr;
};

}  // namespace attention
