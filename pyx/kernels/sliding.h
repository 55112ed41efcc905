// Windows that slide over a batch of images, which convolution and pooling share.
#pragma once

#include <cstring>

#include "threads.h"
#include "vector_transpose.h"

namespace sliding {

using threads::Range;

constexpr int kRank = 3;  // images with fewer axes get leading ones of size 1

// Tap t of window i lies at first + i * step + t * spacing. What is outside [0, size) is padding.
struct Axis {
    int64_t size, stride, windows, step, first, taps, spacing;

    int64_t extent() const { return (windows - 1) * step + (taps - 1) * spacing + 1; }
    bool needs_padding() const { return first < 0 || first + extent() > size; }
};

// The words that `image_words` in backends/cpu/sliding.py gives. Strides count elements.
struct Images {
    int64_t address, count, stride, channels, channel_stride;
    Axis axes[kRank];

    int64_t windows() const { return count * axes[0].windows * axes[1].windows * axes[2].windows; }
    int64_t taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }

    // Whether padding makes what the windows cover so large that counting its bytes could overflow.
    bool is_beyond_memory() const {
        double elements = (count + 1.0) * (channels + 1.0);
        for (const Axis& axis : axes) {
            elements *= (axis.windows - 1.0) * axis.step + (axis.taps - 1.0) * axis.spacing + 1;
        }
        return elements > 0x1p56;
    }
};

// An image's number and a place along each axis, or a size or a stride for each of those.
struct Point {
    int64_t at[1 + kRank];

    int64_t dot(const Point& other) const {
        return at[0] * other.at[0] + at[1] * other.at[1] + at[2] * other.at[2] + at[3] * other.at[3];
    }
};

inline Point point_at(int64_t index, const Point& sizes) {
    Point point;
    for (int axis = kRank; axis > 0; --axis) point.at[axis] = index % sizes.at[axis], index /= sizes.at[axis];
    point.at[0] = index;
    return point;
}

// Calls visit(first point, length) for each piece of a row in some points, which are numbered in row-major order.
template <class Visit>
OPRUNTIME_INLINE void for_each_row(Range points, const Point& sizes, const Visit& visit) {
    Point point = point_at(points.begin, sizes);
    for (int64_t left = points.end - points.begin; left > 0;) {
        const int64_t length = std::min(left, sizes.at[kRank] - point.at[kRank]);
        visit(point, length);
        left -= length;
        point.at[kRank] = 0;
        for (int axis = kRank - 1; ++point.at[axis] == sizes.at[axis] && axis > 0; --axis) point.at[axis] = 0;
    }
}

inline Point window_counts(const Images& images) {
    return {{images.count, images.axes[0].windows, images.axes[1].windows, images.axes[2].windows}};
}

// Calls visit(a tap's place along each axis) in row-major order. The image's number is 0.
template <class Visit>
OPRUNTIME_INLINE void for_each_tap(const Images& images, const Visit& visit) {
    for (int64_t plane = 0; plane < images.axes[0].taps; ++plane) {
        for (int64_t row = 0; row < images.axes[1].taps; ++row) {
            for (int64_t column = 0; column < images.axes[2].taps; ++column) visit(Point{{0, plane, row, column}});
        }
    }
}

// The images with their padding and with adjacent channels. If they do not lie so in memory, a task
// copies just the part that its windows cover, which then is in its cache.
template <class T>
class Frame {
public:
    // With `overreads`, the tiles read up to a vector past the last channel.
    Frame(const Images& images, bool overreads) : images_(images) {
        is_copied_ = overreads || (images.channel_stride != 1 && images.channels != 1);
        for (const Axis& axis : images.axes) is_copied_ = is_copied_ || axis.needs_padding();
        is_copied_ = is_copied_ && images.taps() * images.channels != 0;
        extents_.at[0] = images.count;
        int64_t dense_stride = images.channels;
        for (int index = kRank; index > 0; --index) {
            const Axis& axis = images.axes[index - 1];
            const int64_t stride = is_copied_ ? dense_stride : axis.stride;
            window_strides.at[index] = axis.step * stride;
            tap_strides.at[index] = axis.spacing * stride;
            dense_stride *= extents_.at[index] = axis.extent();
            origin_ += axis.first * axis.stride;
            reach_ += (axis.taps - 1) * tap_strides.at[index];
        }
        window_strides.at[0] = is_copied_ ? dense_stride : images.stride;
    }

