"""A frame that goes back to CPython in the middle of a loop."""

import contextlib
import gc
import traceback
import weakref

import numpy as np
import pytest

import opruntime as rt
from opruntime.jit import resuming
from opruntime.jit.bytecode import decoded
from opruntime.jit.interpreter import NULL, Frame
from opruntime.jit.points import _Finishing


def finished(function, *arguments, **keywords):
    """The call's result, interpreted at first. It must have gone back to CPython."""
    code, interpreter = decoded(function.__code__), _Finishing()
    slots = code.bind(arguments, keywords, lambda key: NULL)
    slots[len(slots) - len(function.__closure__ or ()) :] = function.__closure__ or ()
    interpreter.frames = [Frame(code, function.__globals__, slots)]
    try:
        return interpreter.finish(None)
    finally:
        assert 100 < interpreter.operations < 200


def nested_loops(n, /, *rest, scale, **more):
    total, k = 0, n
    for i in range(n):
        while k > i:
            k, total = k - 7, total + k * scale
        for j in rest:
            total += i * j
    else:
        total += len(more)
    return total, i


def handlers(n, *, scale):
    log = []
    with contextlib.suppress(KeyError):
        try:
            for i in range(n):
                try:
                    log.append(scale // (i % 5))
                except ZeroDivisionError:
                    log.append(None)
            raise KeyError
        finally:
            log.append("end")
    return log


def comprehensions(n, *, scale):
    found = []
    found.extend(sorted([x * scale for x in range(n)] + [1 for _ in range(n)], reverse=True))
    for x in range(n):
        found.append({x: x})
    return found


def with_cells(offset):
    def cells(n, *, scale):
        def add(x):
            nonlocal n
            n += x * scale + offset

        for i in range(n):
            add(i)
        return n

    return cells


class Base:
    def twice(self, x):
        return 2 * x


class Derived(Base):
    def twice(self, n):
        total = 0
        for i in range(n):
            total += super().twice(i)
        return total


@pytest.mark.parametrize("function", [handlers, comprehensions, with_cells(3)])
def test_the_rest_of_the_call_is_as_in_plain_python(function):
    assert finished(function, 500, scale=11) == function(500, scale=11)


def test_every_kind_of_parameter_and_super():
    assert finished(nested_loops, 500, 1, 2, scale=3, a=1) == nested_loops(500, 1, 2, scale=3, a=1)
    assert finished(Derived.twice, Derived(), 500) == Derived().twice(500)


def test_hundreds_of_variables_and_constants():
    names = [f"v{index}" for index in range(300)]
    lines = [f"    {name} = {index}.5" for index, name in enumerate(names)]
    loop = "    try:\n        for i in range(500):\n            v0 += 1 / (i - 400)\n    except ZeroDivisionError:"
    exec("\n".join(["def many():", *lines, loop, f"        return {', '.join(names)}"]), scope := {})
    assert finished(scope["many"]) == scope["many"]()


def test_an_error_has_its_line_and_a_dropped_object_dies():
    def fails(holder):
        item = holder.pop()
        witness = weakref.ref(item)
        for i in range(500):
            item = item if i < 400 else None
        return 1 / (witness() is not None)

    gc.disable()
    try:
        with pytest.raises(ZeroDivisionError) as caught:
            finished(fails, [Base()])
    finally:
        gc.enable()
    assert traceback.extract_tb(caught.tb)[-1].line == "return 1 / (witness() is not None)"


@pytest.mark.filterwarnings("ignore:.*runs as plain Python")
def test_a_call_that_keeps_losing_ends_as_plain_python(monkeypatch):
    def returns(rewards):
        found, total = [], 0
        for reward in rewards:
            total = reward + 0.5 * total
            found.insert(0, total)
            del found[3:]
        return found

    def step(rewards):
        try:
            return returns(rewards), 1 // len(rewards[:0])
        except ZeroDivisionError:
            return returns(rewards[:5])

    frames, resumed = [], resuming.resumed
    monkeypatch.setattr(resuming, "resumed", lambda frame: frames.append(frame.code.code) or resumed(frame))
    rewards = np.arange(100_000.0)
    assert rt.jit(step)(rewards) == step(rewards)
    assert frames == [returns.__code__]
