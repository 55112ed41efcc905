"""What the real CuPy, NVRTC and cuBLAS can show without a driver.

test_cuda_real_cupy.py runs this in a process of its own, since `cupy` is the simulated one in the main process.
"""

import ctypes
import re
from pathlib import Path
from types import SimpleNamespace

import cupy
import numpy as np
import pytest

from opruntime.backends import get_device
from opruntime.backends.cuda import seam
from opruntime.backends.cuda.compiler import Compiler
from opruntime.backends.cuda.staging import _COPY_SPANS
from opruntime.errors import DeviceError
from support.simulated import namespace

without_driver = pytest.mark.skipif(cupy.cuda.is_available(), reason="these calls would reach a GPU")


def test_the_stand_in_invents_nothing():
    for name, stand_in in namespace.build_modules().items():
        real = cupy
        for part in name.split(".")[1:]:
            real = getattr(real, part)
        for member, item in vars(stand_in).items():
            if not member.startswith("_"):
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
    (seam.current_device,),
    (seam.use_device, 0),
    (seam.compute_capability, 0),
    (seam.synchronize_device,),
    (seam.empty, (2,), np.dtype(float), 16),
    (seam.allocate_apart, 16, NULL),
    (seam.allocate_pinned, 16),
    (seam.copy, 0, 0, 8, NULL),
    (seam.clear, 0, 8, NULL),
    (seam.current_stream, 0),
    (seam.new_stream,),
    (seam.new_event,),
    (seam.record, EVENT, NULL),
    (seam.order_after, NULL, EVENT),
    (seam.wait_for, NULL),
    (seam.wait_for, EVENT),
    (seam.capture, cupy.cuda.Stream.ptds, lambda: None),
    (seam.launch_graph, cupy.cuda.Graph.__new__(cupy.cuda.Graph), NULL),
    (seam.load_module, b"\0"),
]


@without_driver
@pytest.mark.parametrize("call", REACHING_THE_DRIVER, ids=lambda call: call[0].__name__)
def test_cupy_accepts_the_call_and_only_the_driver_is_missing(call):
    with pytest.raises(DeviceError, match=r"cudaErrorInsufficientDriver|cudaErrorNoDevice"):
        call[0](*call[1:])


@without_driver
def test_cupy_accepts_the_launch():
    with pytest.raises(RuntimeError, match=r"libcuda|nvcuda|CUDA_ERROR"):
        seam.launch(SimpleNamespace(ptr=0), 1, 256, bytes(32), NULL)


def test_views_have_the_address_strides_and_allocation_asked_for():
    whole = seam.view(0, None, 4096, np.dtype(np.uint8), (512,), (1,))
    view = seam.view(0, whole, 4096 + 64, np.dtype(np.float32), (3, 2), (-16, 4))
    assert (view.data.ptr, view.strides, view.data.device_id, view.flags.c_contiguous) == (4160, (-16, 4), 0, False)
    assert view.data.mem is whole.data.mem


def test_pinned_memory_becomes_an_array_that_keeps_it(monkeypatch):
    backing = np.zeros(64, np.uint8)
    block = SimpleNamespace(ptr=backing.ctypes.data, size=64)
    monkeypatch.setattr(cupy.cuda, "alloc_pinned_memory", lambda size: cupy.cuda.PinnedMemoryPointer(block, 0))
    memory, address = seam.allocate_pinned(40)
    memory[-1] = 7
    assert (address, backing[39], memory.base.mem) == (block.ptr, 7, block)


@pytest.mark.parametrize(("capability", "start"), [(80, b"\x7fELF"), (990, b"//")])
def test_nvrtc_gives_a_cubin_or_for_an_unknown_gpu_ptx(capability, start, tmp_path, monkeypatch):
    monkeypatch.setenv("OPRUNTIME_CACHE_DIR", str(tmp_path))
    ((image, _),) = Compiler(capability).images([_COPY_SPANS])
    assert image.startswith(start)
    assert _COPY_SPANS.name.encode() in image


def test_nvrtc_errors_carry_the_log():
    with pytest.raises(DeviceError, match='identifier "missing" is undefined'):
        seam.compile_module("__global__ void f() { missing(); }", {}, ["-arch=sm_90"])


def test_cublas_signatures_and_constants_match_its_header():
    try:
        library = seam.open_blas_library()
    except DeviceError:
        pytest.skip("cuBLAS is not installed")
    from cuda import pathfinder

    header = Path(pathfinder.find_nvidia_header_directory("cublas"), "cublas_api.h").read_text()
    for name, signature in seam._BLAS_SIGNATURES.items():
        assert hasattr(library, name)
        parameters = re.search(rf"CUBLASWINAPI {name}\((.*?)\);", header, re.DOTALL)[1].split(",")
        assert signature == [c_type_of(parameter) for parameter in parameters], name
    constants = {
        "CUBLAS_COMPUTE_32F": seam._COMPUTE_32F,
        "CUBLAS_COMPUTE_64F": seam._COMPUTE_64F,
        "CUBLAS_GEMM_DEFAULT": seam._DEFAULT_ALGORITHM,
        "CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION": seam._NO_REDUCED_PRECISION_SUMS,
        "CUBLAS_OP_T": 1,
    }
    assert all(f"{name} = {value}," in header for name, value in constants.items())


def test_data_type_codes_match_cupy():
    names = {"float32": "32F", "float64": "64F", "float16": "16F", "bfloat16": "16BF"}
    assert {name: getattr(cupy.cuda.runtime, f"CUDA_R_{code}") for name, code in names.items()} == seam._DATA_TYPES


def c_type_of(parameter):
    if re.search(r"\*|cublasHandle_t|cudaStream_t", parameter):
        return ctypes.c_void_p
    return ctypes.c_size_t if "size_t" in parameter else ctypes.c_longlong if "long long" in parameter else ctypes.c_int
