// Convolution by Winograd's method. See winograd_tiles.h.
#include "vector_math.h"
#include "winograd_tiles.h"

namespace winograd {
namespace {

// At each point, the tiles' pixels times a panel's weights. The tiles come in whole strips.
template <int Vectors>
__attribute__((noinline)) void multiply(const Spectra pixels, int64_t tiles, int64_t inputs, const float* weights,
                                        const Spectra products, Fetcher& fetcher) {
    constexpr int rows = kStripTiles * (Vectors + 1) <= simd::kRegisters + 8 ? kStripTiles : kStripTiles / 2;
    const int64_t matrix = inputs * Vectors * kLanes,
                  ahead_step = std::min<int64_t>(64, Vectors * simd::kVectorBytes * rows / tiles);
    fetcher.spread_over((kPoints - 4) * (tiles / rows) * ceil_div(inputs, kLanes));
    for (int point = 0; point < kPoints; ++point, weights += matrix) {
        const float* ahead = weights + matrix;
        for (int64_t tile = 0; tile < tiles; tile += rows) {
            V sums[rows][Vectors];
            simd::for_each_sum(sums, [](V& sum, int, int) { sum = V{}; });
            const float* b = weights;
            for (int64_t first = 0; first < inputs; first += kLanes) {
                fetcher.step();
                const float *a = pixels.at(point, first) + tile * kLanes, *end = a + std::min(kLanes, inputs - first);
                do {
                    simd::for_each_sum(sums, [&](V& sum, int row, int lane) {
                        sum = plus(sum, a[row * kLanes], simd::load(b + lane));
                    });
                    if (Vectors > 1) __builtin_prefetch(ahead = displaced(ahead, ahead_step), 0, 2);
                    b += Vectors * kLanes;
                } while (++a != end);
            }
            float* const c = products.at(point, 0) + tile * kLanes;
            simd::for_each_sum(sums, [&](V& sum, int row, int lane) {
                simd::store(c + lane / kLanes * products.run_stride + row * kLanes, sum);
            });
        }
    }
}

OPRUNTIME_INLINE bool is_any_above(V x, V bounds) {
#if defined(OPRUNTIME_AVX512)
    return _mm512_cmp_ps_mask(x, bounds, _CMP_GT_OQ) != 0;
#elif defined(OPRUNTIME_AVX2)
    return _mm256_movemask_ps(V(x > bounds)) != 0;
#else
    return simd::fold(x > bounds, [](auto a, auto b) { return a | b; }) != 0;
#endif
}

// The words of a direct convolution, and then the address of the transformed weights.
struct Arguments : conv::Arguments {
    int64_t transformed;
};

class Convolution {
public:
    explicit Convolution(const Arguments& arguments)
        : arguments_(arguments),
          panels_(arguments.filter),
          tiles_(tiled(arguments.images, kPixels)),
          frame_(tiles_, tiles_.channels % kLanes != 0) {}

    int run() const {
        const int64_t tiles = tiles_.windows();
        if (tiles == 0) return kDone;
        if (tiles_.is_beyond_memory()) return kOutOfMemory;
        const Cut cut(tiles_, frame_, arguments_.filter);
        const int64_t tasks =
            cut.threads == 1 ? 1 : cut.threads * std::clamp<int64_t>(tiles / cut.threads / cut.span / 4, 1, 8);
        return threads::run_tasks(tasks, [&](int64_t task) {
            const Range own = threads::share(tiles, task, tasks, kStripTiles);
            return for_each_part(own, cut.span, [&](Range span) { return convolve_span(span, cut.chunk); });
        });
    }

private:
    static constexpr int kWindows = kOutputs * kOutputs;

