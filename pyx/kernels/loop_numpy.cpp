// Routines that call a function of NumPy's by pointer, for the long tail of ufuncs and dtypes.
//
// The floating-point flags that these and all other routines raise are left standing: NumPy clears
// them before each operation of its own.
#include <algorithm>

#include "loop.h"
#include "simd.h"

namespace loop {
namespace {

using InnerLoop = void (*)(char** data, const intptr_t* count, const intptr_t* strides, void* extra);

// The details are the inner loop and the extra argument that it takes.
template <size_t Count>
void call_inner_loop(const Step& step, std::array<char*, Count> data, std::array<int64_t, Count> strides,
                     intptr_t count) {
    intptr_t steps[Count];
    for (size_t index = 0; index < Count; ++index) steps[index] = strides[index];
    simd::leave_wide_code();
    reinterpret_cast<InnerLoop>(step.details[0])(data.data(), &count, steps, pointer<void>(step.details[1]));
}

template <int Count>
void ufunc(const Step& step, const Frame& frame, Extent extent) {
    for_each_run<Count>(step, frame, extent,
                        [&](auto data, auto strides, int64_t count) { call_inner_loop(step, data, strides, count); });
}

// For an inner loop that is vectorised only if both arguments are contiguous: a scalar is first repeated.
template <class T>
void ufunc_without_scalars(const Step& step, const Frame& frame, Extent extent) {
    constexpr int64_t kChunk = 2048 / sizeof(T), kShortest = 32;
    for_each_run<3>(step, frame, extent, [&](auto data, auto strides, int64_t count) {
        const bool has_one_scalar = (strides[0] == 0) != (strides[1] == 0);
        if (count < kShortest || !has_one_scalar) return call_inner_loop(step, data, strides, count);
        const int scalar = strides[1] == 0;
        alignas(64) T repeated[kChunk];
        const auto copies = simd::splat(*reinterpret_cast<const T*>(data[scalar]));
        for (int64_t at = 0; at < std::min(count, kChunk); at += simd::kLanes<T>) simd::store(repeated + at, copies);
        data[scalar] = reinterpret_cast<char*>(repeated), strides[scalar] = sizeof(T);
        for (; count > 0; count -= kChunk) {
            call_inner_loop(step, data, strides, std::min(count, kChunk));
            for (const int index : {1 - scalar, 2}) data[index] = displaced(data[index], kChunk * strides[index]);
        }
    });
}

// A power that decays, such as Adam's `beta ** t`, soon underflows, and NumPy's loop then takes many times as long.
template <class T>
void power(const Step& step, const Frame& frame, Extent extent) {
    constexpr T kUnderflow = sizeof(T) == 4 ? 110 : 750;  // exp of its negative rounds to 0, and log(x) <= x - 1
    if (extent.outer == 1 && extent.inner == 1) {
        const T x = *frame.views[step.views[0]].line<T>(0), y = *frame.views[step.views[1]].line<T>(0);
        if (0 < x && x < 1 && y * (1 - x) > kUnderflow) return void(*frame.views[step.views[2]].line<T>(0) = 0);
    }
    ufunc<3>(step, frame, extent);
}

}  // namespace

OPRUNTIME_ROUTINE(ufunc_1) { ufunc<2>(step, frame, extent); }
OPRUNTIME_ROUTINE(ufunc_2) { ufunc<3>(step, frame, extent); }
OPRUNTIME_ROUTINE(ufunc_without_scalars_1) { ufunc_without_scalars<uint8_t>(step, frame, extent); }
OPRUNTIME_ROUTINE(ufunc_without_scalars_2) { ufunc_without_scalars<uint16_t>(step, frame, extent); }
OPRUNTIME_ROUTINE(ufunc_without_scalars_4) { ufunc_without_scalars<uint32_t>(step, frame, extent); }
OPRUNTIME_ROUTINE(ufunc_without_scalars_8) { ufunc_without_scalars<uint64_t>(step, frame, extent); }
OPRUNTIME_ROUTINE(power_float32) { power<float>(step, frame, extent); }
OPRUNTIME_ROUTINE(power_float64) { power<double>(step, frame, extent); }

// An inner loop reduces when its first argument is also its result.
OPRUNTIME_ROUTINE(fold_ufunc) {
    for_each_run<2>(step, frame, extent, [&](auto data, auto strides, int64_t count) {
        call_inner_loop<3>(step, {data[1], data[0], data[1]}, {strides[1], strides[0], strides[1]}, count);
    });
}

}  // namespace loop
