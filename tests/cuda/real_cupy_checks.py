"""What the real CuPy, NVRTC and cuBLAS can show without a driver.

test_cuda_real_cupy.py runs this in a process of its own, since `cupy` is the simulated one in the main process.
"""

import ctypes
import functools
import importlib
import itertools
import re
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import cupy
import numpy as np
import pytest

from opruntime.backends import get_device
from opruntime.backends.cuda import driver
from opruntime.backends.cuda.compiler import Compiler, Library
from opruntime.backends.cuda.staging import COPY_SPANS
from opruntime.errors import DeviceError
from support.simulated import namespace

without_driver = pytest.mark.skipif(cupy.cuda.is_available(), reason="these calls would reach a GPU")


def test_the_stand_in_invents_nothing():
    for name, stand_in in namespace.build_modules().items():
        real = driver._nccl() if name == "cupy.cuda.nccl" else functools.reduce(getattr, name.split(".")[1:], cupy)
        if not getattr(real, "available", True):
            continue
        for member, item in vars(stand_in).items():
            if not member.startswith("_") and member != "nccl":
                assert hasattr(real, member), f"{name}.{member}"
                if isinstance(item, int):
                    assert getattr(real, member) == item


@without_driver
def test_a_missing_driver_is_named():
    with pytest.raises(DeviceError, match="CuPy is installed, but found no NVIDIA driver"):
        get_device("cuda")


NULL = cupy.cuda.Stream.null
EVENT = cupy.cuda.Event.__new__(cupy.cuda.Event)
EVENT.ptr = 0
REACHING_THE_DRIVER = [
    (driver.current_device,),
    (driver.use_device, 0),
    (driver.compute_capability, 0),
    (driver.is_untouched,),
    (driver.gpu_identity, 0),
    (driver.synchronize_device,),
    (driver.empty, (2,), np.dtype(float), 16),
    (driver.allocate_apart, 16, NULL),
    (driver.allocate_pinned, 16),
    (driver.copy, 0, 0, 8, NULL),
    (driver.clear, 0, 8, NULL),
    (driver.current_stream, 0),
    (driver.new_stream,),
    (driver.new_event,),
    (driver.record, EVENT, NULL),
    (driver.order_after, NULL, EVENT),
    (driver.wait_for, NULL),
    (driver.wait_for, EVENT),
    (driver.capture, cupy.cuda.Stream.ptds, lambda: None),
    (driver.launch_graph, cupy.cuda.Graph.__new__(cupy.cuda.Graph), NULL),
    (driver.load_module, b"\0"),
]


@without_driver
@pytest.mark.parametrize("call", REACHING_THE_DRIVER, ids=lambda call: call[0].__name__)
def test_cupy_accepts_the_call_and_only_the_driver_is_missing(call):
    with pytest.raises(DeviceError, match=r"cudaErrorInsufficientDriver|cudaErrorNoDevice"):
        call[0](*call[1:])


@without_driver
def test_cupy_accepts_the_launch():
    with pytest.raises(RuntimeError, match=r"libcuda|nvcuda|CUDA_ERROR"):
        driver.launch(SimpleNamespace(ptr=0), 1, 256, bytes(32), NULL)


def test_views_have_the_address_strides_and_allocation_asked_for():
    whole = driver.view(0, None, 4096, np.dtype(np.uint8), (512,), (1,))
    view = driver.view(0, whole, 4096 + 64, np.dtype(np.float32), (3, 2), (-16, 4))
    assert (view.data.ptr, view.strides, view.data.device_id, view.flags.c_contiguous) == (4160, (-16, 4), 0, False)
    assert view.data.mem is whole.data.mem


def test_pinned_memory_becomes_an_array_that_keeps_it(monkeypatch):
    backing = np.zeros(64, np.uint8)
    block = SimpleNamespace(ptr=backing.ctypes.data, size=64)
    monkeypatch.setattr(cupy.cuda, "alloc_pinned_memory", lambda size: cupy.cuda.PinnedMemoryPointer(block, 0))
    memory, address = driver.allocate_pinned(40)
    memory[-1] = 7
    assert (address, backing[39], memory.base.mem) == (block.ptr, 7, block)


@pytest.mark.parametrize(("capability", "start"), [(80, b"\x7fELF"), (990, b"//")])
def test_nvrtc_gives_a_cubin_or_for_an_unknown_gpu_ptx(capability, start, tmp_path, monkeypatch):
    monkeypatch.setenv("OPRUNTIME_CACHE_DIR", str(tmp_path))
    ((image, _),) = Compiler(capability).images([COPY_SPANS])
    assert image.startswith(start)
    assert COPY_SPANS.name.encode() in image


def test_nvrtc_errors_carry_the_log():
    with pytest.raises(DeviceError, match='identifier "missing" is undefined'):
        driver.compile_module("__global__ void f() { missing(); }", {}, ["-arch=sm_90"])


