"""The calls into NumPy, CuPy and SciPy that their protocols do not hand over, such as `np.zeros` and `cupy.exp`."""

import sys
from collections import deque
from collections.abc import Callable
from functools import partial
from types import BuiltinMethodType, MethodType, ModuleType
from typing import Any

import numpy as np

from opruntime.errors import TraceError
from opruntime.jit.packages import ARRAY_LIBRARIES, package_of
from opruntime.ops.host.library import call_library, constant_tensors
from opruntime.ops.host.library_arguments import map_nested, nested_leaves
from opruntime.ops.host.library_cupy import apply_ufunc, numpy_ufunc_for
from opruntime.ops.host.library_scipy import rule_for
from opruntime.ops.registry import NoNativeRule, rule_of
from opruntime.primitives.dispatch import state
from opruntime.tracing.protocols import handlers
from opruntime.tracing.scalars import Symbolic
from opruntime.tracing.tensor import Tensor, as_tensor, is_array, is_tensor, read, wrap

Function = Callable[..., Any]

INDEXERS = {id(getattr(np, name)): name for name in ("r_", "c_", "mgrid", "ogrid", "s_", "index_exp")}
_DISPATCHER = type(np.concatenate)
_SCALAR_TYPES = frozenset(np.dtype(code).type for code in "?bBhHiIlLqQefdFD")
_MOST_FUNCTIONS = 4096
# The modules whose functions do nothing but compute. Any other, and these few of NumPy's, run on every call.
_COMPUTING_MODULES = (
    *(package + name for package in ("numpy", "cupy") for name in ("", ".linalg", ".fft", ".lib.stride_tricks")),
    *(
        f"{package}.{name}"
        for package in ("scipy", "cupyx.scipy")
        for name in ("special", "linalg", "fft", "signal", "ndimage", "spatial.distance")
    ),
    "cupyx",
)
_WORDS_FOR_EFFECTS = (
    *("load", "save", "fromfile", "fromregex", "txt", "err", "print", "array_str", "2string", "array_repr", "bufsize"),
    *("show", "test", "get_", "set_", "iters", "backend", "asnumpy", "pinned", "plan"),
)

_rules: dict[int, tuple[Any, Function | None]] = {}  # by the id of the function, which each keeps alive


def rule_for_call(function: Any) -> Function | None:
    """What computes `function` on tensors. None unless it is known to do nothing but compute."""
    if id(function) in _rules:
        return _rules[id(function)][1]
    if type(function) is MethodType and type(function.__self__) is Tensor:
        return None
    owner = getattr(function, "__self__", None) if type(function) in (BuiltinMethodType, MethodType) else None
    if type(owner) is np.ufunc:
        return partial(_numpy_ufunc, function)
    if owner is not None and (ufunc := numpy_ufunc_for(owner)):
        return partial(_on_gpu, partial(apply_ufunc, ufunc, function.__name__))
    if not (type(owner) is ModuleType or owner is None) or not (
        is_array_function(function) or package_of(function) in ARRAY_LIBRARIES
    ):
        return None
    if len(_rules) >= _MOST_FUNCTIONS:
        _rules.clear()
    _rules[id(function)] = function, _new_rule(function)
    return _rules[id(function)][1]


def _new_rule(function: Any) -> Function | None:
    if type(function) is np.ufunc:
        return None if "O" in "".join(function.types[:1]) else partial(_numpy_ufunc, function)
    if isinstance(function, type):
        return partial(_scalar, function) if function in _SCALAR_TYPES else None
    module, name = _home_of(function)
    if module in ("cupy", "cupyx") and name in _CUPY_ONLY:
        return partial(_on_gpu, _CUPY_ONLY[name])
    if not module or name == "info" or any(word in name for word in _WORDS_FOR_EFFECTS):
        return None
    if module.startswith("cupy"):
        return partial(_on_gpu, _for_cupy(function, module, name))
    return partial(_numpy_function if module.startswith("numpy") else _other_function, function)


def _home_of(function: Any) -> tuple[str, str]:
    name = getattr(function, "__name__", None)
    if isinstance(name, str):
        for module_name in _COMPUTING_MODULES:
            attributes = getattr(sys.modules.get(module_name), "__dict__", {})
            for spelling in (name, name.removeprefix("cupy_"), name.removeprefix("cupyx_scipy_special_")):
                if attributes.get(spelling) is function:
                    return module_name, spelling
    return "", ""


