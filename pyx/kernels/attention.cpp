// softmax(steps(q @ k.T)) @ v and its gradient, a tile of scores at a time. See "Attention" in docs/layers.md.
//
// Queries lie along the lanes, so their maxima and totals need no shuffle, and keys and values are only ever the left
// operand of a product, which needs no packing.
#include <new>
#include <numeric>

#include "attention_scores.h"
#include "gemm_tiles.h"

namespace attention {
namespace {

using gemm::copy_matrix;
using gemm::magnitude;
using gemm::multiply_padded;

// Hands out the pieces of one block of memory. With none, it only counts their bytes.
struct Carver {
    char* memory;
    size_t bytes = 0;

    template <class T>
    T* take(int64_t count) {
        return reinterpret_cast<T*>(displaced(memory, std::exchange(bytes, bytes + round_up(count * sizeof(T), 64))));
    }
};

// One thread's work on one head.
template <class T>
class Worker {
public:
    Worker(const Arguments& arguments, const Steps<T>& steps, bool has_gradient, Carver& carver)
        : arguments_(arguments),
          steps_(steps),
          keys_(arguments.keys),
          depth_(arguments.depth),
          features_(arguments.features),
          padded_depth_(round_up(depth_, kLanes)),
          padded_features_(round_up(features_, kLanes)) {
        k_ = carver.take<T>(keys_ * depth_);
        v_ = carver.take<T>(keys_ * features_);
        bounds_ = carver.take<T>(ceil_div(keys_, kTileKeys));
        room_ = carver.take<typename Steps<T>::Room>(1);
        if (carver.memory) new (room_) typename Steps<T>::Room;
        weights_ = carver.take<T>(kTileKeys * kWidth);
        q_turned_ = carver.take<T>(depth_ * kWidth);
        sums_ = carver.take<T>(std::max(depth_, features_) * kWidth);
        if (!has_gradient) return;
        slopes_ = carver.take<T>(kTileKeys * kWidth);
        cotangent_turned_ = carver.take<T>(features_ * kWidth);
        q_ = carver.take<T>(kWidth * padded_depth_);
        cotangent_ = carver.take<T>(kWidth * padded_features_);
    }

    // The gradients of a head's keys and then of its values, in rows of whole vectors.
    static int64_t key_gradients_size(const Arguments& arguments) {
        return arguments.keys * (round_up(arguments.depth, kLanes) + round_up(arguments.features, kLanes));
    }

    static void deliver_key_gradients(const Arguments& arguments, const Head& head, const T* sums) {
        const int64_t keys = arguments.keys, padded_depth = round_up(arguments.depth, kLanes);
        copy_matrix<T>({sums, padded_depth, 1}, arguments.dk.of<T>(head), keys, arguments.depth);
        copy_matrix<T>({sums + keys * padded_depth, round_up(arguments.features, kLanes), 1}, arguments.dv.of<T>(head),
                       keys, arguments.features);
    }

    // The copies are dense, whereas the rows of a head often lie a power of two apart and share few cache sets.
    void begin_head(const Head& head) {
        tile_.head = head;
        copy_matrix<T>(arguments_.k.of<const T>(head), {k_, depth_, 1}, keys_, depth_);
        copy_matrix<T>(arguments_.v.of<const T>(head), {v_, features_, 1}, keys_, features_);
        largest_key_ = magnitude(k_, keys_ * depth_);
        largest_value_ = magnitude(v_, keys_ * features_);
    }

