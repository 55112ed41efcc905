"""What a traced step gets in place of the functions of NumPy, CuPy, SciPy, `math`, `random` and `time`."""

import sys
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opruntime.calls.interception.distributions import TracedDistribution, is_distribution
from opruntime.errors import TraceError, trace_error
from opruntime.ops.host import draws
from opruntime.ops.host.draws_streams import is_generator
from opruntime.ops.host.library import call_library, constant_tensors, name_of
from opruntime.ops.host.library_arguments import map_nested, nested_leaves
from opruntime.ops.host.library_cupy import apply_ufunc, numpy_ufunc_for
from opruntime.ops.host.library_scipy import rule_for
from opruntime.ops.registry import NoNativeRule, rule_of
from opruntime.primitives.dispatch import decide, is_tracing, state
from opruntime.tracing.protocols import handlers
from opruntime.tracing.scalars import Symbolic, attempted, unwrapped, wrapped
from opruntime.tracing.tensor import Tensor, as_tensor, is_array, is_tensor, read, wrap

_ARRAY_MODULES = ("", ".linalg", ".fft", ".lib.stride_tricks", ".random")
_SCIPY_MODULES = (".special", ".linalg", ".fft", ".signal", ".ndimage", ".stats", ".spatial.distance", ".integrate")
WATCHED_MODULES = (
    *(package + name for package in ("numpy", "cupy") for name in _ARRAY_MODULES),
    *(package + name for package in ("scipy", "cupyx.scipy") for name in _SCIPY_MODULES),
    *("cupyx", "math", "random", "time"),
)

_DISPATCHER = type(np.concatenate)
# These dispatch, but are often given no tensor at all. So they are replaced under any name, as `zeros` is.
_MAKERS = (
    *("linspace", "logspace", "geomspace", "meshgrid", "tile", "repeat", "diag", "concatenate", "stack"),
    *("hstack", "vstack", "column_stack", "block", "zeros_like", "ones_like", "empty_like", "full_like"),
)
_INDEXERS = ("r_", "c_", "mgrid", "ogrid")
_SCALAR_TYPES = frozenset(np.dtype(code).type for code in "?bBhHiIlLqQefdFD")
_CUPY_KERNELS = ("RawKernel", "ReductionKernel", "Fusion")
_UFUNC_METHODS = ("at", "reduce", "accumulate", "outer", "reduceat")
_CLOCKS = ("time", "perf_counter", "monotonic", "process_time", "thread_time", "clock_gettime")
_MATH_RESULTS: dict[str, type | None] = {
    **dict.fromkeys(("comb", "factorial", "gcd", "isqrt", "lcm", "perm"), int),
    **dict.fromkeys(("isclose", "isfinite", "isinf", "isnan"), bool),
    **dict.fromkeys(("ceil", "floor", "trunc", "prod", "sumprod", "fsum", "dist", "frexp", "modf"), None),
}


def is_recording() -> bool:
    """Whether this thread is tracing, or taking a gradient in eager mode."""
    return bool(state.tapes) or is_tracing()


class StandIn:
    """Calls `traced` while this thread traces, and otherwise `original`, so it is harmless if it is kept.

    One that is `only_when_called` replaces a name that is called on the spot. Elsewhere the original is
    good enough, and its identity may matter, as in `dtype is np.float32`.
    """

    __slots__ = ("dispatches", "only_when_called", "original", "traced")

    def __init__(self, original: Any, traced: Callable[..., Any], *, only_when_called: bool = False) -> None:
        self.original = original
        self.traced = traced
        self.dispatches = type(original) in (np.ufunc, _DISPATCHER)  # NumPy's protocols catch it, given a tensor
        self.only_when_called = only_when_called

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        is_caught = self.dispatches and arguments and type(arguments[0]) is type(arguments[-1]) is Tensor
        return (self.original if is_caught or not is_recording() else self.traced)(*arguments, **keywords)

    def __getitem__(self, key: Any) -> Any:
        return self.traced(key) if is_recording() else self.original[key]

    def __getattr__(self, name: str) -> Any:
        original = object.__getattribute__(self, "original")
        if name in _UFUNC_METHODS and isinstance(original, np.ufunc):
            return StandIn(getattr(original, name), partial(_numpy_ufunc, getattr(original, name)))
        if name in _UFUNC_METHODS and (ufunc := numpy_ufunc_for(original)):
            return StandIn(getattr(original, name, None), partial(apply_ufunc, ufunc, name))
        return getattr(original, name)

    def __eq__(self, other: object) -> bool:
        return bool(self.original == (other.original if isinstance(other, StandIn) else other))

    def __hash__(self) -> int:
        return hash(self.original)

    def __repr__(self) -> str:
        return repr(self.original)


def may_stand_in(name: str, item: Any) -> bool:
    """A quick test of a watched module's attribute."""
    if isinstance(item, type):
        return item in _SCALAR_TYPES or item is np.vectorize or name in draws.SEEDED_TYPES
    return not name.startswith("_") and (callable(item) or name in _INDEXERS)


