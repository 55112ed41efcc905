"""The CPU back end: precompiled SIMD kernels, a thread pool, and replay from a tape."""
