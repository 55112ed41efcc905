"""What only the real CuPy, NVRTC, cuBLAS and NCCL can confirm, and what is said when they are missing."""

import ctypes
import functools
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from opruntime.errors import DeviceError
from project.test_docs import PAGES, script_of
from support import stand_in
from support.simulated import namespace


@pytest.fixture
def driver(real_cupy):
    return importlib.import_module("opruntime.backends.cuda.driver")


def error_of(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr


def test_a_missing_cupy_is_named_with_the_remedy():
    error = error_of("import sys, opruntime as rt; sys.modules['cupy'] = None; rt.KernelGraph('cuda')")
    assert "DeviceError: the GPU needs CuPy" in error
    assert 'pip install "opruntime[cuda13]"' in error


def test_a_missing_driver_is_named(real_cupy, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CuPy is installed, but found no NVIDIA driver" in error_of("import opruntime as rt; rt.KernelGraph('cuda')")


def test_the_readmes_example_trains_on_cupy_arrays(real_cupy):
    script = script_of(PAGES[0]).replace("range(1000)", "range(40)")
    on_cupy = re.sub(r"rng\.normal\(size=\(.*?\)\)", r"np.asarray(\g<0>)", script)
    on_cupy = on_cupy.replace("import numpy as np", "import numpy, cupy as np").replace("np.random", "numpy.random")
    exec(script, want := {"__name__": "example"})
    exec(on_cupy, got := {"__name__": "example"})
    assert type(got["loss"]) is real_cupy.ndarray
    assert got["step"].cache_info().hits > 35
    for name, trained in want["params"].items():
        np.testing.assert_allclose(got["params"][name].get(), trained, rtol=1e-9)


def test_the_simulated_cupy_invents_nothing(real_cupy, driver):
    for name, imitation in namespace.build_modules().items():
        real = driver._nccl() if name == "cupy.cuda.nccl" else functools.reduce(getattr, name.split(".")[1:], real_cupy)
        if not getattr(real, "available", True):
            continue
        for member, item in vars(imitation).items():
            if not member.startswith("_") and member != "nccl":
                assert hasattr(real, member), f"{name}.{member}"
                if isinstance(item, int):
                    assert getattr(real, member) == item


@pytest.mark.parametrize(("capability", "start"), [(80, b"\x7fELF"), (990, b"//")])
def test_nvrtc_gives_a_cubin_or_for_an_unknown_gpu_ptx(driver, capability, start, tmp_path, monkeypatch):
    from opruntime.backends.cuda._staging import COPY_SPANS
    from opruntime.backends.cuda.compiler import Compiler

    monkeypatch.setenv("OPRUNTIME_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        driver.nvrtc, "getCUBIN", inspect.unwrap(driver.nvrtc.getCUBIN)
    )  # as it is without the stand-in
    ((image, _),) = Compiler(capability).images([COPY_SPANS])
    assert image.startswith(start)
    assert COPY_SPANS.name.encode() in image


def test_the_stand_in_refuses_a_stray_access_and_an_unknown_instruction(real_cupy, capfd):
    if not stand_in.is_installed():
        pytest.skip("it would end a real GPU's context")
    for body, reason in [("x[-1 << 30] = 1;", "outside every allocation"), ('asm("brkpt;");', "not implemented")]:
        kernel = real_cupy.RawKernel(f'extern "C" __global__ void wrong(float* x) {{ {body} }}', "wrong")
        with pytest.raises(real_cupy.cuda.driver.CUDADriverError):
            kernel((1,), (1,), (real_cupy.zeros(4, np.float32),))
        assert reason in capfd.readouterr().err


def c_type_of(parameter):
    if re.search(r"\*|cublasHandle_t|cudaStream_t", parameter):
        return ctypes.c_void_p
    return ctypes.c_size_t if "size_t" in parameter else ctypes.c_longlong if "long long" in parameter else ctypes.c_int


def test_cublas_signatures_and_constants_match_its_header(driver):
    from cuda import pathfinder

    if not (folder := pathfinder.find_nvidia_header_directory("cublas")):
        pytest.skip("cuBLAS is not installed")
    header = Path(folder, "cublas_api.h").read_text()
    for name, signature in driver._BLAS_SIGNATURES.items():
        parameters = re.search(rf"CUBLASWINAPI {name}\((.*?)\);", header, re.DOTALL)[1].split(",")
        assert signature == [c_type_of(parameter) for parameter in parameters], name
    constants = {
        "CUBLAS_COMPUTE_32F": driver._COMPUTE_32F,
        "CUBLAS_COMPUTE_64F": driver._COMPUTE_64F,
        "CUBLAS_COMPUTE_32F_FAST_TF32": driver._COMPUTE_TF32,
        "CUBLAS_GEMM_DEFAULT": driver._DEFAULT_ALGORITHM,
        "CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION": driver._NO_REDUCED_PRECISION_SUMS,
        "CUBLAS_OP_T": 1,
    }
    assert all(f"{name} = {value}," in header for name, value in constants.items())


def test_data_type_codes_match_cupy(real_cupy, driver):
    names = {"float32": "32F", "float64": "64F", "float16": "16F", "bfloat16": "16BF"}
    codes = {name: getattr(real_cupy.cuda.runtime, f"CUDA_R_{code}") for name, code in names.items()}
    assert codes == driver._DATA_TYPES


def test_nccl_accepts_the_calls(real_cupy, driver):
    nccl, stream = driver._nccl(), real_cupy.cuda.Stream.null
    if not nccl.available:
        assert driver.nccl_identifier(0) is None
        pytest.skip("NCCL is not installed")
    wrapper = driver.Nccl.__new__(driver.Nccl)
    wrapper._communicator = nccl.NcclCommunicator.__new__(nccl.NcclCommunicator)
    for call in (lambda: wrapper.sum(0, 1, np.dtype(np.float32), stream), lambda: wrapper.broadcast(0, 1, stream)):
        with pytest.raises(DeviceError, match="INVALID_ARGUMENT"):  # the communicator is null
            call()
