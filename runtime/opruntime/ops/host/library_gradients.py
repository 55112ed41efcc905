"""Gradient rules for library nodes. They are NumPy calls on tensors, so they can be differentiated again.

A rule takes the outputs' cotangents, the outputs, and the call's arguments. It returns pairs of an argument
and a function that gives its cotangent, before any broadcasting is undone.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opruntime.ir.graph import Node, Value
from opruntime.ops.host.library_arguments import Signature
from opruntime.primitives import elementwise as ew
from opruntime.primitives.reductions import sum_to
from opruntime.primitives.views import iota
from opruntime.tracing.tensor import Tensor, read, wrap

Terms = list[tuple[Tensor, Callable[[], Any]]]


def _swapped(x: Any) -> Any:
    return np.swapaxes(x, -1, -2)


def _solve(cotangents: Sequence[Any], outputs: Sequence[Any], a: Any, b: Any) -> Terms:
    (cotangent,), (x,) = cotangents, outputs
    if b.ndim == 1:
        cotangent, x = cotangent[..., None], x[..., None]
    of_b = np.linalg.solve(_swapped(a), cotangent)
    return [(a, lambda: -(of_b @ _swapped(x))), (b, lambda: of_b[..., 0] if b.ndim == 1 else of_b)]


def _inv(cotangents: Sequence[Any], outputs: Sequence[Any], a: Any) -> Terms:
    turned = _swapped(outputs[0])
    return [(a, lambda: -(turned @ cotangents[0] @ turned))]


def _cholesky(cotangents: Sequence[Any], outputs: Sequence[Any], a: Any, upper: bool = False) -> Terms:
    """The gradient among symmetric matrices, as in PyTorch and JAX."""
    cotangent, factor = (_swapped(x) if upper else x for x in (cotangents[0], outputs[0]))
    index = wrap(iota(read(a).shape[-1]))
    weights = ((np.sign(index[:, None] - index) + 1) / 2).astype(factor.dtype)  # 1 below the diagonal, 1/2 on it
    inverse = np.linalg.inv(factor)
    gradient = _swapped(inverse) @ ((_swapped(factor) @ cotangent) * weights) @ inverse
    return [(a, lambda: (gradient + _swapped(gradient)) / 2)]


def _det(cotangents: Sequence[Any], outputs: Sequence[Any], a: Any) -> Terms:
    return [(a, lambda: (cotangents[0] * outputs[0])[..., None, None] * _swapped(np.linalg.inv(a)))]


def _slogdet(cotangents: Sequence[Any], outputs: Sequence[Any], a: Any) -> Terms:
    if cotangents[1] is None:
        return []
    return [(a, lambda: cotangents[1][..., None, None] * _swapped(np.linalg.inv(a)))]


GRADIENTS: dict[Any, Callable[..., Terms]] = {
    np.linalg.solve: _solve,
    np.linalg.inv: _inv,
    np.linalg.cholesky: _cholesky,
    np.linalg.det: _det,
    np.linalg.slogdet: _slogdet,
}


def vjp_for(function: Any, signature: Signature) -> Callable[..., list[Any]] | None:
    """`LibraryCall.vjp` for a call of `function`, if it has a rule."""
    rule = GRADIENTS.get(function)
    if rule is None:
        return None

    def vjp(cotangents: Sequence[Value | None], positions: Sequence[int], node: Node) -> list[Any]:
        inputs = [wrap(value) for value in node.operands]
        seeds = [value and wrap(value) for value in cotangents]
        outputs = [wrap(value) for value in node.outputs]
        terms = signature.call(lambda *arguments, **keywords: rule(seeds, outputs, *arguments, **keywords), inputs)

        def total(position: int) -> Value | None:
            parts = [read(term()) for argument, term in terms if argument is inputs[position]]
            operand = node.operands[position]
            parts = [ew.cast(sum_to(part, operand.shape), operand.dtype) for part in parts]
            return ew.add(*parts) if len(parts) > 1 else parts[0] if parts else None

        return [total(position) for position in positions]

    return vjp
