import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from opruntime.backends import get_device
from opruntime.backends.cpu import library
from opruntime.ir.kernel import KernelSpec
from support.cpu_kernels import record, refer

needs_affinity = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="the system has no CPU affinity")


def threaded_product():
    """A function that returns the bytes of a product whose rounding depends on how it is cut."""
    rng = np.random.default_rng(0)
    a, b = rng.random((16, 2000), np.float32), rng.random((2000, 16), np.float32)
    c = np.empty((16, 16), np.float32)
    (module,) = get_device("cpu").kernels([KernelSpec("matmul", [refer(a), refer(b)], [refer(c)], (False,))])
    tape = record(module)

    def multiply():
        c[:] = np.nan
        tape()
        return c.tobytes()

    return multiply


def pool_size(before="", **variables):
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"} | variables
    code = f"import os; {before}\nfrom opruntime.backends.cpu.library import THREADS; print(THREADS)"
    return int(subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, check=True).stdout)


def test_python_threads_share_the_pool_and_get_the_same_bits():
    expected = threaded_product()()

    def repeat(multiply):
        return {multiply() for _ in range(500)}

    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(repeat, [threaded_product() for _ in range(4)])) == [{expected}] * 4


@pytest.mark.parametrize("sharing", [1, 2], ids=["long jobs", "no jobs"])
def test_sharing_fewer_jobs_gives_the_same_bits(sharing):
    multiply = threaded_product()
    expected = multiply()
    library.LIBRARY.set_sharing(sharing)
    try:
        assert multiply() == expected
    finally:
        library.LIBRARY.set_sharing(0)


def test_the_pool_works_again_after_it_has_slept():
    multiply = threaded_product()
    expected = multiply()
    for pause in [0.0003, 0.0005, 0.0007, 0.005] * 5:
        time.sleep(pause)
        assert multiply() == expected


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_a_pool_of_its_own():
    multiply = threaded_product()
    expected = multiply()
    child = os.fork()
    if child == 0:
        status = 1
        try:
            assert {multiply() for _ in range(50)} == {expected}
            assert sys.platform != "linux" or (len(os.listdir("/proc/self/task")) > 1) == (library.THREADS > 1)
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert multiply() == expected


@needs_affinity
@pytest.mark.parametrize(("setting", "limit"), [("1,4", 1), ("999", 256), ("many", library.cores_in_quota() or 256)])
def test_the_pool_heeds_omp_num_threads(setting, limit):
    assert pool_size(OMP_NUM_THREADS=setting) == min(limit, len(os.sched_getaffinity(0)))


@needs_affinity
def test_the_pool_heeds_cpu_affinity():
    assert pool_size("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])") == 1


@pytest.mark.parametrize(("text", "cores"), [("150000 100000\n", 2), ("5000 100000\n", 1), ("max 100000\n", None)])
def test_a_containers_quota_is_counted_in_cores(tmp_path, text, cores):
    (tmp_path / "cpu.max").write_text(text)
    assert library.cores_in_quota(tmp_path / "cpu.max") == cores
