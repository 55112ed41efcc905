"""The simulated GPU catches the mistakes that it is there to catch."""

import struct
from contextlib import nullcontext

import numpy as np
import pytest

from opruntime.errors import DeviceError
from support.simulated import machine, toolchain

MISTAKES = """
extern "C" __global__ void fill(float* x) { x[threadIdx.x] = 1; }
extern "C" __global__ void early_exit(float* x) { if (threadIdx.x) __shfl_xor_sync(~0u, 1.f, 1); }
extern "C" __global__ void half_a_barrier(float* x) { if (threadIdx.x < 32) __syncthreads(); }
"""


@pytest.fixture
def driver(simulator):
    from opruntime.backends.cuda import driver

    with driver.on_device(0):
        yield driver


@pytest.fixture
def launch(driver):
    module = driver.load_module(driver.compile_module(MISTAKES, {}, []))
    functions = []

    def launch(name, array, threads, blocks=1):
        functions.append(driver.find_function(module, name))
        driver.launch(functions[-1], blocks, threads, struct.pack("q", array.data.ptr), driver.current_stream(0))

    return launch


def test_mistakes_in_kernels_show(simulator, driver, launch):
    x = simulator.zeros(4, np.float32)
    for name, message in (("early_exit", "shuffle was not reached"), ("half_a_barrier", "barrier was not reached")):
        launch(name, x, 64)
        with pytest.raises(AssertionError, match=message):
            x.get()
    with pytest.raises(DeviceError, match="INVALID_VALUE"):
        launch("fill", x, 4, blocks=0)
    driver.clear(x.data.ptr, x.nbytes + 1, driver.current_stream(0))
    del x
    with pytest.raises(AssertionError, match="outside an allocation"):
        simulator.cuda.Device().synchronize()


ACCESSES = {
    "in_turn": ("__shared__ int s; if (i == 0) s = 1; __syncthreads(); x[blockIdx.x * 64 + i] = s;", None),
    "atomic": ("atomicAdd(x, 1.f);", None),
    "after_shuffle": ("float* at = x + blockIdx.x * 2 + i / 32; float v = __shfl_xor_sync(~0u, *at, 1);"
                      "if (i % 32 == 0) *at = v;", None),
    "unsynchronized": ("__shared__ int s; if (i == 0) s = 1; x[blockIdx.x * 64 + i] = s;", "race for shared"),
    "across_warps": ("float v = __shfl_xor_sync(~0u, x[blockIdx.x], 1); if (i == 0) x[blockIdx.x] = v;", "race for"),
    "across_blocks": ("float v = x[i]; __syncthreads(); if (blockIdx.x) x[i] = v;", "race for global"),
    "reading_beyond": ("if (x[1236] == 1) __syncthreads();", "outside every allocation"),
}  # fmt: skip


def test_races_and_stray_reads_show(simulator, driver):
    source = "".join(
        f'extern "C" __global__ void {name}(float* x) {{ int i = threadIdx.x; {body} }}\n'
        for name, (body, _) in ACCESSES.items()
    )
    module, block = driver.load_module(driver.compile_module(source, {}, [])), machine.Block(1236 * 4)
    for name, (_, message) in ACCESSES.items():
        function = driver.find_function(module, name)
        driver.launch(function, 2, 64, struct.pack("q", block.ptr), driver.current_stream(0))
        with pytest.raises(AssertionError, match=message) if message else nullcontext():
            driver.synchronize_device()
    toolchain.scheduler().simulated_free(block.ptr, block.size)


def test_work_on_another_stream_is_not_done_until_something_waits(simulator, driver, launch):
    x, stream = simulator.zeros(2, np.float32), driver.new_stream()
    with stream:
        launch("fill", x, 2)
    assert x.tolist() == [0, 0]
    driver.order_after(driver.current_stream(0), stream.record())
    assert x.tolist() == [1, 1]


def test_what_a_capture_refuses(driver):
    stream = driver.new_stream()
    for act in (driver.synchronize_device, lambda: driver.wait_for(stream)):
        with pytest.raises(DeviceError, match="CaptureUnsupported"):
            driver.capture(stream, act)
    with pytest.raises(RuntimeError, match="legacy"):
        driver.capture(driver.current_stream(0), lambda: None)


def test_an_allocation_during_a_capture_shows(driver):
    with pytest.raises(AssertionError, match="allocated during a capture"):
        driver.capture(driver.new_stream(), lambda: driver.empty((2,), np.dtype(float), 16))


def test_work_on_the_wrong_stream_shows(simulator, driver):
    x, stream, callers = simulator.zeros(2), driver.new_stream(), driver.current_stream(0)
    with pytest.raises(AssertionError, match="not the current one"):
        driver.clear(x.data.ptr, 16, stream)
    with pytest.raises(AssertionError, match="not the current one"):
        driver.capture(stream, lambda: driver.clear(x.data.ptr, 16, callers))


def test_what_cublas_refuses(simulator, driver):
    blas, stream, x = driver.Blas(), driver.current_stream(0), simulator.zeros(16, np.float32)
    matrix = driver.Matrix(x.data.ptr, "float32", False, 4, 0)
    workspace = simulator.zeros(256, np.uint8)
    with pytest.raises(DeviceError, match="cublasGemmEx failed with cuBLAS status 7"):
        blas.gemm((1, 4, 4, 4), (matrix._replace(leading=3), matrix, matrix), False, stream, workspace)
    with pytest.raises(DeviceError, match="cublasSetWorkspace_v2 failed with cuBLAS status 7"):
        blas.gemm((1, 4, 4, 4), (matrix, matrix, matrix), False, stream, workspace[16:])


def test_the_stand_in_keeps_to_cupys_rules(simulator):
    class Duck:
        def __array_ufunc__(self, *args, **kwargs):
            return "caught"

        __array_function__ = sum = __array_ufunc__

    x = simulator.arange(3.0)
    assert x + Duck() == simulator.sum(Duck()) == "caught"
    assert type(x[0]) is type(x.sum()) is type(np.exp(x)) is simulator.ndarray
    for refused in (
        np.asarray,
        np.ones(3).__add__,
        lambda x: simulator.exp(Duck()),
        lambda x: simulator.stack([Duck()]),
    ):
        with pytest.raises(TypeError):
            refused(x)
    with simulator.cuda.Device(1), pytest.raises(ValueError, match="current device"):
        x + 1
