"""Runs a function while an eager gradient or `vmap` is taken, so that `np.zeros` and its kin give tensors there too."""

import operator
import sys
from collections.abc import Callable, Sequence
from functools import partial, reduce
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from opruntime.backends import is_cuda_array
from opruntime.errors import trace_error
from opruntime.jit import libraries, polyfills
from opruntime.jit import operations as ops
from opruntime.jit._steps import ABSENT, is_generic_access, item_of, lookup
from opruntime.jit.bytecode import decoded
from opruntime.jit.cupy_rules import call_following, operands_of, without_scalars
from opruntime.jit.interpreter import NULL, Frame, Generator, Interpreter
from opruntime.jit.packages import is_users, package_of
from opruntime.primitives.dispatch import is_tracing, state
from opruntime.tracing.eager import array_of, eager
from opruntime.tracing.tensor import Tensor, as_tensor, holds_traced, is_array, is_tensor

Function = Callable[..., Any]

_CALLING_BACK = (
    "opruntime.jit.polyfills",
    "opruntime.jit.scipy_methods",
    "opruntime.transforms.custom",
    "opruntime.transforms.recomputation",
)
_BINARY = ("add", "sub", "mul", "truediv", "pow", "matmul")
SPECIAL_METHODS = {id(getattr(operator, name)): f"__{name}__" for name in (*_BINARY, "neg", "getitem", "setitem")}
SPECIAL_METHODS |= {id(getattr(operator, f"i{name}")): f"__i{name}__" for name in _BINARY}
_NEVER_WARNING = frozenset(
    map(id, (ops.load_global, ops.load_cell, ops.store_cell, slice, operator.is_, ops.make_function))
)
_UNFOLLOWED = frozenset(
    map(id, (next, iter, len, range, zip, enumerate, format, operator.truth, ops.unpacked, ops.joined))
)
_NUMERIC = frozenset({Tensor, np.ndarray, float, int})
_COMMON = _NUMERIC | {dict, list, tuple, str}


