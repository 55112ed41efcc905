"""Keeps late sizes, such as the count of `x[mask]` or the bounds of `x[a:b]`, away from the host.

Note [Sizes on the device]. The host needs a late size only to call Python, or to lay out a buffer whose size has no
modest upper bound. Any other stays in a cell of the arena. Each launch that depends on it works out its words from that
cell, so nothing is planned or captured again when the size changes. Buffers are laid out at their upper bounds, and the
memory beyond their present sizes is not touched. A result is allocated in mid-run, at the shape that a launch stores.
"""

import math
import operator
from bisect import bisect_left
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from opruntime.backends.base import Device, KernelMod
from opruntime.errors import AssumptionFailed
from opruntime.ir.bounds import upper_bound
from opruntime.ir.kernel import Buffer, Home, Instruction, Jump, KernelSpec, Level, Loop, Ref
from opruntime.ir.symbolic import (
    Expr,
    Polynomial,
    Shape,
    Size,
    Symbol,
    call,
    expressions_in,
    hint,
    in_order,
    symbols_of,
)
from opruntime.kernels.nodes import KernelNode
from opruntime.kernels.plan import lifetimes_in
from opruntime.passes.buffers import Check
from opruntime.primitives.host import Allocate, ReadNumber, Scalar, SizeGuard
from opruntime.primitives.views import INDEX

Step = tuple[str, np.dtype[Any], tuple[int, ...], Any]  # an `Instruction` without its level

_SLACK_BYTES = 16 << 20
_MOST_BOUNDED_MEMORY = 8  # times the largest other buffer
_GROWTH = 1024  # sizes that change from call to call are judged as if they had grown so much


def keep_sizes_on_device(
    nodes: list[KernelNode], inputs: Sequence[Ref], results: list[Ref], checks: list[Check], device: Device
) -> dict[Symbol, Ref]:
    """Turns host nodes among `nodes` into launches, and gives the cells. It edits `nodes` and `results`."""
    symbols = _not_needed_by_host(nodes, inputs, results, device)
    if not symbols:
        return {}
    cells = {symbol: Ref(Buffer(Home.ARENA, INDEX, 1), (), ()) for symbol in symbols}
    moved = {node: spec for node in nodes if (spec := _as_launch(node.spec, cells, checks))}
    for node, spec in moved.items():
        node.spec = spec
    rebuilt = [*moved, *_freed_jumps(nodes), *_add_allocations(nodes, results, symbols, moved)]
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
            node.reads_sizes = True


def _symbols_in(refs: Iterable[Ref]) -> frozenset[Symbol]:
    return symbols_of(expressions_in(tuple([ref.layout for ref in refs])))


def _host_call(spec: KernelSpec) -> tuple[Any, Any]:
    return spec.attributes if spec.op == "host" else (None, ())


def _not_needed_by_host(
    nodes: list[KernelNode], inputs: Sequence[Ref], results: Sequence[Ref], device: Device
) -> set[Symbol]:
    symbols: set[Symbol] = set()
    needed: set[Symbol] = set()
    sizes = expressions_in(tuple([ref.shape for ref in results]))
    for node in nodes:
        spec, (primitive, given) = node.spec, _host_call(node.spec)
        if isinstance(primitive, ReadNumber) and np.can_cast(spec.inputs[0].dtype, INDEX):
            symbols.update(primitive.defines)
        if spec.op in ("host", "jump"):
            needed |= _symbols_in(spec.inputs + spec.outputs if primitive else spec.inputs)
        sizes += node.sizes()
        if isinstance(primitive, SizeGuard):
            sizes.append(_verdict(primitive))
        elif isinstance(primitive, Scalar) and _fits_a_word(given[0], spec.outputs[0].dtype, symbols):
            sizes += given
        else:
            needed |= symbols_of(given)
    for part in in_order(sizes, lambda part: part.symbols.isdisjoint(symbols)):
        if not device.can_evaluate(part):
            needed |= part.symbols
    symbols -= needed
    lifetimes = lifetimes_in(nodes, inputs) if symbols else {}
    lifetimes = {buffer: span for buffer, span in lifetimes.items() if buffer.home is not Home.RESULT}
    varying = [buffer for buffer in lifetimes if not symbols.isdisjoint(symbols_of([buffer.count]))]
    symbols -= symbols_of([buffer.count for buffer in varying if upper_bound(buffer.count, symbols) is None])
    if varying and not _fit_at_their_bounds(lifetimes, symbols):
        symbols -= symbols_of([buffer.count for buffer in varying])
    return symbols


