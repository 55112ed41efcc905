"""The CPU back end: precompiled SIMD kernels, a thread pool, and replay from a tape."""

from opruntime.backends.cpu.device import CpuDevice

__all__ = ["CpuDevice"]
