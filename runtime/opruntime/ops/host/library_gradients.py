"""Gradient rules for library nodes. They are NumPy calls on tensors, so they can be differentiated again.

A rule takes the outputs' cotangents, the outputs, and the call's arguments. It returns pairs of an argument and a
function that gives its cotangent, before any broadcasting is undone. For complex arrays a rule applies the adjoint of
the derivative, as the literature has it. The tape applies the transpose, so `vjp_for` conjugates on both sides.
"""

import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opruntime.ir.graph import Node, Value
from opruntime.ops.host.library_arguments import Signature
from opruntime.primitives import elementwise as ew
from opruntime.primitives.dispatch import decide
from opruntime.primitives.reductions import sum_to
from opruntime.tracing.tensor import Tensor, as_tensor, read, wrap

Terms = list[tuple[Tensor, Callable[[], Any]]]
Rule = Callable[..., Terms]

# The libraries' modules, and ours with the rules for each.
_HOMES = {
    "numpy.linalg": "matrices",
    "numpy.fft": "fourier",
    "scipy.linalg": "matrices",
    "scipy.fft": "fourier",
    "scipy.special": "special",
    "scipy.spatial.distance": "distances",
}


class Gradient(NamedTuple):
    rule: Rule
    on_matrices: bool = False  # identity matrices serve to find its results' shapes, which follow its arguments'
    takes_stacks: Callable[..., bool] | None = None  # whether, with these arguments, a further leading axis is a batch


_gradients: dict[tuple[str, str], Gradient] = {}


def gradient_of(module: str, *names: str, **options: Any) -> Callable[[Rule], Rule]:
    """Register a rule by name, so that SciPy is never imported."""

    def register(rule: Rule) -> Rule:
        _gradients.update({(module, name): Gradient(rule, **options) for name in names})
        return rule

    return register


def gradient_for(function: Any) -> Gradient | None:
    name = getattr(function, "__name__", None)
    for module, home in _HOMES.items():
        if getattr(sys.modules.get(module), "__dict__", {}).get(name) is function:
            importlib.import_module(f"opruntime.ops.host.gradients.{home}")
            return _gradients.get((module, str(name)))
    return _gradients.get((getattr(function, "__module__", ""), str(name)))


def conjugated(x: Any) -> Any:
    return np.conjugate(x) if x.dtype.kind == "c" else x


def vjp_for(name: str, rule: Rule, signature: Signature) -> Callable[..., list[Any]]:
    """`LibraryCall.vjp` for a call."""

    def vjp(cotangents: Sequence[Value | None], positions: Sequence[int], node: Node) -> list[Any]:
        inputs = [wrap(value) for value in node.operands]
        seeds = [value and conjugated(wrap(value)) for value in cotangents]
        outputs = [wrap(value) for value in node.outputs]
        given = [*inputs, *map(decide, node.attributes[0])]
        terms = signature.call(lambda *arguments, **keywords: rule(seeds, outputs, *arguments, **keywords), given)

        def total(position: int) -> Value:
            parts = [read(conjugated(as_tensor(term()))) for argument, term in terms if argument is inputs[position]]
            if not parts:
                raise NotImplementedError(f"{name} has no gradient rule for this argument, or with these options")
            operand = node.operands[position]
            parts = [ew.cast(sum_to(part, operand.shape), operand.dtype) for part in parts]
            return ew.add(*parts) if len(parts) > 1 else parts[0]

        return [total(position) for position in positions]

    return vjp
