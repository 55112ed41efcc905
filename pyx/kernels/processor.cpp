// What this build is for, and what this processor and its operating system can run.
#include "abi.h"

#if defined(__x86_64__)
#define HAS(feature) (__builtin_cpu_supports(feature) != 0)
#else
#define HAS(feature) false
#endif

OPRUNTIME_EXPORT int vector_bytes() { return OPRUNTIME_VECTOR_BYTES; }

// Python asks the baseline build these two.
OPRUNTIME_EXPORT int supports_avx2() { return HAS("avx2") && HAS("fma"); }

OPRUNTIME_EXPORT int supports_avx512() {
    return supports_avx2() && HAS("avx512f") && HAS("avx512vl") && HAS("avx512dq") && HAS("avx512bw");
}
