"""Keeps late sizes, such as the count of `x[mask]` or the bounds of `x[a:b]`, away from the host.

Note [Sizes on the device]. The host needs a late size only to allocate a result, to call Python, or to lay out a buffer
whose size has no modest upper bound. Any other stays in a cell of the arena. Each launch that depends on it works out
its words from that cell, so the replay is neither split nor captured again when the size changes. Buffers are laid out
at their upper bounds, and the memory beyond their present sizes is not touched.
"""

import math
import operator
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from opruntime.backends.base import Device
from opruntime.errors import AssumptionFailed
from opruntime.ir.bounds import upper_bound
from opruntime.ir.kernel import Buffer, Home, Instruction, Jump, KernelSpec, Level, Loop, Ref
from opruntime.ir.symbolic import Expr, Polynomial, Size, Symbol, call, expressions_in, hint, in_order, symbols_of
from opruntime.kernels.nodes import KernelNode
from opruntime.kernels.plan import lifetimes_in
from opruntime.passes.buffers import Check
from opruntime.primitives.host import ReadNumber, Scalar, SizeGuard
from opruntime.primitives.views import INDEX

_SLACK_BYTES = 16 << 20
_MOST_BOUNDED_MEMORY = 8  # times the largest other buffer
_GROWTH = 1024  # sizes that change from call to call are judged as if they had grown so much


def keep_sizes_on_device(
    nodes: list[KernelNode], ends: Sequence[Ref], checks: list[Check], device: Device
) -> dict[Symbol, Ref]:
    """Turns host nodes among `nodes` into launches, and gives the cells. `ends` are the graph's inputs and results."""
    symbols = _not_needed_by_host(nodes, ends, device)
    if not symbols:
        return {}
    cells = {symbol: Ref(Buffer(Home.ARENA, INDEX, 1), (), ()) for symbol in symbols}
    moved = {node: spec for node in nodes if (spec := _as_launch(node.spec, cells, checks))}
    for node, spec in moved.items():
        node.spec = spec
    rebuilt = [*moved, *_freed_jumps(nodes)]
    for node, kernel in zip(rebuilt, device.kernels([node.spec for node in rebuilt]), strict=True):
        node.kernel = kernel
    for buffer in lifetimes_in(nodes, ()):
        buffer.count = upper_bound(buffer.count, symbols) or 0
    return cells


def read_sizes_at_launch(nodes: list[KernelNode], device: Device, cells: dict[Symbol, Ref], overflow: int) -> None:
    """`overflow` is the fault code for a size that is too large."""
    symbols = set(cells)

    def bounded(ref: Ref) -> Ref:
        return ref if symbols.isdisjoint(_symbols_in([ref])) else Ref(ref.buffer, (ref.buffer.count,), (1,))

    for node in nodes:
        if used := sorted(symbols & symbols_of(node.sizes()), key=operator.attrgetter("serial")):
            device.read_sizes_at_launch(node.kernel, cells, overflow)
            node.spec.inputs = [*map(bounded, node.spec.inputs), *[cells[symbol] for symbol in used]]
            node.spec.outputs = list(map(bounded, node.spec.outputs))


def _symbols_in(refs: Iterable[Ref]) -> frozenset[Symbol]:
    return symbols_of(expressions_in(tuple([ref.layout for ref in refs])))


def _host_call(spec: KernelSpec) -> tuple[Any, Any]:
    return spec.attributes if spec.op == "host" else (None, ())


def _not_needed_by_host(nodes: list[KernelNode], ends: Sequence[Ref], device: Device) -> set[Symbol]:
    symbols: set[Symbol] = set()
    needed = set(_symbols_in(ends))
    sizes: list[Expr] = []
    for node in nodes:
        spec, (primitive, given) = node.spec, _host_call(node.spec)
        if isinstance(primitive, ReadNumber) and np.can_cast(spec.inputs[0].dtype, INDEX):
            symbols.update(primitive.defines)
        if spec.op in ("host", "jump"):
            needed |= _symbols_in(spec.inputs + spec.outputs if primitive else spec.inputs)
        sizes += node.sizes()
        if isinstance(primitive, SizeGuard):
            sizes.append(_verdict(primitive))
        elif isinstance(primitive, Scalar) and given[0].nonnegative and upper_bound(given[0], symbols) is not None:
            sizes += given
        else:
            needed |= symbols_of(given)
    for part in in_order(sizes, lambda part: part.symbols.isdisjoint(symbols)):
        if not device.can_evaluate(part):
            needed |= part.symbols
    symbols -= needed
    lifetimes = lifetimes_in(nodes, ends) if symbols else {}
    varying = [buffer for buffer in lifetimes if not symbols.isdisjoint(symbols_of([buffer.count]))]
    symbols -= symbols_of([buffer.count for buffer in varying if upper_bound(buffer.count, symbols) is None])
    if varying and not _fit_at_their_bounds(lifetimes, symbols):
        symbols -= symbols_of([buffer.count for buffer in varying])
    return symbols


