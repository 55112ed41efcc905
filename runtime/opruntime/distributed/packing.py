"""Sends all the arrays of one dtype as one vector. In a graph, each is computed straight into its place there."""

from collections.abc import Iterator
from typing import Any

from opruntime.distributed.job import current_job
from opruntime.ir.collective import Collective, Kind
from opruntime.ir.graph import Value
from opruntime.ir.symbolic import Size, product
from opruntime.ops.operands import inexact, widened
from opruntime.primitives import views
from opruntime.primitives.collective import exchange
from opruntime.primitives.elementwise import cast
from opruntime.tracing.tensor import Tensor, as_tensor, read, wrap, write


def mean_leaves(names: tuple[str, ...], leaves: list[Any]) -> list[Any]:
    job = current_job()
    assert job is not None
    tensors = list(map(as_tensor, leaves))
    dtypes = [inexact(tensor.dtype) for tensor in tensors]
    terms = [cast(read(tensor), widened(dtype)) for tensor, dtype in zip(tensors, dtypes, strict=True)]
    totals = _exchange_together("sum", "distributed.mean", names, terms)
    return [
        _like(tensor, cast(read(wrap(total) / job.size), dtype))
        for tensor, total, dtype in zip(tensors, totals, dtypes, strict=True)
    ]


def broadcast_leaves(names: tuple[str, ...], leaves: list[Any]) -> list[Any]:
    """It gives None for the arrays that it has overwritten."""
    tensors = list(map(as_tensor, leaves))
    received = _exchange_together("broadcast", "distributed.broadcast", names, list(map(read, tensors)))
    results: list[Any] = []
    for tensor, value in zip(tensors, received, strict=True):
        if tensor._writeable:
            write(tensor, value)
        results.append(None if tensor._writeable else _like(tensor, value))
    return results


def _like(tensor: Tensor, value: Value) -> Tensor:
    return wrap(value, scalar=tensor._is_scalar)


def _exchange_together(kind: Kind, call: str, names: tuple[str, ...], values: list[Value]) -> list[Value]:
    job = current_job()
    assert job is not None
    job.exchanges_seen += 1
    # Each vector describes the whole tree, so that ranks whose trees differ find out at the first.
    arrays = tuple([(f"{name} of {x.dtype}", len(x.shape)) for name, x in zip(names, values, strict=True)])
    collective, sizes = Collective(kind, job, call, arrays), tuple([size for x in values for size in x.shape])
    parts = {}
    for dtype in dict.fromkeys([value.dtype for value in values]):
        group = [value for value in values if value.dtype == dtype]
        parts[dtype] = _unpacked(exchange(_packed(group), collective, sizes), group)
    return [next(parts[value.dtype]) for value in values]


def _packed(values: list[Value]) -> Value:
    vectors = [views.reshape(value, (product(value.shape),)) for value in values]
    return views.concatenate(vectors, 0)


def _unpacked(vector: Value, like: list[Value]) -> Iterator[Value]:
    start: Size = 0
    for value in like:
        count = product(value.shape)
        yield views.reshape(views.take_slice(vector, (start,), (1,), (count,)), value.shape)
        start = start + count
