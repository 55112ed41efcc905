"""Vectors of arrays, made with `dtype=object`, with which older code updates all its parameters at once."""

from collections.abc import Callable, Sequence
from typing import Any

from opruntime.jit import polyfills
from opruntime.jit.containers import ELEMENTS, elements, is_object_vector, items, real_type
from opruntime.jit.places import Place, Stop
from opruntime.jit.stand_ins import ObjectVector
from opruntime.jit.tracer import Tracer
from opruntime.tracing.tensor import Tensor

ARITHMETIC = ("add", "sub", "mul", "truediv", "pow")


def of_ragged(t: Tracer, arrays: Any) -> Any:
    """`np.array(arrays, dtype=object)`, which holds the arrays themselves only if their lengths differ."""
    parts = [t.value(part) for part in items(t, arrays)] if real_type(t.value(arrays)) in (list, tuple) else []
    if not _are_arrays(t, parts) or t.natively(lambda: all(part.shape[0] == parts[0].shape[0] for part in parts), []):
        raise Stop("an array of objects")
    return t.made(ObjectVector(parts))


def arithmetic(t: Tracer, function: Callable[..., Any], operands: Sequence[Any], *, is_in_place: bool) -> Any:
    """`function` is not the in-place operator, since NumPy puts new objects into the vector."""
    vectors = {index: elements(t, x) for index, x in enumerate(operands) if is_object_vector(x)}
    sizes = {len(vector) for vector in vectors.values()}
    numbers = [x for index, x in enumerate(operands) if index not in vectors]
    if len(sizes) > 1 or not all(t.type_of(x) in (int, float) for x in numbers):
        raise Stop("an array of objects")
    if not all(_are_arrays(t, [t.value(part) for part in vector]) for vector in vectors.values()):
        raise Stop("an array of objects")
    rows = [tuple([vectors[i][k] if i in vectors else x for i, x in enumerate(operands)]) for k in range(*sizes)]
    results = [t.finished_call(function, row) for row in rows]
    if not (is_in_place and 0 in vectors):
        return t.made(ObjectVector(results))
    t.changing(target := operands[0])
    if type(target) is Place:
        t.heap.store(target, ELEMENTS, polyfills.fill_objects, results)
    else:
        target.elements = results
    return target


def _are_arrays(t: Tracer, parts: list[Any]) -> bool:
    return all(type(part) is Tensor and part.ndim and not t.trace.is_cupys(part) for part in parts)
