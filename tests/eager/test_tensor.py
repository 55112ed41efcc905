"""An eager Tensor as an array: Python's protocols, views and writes, and sharing memory with other libraries."""

import copy
import math
import pickle
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opruntime as rt
from support.arrays import to_host

GRID = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def x(device):
    return rt.asarray(GRID.copy(), device)


def test_it_describes_itself(x, device):
    where = "" if device == "cpu" else ", device='cuda:0'"
    assert repr(x[0]) == f"Tensor([0., 1., 2., 3.], dtype=float32{where})"
    assert (str(x), f"{x.sum():.1f}", f"{x[1, 1]}") == (str(GRID), "66.0", "5.0")
    assert (x.shape, x.ndim, x.size, x.dtype, x.T.strides) == ((3, 4), 2, 12, np.float32, (4, 16))
    assert x.device.startswith(device) and isinstance(x + 1, rt.Tensor)


def test_it_is_a_sequence(x):
    assert len(x) == 3 and [row.tolist() for row in x] == GRID.tolist()
    assert [row.tolist() for row in reversed(x)] == GRID[::-1].tolist()
    assert 5 in x and 50 not in x
    for refuse in (len, iter):
        with pytest.raises(TypeError):
            refuse(x.sum())


def test_it_converts_to_python_numbers(x):
    total = x.sum()
    assert (total.item(), float(total), int(total), complex(total), x.item(1, 2)) == (66, 66, 66, 66, 6)
    assert total > 65 and not x[0, 0] and "abcd"[x[0].argmax()] == "d"
    assert (round(total / 7), math.floor(total / 7), math.sqrt(x[1, 0])) == (9, 9, 2)
    with pytest.raises(ValueError, match="ambiguous"):
        bool(x)
    with pytest.raises(ValueError, match="size 1"):
        x.item()


@pytest.mark.parametrize("twin_of", [lambda x: pickle.loads(pickle.dumps(x)), copy.copy, copy.deepcopy])
def test_a_copy_is_independent(x, twin_of):
    for source, want in ((x, GRID), (x.T[::-1], GRID.T[::-1]), (x[:0], GRID[:0]), (x.sum(), GRID.sum())):
        twin = twin_of(source)
        assert (type(twin), twin.device, twin.dtype) == (rt.Tensor, x.device, x.dtype)
        assert_array_equal(twin, want)
        twin += 1
        assert_array_equal(source, want)


COPIES = [lambda x: x[:2].copy(), lambda x: x.reshape(-1).copy(), lambda x: x.copy(), lambda x: x[1].astype(x.dtype)]


@pytest.mark.parametrize("copy_of", COPIES)
@pytest.mark.parametrize("written", [0, 1])
def test_a_write_does_not_reach_a_copy_of_a_result(x, copy_of, written):
    pair, want = [x + 0], [GRID + 0]
    for arrays in (pair, want):
        arrays.append(copy_of(arrays[0]))
        arrays[written][0] = -1
    assert [item.tolist() for item in pair] == [item.tolist() for item in want]


def test_views_and_overlapping_writes_follow_numpy(x):
    def program(x):
        y = x * 2
        row, column = y[1], y.T[2]
        row += 1
        column[::-1] = column
        y[1:] += y[:-1]
        y[y > 30] = 0
        np.add.at(y, ([0, 0], [1, 1]), 5)
        x[:, 1:] = x[:, :-1]
        return x, y, row, column

    for got, want in zip(program(x), program(GRID.copy()), strict=True):
        assert_array_equal(got, want)


def test_memory_is_shared_with_numpy_or_cupy(xp):
    array = xp.asarray(GRID.copy())
    tensor = rt.asarray(array)
    array[0] = -1
    tensor[1] *= 2
    assert tensor.tolist() == array.tolist() == [[-1] * 4, [8, 10, 12, 14], [8, 9, 10, 11]]
    for export in (xp.asarray, xp.from_dlpack):
        result = tensor + 1
        shared = export(result[::2].T)
        result += 1
        assert_array_equal(to_host(shared), np.asarray(result)[::2].T)
    shared = xp.asarray(result)
    shared[...] = 7
    del tensor
    assert result.sum() == 84