    bool convolve_span(Range span, int64_t chunk) const {
        const int64_t inputs = tiles_.channels;
        Spectra pixels(chunk, inputs), products(chunk, std::min(kPanelWidth, arguments_.filter.outputs));
        const size_t bytes = (pixels.size() + products.size() + frame_.room_for(span)) * sizeof(float);
        pixels.data = static_cast<float*>(threads::scratch(threads::Owner::kTask, bytes));
        if (pixels.data == nullptr) return false;
        products.data = pixels.data + pixels.size();
        const float* const elements = frame_.covering(span, products.data + products.size());
        return for_each_part(span, chunk, [&](Range some) {
            const int64_t count = some.end - some.begin, padded = round_up(count, kStripTiles);
            evaluate<FromPixels>(tiles_, some, frame_, elements, inputs, pixels);
            for (int64_t input = 0; input < inputs && count != padded; input += kLanes) {
                for (int point = 0; point < kPoints; ++point)
                    std::fill_n(pixels.at(point, input) + count * kLanes, (padded - count) * kLanes, 0);
            }
            Fetcher fetcher;
            for (const int64_t address : {arguments_.residual, arguments_.output})
                fetcher.add(tiles_, some, address, arguments_.output_strides, arguments_.filter.outputs);
            fetcher.add_pixels(tiles_, after(some, span));
            for (int64_t index = 0; index < panels_.count(); ++index) {
                const Panel panel = panels_[index];
                const float* weights =
                    pointer<const float>(arguments_.transformed) + panel.packed / (kTaps * kTaps) * kPoints;
                with_vectors(panel.width, [&](auto vectors) {
                    multiply<vectors()>(pixels, padded, inputs, weights, products, fetcher);
                });
                for_each_tile(tiles_, some, [&](int64_t tile, const Point& place) {
                    if (!deliver(products, tile, place, panel)) convolve_directly(elements, place, panel);
                });
            }
            return true;
        });
    }

    // The part of a tile that lies within the output.
    struct Patch {
        int64_t rows, columns, offset;
    };

    Patch patch_at(Point place) const {
        const auto& axes = arguments_.images.axes;
        place.at[2] *= kOutputs, place.at[3] *= kOutputs;
        return {std::min<int64_t>(kOutputs, axes[1].windows - place.at[2]),
                std::min<int64_t>(kOutputs, axes[2].windows - place.at[3]), place.dot(arguments_.output_strides)};
    }

    // Whether all is finite, and each output is in some channel near enough to that channel's largest in the tile.
    OPRUNTIME_INLINE static bool is_sound(const V (&outputs)[kWindows], const Patch& patch) {
        using Bits = simd::Vec<int32_t>;  // which order magnitudes, with NaN last
        V sizes[kWindows];
        Bits largest{};
        OPRUNTIME_UNROLL for (int at = 0; at < kWindows; ++at) {
            sizes[at] = simd::absolute(outputs[at]);
            largest = largest > Bits(sizes[at]) ? largest : Bits(sizes[at]);
        }
        const V least = V(largest) * kLeastShare, infinity = simd::splat(std::numeric_limits<float>::infinity());
        if (is_any_above(largest < Bits(infinity) ? V{} : infinity, V{})) return false;
        const auto is_lost = [&](int at) {
            return at / kOutputs < patch.rows && at % kOutputs < patch.columns && is_any_above(least, V{});
        };
        OPRUNTIME_UNROLL for (int at = 0; at < kWindows; ++at) {
            if (__builtin_expect(!is_any_above(sizes[at], least), false) && is_lost(at)) return false;
        }
        return true;
    }

