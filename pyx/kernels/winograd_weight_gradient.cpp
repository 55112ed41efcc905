// The gradient of a convolution's weights by Winograd's method. See winograd_tiles.h.
#include <numeric>

#include "matrix_copy.h"
#include "winograd_tiles.h"

namespace winograd {
namespace {

// At each point, adds the sum over the tiles of pixels times cotangents to a row for each input channel.
template <int Vectors>
__attribute__((noinline)) void correlate(const Spectra pixels, int64_t tiles, int64_t padded_inputs,
                                         const Spectra cotangents, float* totals, bool is_first, Fetcher& fetcher) {
    constexpr int rows = std::min<int>(kLanes, simd::kRegisters / (Vectors == 4 ? 8 : Vectors == 1 ? 2 : 4));
    constexpr int64_t kStretch = kStripTiles * kLanes;
    fetcher.spread_over((kPoints - 4) * (padded_inputs / rows) * ceil_div(tiles, kStripTiles));
    for (int point = 0; point < kPoints; ++point) {
        for (int64_t input = 0; input < padded_inputs; input += rows, totals += rows * Vectors * kLanes) {
            V sums[rows][Vectors];
            simd::for_each_sum(sums, [](V& sum, int, int) { sum = V{}; });
            simd::prepare_to_write<std::min(512, rows * Vectors * simd::kVectorBytes)>(totals);
            const float *a = pixels.at(point, input) + input % kLanes, *b = cotangents.at(point, 0);
            for (const float* const end = b + tiles * kLanes; b != end;) {
                fetcher.step();
                const float* const pause = b + std::min<int64_t>(kStretch, end - b);
                for (; b != pause; a += kLanes, b += kLanes) {
                    simd::for_each_sum(sums, [&](V& sum, int row, int lane) {
                        sum = plus(sum, a[row], simd::load(b + lane / kLanes * cotangents.run_stride));
                    });
                }
            }
            const auto place = [&](int row, int lane) { return totals + row * Vectors * kLanes + lane; };
            if (!is_first)
                simd::for_each_sum(sums, [&](V& sum, int row, int lane) { sum += simd::load(place(row, lane)); });
            simd::for_each_sum(sums, [&](V& sum, int row, int lane) { simd::store(place(row, lane), sum); });
        }
    }
}

// Threads that share out the tiles keep sums of their own, which are added in order. Large sums are shared out too.
class WeightGradient {
public:
    explicit WeightGradient(const conv::GradientArguments& arguments)
        : panels_(arguments.gradient),
          filter_(arguments.gradient),
          padded_inputs_(round_up(filter_.inputs, kLanes)),
          tiles_(tiled(arguments.images, kPixels)),
          cotangents_(tiled(cotangent_of(arguments), kOutputs)),
          frame_(tiles_, filter_.inputs % kLanes != 0),
          cotangent_frame_(cotangents_, filter_.outputs % kLanes != 0) {}

    // Returns false if the direct method must be used instead.
    bool run() const {
        const int64_t tiles = tiles_.windows(), size = kPoints * padded_inputs_ * round_up(filter_.outputs, kLanes);
        if (tiles == 0 || tiles_.is_beyond_memory()) return false;
        const Cut cut(tiles_, frame_, filter_);
        const int64_t parts =
            size * int64_t{sizeof(float)} > 2 * gemm::kLevel2Bytes ? std::gcd(panels_.count(), cut.threads) : 1;
        const int64_t terms = std::min(tiles, cut.threads / parts);
        const size_t bytes = (terms * size + panels_.packed_size()) * sizeof(float);
        float* const totals = static_cast<float*>(threads::scratch(threads::Owner::kKernel, bytes));
        if (totals == nullptr) return false;
        const int outcome = threads::run_tasks(terms * parts, [&](int64_t task) {
            const Range own = threads::share(tiles, task % terms, terms),
                        some_panels = threads::share(panels_.count(), task / terms, parts);
            return for_each_part(own, std::max(cut.span, 2 * cut.chunk), [&](Range span) {
                return add_span(span, 2 * cut.chunk, some_panels, totals + task % terms * size, own.begin);
            });
        });
        float* const packed = totals + terms * size;
        const int64_t tasks = std::min<int64_t>(filter_.inputs, threads::worthwhile(0.1 * terms * size));
        if (outcome != kDone || threads::run_tasks(tasks, [&](int64_t task) {
                                    return interpolate(threads::share(filter_.inputs, task, tasks), totals, terms, size,
                                                       packed);
                                }) != kDone)
            return false;
        panels_.unpack_sum(packed, 1);
        return true;
    }

private:
    static Images cotangent_of(const conv::GradientArguments& arguments) {
        const int64_t channels = arguments.gradient.outputs, height = arguments.images.axes[1].windows,
                      width = arguments.images.axes[2].windows;
        const sliding::Axis rows{height, width * channels, height, 1, 0, 1, 1},
            columns{width, channels, width, 1, 0, 1, 1};
        return {arguments.cotangent,
                arguments.images.count,
                height * width * channels,
                channels,
                1,
                {{1, 0, 1, 1, 0, 1, 1}, rows, columns}};
    }

