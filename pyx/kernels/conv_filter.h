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
    int64_t columns, width;         // the width is in whole vectors
    int64_t first_output, first_input;
    int64_t weights, packed;        // where it begins in each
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
        group_size_ = round_up(filter_.outputs, simd::kLanes<T>) * depth;
    }

    int64_t count() const { return filter_.groups * per_group_; }
    int64_t packed_size() const { return filter_.groups * group_size_; }
    bool overreads_images() const { return is_depthwise && filter_.outputs % simd::kLanes<T> != 0; }

    // How many threads pay off for this many windows.
    int64_t threads_for(int64_t windows) const {
        constexpr double kVectorsPerNanosecond = 4;
        return threads::worthwhile(double(windows) * (packed_size() / simd::kLanes<T> + 8) / kVectorsPerNanosecond);
    }

    Panel operator[](int64_t index) const {
        const int64_t group = index / per_group_, column = index % per_group_ * kWidth;
        const int64_t columns = std::min(kWidth, filter_.outputs - column);
        return {columns,
                round_up(columns, simd::kLanes<T>),
                group * filter_.outputs + column,
                is_depthwise ? column : group * filter_.inputs,
                group * filter_.group_stride + column * filter_.output_stride,
                group * group_size_ + column * depth};
    }

    // Calls visit(panel, where a row begins when packed, its first weight, the stride of its weights) for every row.
    template <class Visit>
    void for_each_row(const Visit& visit) const {
        const int64_t tasks = std::min<int64_t>(count(), threads::worthwhile(packed_size()));
        threads::parallel_for(tasks, [&](int64_t task) {
            const Range some = threads::share(count(), task, tasks);
            for (int64_t index = some.begin; index < some.end; ++index) visit_rows((*this)[index], visit);
        });
    }

    const bool is_depthwise;
    const int64_t depth;

private:
    static constexpr int64_t kWidth = kPanelVectors * simd::kLanes<T>;

    template <class Visit>
    void visit_rows(const Panel& panel, const Visit& visit) const {
        const auto& [planes, rows, columns] = filter_.taps;
        for (int64_t input = 0; input < filter_.inputs; ++input) {
            T* const weights = pointer<T>(filter_.address) + panel.weights + input * filter_.input_stride;
            int64_t packed = panel.packed + input * panel.width;
            for (int64_t plane = 0; plane < planes.count; ++plane) {
                for (int64_t row = 0; row < rows.count; ++row) {
                    for (int64_t column = 0; column < columns.count; ++column) {
                        const int64_t tap = plane * planes.stride + row * rows.stride + column * columns.stride;
                        visit(panel, packed, weights + tap, filter_.output_stride);
                        packed += filter_.inputs * panel.width;
                    }
                }
            }
        }
    }

    Filter filter_;
    int64_t per_group_, group_size_;
};

}  // namespace conv