def call_under_gradient(function: Function, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if not (state.context.is_for_one_call and _needs_tensors()):
        return function(*arguments, **keywords)
    interpreter = Intercepting(package_of(getattr(function, "func", function)))
    frame = interpreter.frame_for(function, arguments, keywords)
    if type(frame) is Frame:
        return interpreter.run(frame)
    return (libraries.rule_for_call(function) or function)(*arguments, **keywords) if frame is None else frame


def _needs_tensors() -> bool:
    return bool(state.tapes) or state.context is not eager


def _for_tensors(method: Any, operands: Sequence[Any]) -> Any:
    """For a real array's method that is given a tensor, as in `x.dot(w)`, which no protocol hands over."""
    owner = getattr(method, "__self__", None) if type(method) in (BuiltinMethodType, MethodType) else None
    if (type(owner) is np.ndarray or is_cuda_array(owner)) and any(map(is_tensor, operands)):
        return getattr(as_tensor(owner), method.__name__, None)
    return None


def _refuse_draw(function: Any) -> None:
    from opruntime.jit.draws import is_generator  # it would load the tracer

    if is_generator(type(getattr(function, "__self__", None))):
        problem = "Inside rt.vmap or a Jacobian, a branch or a loop is traced, so it would repeat one random draw"
        raise trace_error(problem, "Use rt.random, or draw beforehand.")


def _for_scipy(function: Any, operands: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """The call of a stand-in, for an operator or a method of one of SciPy's objects that meets a tensor."""
    if type(function) is MethodType:
        owner, name, others = function.__self__, function.__name__, operands
    elif function is operator.matmul or function is operator.mul:
        is_reflected = is_tensor(operands[0])
        (owner, *others), name = operands[:: -1 if is_reflected else 1], f"__{'r' * is_reflected}{function.__name__}__"
    else:
        return None
    given = [*others, *keywords.values()]
    if not type(owner).__module__.startswith("scipy.") or not (any(map(is_tensor, given)) or hasattr(owner, "dist")):
        return None
    from opruntime.jit.scipy_methods import method_for  # only SciPy's users wait for it

    method = method_for(owner, name, given)
    return method and partial(call_under_gradient, method, [owner, *others], keywords)


def _is_tracked(item: Any) -> bool:
    return state.context is eager and is_tensor(item) and item._is_tracked()


def _is_gpu_tensor(item: Any) -> bool:
    if type(item) is not Tensor:
        return False
    return state.context.device.name != "cpu" if is_tracing() else is_cuda_array(item._storage.value.array)


def _as_cupy_attribute(tensor: Tensor, name: str) -> Any:
    if name == "device":
        return tensor._storage.value.array.device
    tensor._require_untracked(f"{name}()")
    return getattr(array_of(tensor), name)


class Intercepting(Interpreter):
    def __init__(self, package: str) -> None:
        super().__init__()
        self._package = package

    def apply(self, function: Function, operands: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if id(function) in _NEVER_WARNING:
            return function(*operands)
        if operands and self._is_direct(function, type(operands[0]), type(operands[-1])):
            return self.frames[-1].caller()(function, operands, keywords)
        if state.context.in_control_flow:
            _refuse_draw(function)
        if "scipy" in sys.modules and (method := _for_scipy(function, operands, keywords)):
            return method()
        if id(function) in SPECIAL_METHODS:
            found = None if type(operands[0]) is Tensor else self._for_operator(function, operands)
        elif function is getattr and len(operands) == 2:
            found = None if type(operands[0]) is Tensor else self._for_property(*operands)
        elif function is ops.call_spread:
            return self.apply(operands[0], tuple(operands[1]), dict(operands[2] or {}))
        elif (found := self.frame_for(function, operands, keywords)) is None and _needs_tensors():
            function = _for_tensors(function, operands) or libraries.rule_for_call(function) or function
        if found is not None:
            return found
        if "cupy" in sys.modules and _needs_tensors():
            return self._with_cupy(function, operands, keywords)
        return super().apply(function, operands, keywords)

    def _is_direct(self, function: Function, first: type, last: type) -> bool:
        """Whether it is one of the commonest operations, of which none calls the user's code or needs a rule."""
        if self.handled is not None or "cupy" in sys.modules:
            return False
        if type(function) is np.ufunc:
            return first is Tensor and last in _NUMERIC
        if id(function) in SPECIAL_METHODS:
            is_indexing = function is operator.getitem or (function is operator.setitem and last is Tensor)
            return first in _COMMON and last in _COMMON and not (first is np.ndarray and is_indexing)
        return id(function) in _UNFOLLOWED or (function is getattr and (first in _COMMON or first is ModuleType))

    def _with_cupy(self, function: Function, operands: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """Here a tensor on a GPU stands for a CuPy array, as it does in a trace."""
        if function in (isinstance, getattr) and len(operands) == 2 and _is_gpu_tensor(operands[0]):
            if function is isinstance:
                return issubclass(operands[0]._apparent_type(), operands[1]) or isinstance(*operands)
            if operands[1] in ("device", "get", "set") and not is_tracing():
                return _as_cupy_attribute(*operands)
        on_cupy = any(is_cuda_array(x) or _is_gpu_tensor(x) for x in operands_of(function, operands, keywords))
        if type(function) is FunctionType and package_of(function) == "opruntime":
            result = super().apply(function, operands, keywords)
            return without_scalars(result) if on_cupy else result
        return call_following(on_cupy, super().apply, function, operands, keywords)

    def _for_operator(self, function: Function, operands: Sequence[Any]) -> Any:
        name, first, last = SPECIAL_METHODS[id(function)], operands[0], operands[-1]
        if id(first) in libraries.INDEXERS and function is operator.getitem:
            return libraries.indexed(*operands)
        if function is operator.getitem and is_array(first) and is_tracing() and holds_traced([last]):
            return as_tensor(first)[last]
        if function is operator.setitem and is_array(first) and first.dtype.kind in "fc" and _is_tracked(last):
            # A tensor refuses this write by its name. NumPy would ask for a conversion that the user never wrote.
            super().apply(function, [as_tensor(first), *operands[1:]], {})
        is_binary = name[2:-2].removeprefix("i") in _BINARY
        if type(first) in (int, float) and is_binary and type(last) not in _COMMON:
            method, is_reflected = lookup(type(last), f"__r{name[2:].removeprefix('i')}"), True
        else:
            method, is_reflected = lookup(type(first), name), False
        if type(method) is not FunctionType or (
            is_binary and type(last) is not type(first) and isinstance(last, type(first))
        ):
            return None
        if is_binary:
            return self.frame_for(polyfills.first_implemented, [function, *operands, (method, is_reflected)], {})
        return self.frame_for(method, operands, {})

    def _for_property(self, owner: Any, name: Any) -> Any:
        kind = type(owner)
        found = lookup(kind, name) if type(name) is str else None
        if type(found) is not property or lookup(kind, "__getattr__") is not ABSENT:
            return None
        return self.frame_for(found.fget, [owner], {}) if is_generic_access(lookup(kind, "__getattribute__")) else None

    def frame_for(self, function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """A frame or a generator for a call of the user's code. None for any other call."""
        kind = type(function)
        if kind is FunctionType:
            return self._frame(function, arguments, keywords)
        if kind is MethodType:
            return self.frame_for(function.__func__, [function.__self__, *arguments], keywords)
        if kind is partial:
            return self.frame_for(function.func, [*function.args, *arguments], function.keywords | keywords)
        if function is map and arguments and type(arguments[0]) is FunctionType:
            return map(lambda *items: call_under_gradient(arguments[0], items, {}), *arguments[1:], **keywords)
        if function is reduce:
            return self._frame(polyfills.POLYFILLS[function], arguments, keywords)
        method = lookup(kind, "__call__")
        if method is vars(type)["__call__"] and self._is_followed(lookup(function, "__init__")):
            return self._frame(polyfills.construct, [function, *arguments], keywords)
        return self._frame(method, [function, *arguments], keywords) if type(method) is FunctionType else None

    def _is_followed(self, function: Any) -> bool:
        if type(function) is not FunctionType or function is polyfills.on_host:
            return False
        scope = function.__globals__
        return scope.get("__name__") in _CALLING_BACK or is_users(function.__code__.co_filename, scope, self._package)

    def _frame(self, function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if (
            not self._is_followed(function)
            or (code := decoded(function.__code__)).problem
            or (code.is_generator and code.has_try)
        ):
            return None

        def default(key: int | str) -> Any:
            found = item_of((function.__defaults__ or ()) if type(key) is int else function.__kwdefaults__ or {}, key)
            return NULL if found is ABSENT else found

        if (slots := code.bind(arguments, keywords, default)) is None:
            return None
        if function.__closure__:
            slots[-len(function.__closure__) :] = function.__closure__
        frame = Frame(code, function.__globals__, slots)
        return Generator(self, frame) if code.is_generator else frame
