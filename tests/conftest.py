"""Which devices the tests run on. By default that is the CPU and a simulated GPU."""

import gc
import importlib
import signal
import warnings

import numpy as np
import pytest

from opruntime.backends import get_device
from opruntime.errors import DeviceError
from support import simulated, stand_in


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cpu", "cuda"],
        help="test only the CPU, or only a real GPU (default: the CPU and a simulated GPU)",
    )
    parser.addoption(
        "--stand-in", action="store_true", help="as --device cuda, with the real CuPy over a stand-in for the driver"
    )


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with Ctrl-C ignored
    if config.getoption("stand_in"):
        config.option.device = "cuda"
        stand_in.install()
    chosen = config.getoption("device")
    if chosen is None and simulated.can_run():
        simulated.install()
    elif chosen is None:
        config.option.device = "cpu"
    elif chosen == "cuda":
        try:
            get_device("cuda")
        except DeviceError as error:
            raise pytest.UsageError(f"--device cuda needs a real GPU: {error}") from error


@pytest.hookimpl(tryfirst=True)  # before -m looks at the marks
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if "cuda" in item.fixturenames or parameters.get("device") == "cuda":
            item.add_marker("gpu")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except ImportError as error:
        if stand_in.lacks(error):
            pytest.skip("the step calls cuSOLVER or cuFFT, which have no stand-in")
        raise


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("device")
        metafunc.parametrize("device", [chosen] if chosen else ["cpu", "cuda"], indirect=True)


@pytest.fixture(scope="module", autouse=True)
def small_collections():
    """Or each full collection would scan all that earlier tests have loaded, which takes up to a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def faults_are_errors():
    """Even in a test that lets its step run as plain Python."""
    warnings.filterwarnings("error", ".*a fault in opruntime")


@pytest.fixture
def cuda(request):
    """The `cupy` module, real or simulated, for a test that needs a GPU."""
    if request.config.getoption("device") == "cpu":
        pytest.skip("needs a GPU, or the simulated one, which needs x86-64 Linux and g++")
    return importlib.import_module("cupy")


@pytest.fixture
def real_cupy(cuda):
    """For a test of what CuPy itself does, which the simulated one cannot show."""
    if simulated.is_installed():
        pytest.skip("needs the real CuPy")
    return cuda


@pytest.fixture(scope="session")
def download():
    """The path of a file of the Hugging Face hub. The test is skipped if it is neither cached nor within reach."""
    hub = pytest.importorskip("huggingface_hub")

    def path_of(repository, name):
        if not hub.try_to_load_from_cache(repository, name):
            try:
                hub.get_hf_file_metadata(hub.hf_hub_url(repository, name))  # a download would keep on trying
            except Exception as error:
                pytest.skip(f"needs the network, to download {repository}: {error}")
        return hub.hf_hub_download(repository, name)

    return path_of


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
