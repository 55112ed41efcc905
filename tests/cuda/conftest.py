from collections import Counter

import pytest

from support import simulated


@pytest.fixture
def driver_calls(cuda, monkeypatch):
    """How often the back end has called each of these, on a real GPU as on the simulated one."""
    from opruntime.backends.cuda import driver

    calls = Counter()

    def count(name, function):
        def counted(*args):
            calls[name] += 1
            return function(*args)

        monkeypatch.setattr(driver, name, counted)

    for name in ("capture", "launch_graph", "launch", "wait_for", "compile_module"):
        count(name, getattr(driver, name))
    return calls


@pytest.fixture
def simulator(cuda):
    """The stand-in `cupy`, for a test that only makes sense on it."""
    if not simulated.is_installed():
        pytest.skip("needs the simulated GPU")
    return cuda