    // How many windows a task should take at once, for their elements to fill `bytes`.
    int64_t windows_in(int64_t bytes) const {
        const int64_t covered = extents_.at[0] * extents_.at[1] * extents_.at[2] * extents_.at[3] * images_.channels;
        const int64_t each = covered / std::max<int64_t>(images_.windows(), 1);
        const int64_t worth_the_overlap = is_copied_ ? reach_ / 4 : 0;
        return std::max<int64_t>(bytes / sizeof(T), worth_the_overlap) / std::max<int64_t>(each, 1);
    }

    // How many elements `covering` needs.
    int64_t room_for(Range windows) const {
        const Range span = span_of(windows);
        return is_copied_ ? span.end - span.begin + simd::kLanes<T> : 0;
    }

    // The address that `window_strides` and `tap_strides` count from, valid for these windows.
    const T* covering(Range windows, T* room) const {
        if (!is_copied_) return pointer<const T>(images_.address) + origin_;
        const Range span = span_of(windows);
        const int64_t channels = images_.channels;
        T* to = room;
        for_each_row({span.begin / channels, span.end / channels}, extents_, [&](const Point& point, int64_t length) {
            copy_row(point, length, to);
            to += length * channels;
        });
        simd::store(to, simd::Vec<T>{});
        return room - span.begin;
    }

    Point window_strides{}, tap_strides{};

private:
    Range span_of(Range windows) const {
        const Point counts = window_counts(images_);
        return {point_at(windows.begin, counts).dot(window_strides),
                point_at(windows.end - 1, counts).dot(window_strides) + reach_ + images_.channels};
    }

    // For a few kilobytes memcpy uses `rep movsb`, which is slow on memory that is not in the nearest caches.
    static void copy_run(const T* from, int64_t count, T* to) {
        constexpr int64_t lanes = simd::kLanes<T>;
        if (count < lanes) return void(std::memcpy(to, from, count * sizeof(T)));
        for (int64_t at = 0; at < count - lanes; at += lanes) simd::store(to + at, simd::load(from + at));
        simd::store(to + count - lanes, simd::load(from + count - lanes));
    }

    void copy_row(const Point& point, int64_t length, T* to) const {
        const int64_t channels = images_.channels, channel_stride = images_.channel_stride;
        const Axis& along = images_.axes[kRank - 1];
        const int64_t start = along.first + point.at[kRank];
        const int64_t begin = std::clamp<int64_t>(-start, 0, length);
        int64_t end = std::clamp(along.size - start, begin, length);
        int64_t offset = point.at[0] * images_.stride + (start + begin) * along.stride;
        for (int index = 1; index < kRank; ++index) {
            const Axis& axis = images_.axes[index - 1];
            const int64_t place = axis.first + point.at[index];
            if (place < 0 || place >= axis.size) end = begin;
            offset += place * axis.stride;
        }
        std::fill(to, to + begin * channels, T{});
        std::fill(to + end * channels, to + length * channels, T{});
        if (begin == end) return;
        const T* from = pointer<const T>(images_.address) + offset;
        to += begin * channels;
        const int64_t count = end - begin, stride = along.stride;
        if (stride == channels && (channel_stride == 1 || channels == 1)) {
            copy_run(from, count * channels, to);
        } else if (channel_stride == 1) {
            for (int64_t i = 0; i < count; ++i) copy_run(from + i * stride, channels, to + i * channels);
        } else {
            gather_channels(from, stride, count, to);
        }
    }

    void gather_channels(const T* from, int64_t stride, int64_t count, T* to) const {
        constexpr int64_t lanes = simd::kLanes<T>, group = simd::kGroup<T>;
        const int64_t channels = images_.channels, channel_stride = images_.channel_stride;
        int64_t channel = 0;
        for (; stride == 1 && count >= group && channel + lanes <= channels; channel += lanes) {
            for (int64_t next = 0; next < count; next += group) {
                const int64_t i = std::min(next, count - group);
                simd::transpose(from + channel * channel_stride + i, channel_stride, to + i * channels + channel,
                                channels);
            }
        }
        for (; channel < channels; ++channel) {
            for (int64_t i = 0; i < count; ++i)
                to[i * channels + channel] = from[channel * channel_stride + i * stride];
        }
    }

    const Images& images_;
    Point extents_;
    int64_t origin_ = 0, reach_ = 0;  // of the first window in memory; from a window's first tap to its last
    bool is_copied_;
};

}  // namespace sliding
