"""`einsum`, as a chain of pairwise contractions."""

import math
import operator
import string
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from opruntime.ir.graph import Value
from opruntime.ir.symbolic import Size, hint
from opruntime.ops.algebra.contraction import contract, regrouped, sum_of_products, total_along
from opruntime.ops.arrangement.shaping import permuted
from opruntime.ops.miniatures import numpys_order
from opruntime.ops.operands import as_target, deliver, promoted, value_as, widened
from opruntime.ops.registry import implements
from opruntime.ops.shape_arguments import check_cast, fixed_int
from opruntime.primitives import elementwise as ew
from opruntime.primitives.dispatch import holds, shape_error, shown
from opruntime.primitives.views import DIAGONAL, transpose
from opruntime.tracing.tensor import Tensor, as_tensor, view

_LETTERS = string.ascii_uppercase + string.ascii_lowercase


class _Term(NamedTuple):
    """A value with a distinct label for each axis."""

    value: Value
    labels: str

    def axes(self, labels: Iterable[str]) -> list[int]:
        return [self.labels.index(label) for label in labels]

    def arranged(self, labels: str) -> Value:
        """With an axis for each of `labels`, of size 1 where it has no such label."""
        ordered = transpose(self.value, self.axes([label for label in labels if label in self.labels]))
        sizes = dict(zip(self.labels, self.value.shape, strict=True))
        return regrouped(ordered, tuple([sizes.get(label, 1) for label in labels]))

    def led_by(self, first: str) -> "_Term":
        labels = first + _without(self.labels, first)
        return _Term(self.arranged(labels), labels)


def _common(labels: str, others: str) -> str:
    return "".join([label for label in labels if label in others])


def _without(labels: str, others: str) -> str:
    return "".join([label for label in labels if label not in others])


