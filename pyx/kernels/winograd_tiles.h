// 3x3 convolutions of stride 1 in float32, and their weights' gradient, by Winograd's method.
//
// A tile is 4x4 outputs. A chunk of tiles is transformed, multiplied at each of the 36 points as one matrix, and
// transformed back, all within the caches.
//
// The method mixes a tile's pixels, so a NaN or a huge number would reach outputs whose windows do not hold it. Results
// are therefore checked for such cancellation, and those that fail are computed directly.
#pragma once

#include "conv.h"
#include "gemm_problem.h"
#include "winograd_transforms.h"

namespace winograd {

using conv::Panel;
using sliding::Images;
using sliding::Point;
using threads::Range;
using Frame = sliding::Frame<float>;
using Panels = conv::Panels<float>;

constexpr int64_t kLanes = simd::kLanes<float>, kPanelWidth = conv::kPanelVectors * kLanes;
constexpr int kStripTiles = 12;
constexpr int64_t kFrameBytes = 96 * 1024;
constexpr float kLeastShare =
    0x1p-8f;  // a result this much smaller than those that it was mixed with has lost too much

// The same images, with a window for each tile that is `side` pixels wide.
inline Images tiled(Images images, int64_t side) {
    for (sliding::Axis* axis : {images.axes + 1, images.axes + 2}) {
        axis->windows = ceil_div(axis->windows, kOutputs), axis->step = kOutputs, axis->taps = side;
    }
    return images;
}

// A chunk's tiles at the 36 points. A point has a run for each vector of channels, which has a vector for each tile.
struct Spectra {
    int64_t run_stride, point_stride;
    float* data = nullptr;

    // The odd strides keep a tile's vectors out of each other's cache sets.
    Spectra(int64_t tiles, int64_t channels)
        : run_stride(tiles * kLanes), point_stride(round_up(run_stride * ceil_div(channels, kLanes), 16) | 16) {}

    int64_t size() const { return kPoints * point_stride; }
    float* at(int64_t point, int64_t channel) const {
        return data + point * point_stride + channel / kLanes * run_stride;
    }

    template <class T>
    Square<T> of(int64_t tile, int64_t channel) const {
        return {at(0, channel) + tile * kLanes, kPixels * point_stride, point_stride};
    }
};

// Calls visit(a tile's number among these, its place) for each.
template <class Visit>
OPRUNTIME_INLINE void for_each_tile(const Images& tiles, Range some, const Visit& visit) {
    int64_t number = 0;
    sliding::for_each_row(some, window_counts(tiles), [&](Point place, int64_t length) {
        for (; length != 0; --length, ++place.at[3]) visit(number++, place);
    });
}

// The transforms would wait for memory while the products leave it idle. So these fetch what those will need.
class Fetcher {
public:
    // The 4x4 pixels of each of these tiles that exists, if their channels follow one another.
    void add(const Images& tiles, Range some, int64_t address, const Point& strides, int64_t channels) {
        some.end = std::min(some.end, tiles.windows());
        if (address == 0 || strides.at[3] != channels || some.begin >= some.end) return;
        sliding::for_each_row(some, window_counts(tiles), [&](Point place, int64_t length) {
            place.at[2] *= kOutputs, place.at[3] *= kOutputs;
            for (int row = 0; row < kOutputs; ++row, ++place.at[2]) {
                const int64_t start = address + place.dot(strides) * 4, end = start + length * kOutputs * channels * 4;
                const bool continues =
                    count_ != 0 && runs_[count_ - 1].begin <= start && start <= runs_[count_ - 1].end;
                if (!continues && count_ == kMostRuns) return;
                if (!continues) runs_[count_++] = {start, start};
                bytes_ += std::max<int64_t>(0, end - runs_[count_ - 1].end);
                runs_[count_ - 1].end = std::max(end, runs_[count_ - 1].end);
            }
        });
    }

    void add_pixels(const Images& tiles, Range some) {
        const Point strides{{tiles.stride, 0, tiles.axes[1].stride, tiles.axes[2].stride}};
        add(tiles, some, tiles.address + strides.at[2] * 4 * std::max<int64_t>(0, -tiles.axes[1].first), strides,
            tiles.channels);
    }

    void spread_over(int64_t steps) { each_ = round_up(ceil_div(bytes_, steps), 64); }

    OPRUNTIME_INLINE void step() {
        if (next_ == count_) return;
        Range& run = runs_[next_];
        int64_t at = run.begin;
        for (const int64_t end = std::min(run.end, at + each_); at < end; at += 64)
            __builtin_prefetch(pointer<char>(at), 0, 2);
        run.begin = at;
        next_ += at >= run.end;
    }

private:
    static constexpr int kMostRuns = 48;
    Range runs_[kMostRuns];  // of addresses
    int64_t count_ = 0, next_ = 0, bytes_ = 0, each_ = 0;
};

template <class Transform>
__attribute__((noinline)) void evaluate(const Images& tiles, Range some, const Frame& frame, const float* pixels,
                                        int64_t channels, const Spectra spectra) {
    const Point windows = frame.window_strides, taps = frame.tap_strides;
    for_each_tile(tiles, some, [&](int64_t tile, const Point& place) {
        const float* first = pixels + place.dot(windows);
        for (int64_t channel = 0; channel < channels; channel += kLanes) {
            transform<Transform>({first + channel, taps.at[2], taps.at[3]}, spectra.of<float>(tile, channel));
        }
    });
}

// Calls action(std::integral_constant) with a panel's width in vectors.
template <int Vectors = conv::kPanelVectors, class Action>
OPRUNTIME_INLINE void with_vectors(int64_t width, const Action& action) {
    if constexpr (Vectors > 1) {
        if (width < Vectors * kLanes) return with_vectors<Vectors - 1>(width, action);
    }
    action(std::integral_constant<int, Vectors>{});
}

// How the tiles are cut. A task copies the pixels of a span, if need be, and works through it a chunk at a time.
struct Cut {
    int64_t threads, chunk, span;

    Cut(const Images& tiles, const Frame& frame, const conv::Filter& filter) {
        const int64_t vectors = ceil_div(filter.outputs, kLanes),
                      weight_bytes = kPoints * filter.inputs * vectors * simd::kVectorBytes;
        threads = threads::worthwhile(tiles.windows() * (filter.inputs + 8.0) * vectors * 5);
        // Weights that do not stay in the cache must meet more tiles each time that they come in.
        const int64_t strips = weight_bytes > gemm::kLevel3Bytes ? 8 : weight_bytes > 2 * gemm::kLevel2Bytes ? 4 : 2;
        chunk = std::min(strips * kStripTiles, round_up(ceil_div(tiles.windows(), threads), kStripTiles));
        span = std::max<int64_t>(1, frame.windows_in(kFrameBytes) / chunk) * chunk;
    }
};

// Calls visit(a part) for the consecutive parts of a range that are at most `length` long, while it returns true.
template <class Visit>
OPRUNTIME_INLINE bool for_each_part(Range whole, int64_t length, const Visit& visit) {
    for (int64_t first = whole.begin; first < whole.end; first += length) {
        if (!visit(Range{first, std::min(whole.end, first + length)})) return false;
    }
    return true;
}

// The tiles that have the place of these in the next span.
inline Range after(Range some, Range span) {
    return {some.begin + span.end - span.begin, some.end + span.end - span.begin};
}

}  // namespace winograd
