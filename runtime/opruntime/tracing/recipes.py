"""Recipes: the primitives that a rule applies to operands of given layouts, kept so that it need not run again.

A rule is rehearsed on stand-ins that have no contents. If it asks for more than their layouts, or raises,
there is no recipe and the rule itself runs each time. So a recipe never means anything but what the rule does.
"""

from collections.abc import Callable, Sequence
from functools import update_wrapper
from typing import Any

import numpy as np

from opruntime.errors import is_from_signal
from opruntime.ir.graph import Value
from opruntime.ir.symbolic import Expr, Symbol
from opruntime.primitives.dispatch import Recorder, state, using
from opruntime.primitives.host import Opaque
from opruntime.primitives.views import Path
from opruntime.tracing._recipes import CallRecipe, Recipe, shortcut
from opruntime.tracing.context import TensorContext
from opruntime.tracing.scalars import Symbolic
from opruntime.tracing.tensor import Storage, Tensor, handle, is_tensor, write

_REALS = (float, np.float32, np.float64)


class NoRecipe(Exception):  # noqa: N818 - a signal within this module
    """The rule does something that a recipe cannot repeat."""


class Rehearsal(Recorder, TensorContext):
    def __init__(self) -> None:
        super().__init__()
        self.has_symbols = state.context.has_symbols

    def decide(self, expression: Expr) -> Any:
        raise NoRecipe

    def apparent_type(self, tensor: Tensor) -> type:
        kind: type = tensor._dtype.type if tensor._is_scalar else np.ndarray
        return kind

    def recipe(self, given: Sequence[Value], results: Sequence[Any]) -> tuple[Recipe, dict[Value, int]]:
        """What has been recorded, and the register of each value."""
        nodes = self.graph.nodes
        used = [*(operand for node in nodes for operand in node.operands), *filter(None, results)]
        if any(type(value) is not Value for value in used) or any(isinstance(n.primitive, Opaque) for n in nodes):
            raise NoRecipe
        constants = [value for value in dict.fromkeys(used) if value.node is None and value not in given]
        if not all(isinstance(value.array, np.generic) for value in constants):
            raise NoRecipe
        values = [*given, *constants, *(output for node in nodes for output in node.outputs)]
        registers = {value: place for place, value in enumerate(values)}
        steps = [(n.primitive, tuple([registers[x] for x in n.operands]), n.attributes) for n in nodes]
        return Recipe(constants, steps), registers


class _Bystander:
    """Tells a rehearsed rule that a gradient is being taken."""

    tracked: frozenset[int] = frozenset()

    def record(self, *application: Any) -> None:
        pass


class _CallRehearsal(Rehearsal):
    """`slots` are the arrays among the call's arguments, and for an arithmetic rule its Python floats too."""

    def __init__(self, slots: Sequence[Any], arithmetic: bool) -> None:
        super().__init__()
        self.slots, self._arithmetic = slots, arithmetic
        self._stand_ins: list[Any] = []
        self._loads: dict[Value, tuple[int, np.dtype[Any] | None]] = {}
        self._places: dict[Storage | Expr, int] = {}
        self._written: tuple[int, Path, Value, int] | None = None

    def stand_in(self, item: Any) -> Any:
        kind = type(item)
        if kind is tuple or kind is list:
            return kind([self.stand_in(part) for part in item])
        if kind is dict:
            return {key: self.stand_in(part) for key, part in item.items()}
        if kind is slice:
            return slice(*self.stand_in((item.start, item.stop, item.step)))
        if not (is_tensor(item) or kind is np.ndarray or (kind in _REALS and self._arithmetic)):
            return item
        place = len(self._stand_ins)
        if kind is float:
            twin: Any = Symbolic(Symbol("scalar", item, dimension=False))
            self._places[twin.expr] = place
        else:
            tensor = self.slots[place]
            twin = handle(Storage(Value(tensor._layout.shape, tensor._dtype), tensor._layout))
            twin._is_scalar, twin._writeable = tensor._is_scalar, tensor._writeable
            self._loads[twin._storage.value] = place, None
            self._places[twin._storage] = place
        self._stand_ins.append(twin)
        return twin

    def scalar(self, expression: Expr, dtype: np.dtype[Any]) -> Value:
        value = Value((), dtype)
        self._loads[value] = self._places[expression], dtype
        return value

    def write_in_place(self, storage: Storage, path: Path, value: Value) -> bool:
        if storage not in self._places:
            return False
        if self._written:
            raise NoRecipe
        self._written = self._places[storage], path, value, len(self.graph.nodes)
        return True

    def scatter_in_place(
        self, storage: Storage, path: Path, indices: Sequence[Value], values: Value, combine: str | None
    ) -> bool:
        if storage in self._places:  # as a plain write, it would copy the tensor in eager mode
            raise NoRecipe
        return False

    def call_recipe(self, result: Any) -> CallRecipe:
        if not (result is None or (is_tensor(result) and type(result._storage) is Storage)):
            raise NoRecipe
        slot = -1 if result is None else self._places.get(result._storage, -1)
        new = None if result is None or slot >= 0 else result._storage.value
        target, path, stored, nodes_before = self._written or (-1, (), None, 0)
        storages = [x._storage for x in (*self._stand_ins, result) if is_tensor(x)]
        if (stored and (new or nodes_before < len(self.graph.nodes))) or any(s.unless_written for s in storages):
            raise NoRecipe
        used = {new, stored, *(operand for node in self.graph.nodes for operand in node.operands)}
        given = [value for value in self._loads if value in used]
        recipe, registers = self.recipe(given, [new, stored])
        loads = tuple([self._loads[value] for value in given])
        written = (target, path, registers[stored]) if stored else None
        is_argument = slot >= 0 and result is self._stand_ins[slot]
        return CallRecipe(recipe, loads, written, write, result, registers[new] if new else -1, slot, is_argument)


def _rehearse(rule: Callable[..., Any], arguments: tuple[Any, ...], slots: list[Any], arithmetic: bool) -> Any:
    rehearsal = _CallRehearsal(slots, arithmetic)
    try:
        with using(rehearsal, (_Bystander(),) if state.tapes else ()):
            return rehearsal.call_recipe(rule(*rehearsal.stand_in(arguments)))
    except Exception as error:
        if is_from_signal(error):
            raise
        return None
    finally:
        rehearsal.slots = ()  # it lies in a cycle, which must not keep the caller's arrays until it is collected


def with_recipes(rule: Callable[..., Any], *, arithmetic: bool = False) -> Callable[..., Any]:
    """`rule`, which takes positional arguments and has no effect but on tensors, made quick on repeated calls.

    An `arithmetic` rule does the same whatever the values of its scalar operands.
    """
    return update_wrapper(shortcut(rule, _rehearse, arithmetic), rule)
