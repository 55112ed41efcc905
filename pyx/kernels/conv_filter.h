// A convolution's weights, and the panels in which the tiles read them.
#pragma once

#include "conv_tiles.h"
#include "sliding.h"

namespace conv {

using sliding::Images;
using sliding::Point;
using threads::Range;

// The words that `_filter_words` in backends/cpu/convolution.py gives. Channels are counted within a group.
struct Filter {
    int64_t address, groups, group_stride, outputs, output_stride, inputs, input_stride;
    struct {
        int64_t count, stride;
    } taps[sliding::kRank];
};

// Some output channels of one group. Packed, it has a row for each tap and input channel, in that order.
struct Panel {
    int64_t columns, width;  // the width is in whole vectors
    int64_t first_output, first_input;
    int64_t weights, packed;  // where it begins in each
};

template <class T>
class Panels {
public:
    explicit Panels(const Filter& filter)
        : is_depthwise(filter.groups > 1 && filter.inputs == 1 && filter.outputs == 1),
          depth(filter.taps[0].count * filter.taps[1].count * filter.taps[2].count * filter.inputs),
          filter_(filter) {
        if (is_depthwise) {  // the groups are the columns
            std::swap(filter_.outputs, filter_.groups);
            filter_.output_stride = filter.group_stride;
        }
        per_group_ = ceil_div(filter_.outputs, kWidth);
        group_size_ = round_up(filter_.outputs, kLanes) * depth;
    }

    int64_t count() const { return filter_.groups * per_group_; }
    int64_t packed_size() const { return filter_.groups * group_size_; }
    bool overreads_images() const { return is_depthwise && filter_.outputs % kLanes != 0; }

    // How many threads pay off for this many windows.
    int64_t threads_for(int64_t windows) const {
        constexpr double kVectorsPerNanosecond = 4;
        return threads::worthwhile(double(windows) * (packed_size() / kLanes + 8) / kVectorsPerNanosecond);
    }

    Panel operator[](int64_t index) const {
        const int64_t group = index / per_group_, column = index % per_group_ * kWidth;
        const int64_t columns = std::min(kWidth, filter_.outputs - column);
        return {columns,
                round_up(columns, kLanes),
                group * filter_.outputs + column,
                is_depthwise ? column : group * filter_.inputs,
                group * filter_.group_stride + column * filter_.output_stride,
                group * group_size_ + column * depth};
    }

    // Moves the weights into panels.
    void pack(T* packed) const {
        for_each_panel([&](const Panel& panel) { pack_panel(panel, packed + panel.packed); });
    }

    // Sets row-major weights to the sum of several sets of panels that follow one another.
    void unpack_sum(const T* packed, int64_t terms) const {
        for_each_panel([&](const Panel& panel) { unpack_panel(panel, packed + panel.packed, terms); });
    }

    const bool is_depthwise;
    const int64_t depth;

private:
    static constexpr int64_t kLanes = simd::kLanes<T>, kWidth = kPanelVectors * kLanes, kMostTurned = 144;

    template <class Visit>
    void for_each_panel(const Visit& visit) const {
        const int64_t tasks = std::min<int64_t>(count(), threads::worthwhile(0.5 * packed_size()));
        threads::parallel_for(tasks, [&](int64_t task) {
            const Range some = threads::share(count(), task, tasks);
            for (int64_t index = some.begin; index < some.end; ++index) visit((*this)[index]);
        });
    }

    // Calls visit(a packed row's number, the offset of its first weight) for the rows of some input channels.
    template <class Visit>
    OPRUNTIME_INLINE void for_each_row(Range inputs, const Visit& visit) const {
        const auto [planes, rows, columns] = filter_.taps;
        const int64_t count = filter_.inputs, stride = filter_.input_stride;
        int64_t first_row = 0;
        for (int64_t plane = 0; plane < planes.count; ++plane) {
            for (int64_t row = 0; row < rows.count; ++row) {
                for (int64_t column = 0; column < columns.count; ++column, first_row += count) {
                    const int64_t tap = plane * planes.stride + row * rows.stride + column * columns.stride;
                    for (int64_t i = inputs.begin; i < inputs.end; ++i) visit(first_row + i, tap + i * stride);
                }
            }
        }
    }

