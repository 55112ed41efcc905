"""Calling a primitive's gradient rule."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.errors import at_line, is_from_signal
from opruntime.ir.graph import Node, Value, refuse_complex
from opruntime.primitives.dispatch import using
from opruntime.primitives.reductions import sum_to
from opruntime.primitives.views import Fold, View
from opruntime.tracing._recipes import Recipe
from opruntime.tracing.recipes import Rehearsal

_REMEDY = "Give it one with rt.custom_vjp, or put rt.stop_gradient around its input."


def with_remedy(error: NotImplementedError, node: Node) -> NotImplementedError:
    return (
        error if str(error).endswith(_REMEDY) else NotImplementedError(f"{at_line(str(error), node.line)}. {_REMEDY}")
    )


def gradient_terms(node: Node, cotangents: Sequence[Value | None], positions: Sequence[int]) -> list[Any]:
    """A term of the cotangent of each operand at `positions`, or None for zero."""
    try:
        if not node.primitive.differentiates_complex:
            refuse_complex(node)
        terms = node.primitive.backward(cotangents, positions, node)
    except NotImplementedError as error:
        raise with_remedy(error, node) from None
    return [
        sum_to(term.value, node.operands[position].shape) if type(term) is Fold else term
        for term, position in zip(terms, positions, strict=True)
    ]


def gradient_recipe(node: Node, cotangent: Value, positions: Sequence[int]) -> tuple[Recipe, list[int | None]] | None:
    """`gradient_terms` as a recipe on the cotangent, operands and output, with the register of each term."""
    if type(node.primitive).gradient is View.gradient:  # a patch, which takes no primitive
        return None
    given = [x if isinstance(x.array, np.generic) else Value(x.shape, x.dtype) for x in (cotangent, *node.operands)]
    twin = Node(node.primitive, tuple(given[1:]), node.attributes, node.line)
    twin.outputs = tuple([Value(x.shape, x.dtype) for x in node.outputs])
    rehearsal = Rehearsal()
    try:
        with using(rehearsal):
            terms = gradient_terms(twin, given[:1], positions)
        recipe, registers = rehearsal.recipe([*given, *twin.outputs], terms)
    except Exception as error:
        if is_from_signal(error):
            raise
        return None
    return recipe, [term and registers[term] for term in terms]
