"""Where a block finds each thing that it did not make, and the steps that read and guard those."""

import operator
import reprlib
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

from opruntime.errors import Line, TraceError, at_line
from opruntime.ir import symbolic
from opruntime.ir.symbolic import Expr, Polynomial
from opruntime.jit._places import Place as Place
from opruntime.jit._places import Registers
from opruntime.jit._steps import ABSENT, Call, Step
from opruntime.jit.operations import EXHAUSTED
from opruntime.tracing.tensor import is_array, is_tensor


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


class Unlike(Stop):
    """A loop's next iteration is not like the rest, or the arms of a branch leave different things."""


class Unbuildable(Stop):
    """It names the operation that made the object, which the host has to do."""

    def __init__(self, item: Any, at: int, *, is_result: bool = False) -> None:
        super().__init__(f"a {type(item).__name__.lower()} that outlives the traced code", at)
        self.item, self.is_result = item, is_result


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
    if is_array(value):
        strides = None if value.flags.c_contiguous else value.strides
        return _describe_array(
            kind.__module__, value.dtype, value.shape, strides, getattr(value.flags, "writeable", True)
        )
    if value is ABSENT:
        return "absent"
    if value is EXHAUSTED:
        return "the end of a loop"
    if is_tensor(value):
        return "a Tensor"
    if kind is dict and len(value) < 100 and all(type(key) is str for key in value):
        return f"a dict with the keys {reprlib.repr(list(value))}"
    if kind in (list, tuple, dict):
        return f"a {kind.__name__} of {len(value)}"
    return repr(value) if issubclass(kind, np.generic | np.dtype) else f"a {kind.__name__}"


@lru_cache(maxsize=256)
def _describe_array(library: str, dtype: np.dtype[Any], shape: Any, strides: Any, is_writeable: bool) -> str:
    order = "" if strides is None else f" with strides {strides}"
    return f"a {'' if is_writeable else 'read-only '}{library} {dtype.name} array of shape {shape}{order}"


class ScriptWriter(Registers):
    """Adds guards and arithmetic to `checks`, and other calls to `steps`, which are one list until the finish."""

    def __init__(self) -> None:
        super().__init__()
        self.steps = self.checks
        self.expressions: dict[Expr, int] = {}  # the register of each that the steps so far compute

    def call(self, function: Callable[..., Any], operands: Sequence[int], names: tuple[str, ...] = ()) -> int:
        self.steps.append(Call(function, operands, target := self.register(), names))
        return target

    def forget_values(self) -> None:
        super().forget_values()
        vars(self).clear()

    def notes(self) -> dict[Step, Note]:
        return self.notes_by(Note, describe)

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
