"""The arguments of a library call, taken apart into what changes from run to run and what does not."""

from collections.abc import Callable, Sequence
from typing import Any

from opruntime.ir.symbolic import Expr
from opruntime.primitives.dispatch import Context, state
from opruntime.tracing.scalars import Symbolic
from opruntime.tracing.tensor import Tensor, as_tensor, is_array, is_tensor, read

_CONTAINERS = (list, tuple, dict)


def nested_leaves(item: Any) -> list[Any]:
    """Whatever is not a list, tuple or dict, in order."""
    if not issubclass(type(item), _CONTAINERS):
        return [item]
    found = []
    for part in item.values() if isinstance(item, dict) else item:
        if issubclass(type(part), _CONTAINERS):
            found += nested_leaves(part)
        else:
            found.append(part)
    return found


def map_nested(function: Callable[[Any], Any], item: Any) -> Any:
    if not issubclass(type(item), _CONTAINERS):
        return function(item)
    if isinstance(item, dict):
        return {key: map_nested(function, part) for key, part in item.items()}
    parts = [map_nested(function, part) for part in item]
    if hasattr(item, "_make"):
        return item._make(parts)
    return parts if isinstance(item, list) else tuple(parts)


class _Slot:
    __slots__ = ("index",)

    def __init__(self, index: int) -> None:
        self.index = index


class Signature:
    """A call's arguments with a slot for each array and each symbolic scalar. It keeps none of them alive."""

    def __init__(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
        self.template = (tuple(arguments), keywords)
        leaves = nested_leaves(self.template)
        count = sum(type(item) is _Slot for item in leaves)
        self._slots_lead = [item.index for item in arguments[:count] if type(item) is _Slot] == list(range(count))
        self._rest = tuple(arguments[count:])

    def call(self, function: Callable[..., Any], given: Sequence[Any]) -> Any:
        """Call `function` with `given`, the arrays and then the scalars, in the slots."""
        if self._slots_lead:
            return function(*given, *self._rest, **self.template[1])
        arguments, keywords = map_nested(lambda item: given[item.index] if type(item) is _Slot else item, self.template)
        return function(*arguments, **keywords)


class Arguments:
    """`tensors`, whose values are `operands`, and `sizes` are what fill the slots of `signature`."""

    def __init__(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
        given = nested_leaves((tuple(arguments), keywords))
        arrays = {id(item): item for item in given if is_tensor(item) or _is_numeric_array(item)}
        scalars = {id(item): item for item in given if type(item) is Symbolic}
        slots = {key: _Slot(index) for index, key in enumerate([*arrays, *scalars])}
        template = map_nested(lambda item: slots.get(id(item), item), (tuple(arguments), keywords))
        self.signature = Signature(*template)
        self.tensors: list[Tensor] = [as_tensor(item) for item in arrays.values()]
        self.operands = [read(tensor) for tensor in self.tensors]
        self.sizes: list[Expr] = [item.expr for item in scalars.values()]

    def examples(self) -> tuple[list[Any], list[Any]]:
        """The arrays and the scalars of the call that is being traced."""
        arrays = state.context.evaluate(self.operands)
        if any(size.late for size in self.sizes):
            state.context.evaluate([])
        return arrays, [Context().decide(size) for size in self.sizes]


def _is_numeric_array(item: Any) -> bool:
    return is_array(item) and item.dtype.kind in "biufc"