    void attend(int64_t first_query) {
        const T reach = begin_queries(first_query);
        // Otherwise a weight of zero may meet an infinity, or the sums overflow before they are divided.
        const bool is_tame = std::isfinite(reach) && std::isfinite(largest_value_ * keys_);
        std::fill_n(highest_, kWidth, -kInfinity);
        std::fill_n(totals_, kWidth, 0);
        std::fill_n(sums_, features_ * kWidth, 0);

        // The most promising tiles come first. The maxima that they leave may show that the others add nothing.
        T best = -kInfinity;
        for_each_key_tile([&](T& bound) {
            bound = is_tame ? steps_.bound(tile_, reach) : kInfinity;
            if (bound > best) best = bound;
        });
        for_each_key_tile([&](T bound) {
            if (bound == best && bound != -kInfinity) take_in_tile(is_tame);
        });
        const T level = keys_ > kTileKeys ? *std::min_element(highest_, highest_ + tile_.queries) : -kInfinity;
        for_each_key_tile([&](T bound) {
            if (bound != best && !is_negligible(bound, level)) take_in_tile(is_tame);
        });

        const V blind_share = simd::splat<T>(arguments_.blind_gives_zeros || keys_ == 0 ? 0 : NAN);
        for (int64_t lane = 0; lane < tile_.queries; lane += kLanes) {
            const V highest = simd::load(highest_ + lane), total = simd::load(totals_ + lane);
            simd::store(highest_ + lane, highest == -kInfinity ? V{} : highest);
            simd::store(shares_ + lane, total == 0 ? blind_share : 1 / total);
        }
        const Matrix<T> statistics = rows_of<T>(arguments_.statistics);
        for (int64_t query = 0, queries = tile_.queries; query < queries; ++query) {
            *statistics.at(query, 0) = highest_[query], *statistics.at(query, 1) = shares_[query];
        }
        if (is_tame) {
            scale_sums(shares_);
        } else {
            for_each_key_tile([&](T) { compute_weights(), add_weighted(v_, features_, weights_); });
        }
        copy_matrix<T>({sums_, 1, kWidth}, rows_of<T>(arguments_.out), tile_.queries, features_);
    }

    // Adds to `key_gradients`.
    void differentiate(int64_t first_query, T* key_gradients) {
        const T reach = begin_queries(first_query);
        const int64_t queries = tile_.queries;
        copy_padded(arguments_.q, q_, depth_);
        copy_padded(arguments_.cotangent, cotangent_, features_);
        turn(arguments_.cotangent, cotangent_turned_, features_);
        find_means();
        const Matrix<const T> statistics = rows_of<const T>(arguments_.statistics);
        for (int64_t query = 0; query < queries; ++query) {
            highest_[query] = *statistics.at(query, 0), shares_[query] = *statistics.at(query, 1);
        }
        const T level = keys_ > kTileKeys ? *std::min_element(highest_, highest_ + queries) : -kInfinity;
        const T steepest = 4 * features_ * magnitude(cotangent_turned_, features_ * kWidth) * largest_value_;
        const bool is_tame = std::isfinite(reach + magnitude(shares_, queries) + steepest * steps_.gradient_factor);

        std::fill_n(sums_, depth_ * kWidth, 0);
        for_each_key_tile([&](T) {
            if (is_tame && is_negligible(steps_.bound(tile_, reach), level)) return;
            const int64_t keys = tile_.keys, first = tile_.first_key;
            T* const dk = key_gradients + first * padded_depth_;
            T* const dv = key_gradients + keys_ * padded_depth_ + first * padded_features_;
            compute_weights();
            multiply_padded<T>(keys, features_, queries, {weights_, kWidth, 1}, cotangent_, padded_features_, dv,
                               padded_features_, true);
            compute_slopes();
            multiply_padded<T>(keys, depth_, queries, {slopes_, kWidth, 1}, q_, padded_depth_, dk, padded_depth_, true);
            add_weighted(k_, depth_, slopes_);
        });
        copy_matrix<T>({sums_, 1, kWidth}, rows_of<T>(arguments_.dq), queries, depth_);
    }

private:
    using V = simd::Vec<T>;
    static constexpr int64_t kLanes = simd::kLanes<T>, kWidth = kTileQueries<T>;
    static constexpr T kInfinity = std::numeric_limits<T>::infinity();

    // Whether a score of at most `bound` weighs exactly nothing beside one of `level`.
    static bool is_negligible(T bound, T level) {
        return bound == -kInfinity || bound - level < simd::Constants<T>::kExpIsZero;
    }

    template <class Element>
    Matrix<Element> rows_of(const Stack& stack) const {
        return stack.of<Element>(tile_.head).from(tile_.first_query, 0);
    }

    void turn(const Stack& stack, T* to, int64_t columns) const {
        if (tile_.queries != kWidth) std::fill_n(to, columns * kWidth, 0);
        copy_matrix<T>(rows_of<const T>(stack), {to, 1, kWidth}, tile_.queries, columns);
    }

    void copy_padded(const Stack& stack, T* to, int64_t columns) const {
        const int64_t stride = round_up(columns, kLanes);
        if (stride != columns) std::fill_n(to, tile_.queries * stride, 0);
        copy_matrix<T>(rows_of<const T>(stack), {to, stride, 1}, tile_.queries, columns);
    }

    // Returns a bound on the magnitude of their products with the keys, with room for rounding.
    T begin_queries(int64_t first) {
        tile_.first_query = first;
        tile_.queries = std::min(kWidth, arguments_.queries - first);
        turn(arguments_.q, q_turned_, depth_);
        return magnitude(q_turned_, depth_ * kWidth) * largest_key_ * (depth_ * T(1.125));
    }

