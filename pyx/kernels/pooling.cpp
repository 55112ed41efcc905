// Pooling and its gradients on dense channels-last images, a vector of channels at a time.
#include <limits>

#include "sliding.h"

namespace sliding {
namespace {

// The words that backends/cpu/pooling.py gives. `pooled` has an element for each window and channel.
struct Arguments {
    Images images;
    int64_t pooled, gradient;  // the gradient lies as the images do
};

// The taps of one window that are not padding, as offsets from `start`.
struct Window {
    int64_t start;
    const int64_t* taps;
    int64_t count;
};

// Calls visit(the window's number, the window) for some windows. False if there is no memory.
template <class Visit>
OPRUNTIME_INLINE bool for_each_window(const Images& images, Range windows, const Visit& visit) {
    const int64_t taps = images.taps();
    int64_t* const whole = static_cast<int64_t*>(threads::scratch(threads::Owner::kTask, 2 * taps * sizeof(int64_t)));
    if (whole == nullptr) return false;
    int64_t *const clipped = whole + taps, *next = whole, number = windows.begin;
    const Axis planes = images.axes[0], rows = images.axes[1], columns = images.axes[2];
    const Point tap_strides{
        {0, planes.spacing * planes.stride, rows.spacing * rows.stride, columns.spacing * columns.stride}};
    for_each_tap(images, [&](const Point& tap) { *next++ = tap.dot(tap_strides); });

    const auto is_inside = [](const Axis& axis, int64_t place, int64_t tap) {
        return static_cast<uint64_t>(place + tap * axis.spacing) < static_cast<uint64_t>(axis.size);
    };
    const auto is_whole = [&](const Axis& axis, int64_t place) {
        return place >= 0 && is_inside(axis, place, axis.taps - 1);
    };
    for_each_row(windows, window_counts(images), [&](const Point& point, int64_t length) {
        const int64_t plane = planes.first + point.at[1] * planes.step, row = rows.first + point.at[2] * rows.step;
        const int64_t row_start = point.at[0] * images.stride + plane * planes.stride + row * rows.stride;
        const bool row_is_whole = is_whole(planes, plane) && is_whole(rows, row);
        for (int64_t column = columns.first + point.at[3] * columns.step; length-- != 0; column += columns.step) {
            Window window{row_start + column * columns.stride, whole, taps};
            if (!row_is_whole || !is_whole(columns, column)) {
                window = {window.start, clipped, 0};
                for_each_tap(images, [&](const Point& tap) {
                    if (is_inside(planes, plane, tap.at[1]) && is_inside(rows, row, tap.at[2]) &&
                        is_inside(columns, column, tap.at[3])) {
                        clipped[window.count++] = tap.dot(tap_strides);
                    }
                });
            }
            visit(number++, window);
        }
    });
    return true;
}

// What `simd::FirstLanes` is for a full vector.
template <class T>
struct AllLanes {
    OPRUNTIME_INLINE simd::Vec<T> load(const T* from) const { return simd::load(from); }
    OPRUNTIME_INLINE void store(T* to, simd::Vec<T> value) const { simd::store(to, value); }
};

// Calls visit(place in `pooled`, window, lanes, how many lanes) for each vector of channels of some windows.
template <class T, class Visit>
OPRUNTIME_INLINE bool for_each_vector(const Images& images, Range windows, const Visit& visit) {
    constexpr int64_t lanes = simd::kLanes<T>;
    const int64_t channels = images.channels, rest = channels % lanes;
    return for_each_window(images, windows, [&](int64_t number, Window window) __attribute__((always_inline)) {
        int64_t place = number * channels;
        for (const int64_t end = place + channels - rest; place != end; place += lanes, window.start += lanes) {
            visit(place, window, AllLanes<T>{}, lanes);
        }
        if (rest != 0) visit(place, window, simd::FirstLanes<T>(rest), rest);
    });
}

template <class T>
int64_t threads_for(const Images& images) {
    return threads::worthwhile(0.5 * images.windows() * (images.taps() + 4) *
                               ceil_div(images.channels, simd::kLanes<T>));
}

template <class T, class Visit>
int pool(const Images& images, const Visit& visit) {
    if (images.is_beyond_memory()) return kOutOfMemory;
    const int64_t tasks = threads_for<T>(images);
    return threads::run_tasks(tasks, [&](int64_t task) {
        return for_each_vector<T>(images, threads::share(images.windows(), task, tasks), visit);
    });
}

// Windows may overlap, so a task clears the gradient of whole images and then adds to it.
template <class T, class Visit>
int spread(const Arguments& arguments, const Visit& visit) {
    const Images& images = arguments.images;
    if (images.is_beyond_memory()) return kOutOfMemory;
    const int64_t tasks = std::min(images.count, threads_for<T>(images)), each = images.windows() / images.count;
    return threads::run_tasks(tasks, [&](int64_t task) {
        const Range some = threads::share(images.count, task, tasks);
        for (int64_t image = some.begin; image < some.end; ++image) {
            std::memset(pointer<T>(arguments.gradient) + image * images.stride, 0, images.stride * sizeof(T));
            if (!for_each_vector<T>(images, {image * each, (image + 1) * each}, visit)) return false;
        }
        return true;
    });
}

// As in PyTorch, the first of equal maxima wins, and the last NaN.
template <class T>
struct Maximum {
    using Limits = std::numeric_limits<T>;
    using Taps = decltype(simd::Vec<T>{} < simd::Vec<T>{});