    // The offsets among which one column's weights for some input channels lie.
    Range span_of(Range inputs) const {
        Range span{inputs.begin * filter_.input_stride, (inputs.end - 1) * filter_.input_stride + 1};
        for (const auto& [count, stride] : filter_.taps) (stride < 0 ? span.begin : span.end) += (count - 1) * stride;
        return span;
    }

    // Where a column's weights lie close together, a stretch of each is transposed into `turned` first.
    void pack_panel(const Panel& panel, T* packed) const {
        constexpr int64_t group = simd::kGroup<T>;
        alignas(64) T turned[kMostTurned * kWidth];
        const T* const weights = pointer<const T>(filter_.address) + panel.weights;
        const int64_t stride = filter_.output_stride, width = panel.width;
        const int64_t at_once = std::max<int64_t>(1, kMostTurned / std::max<int64_t>(1, filter_.input_stride));
        for (int64_t input = 0; input < filter_.inputs && depth != 0; input += at_once) {
            const Range inputs{input, std::min(input + at_once, filter_.inputs)}, span = span_of(inputs);
            const int64_t length = span.end - span.begin;
            const bool turns = stride != 1 && panel.columns == width && group <= length && length <= kMostTurned;
            for (int64_t lane = 0; turns && lane < width; lane += kLanes) {
                for (int64_t next = 0; next < length; next += group) {
                    const int64_t at = std::min(next, length - group);
                    simd::transpose(weights + lane * stride + span.begin + at, stride, turned + at * width + lane,
                                    width);
                }
            }
            for_each_row(inputs, [&](int64_t row, int64_t offset) {
                const T* from = turns ? turned + (offset - span.begin) * width : weights + offset;
                T* to = packed + row * width;
                if (turns || (stride == 1 && panel.columns == width)) {
                    for (int64_t lane = 0; lane < width; lane += kLanes)
                        simd::store(to + lane, simd::load(from + lane));
                } else {
                    simd::store(to + width - kLanes, simd::Vec<T>{});
                    for (int64_t column = 0; column < panel.columns; ++column) to[column] = from[column * stride];
                }
            });
        }
    }

    // A vector's worth of each column's weights is summed into `sums`, and then transposed.
    void unpack_panel(const Panel& panel, const T* packed, int64_t terms) const {
        alignas(64) T sums[kLanes * kWidth];
        T* const weights = pointer<T>(filter_.address) + panel.weights;
        const int64_t stride = filter_.output_stride, width = panel.width, taps = depth / filter_.inputs;
        for (int64_t first = 0, input = 0, tap = 0; first < depth; first += kLanes) {
            const int64_t length = std::min(kLanes, depth - first);
            for (int64_t at = 0; at < length; ++at) {
                const T* row = packed + (tap * filter_.inputs + input) * width;
                for (int64_t lane = 0; lane < width; lane += kLanes) {
                    simd::Vec<T> sum{};
                    for (int64_t term = 0; term < terms; ++term) sum += simd::load(row + term * packed_size() + lane);
                    simd::store(sums + at * width + lane, sum);
                }
                if (++tap == taps) tap = 0, ++input;
            }
            int64_t column = 0;
            for (; length == kLanes && column + simd::kGroup<T> <= panel.columns; column += simd::kGroup<T>) {
                simd::transpose(sums + column, width, weights + column * stride + first, stride);
            }
            for (; column < panel.columns; ++column) {
                for (int64_t at = 0; at < length; ++at)
                    weights[column * stride + first + at] = sums[at * width + column];
            }
        }
    }

    Filter filter_;
    int64_t per_group_, group_size_;
};

}  // namespace conv
