// Accumulation along the rows of a row-major array, and products in NumPy's order.
#pragma once
#include "ufuncs.cuh"

struct Scan {
  i64 rows, length, input, output;
  i64 totals;  // the address of rows * splits elements
  i64 splits;  // blocks for each row, or 0 for one thread
  i64 totals_only;
};

// In NumPy's order, so `step` need not be associative.
template <class T, class Step> DEVICE void scan_by_threads(const Scan& scan, Step step) {
  for (i64 row = thread_index(); row < scan.rows; row += thread_count()) {
    const T* input = pointer<T>(scan.input) + row * scan.length;
    T* output = pointer<T>(scan.output) + row * scan.length;
    T value = output[0] = input[0];
    for (i64 at = 1; at < scan.length; ++at) output[at] = value = step(value, input[at]);
  }
}

// Along the middle axis. See Note [Order of products] in primitives/reductions.py.
struct Product {
  i64 outer, length, inner, input, output;
};

template <class T> DEVICE void multiply_in_order(const Product& product) {
  for (i64 element = thread_index(); element < product.outer * product.inner; element += thread_count()) {
    i64 row = element;
    const i64 column = peel(row, product.inner);
    const T* input = pointer<T>(product.input) + row * product.length * product.inner + column;
    T value = 1;
    for (i64 at = 0; at < product.length; ++at) value *= input[at * product.inner];
    pointer<T>(product.output)[element] = value;
  }
}

// Returns `carry` combined with the values before this thread's, and moves `carry` past the whole block's.
template <class Op, class T> DEVICE T scan_block(T value, T& carry, T nothing) {
  __shared__ T of_warp[BLOCK / WARP];
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  for (int distance = 1; distance < WARP; distance *= 2) {
    const T earlier = T(__shfl_up_sync(WHOLE_WARP, value, distance));
    if (lane >= distance) value = Op::apply(earlier, value);
  }
  __syncthreads();  // the previous call may still be reading
  if (lane == WARP - 1) of_warp[warp] = value;
  __syncthreads();
  value = T(__shfl_up_sync(WHOLE_WARP, value, 1));
  if (lane == 0) value = nothing;
  for (int other = 0; other < BLOCK / WARP; ++other) {
    if (other == warp) value = Op::apply(carry, value);
    carry = Op::apply(carry, of_warp[other]);
  }
  return value;
}

constexpr int RUN = 4;  // neighbours that a thread scans alone, so that a block waits for memory less often

// A split row takes two launches: one for the total of each slice, and one that starts each from those before it.
template <class Op, class T> DEVICE void scan_by_blocks(const Scan& scan) {
  i64 row = blockIdx.x;
  const i64 slice = peel(row, scan.splits), width = (scan.length + scan.splits - 1) / scan.splits;
  const i64 end = np::minimum((slice + 1) * width, scan.length);
  const T* input = pointer<T>(scan.input) + row * scan.length;
  // Only adding -0.0 leaves both zeros as they are.
  const T nothing = is_same<Op, Add> ? T(-0.0) : Op::template identity<T>();
  T carry = nothing;
  for (i64 start = 0; start < slice && !scan.totals_only; start += BLOCK) {
    const i64 earlier = start + threadIdx.x;
    scan_block<Op>(earlier < slice ? pointer<T>(scan.totals)[row * scan.splits + earlier] : nothing, carry, nothing);
  }
  for (i64 start = slice * width; start < end; start += RUN * BLOCK) {
    const i64 first = start + RUN * threadIdx.x;
    T run[RUN];
#pragma unroll
    for (int k = 0; k < RUN; ++k) run[k] = first + k < end ? input[first + k] : nothing;
#pragma unroll
    for (int k = 1; k < RUN; ++k) run[k] = Op::apply(run[k - 1], run[k]);
    const T before = scan_block<Op>(run[RUN - 1], carry, nothing);
    if (scan.totals_only) continue;
#pragma unroll
    for (int k = 0; k < RUN; ++k) {
      if (first + k < end) pointer<T>(scan.output)[row * scan.length + first + k] = Op::apply(before, run[k]);
    }
  }
  if (scan.totals_only && threadIdx.x == 0) pointer<T>(scan.totals)[blockIdx.x] = carry;
}
