"""Calling a user's shape and workspace functions: while tracing, or on each run if they read values."""

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opruntime.errors import AssumptionFailed, Line, TraceError, at_line, user_line
from opruntime.ir.custom import ArraySpec
from opruntime.ir.graph import ArrayType, Value
from opruntime.ir.symbolic import Size, Symbol, expressions_in
from opruntime.primitives.dispatch import Context, holds, is_tracing, state
from opruntime.primitives.host import LibraryCall
from opruntime.tracing.eager import untraced
from opruntime.tracing.scalars import Symbolic, as_size, wrapped
from opruntime.tracing.tensor import check_dtype, on_host

Inferred = tuple[tuple[ArrayType, ...], Size, bool]  # the outputs, the workspace, and whether the outputs are a list


class ShapeRule:
    def __init__(
        self, name: str, shape: Callable[..., Any], workspace: Callable[..., Any] | int, values: Sequence[str]
    ) -> None:
        self.name, self.shape, self.workspace = name, shape, workspace
        parameters = list(inspect.signature(shape).parameters) if values else []
        for parameter in values:
            if parameter not in parameters:
                raise ValueError(f"{name}: values names {parameter!r}, but the shape function takes {parameters}")
        self.value_positions = [parameters.index(parameter) for parameter in values]

    def infer(self, inputs: Sequence[Any], operands: Sequence[Value]) -> Inferred:
        """`inputs` are what the user passed, and `operands` their values."""
        described: list[Any] = [ArraySpec(tuple(map(wrapped, x.shape)), x.dtype) for x in operands]
        unknown = []
        for position in self.value_positions:
            if position < len(inputs):
                is_number = type(inputs[position]) in (bool, int, float, Symbolic)
                described[position] = inputs[position] if is_number else state.context.contents(operands[position])
                if described[position] is None:
                    unknown.append(position)
        if unknown and is_tracing():
            return self._infer_on_each_run(described, {position: operands[position] for position in unknown}, operands)
        return self._call(described, user_line())

    def _infer_on_each_run(
        self, described: list[Any], unknown: dict[int, Value], operands: Sequence[Value]
    ) -> Inferred:
        """Only the `unknown` inputs are brought to the host."""
        trace, line = state.context, user_line()
        numbers = [item.expr for item in described if type(item) is Symbolic]
        sizes = list(dict.fromkeys(expressions_in(tuple(x.shape for x in operands)) + numbers))
        shapes = [x.shape for x in operands]

        def call(*given: Any) -> Inferred:
            arrays = dict(zip(unknown, given, strict=False))
            known: dict[Size, Any] = dict(zip(sizes, given[len(unknown) :], strict=True))

            def real(position: int, item: Any) -> Any:
                if type(item) is ArraySpec:
                    return ArraySpec(tuple([known.get(size, size) for size in shapes[position]]), item.dtype)
                if position in arrays:
                    return np.array(on_host(arrays[position]))
                return known[item.expr] if type(item) is Symbolic else item

            with untraced():
                return self._call([real(position, item) for position, item in enumerate(described)], line)

        examples = trace.evaluate(list(unknown.values()))
        types, workspace, is_list = call(*examples, *map(Context().decide, sizes))
        form = [(len(shape), dtype) for shape, dtype in types]

        def find_sizes(*given: Any) -> list[Any]:
            found, needed, _ = call(*given)
            if [(len(shape), dtype) for shape, dtype in found] != form:
                raise AssumptionFailed(f"the outputs of {self.name} changed in number, rank or dtype")
            return [*(size for shape, _ in found for size in shape), needed]

        late = [tuple([Symbol(f"{self.name} size", size, late=True) for size in shape]) for shape, _ in types]
        late_workspace = Symbol(f"{self.name} workspace", workspace, late=True)
        defines = [*(symbol for shape in late for symbol in shape), late_workspace]
        LibraryCall(f"{self.name} shape", find_sizes, defines=defines, assumes=True)(list(unknown.values()), sizes)
        return tuple([(shape, dtype) for shape, (_, dtype) in zip(late, types, strict=True)]), late_workspace, is_list

    def _call(self, described: Sequence[Any], line: Line | None) -> Inferred:
        returned = self._ask("shape", self.shape, described, line)
        is_list = type(returned) is list
        try:
            types = tuple([_array_type(item) for item in (returned if is_list else [returned])])
            if not types:
                raise ValueError("an op needs an output")
        except (TypeError, ValueError, TraceError) as error:
            wanted = "(shape, dtype), or a list of those"
            raise self._blame("shape", self.shape, f"returned {returned!r}, not {wanted}: {error}", line) from None
        workspace = self.workspace
        needed = self._ask("workspace", workspace, described, line) if callable(workspace) else workspace
        try:
            return types, _size(needed), is_list
        except (TypeError, ValueError):
            raise self._blame("workspace", workspace, f"returned {needed!r}, not a number of bytes", line) from None

    def _ask(self, role: str, function: Callable[..., Any], described: Sequence[Any], line: Line | None) -> Any:
        try:
            return function(*described)
        except Exception as error:
            raise self._blame(role, function, f"raised {type(error).__name__}: {error}", line) from error

    def _blame(self, role: str, function: Any, problem: str, line: Line | None) -> ValueError:
        name = getattr(function, "__name__", repr(function))
        return ValueError(at_line(f"{self.name}: the {role} function {name} {problem}", line))


def _size(item: Any) -> Size:
    size = as_size(item)
    if holds(size, operator.lt, 0):
        raise ValueError("a size is negative")
    return size


def _array_type(item: Any) -> ArrayType:
    shape, dtype = (item.shape, item.dtype) if type(item) is ArraySpec else item
    if not isinstance(shape, tuple | list | np.ndarray) or dtype is None:
        raise TypeError("the shape must be a tuple, and the dtype given")
    check_dtype(np.dtype(dtype))
    return tuple(map(_size, shape)), np.dtype(dtype)
