"""State that a helper reads stays live, by whatever route the step gets to the helper."""

import enum
import functools
import weakref
from collections import defaultdict

import numpy as np
import pytest

import opruntime as rt


class Layer:
    def __init__(self, helper):
        self.helper = helper

    def forward(self, x):
        return self.helper(x)


def dispatched(layer):
    function = functools.singledispatch(abs)
    function.register(np.ndarray, layer.forward)
    return function


def metaclass(layer):
    class Meta(type):
        def __call__(cls, x):
            return layer.forward(x)

    return Meta("Kind", (), {})


ROUTES = {
    "singledispatch": (dispatched, lambda held, x: held(x)),
    "metaclass": (metaclass, lambda held, x: held(x)),
    "frozenset": (lambda layer: frozenset([layer]), lambda held, x: sum(layer.forward(x) for layer in held)),
    "enum": (lambda layer: enum.Enum("Kind", {"A": layer}), lambda held, x: held.A.value.forward(x)),
    "factory": (lambda layer: defaultdict(lambda: layer.forward(1)), lambda held, x: x * held.default_factory()),
    "proxy": (weakref.proxy, lambda held, x: held.forward(x)),
    "weak method": (lambda layer: weakref.WeakMethod(layer.forward), lambda held, x: held()(x)),
    "weak values": (lambda layer: weakref.WeakValueDictionary(a=layer), lambda held, x: held["a"].forward(x)),
    "weak set": (lambda layer: weakref.WeakSet([layer]), lambda held, x: sum(layer.forward(x) for layer in held)),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_helpers_state_is_read_on_every_call(route):
    hold, use = ROUTES[route]
    layer = Layer(lambda x: x * rate)
    held = hold(layer)
    f = rt.jit(lambda x: use(held, x))
    for rate in (1.0, 2.0, 3.0, 4.0):
        assert f(np.ones(1)) == rate
    assert f.cache_info().traces == 2


def test_state_in_a_weak_key_dictionary_is_written_back():
    layer, moments = Layer(None), weakref.WeakKeyDictionary()

    @rt.jit
    def step(x):
        moments[layer] = moments.get(layer, 0) + x

    for _ in range(5):
        step(np.ones(1))
    assert moments[layer] == 5 and step.cache_info().traces <= 3