    __attribute__((noinline)) bool deliver(const Spectra& products, int64_t tile, const Point& place,
                                           const Panel& panel) const {
        const Patch patch = patch_at(place);
        const int64_t down = arguments_.output_strides.at[2], across = arguments_.output_strides.at[3];
        const bool relu = arguments_.relu;
        for (int64_t lane = 0; lane < panel.columns; lane += kLanes) {
            V outputs[kWindows];
            transform<ToOutputs>(products.of<const float>(tile, lane),
                                 {reinterpret_cast<float*>(outputs), kOutputs * kLanes, kLanes});
            if (!is_sound(outputs, patch)) return false;
            const int64_t channel = panel.first_output + lane, count = std::min(kLanes, panel.columns - lane);
            const simd::FirstLanes<float> present(count);
            float* const to = pointer<float>(arguments_.output) + patch.offset + channel;
            const float* const residual =
                arguments_.residual ? pointer<float>(arguments_.residual) + patch.offset + channel : nullptr;
            const V bias = arguments_.bias ? present.load(pointer<float>(arguments_.bias) + channel) : V{};
            if (count == kLanes && patch.rows * patch.columns == kWindows) {
                const auto offset = [&](int at) { return at / kOutputs * down + at % kOutputs * across; };
                OPRUNTIME_UNROLL for (int at = 0; at < kWindows; ++at) {
                    V value = outputs[at] + bias;
                    if (residual) value += simd::load(residual + offset(at));
                    simd::store(to + offset(at), relu ? simd::rectify(value) : value);
                }
                continue;
            }
            V spilled[kWindows];
            OPRUNTIME_UNROLL for (int at = 0; at < kWindows; ++at) spilled[at] = outputs[at] + bias;
            for (int64_t row = 0; row < patch.rows; ++row) {
                for (int64_t column = 0, offset = row * down; column < patch.columns; ++column, offset += across) {
                    V value = spilled[row * kOutputs + column];
                    if (residual) value += present.load(residual + offset);
                    present.store(to + offset, relu ? simd::rectify(value) : value);
                }
            }
        }
        return true;
    }

    __attribute__((noinline)) void convolve_directly(const float* elements, const Point& place,
                                                     const Panel& panel) const {
        const Patch patch = patch_at(place);
        int64_t sources[kWindows], targets[kWindows];
        for (int64_t at = 0; at < patch.rows * patch.columns; ++at) {
            const Point within{{0, 0, at / patch.columns, at % patch.columns}};
            sources[at] = place.dot(frame_.window_strides) + within.dot(frame_.tap_strides);
            targets[at] = patch.offset + within.dot(arguments_.output_strides);
        }
        conv::Run runs[kTaps * kTaps], *end = runs;
        sliding::for_each_tap(arguments_.images,
                              [&](const Point& tap) { *end++ = {tap.dot(frame_.tap_strides), tiles_.channels}; });
        conv::Tiles<float> tiles{};
        arguments_.aim(tiles, elements, panel);
        tiles.a_step = 1;
        tiles.sources = sources, tiles.targets = targets;
        tiles.runs = runs, tiles.runs_end = end;
        tiles.relu = arguments_.relu;
        tiles.ahead = reinterpret_cast<const char*>(runs);
        multiply_rows(tiles, patch.rows * patch.columns);
    }

    const Arguments& arguments_;
    const Panels panels_;
    const Images tiles_;
    const Frame frame_;
};

}  // namespace
}  // namespace winograd

OPRUNTIME_KERNEL(winograd_float32) {
    return winograd::Convolution(*reinterpret_cast<const winograd::Arguments*>(words)).run();
}

// The words are a filter, its panels, and where they go: each becomes a matrix for each point.
OPRUNTIME_KERNEL(winograd_pack_float32) {
    using namespace winograd;
    const conv::Filter& filter = *reinterpret_cast<const conv::Filter*>(words);
    const int64_t* const addresses = reinterpret_cast<const int64_t*>(&filter + 1);
    const Panels panels(filter);
    const int64_t tasks = std::min<int64_t>(filter.inputs, threads::worthwhile(0.3 * panels.packed_size()));
    threads::parallel_for(tasks, [&](int64_t task) {
        const Range inputs = threads::share(filter.inputs, task, tasks);
        for (int64_t index = 0; index < panels.count(); ++index) {
            const Panel panel = panels[index];
            const float* const from = pointer<const float>(addresses[0]) + panel.packed;
            float* const to = pointer<float>(addresses[1]) + panel.packed / (kTaps * kTaps) * kPoints;
            const int64_t matrix = filter.inputs * panel.width;
            for (int64_t at = inputs.begin * panel.width; at < inputs.end * panel.width; at += kLanes) {
                transform<FromWeights>({from + at, kTaps * matrix, matrix}, {to + at, kPixels * matrix, matrix});
            }
        }
    });
    return kDone;
}