_stand_ins: dict[int, StandIn] = {}  # by the id of the original, which each keeps alive


def stand_in_for(item: Any, module: str | None = None, name: str | None = None) -> Any:
    """The stand-in for `item`, or None. `module` and `name` say where it was found, if in a watched module."""
    if id(item) in _stand_ins:
        return _stand_ins[id(item)]
    if is_generator(item):
        return draws.TracedGenerator(item)
    if is_distribution(item):
        return TracedDistribution(item, _other_function)
    if not (callable(item) or name in _INDEXERS) or type(item) is StandIn:
        return None
    if type(item).__name__.endswith("method") and is_generator(getattr(item, "__self__", None)):
        return StandIn(item, getattr(draws.TracedGenerator(item.__self__), item.__name__))
    if type(item) is np.vectorize:
        return StandIn(item, partial(_other_function, vectorized, item))
    if type(item).__name__ in _CUPY_KERNELS and type(item).__module__.startswith("cupy"):
        is_raw = type(item).__name__ == "RawKernel"
        return StandIn(item, _refuse_raw_kernel if is_raw else partial(_other_function, item))
    if module is None or name is None:
        module, name = _home_of(item)
    stand_in = _new_stand_in(item, module, name) if module else None
    if stand_in is not None:
        _stand_ins[id(item)] = stand_in
    return stand_in


def _home_of(function: Any) -> tuple[str, str]:
    """The watched module that offers `function`, and its name there."""
    name = getattr(function, "__name__", None)
    if isinstance(name, str):
        for module_name in WATCHED_MODULES:
            attributes = getattr(sys.modules.get(module_name), "__dict__", {})
            for spelling in (name, name.removeprefix("cupy_")):
                if attributes.get(spelling) is function and may_stand_in(spelling, function):
                    return module_name, spelling
    return "", ""


def _new_stand_in(item: Any, module: str, name: str) -> StandIn | None:
    if module.endswith("random"):
        traced = draws.traced_function(item, module, name)
        return traced and StandIn(item, traced, only_when_called=isinstance(item, type))
    if module == "time":
        return StandIn(item, partial(_clock, item, name)) if name.removesuffix("_ns") in _CLOCKS else None
    if item is np.vectorize:
        return StandIn(
            item, lambda *arguments, **keywords: stand_in_for(item(*arguments, **keywords)), only_when_called=True
        )
    if isinstance(item, type):
        return StandIn(item, partial(_scalar, item), only_when_called=True)
    if name in _INDEXERS:
        return StandIn(item, partial(_indexed, name))
    if module == "math":
        kind = _MATH_RESULTS.get(name, float)
        return None if kind is None else StandIn(item, partial(_math, item, kind))
    if isinstance(item, np.ufunc):
        return StandIn(item, partial(_numpy_ufunc, item), only_when_called=True)
    if module.startswith("numpy"):
        is_plain_rule = type(item) is _DISPATCHER and name not in _MAKERS
        return StandIn(item, partial(_numpy_function, item), only_when_called=is_plain_rule)
    if module.startswith("scipy"):
        return StandIn(item, partial(_other_function, item)) if hasattr(item, "__name__") else None
    return StandIn(item, partial(_on_gpu, _for_cupy(item, module, name)))


def _is_traced(item: Any) -> bool:
    return type(item) is Symbolic or is_tensor(item)


