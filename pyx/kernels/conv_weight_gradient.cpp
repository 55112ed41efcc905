// The gradient of a convolution's weights. The tiles' rows are the elements of a window, and they sum over windows.
//
// The sums are laid out as packed weights. Threads that share out the windows keep sums of their own, which are
// added in order.
#include "conv.h"

namespace conv {
namespace {

constexpr int64_t kChunkBytes = 128 * 1024;
constexpr int64_t kFewestWindows = 128, kMostWindows = 512;  // of a chunk

template <class T>
class WeightGradient {
public:
    explicit WeightGradient(const GradientArguments& arguments)
        : arguments_(arguments), panels_(arguments.gradient), frame_(arguments.images, panels_.overreads_images()) {}

    int run() {
        const Images& images = arguments_.images;
        const int64_t windows = images.windows(), size = panels_.packed_size();
        if (size == 0) return kDone;
        if (images.is_beyond_memory()) return kOutOfMemory;
        const int64_t threads = panels_.threads_for(windows);
        const bool shares_weights = 4 * size > windows * images.channels;
        const int64_t parts = shares_weights ? std::min(panels_.count(), threads) : 1;
        const int64_t terms = std::min(windows, threads / parts);

        const int64_t table = round_up(panels_.depth, 8);
        void* memory = threads::scratch(threads::Owner::kKernel, table * sizeof(int64_t) + terms * size * sizeof(T));
        if (memory == nullptr) return kOutOfMemory;
        int64_t* source = sources_ = static_cast<int64_t*>(memory);
        T* const sums = reinterpret_cast<T*>(sources_ + table);
        sliding::for_each_tap(images, [&](const Point& tap) {
            const int64_t offset = tap.dot(frame_.tap_strides);
            for (int64_t input = 0; input < arguments_.gradient.inputs; ++input) *source++ = offset + input;
        });

        const int outcome = threads::run_tasks(terms * parts, [&](int64_t task) {
            const Range some_panels = threads::share(panels_.count(), task / terms, parts);
            return sum_term(threads::share(windows, task % terms, terms), some_panels, sums + task % terms * size);
        });
        if (outcome == kDone) panels_.unpack_sum(sums, terms);
        return outcome;
    }

private:
    bool sum_term(Range windows, Range some_panels, T* sums) const {
        const int64_t count = windows.end - windows.begin;
        const int64_t longest = std::clamp(frame_.windows_in(kChunkBytes), kFewestWindows, kMostWindows);
        const int64_t chunks = ceil_div(count, longest);
        for (int64_t chunk = 0; chunk < chunks; ++chunk) {
            const Range some = threads::share(count, chunk, chunks);
            if (!add_chunk({windows.begin + some.begin, windows.begin + some.end}, some_panels, sums, chunk == 0)) {
                return false;
            }
        }
        return true;
    }

    struct Tables {
        alignas(64) T cotangent[kMostWindows * kPanelVectors * simd::kLanes<T>];
        Run runs[kMostWindows];
    };

    bool add_chunk(Range windows, Range some_panels, T* sums, bool is_first) const {
        const int64_t depth = panels_.depth, table = round_up(depth, 8);
        const size_t bytes = sizeof(Tables) + table * sizeof(int64_t) + frame_.room_for(windows) * sizeof(T);
        Tables* const tables = static_cast<Tables*>(threads::scratch(threads::Owner::kTask, bytes));
        if (tables == nullptr) return false;
        int64_t* const targets = reinterpret_cast<int64_t*>(tables + 1);
        const T* const elements = frame_.covering(windows, reinterpret_cast<T*>(targets + table));

        Tiles<T> tiles{};
        tiles.is_depthwise = panels_.is_depthwise;
        tiles.a_step = frame_.window_strides.at[sliding::kRank];
        tiles.sources = sources_;
        tiles.targets = targets;
        tiles.ahead = reinterpret_cast<const char*>(tables);
        Run* end = tables->runs;
        sliding::for_each_row(windows, window_counts(arguments_.images), [&](const Point& point, int64_t length) {
            *end++ = {point.dot(frame_.window_strides), length};
        });
        tiles.runs = tables->runs;
        tiles.runs_end = end;
        for (int64_t index = some_panels.begin; index < some_panels.end; ++index) {
            const Panel panel = panels_[index];
            if (tiles.columns != panel.width) {
                for (int64_t row = 0; row < depth; ++row) targets[row] = row * panel.width;
            }
            tiles.columns = panel.width;
            tiles.a = elements + panel.first_input;
            tiles.b = packed_cotangent(windows, panel, tables->cotangent);
            tiles.c = sums + panel.packed;
            tiles.addend = is_first ? nullptr : tiles.c;
            multiply_rows(tiles, depth);
        }
        return true;
    }

    const T* packed_cotangent(Range windows, const Panel& panel, T* room) const {
        constexpr int64_t lanes = simd::kLanes<T>;
        const int64_t channels = arguments_.gradient.groups * arguments_.gradient.outputs, last = panel.width - lanes;
        const T* from = pointer<const T>(arguments_.cotangent) + windows.begin * channels + panel.first_output;
        if (channels == panel.width && channels == panel.columns) return from;
        const simd::FirstLanes<T> present(panel.columns - last);
        T* to = room;
        for (int64_t window = windows.begin; window < windows.end; ++window, from += channels, to += panel.width) {
            for (int64_t lane = 0; lane < last; lane += lanes) simd::store(to + lane, simd::load(from + lane));
            simd::store(to + last, present.load(from + last));
        }
        return room;
    }

    const GradientArguments& arguments_;
    const Panels<T> panels_;
    const sliding::Frame<T> frame_;
    int64_t* sources_;
};

template <class T>
int weight_gradient(const int64_t* words) {
    return WeightGradient<T>(*reinterpret_cast<const GradientArguments*>(words)).run();
}

}  // namespace
}  // namespace conv

OPRUNTIME_KERNEL(conv_weight_gradient_float32) { return conv::weight_gradient<float>(words); }
OPRUNTIME_KERNEL(conv_weight_gradient_float64) { return conv::weight_gradient<double>(words); }