def _spelled(operands: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """The subscripts and the arrays, from either way of calling."""
    if isinstance(operands[0], str):
        return operands[0], operands[1:]

    def spell(numbers: Iterable[Any]) -> str:
        return "".join(["..." if number is ... else _LETTERS[fixed_int(number)] for number in numbers])

    output = "->" + spell(operands[-1]) if len(operands) % 2 else ""
    return ",".join(map(spell, operands[1::2])) + output, operands[:-1:2]


@lru_cache(maxsize=256)
def _parsed(subscripts: str, ranks: tuple[int, ...]) -> tuple[list[str], str]:
    """The labels of each operand and of the result. The axes of an ellipsis get labels that are no letters."""
    given, arrow, output = subscripts.replace(" ", "").partition("->")
    inputs = given.split(",")
    if len(inputs) != len(ranks):
        raise shape_error(f"einsum: {subscripts!r} names {len(inputs)} operands, but there are {len(ranks)}")
    for part in (*inputs, output):
        if _without(part.replace("...", "", 1), _LETTERS):
            raise shape_error(f"einsum: {part!r} may hold only letters and one ellipsis")
    spare = [rank - len(part.replace("...", "")) for part, rank in zip(inputs, ranks, strict=True)]
    for part, rank, count in zip(inputs, ranks, spare, strict=True):
        if count < 0 or (count and "..." not in part):
            raise shape_error(f"einsum: the subscripts {part!r} do not fit an operand with {rank} dimensions")
    hidden = "".join([chr(0x100 + axis) for axis in range(max(spare))])
    if not arrow:
        output = "..." + "".join([letter for letter in _LETTERS if given.count(letter) == 1])
    if hidden and "..." not in output:
        raise shape_error(f"einsum: the output of {subscripts!r} needs an ellipsis")
    output = output.replace("...", hidden)
    if len(set(output)) < len(output) or _without(output, given + hidden):
        raise shape_error(f"einsum: each output subscript of {subscripts!r} must occur once there, and in an input")
    return [part.replace("...", hidden[len(hidden) - n :]) for part, n in zip(inputs, spare, strict=True)], output


def _diagonals(x: Tensor, labels: str) -> tuple[Tensor, str]:
    """A view in which no label repeats."""
    while repeated := next((label for label in labels if labels.count(label) > 1), None):
        first, last = labels.index(repeated), labels.rindex(repeated)
        if not holds(x._layout.shape[first], operator.eq, x._layout.shape[last]):
            raise shape_error(f"einsum: the axes named {repeated!r} differ in size in shape {shown(x._layout.shape)}")
        others = [axis for axis in range(x.ndim) if axis not in (first, last)]
        x, labels = view(permuted(x, [*others, first, last]), DIAGONAL), "".join([labels[a] for a in [*others, last]])
    return x, labels


def _unstretched(terms: list[_Term]) -> tuple[list[_Term], dict[str, Size]]:
    """The size of each label, and the terms without the axes of size 1 that broadcast against a larger one."""
    shapes = [term.value.shape for term in terms]
    sizes: dict[str, Size] = {}
    for term in terms:
        for label, size in zip(term.labels, term.value.shape, strict=True):
            known = sizes.setdefault(label, size)
            if known != size:
                (sizes[label],) = ew.common_shape("einsum", [(known,), (size,)], shapes)
    result = []
    for term in terms:
        pairs = zip(term.labels, term.value.shape, strict=True)
        labels = "".join([label for label, size in pairs if holds(size, operator.eq, sizes[label])])
        result.append(_Term(regrouped(term.value, tuple([sizes[label] for label in labels])), labels))
    return result, sizes


def _dropped(sums: Value, labels: str, needed: str) -> _Term:
    kept = _common(labels, needed)
    return _Term(regrouped(sums, tuple([sums.shape[labels.index(label)] for label in kept])), kept)


def _summed(term: _Term, needed: str) -> _Term:
    axes = term.axes(_without(term.labels, needed))
    if not axes:
        return term
    sums = total_along(ew.cast(term.value, widened(term.value.dtype)), axes)
    return _dropped(ew.cast(sums, term.value.dtype), term.labels, needed)


def _product(a: _Term, b: _Term, needed: str) -> _Term:
    a, b = _summed(a, needed + b.labels), _summed(b, needed + a.labels)
    shared, a_only, b_only = _common(a.labels, b.labels), _without(a.labels, b.labels), _without(b.labels, a.labels)
    stacked, inner = _common(shared, needed), _without(shared, needed)
    if inner and ((a_only and b_only) or (not stacked and (a_only or b_only))):
        left, right = a.led_by(stacked), b.led_by(stacked)
        value = contract(left.value, right.value, left.axes(inner), right.axes(inner), len(stacked))
        return _Term(value, stacked + a_only + b_only)
    # Too thin for a matrix product to pay. Keeping the larger operand's axis order reads it as it lies.
    labels = a.labels + b_only if len(a.labels) >= len(b.labels) else b.labels + a_only
    sums = sum_of_products(a.arranged(labels), b.arranged(labels), [labels.index(label) for label in inner])
    return _dropped(sums, labels, needed)


def _contracted(terms: list[_Term], output: str, sizes: dict[str, Size]) -> _Term:
    """Greedily: each step takes the pair whose product shrinks the data most."""

    def needed_after(pair: tuple[int, int]) -> str:
        return output + "".join([term.labels for index, term in enumerate(terms) if index not in pair])

    def volume(labels: Iterable[str]) -> int:
        return math.prod([hint(sizes[label]) for label in set(labels)])

    def growth(pair: tuple[int, int]) -> tuple[int, int]:
        a, b = terms[pair[0]].labels, terms[pair[1]].labels
        return volume(_common(a + b, needed_after(pair))) - volume(a) - volume(b), volume(a + b)

    while len(terms) > 1:
        pair = (0, 1) if len(terms) == 2 else min(combinations(range(len(terms)), 2), key=growth)
        made = _product(terms[pair[0]], terms[pair[1]], needed_after(pair))
        terms = [made, *[term for index, term in enumerate(terms) if index not in pair]]
    return _summed(terms[0], output)


@implements(np.einsum)
def einsum(
    *operands: Any, out: Any = None, dtype: Any = None, order: Any = "K", casting: Any = "safe", optimize: Any = False
) -> Tensor:
    subscripts, arrays = _spelled(operands)
    tensors = [as_tensor(array) for array in arrays]
    inputs, output = _parsed(subscripts, tuple([tensor.ndim for tensor in tensors]))
    labelled = [_diagonals(*pair) for pair in zip(tensors, inputs, strict=True)]
    (first, labels), *others = labelled
    if output and len(labels) == len(output) and not others and out is None:
        return permuted(first, [labels.index(label) for label in output])  # a view, as in NumPy
    targets = [] if out is None else [as_target(out)]
    dtype = promoted(*tensors, *targets) if dtype is None else np.dtype(dtype)
    for tensor in tensors:
        check_cast(tensor._dtype, dtype, casting)
    for target in targets:
        check_cast(dtype, target._dtype, casting)
    terms, sizes = _unstretched([_Term(value_as(tensor, dtype), labels) for tensor, labels in labelled])
    result = _contracted(terms, output, sizes).arranged(output)
    in_numpy = partial(np.einsum, subscripts, order=order, optimize=optimize)
    return deliver(result, out, numpys_order(result.ndim, in_numpy, *tensors))