def _numpy_function(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if type(function) is _DISPATCHER and arguments and type(arguments[0]) is Tensor:
        return handlers.function(function, arguments, keywords)
    if arguments and isinstance(arguments[0], deque):  # as in the mean of the last few losses
        arguments = (list(arguments[0]), *arguments[1:])
    given = nested_leaves((arguments, keywords))
    if type(function) is _DISPATCHER:
        if any(map(_is_traced, given)):
            return handlers.function(function, arguments, keywords)
    elif rule := rule_of(function):
        try:
            return rule(*arguments, **keywords)
        except NoNativeRule:
            return call_library(function, arguments, keywords)
        except TraceError:  # an array of strings or objects is left to NumPy
            if any(is_tensor(item) and not read(item).constant for item in given):
                raise
    return constant_tensors(function(*arguments, **keywords), given)


def _numpy_ufunc(ufunc: Any, /, *inputs: Any, **keywords: Any) -> Any:
    """A ufunc or one of its methods, which NumPy does not dispatch for a list of tensors."""
    if any(issubclass(type(item), list | tuple) for item in inputs):
        given = nested_leaves(inputs)
        if not any(map(_is_traced, given)):
            return constant_tensors(ufunc(*inputs, **keywords), given + nested_leaves(keywords))
        count = getattr(ufunc, "nin", 2 if ufunc.__name__ == "outer" else 1)  # what follows may be indices or axes
        inputs = (*[as_tensor(x) if isinstance(x, list | tuple) else x for x in inputs[:count]], *inputs[count:])
    return ufunc(*inputs, **keywords)


def _other_function(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    given = nested_leaves((arguments, keywords))
    if not any(_is_traced(item) or type(item) is draws.TracedGenerator for item in given):
        return constant_tensors(function(*arguments, **keywords), given)
    if any(type(item) is draws.TracedGenerator for item in given):
        raise trace_error(f"{name_of(function)} would draw random numbers only once", "Call it outside the step.")
    try:
        return rule_for(function)(*arguments, **keywords)
    except NoNativeRule:
        return call_library(function, arguments, keywords)


def vectorized(function: np.vectorize, /, *arguments: Any, **keywords: Any) -> Any:
    return function(*arguments, **keywords)


def _scalar(kind: type, /, *arguments: Any) -> Any:
    given = nested_leaves(arguments)
    if len(arguments) != 1 or not any(map(_is_traced, given)):
        return constant_tensors(kind(*arguments), given)
    return wrap(read(as_tensor(arguments[0]).astype(kind)), scalar=True)


def _math(function: Callable[..., Any], kind: type, /, *arguments: Any, **keywords: Any) -> Any:
    if kind is float:
        for tensor in filter(is_tensor, arguments):
            tensor._require_untracked(f"math.{function.__name__}")
    kinds = set(map(type, arguments))
    if keywords or Symbolic not in kinds or not kinds <= {Symbolic, bool, int, float}:
        return function(*arguments, **keywords)
    result = attempted(function, *map(unwrapped, arguments), kind=kind)
    return decide(result) if kind is bool else wrapped(result)


def _clock(function: Callable[..., float], name: str, /, *arguments: Any) -> Any:
    reading = getattr(state.context, "clock_reading", None)  # an eager gradient has none
    return function(*arguments) if reading is None else reading(f"time.{name}()", function(*arguments))


def _indexed(name: str, key: Any) -> Any:
    """`np.r_[key]` and its kin."""
    parts = key if type(key) is tuple else (key,)
    if not any(map(_is_traced, nested_leaves(parts))) or any(type(part) is str for part in parts):
        return constant_tensors(getattr(np, name)[key], nested_leaves(parts))
    parts = tuple([np.r_[part] if type(part) is slice else part for part in parts])
    dtype = np.result_type(*[p.__class__() if p.__class__ in (int, float) else as_tensor(p).dtype for p in parts])
    tensors = [np.atleast_1d(as_tensor(part).astype(dtype)) for part in parts]
    return np.concatenate(tensors) if name == "r_" else np.column_stack(tensors)


def _on_gpu(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """CuPy's results lie on the GPU, even if nothing else has chosen a device."""
    result = function(*arguments, **keywords)
    if not any(map(is_tensor, nested_leaves(result))):
        return result
    return map_nested(lambda item: state.context.from_cupy(item) if is_tensor(item) else item, result)


def _for_cupy(function: Any, module: str, name: str) -> Callable[..., Any]:
    """A CuPy function is traced as the NumPy function of the same name."""
    if module in ("cupy", "cupyx") and name in _CUPY_ONLY:
        return _CUPY_ONLY[name]
    twin = np if module.split(".")[0] == "cupy" else None
    for part in (*module.split(".")[1:], name):
        twin = getattr(twin, part, None)
    if isinstance(twin, np.ufunc):
        return partial(apply_ufunc, twin, "__call__")
    return partial(_other_function, function) if twin is None else partial(_as_numpy_function, twin)


def _as_numpy_function(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if type(function) is _DISPATCHER and any(map(is_array, nested_leaves((arguments, keywords)))):
        return handlers.function(function, arguments, keywords)
    return _numpy_function(function, *arguments, **keywords)


def _refuse_raw_kernel(*arguments: Any, **keywords: Any) -> None:
    raise trace_error("A RawKernel does not say which arrays it writes", "Give it to rt.define_op, and call that.")


def _array_module(*items: Any) -> Any:
    on_gpu = any(isinstance(item, sys.modules["cupy"].ndarray) for item in items)
    return sys.modules["cupy"] if on_gpu else np


def _as_host_array(array: Any, *arguments: Any, **keywords: Any) -> Any:
    rewrite = "Return the array and call cupy.asnumpy outside the step."
    return np.array(as_tensor(array)._on_host("cupy.asnumpy", rewrite))


_CUPY_ONLY: dict[str, Callable[..., Any]] = {
    "get_array_module": _array_module,
    "asnumpy": _as_host_array,
    "scatter_add": partial(apply_ufunc, np.add, "at"),
    "scatter_max": partial(apply_ufunc, np.maximum, "at"),
    "scatter_min": partial(apply_ufunc, np.minimum, "at"),
    "rsqrt": lambda x: 1 / np.sqrt(as_tensor(x)),
}