def test_cublas_signatures_and_constants_match_its_header():
    try:
        library = driver.open_blas_library()
    except DeviceError:
        pytest.skip("cuBLAS is not installed")
    from cuda import pathfinder

    header = Path(pathfinder.find_nvidia_header_directory("cublas"), "cublas_api.h").read_text()
    for name, signature in driver._BLAS_SIGNATURES.items():
        assert hasattr(library, name)
        parameters = re.search(rf"CUBLASWINAPI {name}\((.*?)\);", header, re.DOTALL)[1].split(",")
        assert signature == [c_type_of(parameter) for parameter in parameters], name
    constants = {
        "CUBLAS_COMPUTE_32F": driver._COMPUTE_32F,
        "CUBLAS_COMPUTE_64F": driver._COMPUTE_64F,
        "CUBLAS_GEMM_DEFAULT": driver._DEFAULT_ALGORITHM,
        "CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION": driver._NO_REDUCED_PRECISION_SUMS,
        "CUBLAS_OP_T": 1,
    }
    assert all(f"{name} = {value}," in header for name, value in constants.items())


@without_driver
def test_nccl_accepts_the_calls():
    nccl = driver._nccl()
    if not nccl.available:
        assert driver.nccl_identifier(0) is None
        pytest.skip("NCCL is not installed")
    wrapper = driver.Nccl.__new__(driver.Nccl)
    wrapper._communicator = nccl.NcclCommunicator.__new__(nccl.NcclCommunicator)
    for call in (lambda: wrapper.sum(0, 1, np.dtype(np.float32), NULL), lambda: wrapper.broadcast(0, 1, NULL)):
        with pytest.raises(DeviceError, match="INVALID_ARGUMENT"):  # the communicator is null
            call()


def test_data_type_codes_match_cupy():
    names = {"float32": "32F", "float64": "64F", "float16": "16F", "bfloat16": "16BF"}
    assert {name: getattr(cupy.cuda.runtime, f"CUDA_R_{code}") for name, code in names.items()} == driver._DATA_TYPES


def c_type_of(parameter):
    if re.search(r"\*|cublasHandle_t|cudaStream_t", parameter):
        return ctypes.c_void_p
    return ctypes.c_size_t if "size_t" in parameter else ctypes.c_longlong if "long long" in parameter else ctypes.c_int


@pytest.fixture
def launches(monkeypatch):
    """Leaves CuPy's arrays and functions real, and puts nothing behind them but counts of launches."""
    counts, addresses = Counter(), itertools.count(1 << 30, 1 << 26)

    def allocate(size):
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(next(addresses), size, None, 0), 0)

    def allocate_pinned(size):
        return (memory := np.zeros(size, np.uint8)), memory.ctypes.data

    answers = {"device_count": 1, "current_device": 0, "use_device": 0, "compute_capability": 90, "has_happened": True}
    answers |= dict.fromkeys(["current_stream", "new_stream", "new_event", "capture"], NULL)
    answers |= dict.fromkeys(["record", "order_after", "wait_for", "copy", "clear"])
    for name, answer in answers.items():
        monkeypatch.setattr(driver, name, lambda *_, answer=answer: answer)
    for name in ("launch", "launch_graph"):
        monkeypatch.setattr(driver, name, lambda *_, name=name: counts.update([name]))
    monkeypatch.setattr(driver, "allocate_apart", lambda size, _: cupy.empty(size, np.uint8))
    monkeypatch.setattr(driver, "allocate_pinned", allocate_pinned)
    monkeypatch.setattr(driver, "Blas", lambda: SimpleNamespace(gemm=lambda *_: None))
    monkeypatch.setattr(Library, "load", lambda *_: None)
    monkeypatch.setattr(Library, "function", lambda *_: None)
    monkeypatch.setattr("opruntime.backends.cuda._devices", {})
    with cupy.cuda.using_allocator(allocate):
        yield counts


@pytest.mark.parametrize("workload", ["mlp_small", "lstm", "gpt"])
def test_the_race_traces_and_replays_on_real_cupy_arrays(launches, monkeypatch, workload):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "perf")
    work = importlib.import_module("workloads").WORKLOADS[workload]()
    step = importlib.import_module("contenders").opruntime_step(work, cupy, device="cuda")
    state = [{name: cupy.empty(p.shape, p.dtype) for name, p in work.params.items()} for _ in range(3)]
    count = cupy.empty((), np.float32)
    for batch in work.batches[:4]:
        launches.clear()
        loss = step(*state, count, *batch)
    assert (type(loss), loss.shape, loss.dtype) == (cupy.ndarray, (), np.float32)
    assert (launches, step.cache_info().traces) == ({"launch": 2, "launch_graph": 1}, 1)