    template <class Lanes>
    OPRUNTIME_INLINE Maximum(const T* x, const Window& window, const Lanes& lanes) {
        Taps candidate{};
        for (int64_t index = 0; index < window.count; ++index, candidate += 1) {
            const simd::Vec<T> next = lanes.load(x + window.start + window.taps[index]);
            const Taps wins = (next > value) | (next != next);
            value = wins ? next : value;
            tap = wins ? candidate : tap;
        }
    }

    simd::Vec<T> value = simd::splat<T>(Limits::has_infinity ? -Limits::infinity() : Limits::min());
    Taps tap{};
};

template <class T>
int max_pool(const Arguments& arguments) {
    const T* x = pointer<const T>(arguments.images.address);
    T* out = pointer<T>(arguments.pooled);
    return pool<T>(arguments.images, [=](int64_t place, const Window& window, const auto& lanes, int64_t) {
        lanes.store(out + place, Maximum<T>(x, window, lanes).value);
    });
}

template <class T>
int max_pool_indices(const Arguments& arguments) {
    const Images& images = arguments.images;
    int64_t* out = pointer<int64_t>(arguments.pooled);
    return pool<T>(images, [&](int64_t place, const Window& window, const auto& lanes, int64_t count) {
        const Maximum<T> maximum(pointer<const T>(images.address), window, lanes);
        for (int64_t lane = 0; lane < count; ++lane) {
            const bool exists = window.count != 0;
            out[place + lane] =
                exists ? (window.start + window.taps[maximum.tap[lane]]) % images.stride / images.channels : 0;
        }
    });
}

template <class T>
int max_pool_gradient(const Arguments& arguments) {
    const T *x = pointer<const T>(arguments.images.address), *cotangent = pointer<const T>(arguments.pooled);
    T* gradient = pointer<T>(arguments.gradient);
    return spread<T>(arguments, [=](int64_t place, const Window& window, const auto& lanes, int64_t) {
        auto taps_left = Maximum<T>(x, window, lanes).tap;
        const simd::Vec<T> given = lanes.load(cotangent + place);
        for (int64_t index = 0; index < window.count; ++index, taps_left -= 1) {
            T* to = gradient + window.start + window.taps[index];
            lanes.store(to, lanes.load(to) + (taps_left == 0 ? given : simd::Vec<T>{}));
        }
    });
}

template <class T>
int sum_pool(const Arguments& arguments) {
    const T* x = pointer<const T>(arguments.images.address);
    T* out = pointer<T>(arguments.pooled);
    return pool<T>(arguments.images, [=](int64_t place, const Window& window, const auto& lanes, int64_t) {
        simd::Vec<T> sum{};
        for (int64_t index = 0; index < window.count; ++index) sum += lanes.load(x + window.start + window.taps[index]);
        lanes.store(out + place, sum);
    });
}

template <class T>
int sum_pool_gradient(const Arguments& arguments) {
    const T* cotangent = pointer<const T>(arguments.pooled);
    T* gradient = pointer<T>(arguments.gradient);
    return spread<T>(arguments, [=](int64_t place, const Window& window, const auto& lanes, int64_t) {
        const simd::Vec<T> given = lanes.load(cotangent + place);
        for (int64_t index = 0; index < window.count; ++index) {
            T* to = gradient + window.start + window.taps[index];
            lanes.store(to, lanes.load(to) + given);
        }
    });
}

}  // namespace
}  // namespace sliding

#define POOLING_KERNEL(name, dtype, T) \
    OPRUNTIME_KERNEL(name##_##dtype) { return sliding::name<T>(*reinterpret_cast<const sliding::Arguments*>(words)); }
#define FLOAT_POOLING_KERNELS(name) POOLING_KERNEL(name, float32, float) POOLING_KERNEL(name, float64, double)

FLOAT_POOLING_KERNELS(max_pool)
FLOAT_POOLING_KERNELS(max_pool_indices)
FLOAT_POOLING_KERNELS(max_pool_gradient)
FLOAT_POOLING_KERNELS(sum_pool)
FLOAT_POOLING_KERNELS(sum_pool_gradient)
POOLING_KERNEL(max_pool, int64, int64_t)
POOLING_KERNEL(max_pool_indices, int64, int64_t)
