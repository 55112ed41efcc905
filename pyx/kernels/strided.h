// Parts of a strided array, as scatters and journals are given them. Strides are in bytes.
#pragma once

#include "abi.h"

namespace strided {

struct Axis {
    int64_t size, stride;
};

// There is at least one, and the last is called a run.
struct Axes {
    const Axis* items;
    int64_t rank;

    Axis run() const { return items[rank - 1]; }

    int64_t runs() const {
        int64_t count = 1;
        for (int64_t axis = 0; axis < rank - 1; ++axis) count *= items[axis].size;
        return count;
    }

    int64_t offset_of(int64_t run_number) const {
        int64_t offset = 0;
        for (int64_t axis = rank - 2; axis > 0; --axis) {
            offset += run_number % items[axis].size * items[axis].stride;
            run_number /= items[axis].size;
        }
        return offset + run_number * items[0].stride;
    }
};

// An array of indices into one axis.
struct Index {
    int64_t values, stride;

    int64_t offset(int64_t pick) const { return pointer<const int64_t>(values)[pick] * stride; }
};

}  // namespace strided