def _fits_a_word(number: Expr, dtype: np.dtype[Any], symbols: set[Symbol]) -> bool:
    """Or else would not fit `dtype` either."""
    return dtype == INDEX or (number.nonnegative and upper_bound(number, symbols) is not None)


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
    steps: list[Step]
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
    return KernelSpec("fused", spec.inputs, outputs, _on_scalars(steps), spec.line, spec.after_check, spec.names)


def _on_scalars(steps: list[Step]) -> tuple[Loop]:
    return (Loop((), 0, tuple([Instruction(*step, Level.SCALAR) for step in steps])),)


def _jump_groups(nodes: list[KernelNode]) -> Iterator[list[int]]:
    """The places of the jumps of each branch or loop."""
    jumps = {Jump(*node.spec.attributes).label: at for at, node in enumerate(nodes) if node.spec.op == "jump"}
    while jumps:
        label, places = next(iter(jumps)), []
        while label in jumps:  # the first leads to the others
            places.append(jumps.pop(label))
            label = Jump(*nodes[places[-1]].spec.attributes).target
        yield places


def _freed_jumps(nodes: list[KernelNode]) -> list[KernelNode]:
    """Gives back to the device the jumps of each branch or loop that has no host node left in it."""
    calls = list(accumulate([node.spec.op == "host" for node in nodes]))
    groups = [places for places in _jump_groups(nodes) if calls[places[0]] == calls[places[-1]]]
    freed = [nodes[at] for places in groups for at in places if nodes[at].is_host]
    for node in freed:
        node.spec.attributes = Jump(*node.spec.attributes)._replace(is_host=False)
    return freed


def _add_allocations(
    nodes: list[KernelNode], results: list[Ref], symbols: set[Symbol], moved: Container[KernelNode]
) -> list[KernelNode]:
    """Has the results with these sizes start out empty, and adds the nodes that allocate them. Gives the launches.

    Those follow the last former host node before a result's first use, so that the writes before them can be undone.
    """
    enclosed = {at for places in _jump_groups(nodes) for at in range(places[0], places[-1])}
    stops = [at for at, node in enumerate(nodes) if at not in enclosed and (node in moved or node.spec.op == "host")]
    lifetimes = lifetimes_in(nodes, ())
    batches: dict[int, dict[int, Shape]] = {}
    for index, ref in enumerate(results):
        if not symbols.isdisjoint(symbols_of(ref.shape)):
            first_use, _ = lifetimes.get(ref.buffer, [len(nodes)] * 2)
            batches.setdefault(stops[bisect_left(stops, first_use) - 1], {})[index] = ref.shape
            results[index], ref.buffer.count = Ref(ref.buffer, (0,), (1,)), 0
    launches = []
    for at, shapes in sorted(batches.items(), reverse=True):
        sizes = [size for shape in shapes.values() for size in shape]
        table, line = Ref(Buffer(Home.ARENA, INDEX, len(sizes)), (len(sizes),), (1,)), nodes[at].line
        steps: list[Step] = []
        for place, size in enumerate(sizes):
            steps += [("size", INDEX, (), size), ("store", INDEX, (len(steps),), Ref(table.buffer, (), (), place))]
        measure, allocate = KernelNode("shapes", f"shapes{at}", line), KernelNode("allocate", f"allocate{at}", line)
        measure.spec = KernelSpec("fused", [], [table], _on_scalars(steps), line, names=["shapes"])
        primitive = Allocate({index: len(shape) for index, shape in shapes.items()})
        allocate.spec, allocate.kernel = KernelSpec("host", [table], [], (primitive, ()), line), KernelMod()
        nodes[at + 1 : at + 1] = measure, allocate
        launches.append(measure)
    return launches
