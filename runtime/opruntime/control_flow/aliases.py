"""In plain Python the result of a branch or a loop may be an array from outside it. A trace's result is a copy."""

from collections.abc import Sequence
from typing import NoReturn

from opruntime.errors import trace_error
from opruntime.ir.graph import Value
from opruntime.primitives.dispatch import state
from opruntime.primitives.elementwise import where
from opruntime.tracing.following import following
from opruntime.tracing.tensor import Tensor, read, write


def outer_arrays(tensor: Tensor) -> list[Tensor]:
    """The arrays from outside the current region whose memory the tensor may share. If it is one, only itself."""
    storage = tensor._storage
    if tensor._is_scalar:
        return []
    if storage.owner is not state.context:
        return [tensor]
    return [outer for source in storage.sources for outer in outer_arrays(source)]


def standing_for(result: Tensor, arrays: Sequence[tuple[Value, Tensor]]) -> Tensor:
    """`result`, which on the runs where one of the conditions holds is the array beside it, for writes to either."""

    def refresh(value: Value) -> Value:
        for condition, array in arrays:
            value = where(condition, read(array), value)
        return value

    def pass_on(value: Value) -> None:
        for condition, array in arrays:
            if array._writeable:
                write(array, where(condition, value, read(array)))

    return following(result, [array for _, array in arrays], refresh, pass_on)


def sharing_with(result: Tensor, arrays: Sequence[Tensor], name: str) -> Tensor:
    """`result`, which may share memory with `arrays` in a way that the graph does not record."""

    def refuse(value: Value) -> NoReturn:
        problem = f"A result of {name} may share memory with an array from outside it, and one of the two is written"
        raise trace_error(problem, "Take a copy of the result first.")

    return following(result, arrays, refuse, refuse)
