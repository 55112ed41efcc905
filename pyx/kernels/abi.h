// How a kernel is called. The tape includes this file too, so it is C as well as C++.
#pragma once

#include <stdint.h>

enum Outcome { kDone = 0, kFault = 1, kOutOfMemory = 2 };

// Filled in by a kernel that returns kFault.
typedef struct Status {
    int64_t code, index, size;
} Status;

// A word is a size or an address. A kernel must not write to its words: a tape replays them.
typedef int (*Kernel)(const int64_t* words, Status* status);

#ifdef __cplusplus

// Python finds what is exported by its name: see backends/cpu/library.py.
#define OPRUNTIME_EXPORT extern "C" __attribute__((visibility("default")))
#define OPRUNTIME_KERNEL(name) OPRUNTIME_EXPORT int name(const int64_t* words, [[maybe_unused]] Status* status)
#define OPRUNTIME_INLINE inline __attribute__((always_inline))
#define OPRUNTIME_UNROLL _Pragma("GCC unroll 16")

template <class T>
OPRUNTIME_INLINE T* pointer(int64_t word) {
    return reinterpret_cast<T*>(static_cast<intptr_t>(word));
}

// Unlike `address + bytes`, this is defined for the null of an empty buffer, and for a number kept as an address.
template <class T>
OPRUNTIME_INLINE T* displaced(T* address, int64_t bytes) {
    return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(address) + bytes);
}

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

#endif
