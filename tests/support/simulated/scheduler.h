// What compiled kernels and the scheduler know of each other.
#pragma once

struct dim3 { unsigned x, y, z; };

#pragma GCC visibility push(default)
extern "C" {
extern dim3 threadIdx, blockIdx, blockDim, gridDim;
void simulated_barrier();
// Every lane of the warp offers a value, and gets that of `source_lane`.
unsigned long long simulated_shuffle(unsigned mask, unsigned long long value, int source_lane);
}
#pragma GCC visibility pop
