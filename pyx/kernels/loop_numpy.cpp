// Routines that call a function of NumPy's by pointer, for the long tail of ufuncs and dtypes.
//
// The floating-point flags that these and all other routines raise are left standing: NumPy clears
// them before each operation of its own.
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

}  // namespace

OPRUNTIME_ROUTINE(ufunc_1) { ufunc<2>(step, frame, extent); }
OPRUNTIME_ROUTINE(ufunc_2) { ufunc<3>(step, frame, extent); }

// An inner loop reduces when its first argument is also its result.
OPRUNTIME_ROUTINE(fold_ufunc) {
    for_each_run<2>(step, frame, extent, [&](auto data, auto strides, int64_t count) {
        call_inner_loop<3>(step, {data[1], data[0], data[1]}, {strides[1], strides[0], strides[1]}, count);
    });
}

}  // namespace loop