    int64_t offset_of(const Panel& panel) const { return kPoints * padded_inputs_ * panel.first_output; }

    bool add_span(Range span, int64_t chunk, Range some_panels, float* totals, int64_t first_tile) const {
        Spectra pixels(chunk, filter_.inputs), cotangents(chunk, std::min(kPanelWidth, filter_.outputs));
        const int64_t room = round_up(frame_.room_for(span), 16);
        const size_t bytes =
            (pixels.size() + cotangents.size() + room + cotangent_frame_.room_for(span)) * sizeof(float);
        pixels.data = static_cast<float*>(threads::scratch(threads::Owner::kTask, bytes));
        if (pixels.data == nullptr) return false;
        cotangents.data = pixels.data + pixels.size();
        const float* const elements = frame_.covering(span, cotangents.data + cotangents.size());
        const float* const outputs = cotangent_frame_.covering(span, cotangents.data + cotangents.size() + room);
        return for_each_part(span, chunk, [&](Range some) {
            evaluate<FromPixels>(tiles_, some, frame_, elements, filter_.inputs, pixels);
            Fetcher fetcher;
            fetcher.add_pixels(tiles_, after(some, span));
            fetcher.add_pixels(cotangents_, after(some, span));
            for (int64_t index = some_panels.begin; index < some_panels.end; ++index) {
                const Panel panel = panels_[index];
                evaluate<FromOutputs>(cotangents_, some, cotangent_frame_, outputs + panel.first_output, panel.columns,
                                      cotangents);
                with_vectors(panel.width, [&](auto vectors) {
                    correlate<vectors()>(pixels, some.end - some.begin, padded_inputs_, cotangents,
                                         totals + offset_of(panel), some.begin == first_tile, fetcher);
                });
            }
            return true;
        });
    }

    // Turns the totals of some inputs into packed weights. Returns whether those are finite, and no vector of them
    // is a mere remainder of its terms.
    bool interpolate(Range inputs, const float* totals, int64_t terms, int64_t size, float* packed) const {
        for (int64_t index = 0; index < panels_.count(); ++index) {
            const Panel panel = panels_[index];
            const int64_t tap_stride = filter_.inputs * panel.width;
            for (int64_t at = inputs.begin * panel.width; at < inputs.end * panel.width; at += kLanes) {
                const simd::FirstLanes<float> present(std::min(kLanes, panel.columns - at % panel.width));
                V sums[kPoints], taps[kTaps * kTaps];
                for (int point = 0; point < kPoints; ++point) {
                    const float* term = totals + offset_of(panel) + point * padded_inputs_ * panel.width + at;
                    sums[point] = present.load(term);
                    for (int64_t later = 1; later < terms; ++later) sums[point] += present.load(term + later * size);
                }
                float *const from = reinterpret_cast<float*>(sums), *const to = reinterpret_cast<float*>(taps);
                transform<ToWeights>({from, kPixels * kLanes, kLanes}, {to, kTaps * kLanes, kLanes});
                const float result = gemm::magnitude(to, kTaps * kTaps * kLanes);
                if (!std::isfinite(result) || result < gemm::magnitude(from, kPoints * kLanes) * (kLeastShare / 8))
                    return false;
                for (int tap = 0; tap < kTaps * kTaps; ++tap)
                    simd::store(packed + panel.packed + tap * tap_stride + at, taps[tap]);
            }
        }
        return true;
    }

    const Panels panels_;
    const conv::Filter& filter_;
    const int64_t padded_inputs_;
    const Images tiles_, cotangents_;
    const Frame frame_, cotangent_frame_;
};

}  // namespace
}  // namespace winograd

OPRUNTIME_KERNEL(winograd_weight_gradient_float32) {
    const bool is_done = winograd::WeightGradient(*reinterpret_cast<const conv::GradientArguments*>(words)).run();
    return is_done ? kDone : conv_weight_gradient_float32(words, status);
}