def is_array_function(item: Any) -> bool:
    """Whether it is one of an array library's callables that hold no state."""
    kind = type(item)
    if kind in (np.ufunc, _DISPATCHER) or kind.__module__ == "uarray":  # the last are scipy.fft's
        return True
    return callable(item) and package_of(kind).startswith("cupy") and kind.__name__ in ("ufunc", "_GUFunc")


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
    elif any(map(is_tensor, given)):
        state.context.before_library_call()
    return constant_tensors(function(*arguments, **keywords), given)


def _numpy_ufunc(ufunc: Any, /, *inputs: Any, **keywords: Any) -> Any:
    """A ufunc or one of its methods, which NumPy does not dispatch for a list of tensors."""
    if keywords.get("out") is ...:  # NumPy keeps that from the protocol
        return _numpy_ufunc(ufunc, *inputs, **{key: item for key, item in keywords.items() if key != "out"})[...]
    if any(issubclass(type(item), list | tuple | range) for item in inputs):
        given = nested_leaves(inputs)
        if not any(map(_is_traced, given)) and not any(map(_is_traced, nested_leaves(keywords))):
            return constant_tensors(ufunc(*inputs, **keywords), given + nested_leaves(keywords))
        count = getattr(ufunc, "nin", 2 if ufunc.__name__ == "outer" else 1)  # what follows may be indices or axes
        inputs = (*[as_tensor(x) if isinstance(x, list | tuple) else x for x in inputs[:count]], *inputs[count:])
    return ufunc(*inputs, **keywords)


def _other_function(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    given = nested_leaves((arguments, keywords))
    if not any(map(_is_traced, given)):
        return constant_tensors(function(*arguments, **keywords), given)
    try:
        return rule_for(function)(*arguments, **keywords)
    except NoNativeRule:
        return call_library(function, arguments, keywords)


def _scalar(kind: type, /, *arguments: Any) -> Any:
    given = nested_leaves(arguments)
    if len(arguments) != 1 or not any(map(_is_traced, given)):
        return constant_tensors(kind(*arguments), given)
    converted = as_tensor(arguments[0]).astype(kind, copy=False)
    return converted if converted.ndim else wrap(read(converted), scalar=True)


def indexed(indexer: Any, key: Any) -> Any:
    """`np.r_[key]` and its kin."""
    name, parts = INDEXERS[id(indexer)], key if type(key) is tuple else (key,)
    if name in ("s_", "index_exp"):
        return indexer[key]
    if name[1:] != "_" or not any(map(_is_traced, nested_leaves(parts))) or any(type(part) is str for part in parts):
        return constant_tensors(indexer[key], nested_leaves(parts))
    parts = tuple([np.r_[part] if type(part) is slice else part for part in parts])
    dtype = np.result_type(*[p.__class__() if p.__class__ in (int, float) else as_tensor(p).dtype for p in parts])
    tensors = [np.atleast_1d(as_tensor(part).astype(dtype)) for part in parts]
    return np.concatenate(tensors) if name == "r_" else np.column_stack(tensors)


def _on_gpu(function: Function, /, *arguments: Any, **keywords: Any) -> Any:
    """CuPy's results lie on the GPU, even if nothing else has chosen a device."""
    result = function(*arguments, **keywords)
    if not any(map(is_tensor, nested_leaves(result))):
        return result
    return map_nested(lambda item: state.context.from_cupy(item) if is_tensor(item) else item, result)


def _for_cupy(function: Any, module: str, name: str) -> Function:
    """A CuPy function is traced as the NumPy function of the same name."""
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


def _array_module(*items: Any) -> Any:
    kinds = [item._apparent_type() if is_tensor(item) else type(item) for item in items]
    return sys.modules["cupy"] if any(issubclass(kind, sys.modules["cupy"].ndarray) for kind in kinds) else np


_CUPY_ONLY: dict[str, Function] = {
    "get_array_module": _array_module,
    "scatter_add": partial(apply_ufunc, np.add, "at"),
    "scatter_max": partial(apply_ufunc, np.maximum, "at"),
    "scatter_min": partial(apply_ufunc, np.minimum, "at"),
    "rsqrt": lambda x: 1 / np.sqrt(as_tensor(x)),
}
