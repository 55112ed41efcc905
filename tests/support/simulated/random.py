"""Stands in for `cupy.random`. NumPy draws the numbers; as in CuPy, a generator's state cannot be read."""

import numpy as np

from support.simulated.array import computed, from_host

_NUMPY_STATE, _NUMPY_GENERATOR = np.random.RandomState, np.random.default_rng
_SHARED = "beta binomial exponential gamma poisson standard_exponential standard_normal uniform"
_OF_STATE = f"{_SHARED} choice normal permutation rand randint randn random_sample seed shuffle"
_OF_GENERATOR = f"{_SHARED} integers random"


def _method(name):
    def draw(self, *args, **kwargs):
        dtype = kwargs.pop("dtype", None)
        result = computed(getattr(self._source, name), args, kwargs)
        result = from_host(result) if isinstance(result, int | float) else result
        return result if dtype is None else result.astype(dtype)

    draw.__name__ = name
    return draw


def _generator_class(name, make_source, methods):
    def start(self, seed=None):
        self._source = make_source(seed)

    members = {method: _method(method) for method in methods.split()}
    return type(name, (), {"__init__": start, "__module__": "cupy.random", **members})


RandomState = _generator_class("RandomState", _NUMPY_STATE, _OF_STATE)
Generator = _generator_class("Generator", _NUMPY_GENERATOR, _OF_GENERATOR)
_global_state = RandomState()


def default_rng(seed=None):
    return Generator(seed)


def get_random_state():
    return _global_state


def set_random_state(rs):
    global _global_state
    _global_state = rs


def _from_global_state(name):
    def draw(*args, **kwargs):
        return getattr(_global_state, name)(*args, **kwargs)

    draw.__name__ = name
    return draw


_FUNCTIONS = [default_rng, get_random_state, set_random_state, *map(_from_global_state, _OF_STATE.split())]
for _function in _FUNCTIONS:
    _function.__module__ = "cupy.random"
MEMBERS = {item.__name__: item for item in (RandomState, Generator, *_FUNCTIONS)}
MEMBERS["random"] = MEMBERS["random_sample"]
