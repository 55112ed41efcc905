"""A jitted step reads and writes a Tensor at its address, however it reaches it."""

import contextvars
import functools
import queue
import weakref

import numpy as np
import pytest

import opruntime as rt


def in_object_array(tensor):
    holder = np.empty(1, object)
    holder[0] = tensor
    return lambda: holder[0]


def in_context_variable(tensor):
    variable = contextvars.ContextVar("tensor")
    variable.set(tensor)
    return variable.get


def in_queue(tensor):
    waiting = queue.SimpleQueue()
    waiting.put(tensor)
    return lambda: (waiting.put(found := waiting.get()), found)[1]


def in_memo(tensor):
    given = [tensor]
    memoised = functools.cache(given.pop)
    memoised()
    return memoised


ROUTES = {
    "closure": lambda tensor: lambda: tensor,
    "class attribute": lambda tensor: type("Holder", (), {"held": tensor, "__call__": lambda self: self.held})(),
    "weak reference": weakref.ref,
    "object array": in_object_array,
    "context variable": in_context_variable,
    "queue": in_queue,
    "memo": in_memo,
}


@pytest.mark.filterwarnings("ignore:waiting.get")
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("part", [..., slice(1, None, 2)], ids=["whole", "view"])
def test_a_step_reaches_a_tensor(device, route, part):
    base, want = rt.asarray(np.arange(4.0), device) + 0, np.arange(4.0)
    tensor = base if part is ... else base[part]
    reach = ROUTES[route](tensor)

    @rt.jit
    def step():
        reach()[...] *= 2
        return reach().sum()

    for _ in range(3):
        before = base.copy()
        want_before = want.tolist()
        want[part] *= 2
        assert float(step()) == want[part].sum()
        assert (base.tolist(), before.tolist()) == (want.tolist(), want_before)
        base += 1
        want += 1
    assert step.cache_info().traces == 1


def test_tensors_in_give_tensors_out(device):
    x = rt.asarray(np.arange(4.0), device)
    doubled, same = rt.jit(lambda x: (x * 2, x))(x)
    assert same is x and type(doubled) is rt.Tensor and doubled.device == x.device
    assert doubled.tolist() == [0, 2, 4, 6]
