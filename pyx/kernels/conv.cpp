// Convolution into channels-last images, as a product of the windows, read where they lie, and packed weights.
//
// A task takes a chunk of windows whose elements stay in the level 2 cache. They meet the weights one block at a
// time, in the order in which those are packed, while the next block is fetched.
#include "conv.h"

namespace conv {
namespace {

constexpr int64_t kChunkBytes = 224 * 1024;
constexpr int64_t kFewestWindows = 96, kMostWindows = 1024;  // of a chunk
constexpr int64_t kBlockDepth = 768;

template <class T>
class Convolution {
public:
    explicit Convolution(const Arguments& arguments)
        : arguments_(arguments), panels_(arguments.filter), frame_(arguments.images, panels_.overreads_images()) {}

    int run() {
        const Images& images = arguments_.images;
        const int64_t windows = images.windows();
        if (windows == 0 || panels_.count() == 0) return kDone;
        if (images.is_beyond_memory() || !list_runs()) return kOutOfMemory;

        // Threads share out the larger operand, and each reads all of the smaller.
        const int64_t threads = panels_.threads_for(windows);
        const bool shares_weights = panels_.packed_size() > 2 * windows * images.channels;
        const int64_t parts = threads > 1 && shares_weights ? std::min(panels_.count(), 2 * threads) : 1;
        const int64_t longest = std::clamp(frame_.windows_in(kChunkBytes), kFewestWindows, kMostWindows);
        const int64_t chunks = std::min(windows, round_up(ceil_div(windows, longest), ceil_div(threads, parts)));
        const int64_t cells = chunks * parts, tasks = threads > 1 ? cells : 1;
        return threads::run_tasks(tasks, [&](int64_t task) {
            for (int64_t cell = task; cell < cells; cell += tasks) {
                const Range some_panels = threads::share(panels_.count(), cell / chunks, parts);
                if (!convolve_chunk(threads::share(windows, cell % chunks, chunks), some_panels)) return false;
            }
            return true;
        });
    }

private:
    // Cuts a window's elements, in the order of the packed rows, into evenly spaced runs that fit in a block.
    bool list_runs() {
        const int64_t inputs = arguments_.filter.inputs, pieces = ceil_div(inputs, kBlockDepth);
        const size_t bytes = arguments_.images.taps() * pieces * sizeof(Run);
        runs_ = runs_end_ = static_cast<Run*>(threads::scratch(threads::Owner::kKernel, bytes));
        if (runs_ == nullptr) return false;
        step_ = inputs == 1 ? frame_.tap_strides.at[sliding::kRank] : 1;
        sliding::for_each_tap(arguments_.images, [&](const Point& tap) {
            for (int64_t piece = 0; piece < pieces; ++piece) {
                const Range some = threads::share(inputs, piece, pieces);
                const Run run{tap.dot(frame_.tap_strides) + some.begin, some.end - some.begin};
                const bool continues = runs_end_ != runs_ && runs_end_[-1].length + run.length <= kBlockDepth &&
                                       runs_end_[-1].offset + runs_end_[-1].length * step_ == run.offset;
                if (continues) runs_end_[-1].length += run.length;
                else *runs_end_++ = run;
            }
        });
        return true;
    }

    bool convolve_chunk(Range windows, Range some_panels) const {
        const int64_t rows = windows.end - windows.begin, table = round_up(rows, 8);
        const size_t bytes = 2 * table * sizeof(int64_t) + frame_.room_for(windows) * sizeof(T);
        int64_t* const sources = static_cast<int64_t*>(threads::scratch(threads::Owner::kTask, bytes));
        if (sources == nullptr) return false;
        int64_t *const targets = sources + table, row = 0;
        const Point from = frame_.window_strides, to = arguments_.output_strides;
        sliding::for_each_row(windows, window_counts(arguments_.images), [&](const Point& point, int64_t length) {
            const int64_t source = point.dot(from), target = point.dot(to);
            for (int64_t index = 0; index < length; ++index, ++row) {
                sources[row] = source + index * from.at[sliding::kRank];
                targets[row] = target + index * to.at[sliding::kRank];
            }
        });
        const T* const elements = frame_.covering(windows, reinterpret_cast<T*>(targets + table));

        Tiles<T> tiles{};
        tiles.is_depthwise = panels_.is_depthwise;
        tiles.a_step = step_;
        tiles.sources = sources;
        tiles.targets = targets;
        for (int64_t index = some_panels.begin; index < some_panels.end; ++index) {
            convolve_panel(tiles, elements, rows, panels_[index]);
        }
        return true;
    }

    void convolve_panel(Tiles<T>& tiles, const T* elements, int64_t rows, const Panel& panel) const {
        arguments_.aim(tiles, elements, panel);
        tiles.ahead_step = std::min<int64_t>(64, ceil_div(panel.width * sizeof(T), ceil_div(rows, tile_rows(2))));
        tiles.runs_end = runs_;
        do {
            int64_t depth = 0;
            tiles.runs = tiles.runs_end;
            while (tiles.runs_end != runs_end_ && depth + tiles.runs_end->length <= kBlockDepth) {
                depth += tiles.runs_end++->length;
            }
            const T* const next = tiles.b + depth * panel.width;
            tiles.ahead = reinterpret_cast<const char*>(next);
            tiles.relu = arguments_.relu && tiles.runs_end == runs_end_;
            multiply_rows(tiles, rows);
            tiles.b = next;
            tiles.bias = nullptr;
            tiles.addend = tiles.c;
        } while (tiles.runs_end != runs_end_);
    }

    const Arguments& arguments_;
    const Panels<T> panels_;
    const sliding::Frame<T> frame_;
    Run *runs_, *runs_end_;
    int64_t step_;
};

// The words are a filter, and where its panels go.
template <class T>
int pack(const int64_t* words) {
    Panels<T>(*reinterpret_cast<const Filter*>(words)).pack(pointer<T>(words[sizeof(Filter) / sizeof(int64_t)]));
    return kDone;
}

template <class T>
int convolve(const int64_t* words) {
    return Convolution<T>(*reinterpret_cast<const Arguments*>(words)).run();
}

}  // namespace
}  // namespace conv

OPRUNTIME_KERNEL(conv_float32) { return conv::convolve<float>(words); }
OPRUNTIME_KERNEL(conv_float64) { return conv::convolve<double>(words); }
OPRUNTIME_KERNEL(conv_pack_float32) { return conv::pack<float>(words); }
OPRUNTIME_KERNEL(conv_pack_float64) { return conv::pack<double>(words); }
