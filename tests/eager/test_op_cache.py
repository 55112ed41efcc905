"""The cache of one-op graphs, and what the GPU's ops wait for."""

import os
import subprocess
import sys
import tracemalloc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opruntime as rt
from opruntime.tracing import op_cache
from support import simulated
from support.simulated import machine


@pytest.fixture(autouse=True)
def empty_cache():
    rt.op_cache_clear()


def test_an_op_is_built_once(device):
    x = rt.asarray(np.ones(16, np.float32), device)
    for _ in range(5):
        x + x
    assert rt.op_cache_info() == (4, 1, 0, 1)
    rt.op_cache_clear()
    assert rt.op_cache_info() == (0, 0, 0, 0)
    assert (x + x).tolist() == [2] * 16


def test_dtype_layout_and_attributes_tell_ops_apart():
    grid = np.arange(16.0).reshape(4, 4)
    for count, array in enumerate([grid, grid.T, grid[::-1], grid.astype(np.float32)], 1):
        for axis in (0, 1):
            assert_array_equal(rt.asarray(array).sum(axis), array.sum(axis))
        assert rt.op_cache_info().size >= 2 * count


def test_a_changing_scalar_builds_nothing():
    x = rt.asarray(np.ones(3))
    assert [(x * step + step / 2)[0].item() for step in range(50)] == [1.5 * step for step in range(50)]
    assert rt.op_cache_info().traces == 2


def test_views_launch_nothing(device):
    x = rt.asarray(np.arange(24.0).reshape(4, 6), device)
    assert x[1:, ::2].T[None].squeeze(0)[0].tolist() == [6, 12, 18]
    assert np.broadcast_to(x.reshape(2, 12), (3, 2, 12)).shape == (3, 2, 12)
    assert rt.op_cache_info() == (0, 0, 0, 0)


def test_changing_shapes_move_to_one_resizable_entry(device):
    rng = np.random.default_rng(0)
    for rows in range(6, 30):
        a, b = rng.random((rows, 5)), rng.random((5, rows + 1))
        result = np.exp(rt.asarray(a, device) @ rt.asarray(b, device)).sum(0)
        assert_allclose(result.tolist(), np.exp(a @ b).sum(0))
    info = rt.op_cache_info()
    assert info.size == 3 and info.traces <= 12 and info.resizes >= 60


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(op_cache, "MAX_GRAPHS", 4)
    x = np.array([0.1, 0.2])
    for function in [np.sin, np.cos, np.tan, np.exp, np.log, np.sqrt, np.tanh] * 2:
        assert_allclose(function(rt.asarray(x)), function(x))
        assert rt.op_cache_info().size <= 4
    assert rt.op_cache_info().traces == 14


def test_it_keeps_no_array_alive(xp):
    arrays = [xp.ones((4, 4)), xp.asarray([1, 1, 2]), np.ones(4)]
    for _ in range(3):
        x, index = rt.asarray(arrays[0]), arrays[1]
        x[index] += (x @ x)[index] * arrays[2]
        result = xp.asarray(np.sort(x))
        rt.grad(lambda x, index=index: (x[index] ** 2).sum())(arrays[0])
    references = [weakref.ref(array) for array in (*arrays, result)]
    del arrays, x, index, result
    assert [reference() is None for reference in references] == [True] * 4


def test_a_copy_of_a_part_does_not_keep_the_whole_alive():
    tracemalloc.start()
    try:
        rows = [(rt.asarray(np.ones((100, 1000))) + step)[0].copy() for step in range(20)]
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 4_000_000 and [row[0] for row in rows] == list(range(1, 21))


def test_gpu_ops_are_queued_on_the_current_stream(cuda):
    x, index = rt.asarray(cuda.arange(4.0)), rt.asarray(cuda.asarray([3, 0]))
    with cuda.cuda.Stream(non_blocking=True) as stream:
        for _ in range(3):
            finished = stream.queue.finished if simulated.is_installed() else 0
            result = (x * 2 + 1)[index]
        if simulated.is_installed():
            assert list(machine.queues) == [stream.queue] and stream.queue.finished == finished
        assert result.tolist() == [7, 1]


@pytest.mark.parametrize("read", [np.asarray, repr, lambda x: x.sum().item(), lambda x: x.__cuda_array_interface__])
def test_a_gpu_failure_surfaces_at_the_next_read(cuda, read):
    x = rt.asarray(cuda.arange(4.0))
    for position in (1, 9, 2, 3):
        result = x[rt.asarray(cuda.asarray([0, position]))] + 1
    with pytest.raises(IndexError, match=r"(?s)index 9 is out of bounds.*test_op_cache\.py.*result = x\["):
        read(result)
    assert x[rt.asarray(cuda.asarray([3]))].tolist() == [3]


def test_a_bad_index_writes_nothing(device):
    x = rt.asarray(np.arange(4.0), device)
    with pytest.raises(IndexError, match="index 9"):
        x[rt.asarray([1, 9], device)] = -1
    with pytest.raises(IndexError):
        x[:0][rt.asarray([0], device)]
    assert x.tolist() == [0, 1, 2, 3]


UNCACHED = """
import numpy as np, opruntime as rt
from opruntime.tracing import recipes

recipes.Rehearsal.recipe = lambda *given: print("rehearsed")
x = rt.asarray(np.arange(3.0))
for _ in range(4):
    assert rt.grad(lambda x: (x[::-1] * x).sum())(x).tolist() == [4, 2, 0]
hits, traces, _, size = rt.op_cache_info()
print(hits, traces > 8, size)
"""


def test_the_off_switch_keeps_nothing():
    environment = os.environ | {"OPRUNTIME_OP_CACHE": "0"}
    assert subprocess.check_output([sys.executable, "-c", UNCACHED], env=environment, text=True) == "0 True 0\n"


def test_more_kinds_of_call_than_the_tables_hold():
    x = rt.asarray(np.arange(9000.0))
    assert [x[index].item() for index in range(9000)] == list(range(9000))
