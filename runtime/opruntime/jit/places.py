"""Where a block finds each thing that it did not make, and the steps that read and guard those."""

import operator
import reprlib
from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from opruntime.errors import Line, TraceError, at_line
from opruntime.ir import symbolic
from opruntime.ir.symbolic import Expr, Polynomial
from opruntime.jit._steps import ABSENT, Call, Read, Step
from opruntime.primitives.dispatch import state
from opruntime.tracing.tensor import is_array, is_tensor

_LONGEST_NAME = 120


class Obstacle(BaseException):
    """Something that a block cannot hold. No handler in the step or in a rule may catch it."""

    line: Line | None = None

    @property
    def problem(self) -> str:
        return (self.args and self.args[0]) or "a value that the graph computes"

    def as_error(self, heading: str) -> BaseException:
        """For a caller that cannot go on without the block."""
        return self.__cause__ or TraceError(at_line(f"{heading}, since it has {self.problem}", self.line))


class RunPlainly(Obstacle):
    """No block can start at this point. With None for the problem, that is because the step raises."""


class Stop(Obstacle):
    """The block has to end, and leave an operation to the host: the current one, or else the one numbered `at`."""

    def __init__(self, problem: str = "", at: int | None = None) -> None:
        super().__init__(problem)
        self.at = at


class Unbuildable(Stop):
    """It names the operation that made the object, which the host has to do."""

    def __init__(self, item: Any, at: int, *, is_result: bool = False) -> None:
        super().__init__(f"a {type(item).__name__.lower()} that outlives the traced code", at)
        self.item, self.is_result = item, is_result


class Place:
    """What the interpreter holds for an object from outside the block. It is guarded only as far as it is looked at.

    `value` is what the traced call found in `register`. `key` is the same for this route in every trace.
    """

    __slots__ = ("is_argument", "is_typed", "is_unsteady", "key", "name", "parent", "register", "shown", "value")

    def __init__(self, register: int, value: Any, name: str, key: Hashable, *, is_argument: bool = False) -> None:
        self.register, self.value, self.key, self.is_argument = register, value, key, is_argument
        self.name = name if len(name) <= _LONGEST_NAME else f"...{name[-_LONGEST_NAME:]}"  # as the user would spell it
        self.parent: Place | None = None
        self.is_typed = False  # whether its type is guarded
        self.is_unsteady = False  # whether it is expected to differ on each call
        self.shown: Any = ABSENT  # what the block computes with, once it has needed that

    def _as_tree(self) -> Any:
        return state.context.opened(self)


class Note(NamedTuple):
    """What a step expects of a register. It keeps none of the user's objects alive."""

    register: int | None  # None if `expected` is the whole reason for a miss
    name: str
    expected: str
    line: Line | None = None  # where Python needed a run-time number itself


def describe(value: Any) -> str:
    kind = type(value)
    if value is None or kind in (bool, int, float, complex, str, bytes, range):
        return reprlib.repr(value)
    if value is ABSENT:
        return "absent"
    if is_tensor(value):
        return "a Tensor"
    if is_array(value):
        flags = value.flags
        order = "" if flags.c_contiguous else f" with strides {value.strides}"
        access = "" if getattr(flags, "writeable", True) else "read-only "
        return f"a {access}{kind.__module__} {value.dtype.name} array of shape {value.shape}{order}"
    if kind is dict and len(value) < 100 and all(type(key) is str for key in value):
        return f"a dict with the keys {reprlib.repr(list(value))}"
    if kind in (list, tuple, dict):
        return f"a {kind.__name__} of {len(value)}"
    return repr(value) if issubclass(kind, np.generic | np.dtype) else f"a {kind.__name__}"


class ScriptWriter:
    """Adds guards and arithmetic to `checks`, and other calls to `steps`, which are one list until the finish."""

    def __init__(self) -> None:
        self.checks: list[Step] = []
        self.steps = self.checks
        self.blank: list[Any] = []  # the registers, with only the constants in them
        self.expressions: dict[Expr, int] = {}  # the register of each that the steps so far compute
        self._expected: dict[Step, tuple[Place | None, str, Line | None]] = {}
        self.shown: list[Place] = []
        self._constants: dict[int, Place] = {}

    def register(self, constant: Any = None) -> int:
        self.blank.append(constant)
        return len(self.blank) - 1

    def constant(self, value: Any, name: str = "") -> Place:
        place = self._constants.get(id(value))
        if place is None:
            place = self._constants[id(value)] = Place(self.register(value), value, name, id(value))
            place.is_typed = True
        return place

    def child(self, parent: Place, route: Hashable, name: str, value: Any, *, is_item: bool = False) -> Place:
        """A place in a new register, which a step has yet to fill."""
        key = hash((parent.key, route, route == -1))  # -1 and -2 hash alike
        place = Place(self.register(), value, name, key, is_argument=is_item and parent.is_argument)
        place.parent = parent
        return place

    def read(self, kind: type[Read], parent: Place, key: Any, name: str, value: Any, *, is_item: bool = False) -> Any:
        """The place of `value`, which a step of this kind finds at `key`. Or ABSENT, if that is what it finds."""
        place = self.child(parent, key, name, value, is_item=is_item)
        self.guard(kind(parent.register, key, place.register, value is not ABSENT), place, "there")
        return ABSENT if value is ABSENT else place

    def call(self, function: Callable[..., Any], operands: Sequence[int], names: tuple[str, ...] = ()) -> int:
        self.steps.append(Call(function, operands, target := self.register(), names))
        return target

    def guard(self, step: Step, place: Place | None, expected: str = "", line: Line | None = None) -> None:
        self.checks.append(step)
        self._expected[step] = place, expected, line

    def forget_values(self) -> None:
        """A place and what it shows refer to each other, which would keep the call's objects until a collection."""
        for place in self.shown:
            place.value = place.shown = None
        vars(self).clear()

    def notes(self) -> dict[Step, Note]:
        def note(place: Place | None, expected: str, line: Line | None) -> Note:
            if place is None:
                return Note(None, "", expected, line)
            if expected == "there":
                return Note(None, "", f"{place.name} {'has appeared' if place.value is ABSENT else 'is gone'}")
            return Note(place.register, place.name, expected or describe(place.value), line)

        return {step: note(*parts) for step, parts in self._expected.items()}

    def number(self, item: Any) -> int:
        """The register of a number, or of an expression that is not late."""
        if not isinstance(item, Expr):
            return self.constant(item).register
        steps, self.steps = self.steps, self.checks
        for part in symbolic.in_order([item], self.expressions.__contains__):
            if isinstance(part, Polynomial):
                terms = [[*atoms, *[factor] * (factor != 1 or not atoms)] for atoms, factor in part.terms.items()]
                products = [self._folded(operator.mul, list(map(self.number, term))) for term in terms]
                self.expressions[part] = self._folded(operator.add, products)
            elif isinstance(part, symbolic.Call):
                self.expressions[part] = self.call(part.function, list(map(self.number, part.arguments)))
            else:  # whoever made this symbol keeps the guards
                self.expressions[part] = self.constant(part.example).register
        self.steps = steps
        return self.expressions[item]

    def _folded(self, function: Callable[[Any, Any], Any], registers: list[int]) -> int:
        return reduce(lambda a, b: self.call(function, [a, b]), registers)
