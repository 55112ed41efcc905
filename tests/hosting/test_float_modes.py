"""A library may set its thread to flush denormals to zero, as `torch.set_flush_denormal` does."""

import ctypes
import platform
from contextlib import contextmanager

import numpy as np
import pytest

import opruntime as rt

pytestmark = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="it knows only that system's fenv_t"
)


@contextmanager
def flushing_denormals():
    libm, before = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
    libm.fegetenv(before)
    libm.fesetenv((ctypes.c_uint32 * 8)(*before[:7], before[7] | 0x8040))  # the last word is MXCSR
    try:
        yield
    finally:
        libm.fesetenv(before)


def test_workers_follow_the_thread_that_calls():
    halve, x = rt.jit(lambda x: x * 0.5, device="cpu"), np.full(1 << 22, 1e-39, np.float32)
    for _ in range(5):
        assert halve(x).view(np.int32).all()
        with flushing_denormals():
            assert not halve(x).view(np.int32).any()


def test_no_float16_is_flushed():
    """Its denormals are normal numbers in float32, and NumPy keeps them."""

    def step(x, places):
        doubled = x.copy()
        np.add.at(doubled, places, x)
        return doubled, np.argsort(x, kind="stable"), np.cumsum(x[:40]), x.astype(np.float32)

    positive = np.arange(0x7800, dtype=np.uint16).view(np.float16)
    x = np.concatenate([positive, -positive])
    with flushing_denormals():
        results = rt.jit(step, device="cpu")(x, np.arange(x.size))
    for result, expected in zip(results, step(x, np.arange(x.size)), strict=True):
        assert result.tobytes() == expected.tobytes()