def _grown(size: Size) -> int:
    if isinstance(size, Polynomial):
        return sum([factor * math.prod(map(_grown, atoms)) for atoms, factor in size.terms.items()])
    return _GROWTH * max(hint(size), 1) if isinstance(size, Expr) else size


def _fit_at_their_bounds(lifetimes: dict[Buffer, list[int]], symbols: set[Symbol]) -> bool:
    largest, changes = 0, []
    for buffer, (first, last) in lifetimes.items():
        size = _grown(upper_bound(buffer.count, symbols) or 0) * buffer.dtype.itemsize
        if symbols.isdisjoint(symbols_of([buffer.count])):
            largest = max(largest, size)
        else:
            changes += [(first, size), (last + 1, -size)]
    peak = max(accumulate([change for _, change in sorted(changes)]), default=0)
    return peak <= _MOST_BOUNDED_MEMORY * largest + _SLACK_BYTES


def _verdict(guard: SizeGuard) -> Expr:
    verdict: Expr = call(operator.eq, guard.expression, guard.expected, kind=bool, nonnegative=True)
    return verdict


def _as_launch(spec: KernelSpec, cells: dict[Symbol, Ref], checks: list[Check]) -> KernelSpec | None:
    """A loop that does the work of a host node, if that deals with these sizes."""
    primitive, given = _host_call(spec)
    outputs = spec.outputs
    steps: list[tuple[str, np.dtype[Any], tuple[int, ...], Any]]
    if isinstance(primitive, ReadNumber) and primitive.defines[0] in cells:
        (source,), outputs = spec.inputs, [cells[primitive.defines[0]]]
        steps = [("load", source.dtype, (), source), ("cast", INDEX, (0,), None), ("store", INDEX, (1,), outputs[0])]
    elif symbols_of(given).isdisjoint(cells):
        return None
    elif isinstance(primitive, SizeGuard):
        message = f"{primitive.expression} is no longer {primitive.expected}".replace("{", "{{").replace("}", "}}")
        checks.append(Check(lambda text: AssumptionFailed(text, primitive.label), message, spec.line))
        steps = [("literal", INDEX, (), INDEX.type(0)), ("size", INDEX, (), _verdict(primitive))]
        steps.append(("check_index", INDEX, (0, 1), len(checks)))
    else:
        dtype = outputs[0].dtype
        steps = [("size", INDEX, (), given[0]), ("cast", dtype, (0,), None), ("store", dtype, (1,), outputs[0])]
    loop = Loop((), 0, tuple([Instruction(*step, Level.SCALAR) for step in steps]))
    return KernelSpec("fused", spec.inputs, outputs, (loop,), spec.line, spec.after_check, spec.names)


def _freed_jumps(nodes: list[KernelNode]) -> list[KernelNode]:
    """Gives back to the device the jumps of each branch or loop that has no host node left in it."""
    jumps = {Jump(*node.spec.attributes).label: at for at, node in enumerate(nodes) if node.spec.op == "jump"}
    calls = list(accumulate([node.spec.op == "host" for node in nodes]))
    freed = []
    while jumps:
        label, places = next(iter(jumps)), []
        while label in jumps:  # the first leads to the others
            places.append(jumps.pop(label))
            label = Jump(*nodes[places[-1]].spec.attributes).target
        if nodes[places[0]].is_host and calls[places[0]] == calls[places[-1]]:
            freed += [nodes[at] for at in places]
    for node in freed:
        node.spec.attributes = Jump(*node.spec.attributes)._replace(is_host=False)
    return freed