def test_memory_is_shared_with_pytorch():
    torch = pytest.importorskip("torch")
    theirs = torch.arange(6.0).reshape(2, 3).T
    ours = rt.asarray(theirs)
    ours += 1
    theirs[0] = 0
    assert ours.tolist() == theirs.tolist() == [[0, 0], [2, 5], [3, 6]]
    for export in (torch.from_dlpack, torch.as_tensor):
        result = ours * 2
        export(result)[1] = 1
        assert result.tolist() == [[0, 0], [1, 1], [6, 12]]
    assert torch.from_dlpack(ours.sum()).item() == 16


def test_memory_that_dlpack_calls_read_only_is_shared_another_way():
    array = GRID.copy()
    frozen = np.broadcast_to(array, array.shape)
    exports = {"__dlpack__": frozen.__dlpack__, "__dlpack_device__": frozen.__dlpack_device__}
    rt.asarray(type("Foreign", (), {**exports, "__array__": array.__array__})())[0] = -1
    assert array[0].tolist() == [-1] * 4


def test_an_export_outlives_its_tensor():
    exports = [export(rt.asarray(GRID) + 1) for export in (np.asarray, np.from_dlpack)]
    np.asarray(rt.asarray(GRID) * 0)
    assert_array_equal(exports, [GRID + 1] * 2)


def test_a_read_only_array_stays_so():
    tensor = rt.asarray(np.broadcast_to(GRID, (3, 4)))
    assert not np.asarray(tensor).flags.writeable
    with pytest.raises(ValueError, match="read-only"):
        tensor[0] += 1


def test_operands_on_two_devices_are_refused(cuda):
    here, there = rt.asarray(GRID), rt.asarray(GRID, "cuda")
    for name, operation in {"add": np.add, "matmul": lambda a, b: a @ b.T, "assignment": rt.Tensor.__iadd__}.items():
        with pytest.raises(ValueError, match=rf"({name}|add): the operands are on two devices, cpu and cuda:0"):
            operation(here, there)
    with pytest.raises(ValueError, match="two devices"):
        np.concatenate([here, there])
    assert (there + GRID).device == "cuda:0"
    assert_array_equal(rt.asarray(there, "cpu") + here, 2 * GRID)


def test_only_asarray_makes_tensors():
    for make in (rt.Tensor, lambda: rt.Tensor(GRID), lambda: rt.Tensor.__new__(rt.Tensor)):
        with pytest.raises(TypeError, match="asarray"):
            make()
    with pytest.raises(TypeError, match="subclass"):
        type("Parameter", (rt.Tensor,), {})


@pytest.mark.parametrize("item", [None, "text", [[1], [1, 2]], {}, np.array([object()]), np.ma.array([1.0])])
def test_asarray_refuses_what_is_no_array_of_numbers(item):
    with pytest.raises((rt.TraceError, ValueError)):
        rt.asarray(item)


def test_absurd_shapes_raise():
    tensor = rt.asarray(np.ones(2))
    assert (tensor.reshape((2,) + (1,) * 63) + 1).sum() == 4
    for absurd in (
        lambda: tensor.reshape((2,) + (1,) * 99),
        lambda: tensor[(None,) * 70],
        lambda: np.broadcast_to(tensor, (2**40, 2**40, 2)),
        lambda: np.tile(tensor, 2**60),
        lambda: np.broadcast_to(tensor[:1], (2**55,)),
    ):
        with pytest.raises((ValueError, IndexError, MemoryError, OverflowError)):
            np.asarray(absurd() + 1)
    assert (tensor + 1).tolist() == [2, 2]


def test_threads_keep_their_own_results_and_tapes():
    def work(number):
        for size in range(2, 40):
            x = np.full((size, 3), float(number))
            gradient = rt.grad(lambda x: np.sort(x * x, axis=0).sum())(x)
            results.append(np.array_equal(gradient, 2 * x) and rt.asarray(x).sum() == 3 * size * number)
            if number == 0 and size % 16 == 0:
                rt.op_cache_clear()

    results = []
    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * 4 * 38
