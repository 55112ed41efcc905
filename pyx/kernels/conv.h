// The words that backends/cpu/convolution.py gives.
#pragma once

#include "conv_filter.h"

namespace conv {

// The residual lies as the output does.
struct Arguments {
    Images images;
    Filter filter;
    int64_t packed, bias, residual, relu, output;
    Point output_strides;

    // Points `tiles` at one panel's weights and channels.
    template <class T>
    void aim(Tiles<T>& tiles, const T* elements, const Panel& panel) const {
        const auto channels_of = [&](int64_t address) {
            return address ? pointer<T>(address) + panel.first_output : nullptr;
        };
        tiles.columns = panel.columns;
        tiles.a = elements + panel.first_input;
        tiles.b = pointer<const T>(packed) + panel.packed;
        tiles.c = channels_of(output);
        tiles.bias = channels_of(bias);
        tiles.addend = channels_of(residual);
    }
};

// The cotangent is dense and channels-last.
struct GradientArguments {
    Images images;
    Filter gradient;
    int64_t cotangent;
};

}  // namespace conv

OPRUNTIME_KERNEL(conv_weight_gradient_float32);
