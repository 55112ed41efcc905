"""Which devices the tests run on. By default that is the CPU and a simulated GPU."""

import importlib
import signal

import numpy as np
import pytest

from opruntime.backends import get_device
from opruntime.errors import DeviceError
from support import simulated
from support.real_nvrtc import RealNvrtc


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cpu", "cuda"],
        help="test only the CPU, or only a real GPU (default: the CPU and a simulated GPU)",
    )
    parser.addoption(
        "--nvrtc", action="store_true", help="also compile the simulated GPU's kernels with the real NVRTC"
    )


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with Ctrl-C ignored
    chosen = config.getoption("device")
    if chosen is None:
        simulated.install()
    elif chosen == "cuda":
        try:
            get_device("cuda")
        except DeviceError as error:
            raise pytest.UsageError(f"--device cuda needs a real GPU: {error}") from error
    if config.getoption("nvrtc"):
        if chosen:
            raise pytest.UsageError("--nvrtc goes with the simulated GPU, so leave out --device")
        if getattr(config.option, "numprocesses", None):
            raise pytest.UsageError("--nvrtc collects the kernels of one process, so leave out -n")
        config.pluginmanager.register(RealNvrtc())


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("device")
        metafunc.parametrize("device", [chosen] if chosen else ["cpu", "cuda"], indirect=True)


@pytest.fixture
def cuda(request):
    """The `cupy` module, real or simulated, for a test that needs a GPU."""
    if request.config.getoption("device") == "cpu":
        pytest.skip("needs a GPU")
    return importlib.import_module("cupy")


@pytest.fixture
def device(request):
    """The name of each device under test in turn."""
    if request.param == "cuda":
        request.getfixturevalue("cuda")
    return request.param


@pytest.fixture
def xp(device):
    """The array module of `device`."""
    return np if device == "cpu" else importlib.import_module("cupy")
