"""What a step prints or logs inside `rt.grad`, where no block can end. The host does it after the gradient."""

import operator
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from opruntime.ir.symbolic import hint
from opruntime.jit import operations, polyfills
from opruntime.jit.containers import items, real_type
from opruntime.jit.packages import package_of
from opruntime.jit.places import Place, Stop
from opruntime.jit.stand_ins import Text
from opruntime.jit.tracer import Tracer, is_plain
from opruntime.primitives.dispatch import state
from opruntime.tracing.eager import tensor_owning
from opruntime.tracing.scalars import Symbolic
from opruntime.tracing.tensor import Tensor, read, wrap

Function = Callable[..., Any]

_RUN_IT_ONCE = ("opruntime.transforms.gradients", "opruntime.optim.loss_scaling")
_MAKE_TEXT = (format, str, operations.joined)
_EXTEND_TEXT = (operator.add, operator.iadd, operations.modulo, str.format)


def is_report(function: Any) -> bool:
    real = function.value if type(function) is Place else function
    is_logging = type(real) is FunctionType and package_of(real) == "logging"
    return real is print or (is_logging and real.__name__ in ("debug", "info", "warning", "error", "log"))


def may_defer(t: Tracer) -> bool:
    """Not from a `try` or a `with` inside the gradient, which could tell."""
    if not t.transforms or state.context is not t.trace or t.is_single or t.transforms[0][1] is None:
        return False
    is_caught = any(frame.pc - 1 in frame.code.handlers for frame in t.frames[t.transforms[0][1] :])
    return not is_caught and all(module in _RUN_IT_ONCE for module, _ in t.transforms)


def defer(t: Tracer, function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
    is_method = function is not print and "." in function.value.__qualname__
    given = [x if is_method and not index else _kept(t, x) for index, x in enumerate(arguments)]
    named = {name: x if name == "file" else _kept(t, x) for name, x in keywords.items()}
    t.reports.append((t.script.constant(t.frames[-1].caller()), function, given, named))


def text(t: Tracer, function: Function, operands: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """For a computation on values that no check can read. None unless it makes a text that only a report may need."""
    if not (function in _MAKE_TEXT or (function in _EXTEND_TEXT and t.type_of(operands[0]) is str)):
        return None
    if keywords or not may_defer(t):
        return None
    recipe = [function, *[_kept(t, operand) for operand in operands]]
    _built(recipe, _example)  # a wrong format has to fail where it stands
    return t.unbuildable(Text(recipe))


def _kept(t: Tracer, item: Any) -> Any:
    """The item as it is now. A list is a function and its operands, which give the item."""
    item = t.value(item)
    kind = real_type(item)
    if kind is Tensor:
        copy = wrap(read(item), scalar=item._is_scalar)
        return [_as_tensor, copy] if item._is_tracked() else copy
    if kind is tuple:
        return [_as_tuple, *[_kept(t, part) for part in items(t, item)]]
    if kind is Text:
        return item.recipe
    if kind in (str, Symbolic) or (is_plain(item) and kind not in (list, dict, set)):
        return item
    raise Stop(f"a {kind.__name__} that is printed inside a gradient")


def _as_tensor(array: Any) -> Any:
    """Under a plain gradient it is a Tensor, which formats in its own way."""
    return array if type(array) is Tensor else tensor_owning(np.array(array) if np.isscalar(array) else array)


def _as_tuple(*parts: Any) -> tuple[Any, ...]:
    return parts


def _example(item: Any) -> Any:
    if type(item) is Tensor:
        return np.ones(tuple(map(hint, item._layout.shape)), item.dtype)[()]
    return item.__class__(1) if type(item) is Symbolic else item.value if type(item) is Place else item


def _built(item: Any, leaf: Function) -> Any:
    if type(item) is not list:
        return leaf(item)
    parts = [_built(part, leaf) for part in item[1:]]
    return parts[0] if item[0] is _as_tensor and leaf is _example else item[0](*parts)


def print_or_log(reports: list[Any]) -> None:
    for caller, function, given, named in reports:
        arguments = [_built(item, lambda leaf: leaf) for item in given]
        caller(function, arguments, {name: _built(item, lambda leaf: leaf) for name, item in named.items()})


def after_gradient(t: Tracer, result: Any) -> Any:
    reports, t.reports = t.reports, []
    return t.call(polyfills.after_reports, [print_or_log, reports, result])
