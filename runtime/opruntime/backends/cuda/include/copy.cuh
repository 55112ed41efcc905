// Moves the caller's arrays to and from the fixed addresses of a captured graph.
#pragma once
#include "common.cuh"

struct alignas(16) Chunk { u64 low, high; };
struct Copy { i64 blocks, target, source, size, byte_after_fault; };

template <class T> DEVICE void copy_as(const Copy& copy, i64 thread) {
  const i64 whole = copy.size / sizeof(T), byte = whole * sizeof(T) + thread;
  for (i64 at = thread; at < whole; at += copy.blocks * BLOCK) {
    pointer<T>(copy.target)[at] = pointer<T>(copy.source)[at];
  }
  if (byte < copy.size) pointer<u8>(copy.target)[byte] = pointer<u8>(copy.source)[byte];
}

// Several copies in one launch, each with its own blocks.
// After a fault nothing is copied, and a target is filled with its `byte_after_fault` unless that is negative.
DEVICE void copy_spans(const Copy& first, const Status& status) {
  const Copy* copy = &first;
  i64 block = blockIdx.x;
  for (; block >= copy->blocks; ++copy) block -= copy->blocks;
  const i64 thread = block * BLOCK + threadIdx.x, both = copy->target | copy->source;
  if (status.flag && *status.flag) {
    const i64 spoilt = copy->byte_after_fault < 0 ? 0 : copy->size;
    for (i64 at = thread; at < spoilt; at += copy->blocks * BLOCK) pointer<u8>(copy->target)[at] = copy->byte_after_fault;
  } else if (copy->target == copy->source) return;
  else if (both % sizeof(Chunk) == 0) copy_as<Chunk>(*copy, thread);
  else if (both % sizeof(u32) == 0) copy_as<u32>(*copy, thread);
  else copy_as<u8>(*copy, thread);
}

// Both sides have the same strides, in bytes. What lies between the elements is left alone.
struct StridedCopy { i64 count, itemsize, target, source, rank, axes[128]; };

DEVICE void copy_strided(const StridedCopy& copy) {
  for (i64 element = thread_index(); element < copy.count; element += thread_count()) {
    const i64 offset = strided_offset(element, copy.axes, copy.rank);
    const i64 target = copy.target + offset, source = copy.source + offset;
    if (copy.itemsize % 4 == 0) {
      for (int at = 0; at < copy.itemsize / 4; ++at) pointer<u32>(target)[at] = pointer<u32>(source)[at];
    } else {
      for (int at = 0; at < copy.itemsize; ++at) pointer<u8>(target)[at] = pointer<u8>(source)[at];
    }
  }
}