    template <class Visit>
    OPRUNTIME_INLINE void for_each_key_tile(const Visit& visit) {
        for (int64_t first = 0; first < keys_; first += kTileKeys) {
            tile_.first_key = first;
            tile_.keys = std::min(kTileKeys, keys_ - first);
            visit(bounds_[first / kTileKeys]);
        }
    }

    // The products of the tile's rows of `table` with each query's column of `turned`.
    void compare(const T* table, int64_t columns, const T* turned, T* to) const {
        multiply_padded<T>(tile_.keys, tile_.queries, columns, {table + tile_.first_key * columns, columns, 1}, turned,
                           kWidth, to, kWidth, false);
    }

    // Adds the tile's rows of `table` to each query's column of the sums.
    void add_weighted(const T* table, int64_t columns, const T* weights) const {
        multiply_padded<T>(columns, tile_.queries, tile_.keys, {table + tile_.first_key * columns, 1, columns}, weights,
                           kWidth, sums_, kWidth, true);
    }

    void scale_sums(const T* factors) const {
        T* const sums = sums_;
        for (int64_t lane = 0, end = features_ * kWidth; lane < tile_.queries; lane += kLanes) {
            const V factor = simd::load(factors + lane);
            for (int64_t at = lane; at < end; at += kWidth) simd::store(sums + at, simd::load(sums + at) * factor);
        }
    }

    void compute_scores() {
        compare(k_, depth_, q_turned_, weights_);
        steps_.apply(tile_, weights_, *room_);
    }

    // One step of the online softmax: what was summed under the old maxima fades to suit the new.
    __attribute__((noinline)) void take_in_tile(bool sums_values) {
        compute_scores();
        T* const scores = weights_;
        alignas(64) T fading[kWidth];
        for (int64_t lane = 0, end = tile_.keys * kWidth; lane < tile_.queries; lane += kLanes) {
            const V before = simd::load(highest_ + lane);
            V highest = before, total{};
            for (int64_t at = lane; at < end; at += kWidth) highest = simd::larger(simd::load(scores + at), highest);
            const V shift = highest == -kInfinity ? V{} : highest, fade = simd::exp(before - shift);
            for (int64_t at = lane; at < end; at += kWidth) {
                const V power = simd::exp(simd::load(scores + at) - shift);
                simd::store(scores + at, power);
                total += power;
            }
            simd::store(highest_ + lane, highest);
            simd::store(totals_ + lane, simd::multiply_add(simd::load(totals_ + lane), fade, total));
            simd::store(fading + lane, fade);
        }
        if (sums_values) scale_sums(fading), add_weighted(v_, features_, weights_);
    }

    __attribute__((noinline)) void compute_weights() {
        compute_scores();
        T* const scores = weights_;
        for (int64_t lane = 0, end = tile_.keys * kWidth; lane < tile_.queries; lane += kLanes) {
            const V shift = simd::load(highest_ + lane), share = simd::load(shares_ + lane);
            for (int64_t at = lane; at < end; at += kWidth) {
                simd::store(scores + at, simd::exp(simd::load(scores + at) - shift) * share);
            }
        }
    }

    // The weighted mean of a query's weights' cotangents is the dot product of its output and that one's cotangent.
    void find_means() {
        turn(arguments_.out, sums_, features_);
        for (int64_t lane = 0; lane < kWidth; lane += kLanes) {
            V mean{};
            for (int64_t at = lane; at < features_ * kWidth; at += kWidth) {
                mean = simd::multiply_add(simd::load(sums_ + at), simd::load(cotangent_turned_ + at), mean);
            }
            simd::store(means_ + lane, mean);
        }
    }

    // The cotangents of the products of queries and keys.
    void compute_slopes() {
        compare(v_, features_, cotangent_turned_, slopes_);
        T* const slopes = slopes_;
        const T *const weights = weights_, factor = steps_.gradient_factor;
        for (int64_t lane = 0, end = tile_.keys * kWidth; lane < tile_.queries; lane += kLanes) {
            const V mean = simd::load(means_ + lane);
            for (int64_t at = lane; at < end; at += kWidth) {
                simd::store(slopes + at, (simd::load(slopes + at) - mean) * simd::load(weights + at) * factor);
            }
        }
        steps_.clear_hidden(tile_, slopes, *room_);
    }

