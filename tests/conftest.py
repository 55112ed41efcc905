"""Which devices the tests run on. By default that is the CPU and a simulated GPU."""

import importlib

import numpy as np
import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cpu", "cuda"],
        help="test only the CPU, or only a real GPU (default: the CPU and a simulated GPU)",
    )


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("device")
        metafunc.parametrize("device", [chosen] if chosen else ["cpu", "cuda"], indirect=True)


@pytest.fixture
def cuda(request):
    """The `cupy` module, real or simulated, for a test that needs a GPU."""
    if request.config.getoption("device") != "cuda":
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