    const Arguments& arguments_;
    const Steps<T>& steps_;
    const int64_t keys_, depth_, features_, padded_depth_, padded_features_;
    Tile tile_{};
    T largest_key_ = 0, largest_value_ = 0;
    typename Steps<T>::Room* room_;
    T *k_, *v_, *bounds_, *weights_, *q_turned_, *sums_;
    T *slopes_ = nullptr, *cotangent_turned_ = nullptr, *q_ = nullptr, *cotangent_ = nullptr;
    // For each query. A share is the inverse of a total.
    alignas(64) T highest_[kWidth] = {}, totals_[kWidth] = {}, shares_[kWidth] = {}, means_[kWidth] = {};
};

// A cell is a head, or a part of its queries where heads are too few for the threads. Parts take tiles of queries in
// turn, so that a causal mask leaves each as much to do. Each has its own sums for the keys, which are added in order.
template <class T>
int run(const int64_t* words, bool has_gradient) {
    constexpr int64_t width = kTileQueries<T>, lanes = simd::kLanes<T>;
    const Arguments& arguments = *reinterpret_cast<const Arguments*>(words);
    const int64_t heads = arguments.heads(), query_tiles = ceil_div(arguments.queries, width);
    const double vectors = double(heads) * ceil_div(arguments.queries, lanes) * arguments.keys;
    const double nanoseconds = vectors * (arguments.depth + arguments.features + 24) * (has_gradient ? 0.5 : 0.2);
    const int64_t threads = threads::worthwhile(nanoseconds);
    const int64_t even_parts = std::min(threads / std::gcd(heads, threads), ceil_div(4 * threads, heads));
    const int64_t parts = std::max<int64_t>(1, std::min(even_parts, query_tiles)), cells = heads * parts;
    const int64_t tasks = threads == 1 ? 1 : std::min(cells, threads * threads::pieces(nanoseconds / threads));
    const int64_t each = has_gradient ? Worker<T>::key_gradients_size(arguments) : 0;

    Steps<T> steps(arguments);
    const size_t shared_bytes = steps.summary_bytes() + (parts > 1 ? cells * each * sizeof(T) : 0);
    void* const shared = threads::scratch(threads::Owner::kKernel, shared_bytes);
    if (shared == nullptr) return kOutOfMemory;
    steps.summarise(shared);
    T* const partial_sums = displaced(static_cast<T*>(shared), steps.summary_bytes());

    Carver counter{nullptr};
    Worker<T>(arguments, steps, has_gradient, counter);
    const int outcome = threads::run_tasks(tasks, [&](int64_t task) {
        Carver carver{static_cast<char*>(threads::scratch(threads::Owner::kTask, counter.bytes + each * sizeof(T)))};
        if (carver.memory == nullptr) return false;
        Worker<T> worker(arguments, steps, has_gradient, carver);
        T* const own_sums = carver.take<T>(each);
        const Range some = threads::share(cells, task, tasks);
        for (int64_t cell = some.begin; cell < some.end; ++cell) {
            const Head head = head_at(cell / parts, arguments.batch);
            T* const sums = parts > 1 ? partial_sums + cell * each : own_sums;
            std::fill_n(sums, each, 0);
            worker.begin_head(head);
            for (int64_t tile = cell % parts; tile < query_tiles; tile += parts) {
                has_gradient ? worker.differentiate(tile * width, sums) : worker.attend(tile * width);
            }
            if (has_gradient && parts == 1) Worker<T>::deliver_key_gradients(arguments, head, sums);
        }
        return true;
    });
    if (outcome != kDone || !has_gradient || parts == 1) return outcome;
    threads::parallel_for(heads, [&](int64_t head) {
        T* const sums = partial_sums + head * parts * each;
        for (const T* term = sums + each; term != sums + parts * each; term += each) {
            for (int64_t at = 0; at < each; at += lanes) {
                simd::store(sums + at, simd::load(sums + at) + simd::load(term + at));
            }
        }
        Worker<T>::deliver_key_gradients(arguments, head_at(head, arguments.batch), sums);
    });
    return kDone;
}

}  // namespace
}  // namespace attention

OPRUNTIME_KERNEL(attention_float32) { return attention::run<float>(words, false); }
OPRUNTIME_KERNEL(attention_float64) { return attention::run<double>(words, false); }
OPRUNTIME_KERNEL(attention_gradient_float32) { return attention::run<float>(words, true); }
OPRUNTIME_KERNEL(attention_gradient_float64) { return attention::run<double>(words, true); }
