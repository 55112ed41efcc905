"""Packs a right operand once if many products share it, as those of a recurrent weight do."""

from collections import defaultdict
from typing import Any

from opruntime.ir.kernel import Buffer, Home, KernelSpec, Ref
from opruntime.ir.panels import PANELS, panel_count
from opruntime.ir.symbolic import expressions_in, hint, symbols_of

_FEWEST_SHARING = 4
_FEWEST_ROWS = 4  # packing takes about as long as a product with so many rows
_MOST_BYTES = 16 << 20  # of all the packed copies in a graph


def pack_shared_operands(specs: list[KernelSpec], panel_bytes: int) -> list[KernelSpec]:
    if sum(spec.op in ("matmul", "jump") for spec in specs) < 3:
        return specs
    packs: dict[int, list[KernelSpec]] = defaultdict(list)
    room = _MOST_BYTES
    for position, products in _sharers(specs):
        b = products[0].inputs[1]
        count = panel_count(b, products[0].outputs[0], panel_bytes)
        if not 0 < count * b.dtype.itemsize <= room:
            continue
        room -= count * b.dtype.itemsize
        panels = Ref(Buffer(Home.ARENA, b.dtype, count), (count,), (1,))
        panels.buffer.format = PANELS
        packs[position].append(KernelSpec("pack", [b], [panels], line=products[0].line, names=["pack"]))
        for product in products:
            product.inputs = [*product.inputs, panels]
    return [found for position, spec in enumerate(specs) for found in (*packs.get(position, ()), spec)]


def _sharers(specs: list[KernelSpec]) -> list[tuple[int, list[KernelSpec]]]:
    """The products that find the same contents in their right operand, and a position that they all come after."""
    labels = {spec.attributes[0]: position for position, spec in enumerate(specs) if spec.op == "jump"}
    jumps = [(labels[specs[position].attributes[1]], position) for position in labels.values()]
    loops = [(start, end) for start, end in sorted(jumps) if start < end]  # the outermost first
    written: list[set[Any]] = [
        {ref.buffer for spec in specs[start:end] for ref in spec.outputs} for start, end in loops
    ]
    for own, (start, end) in zip(written, loops, strict=True):  # a late size may move a view, too
        own.update(*[spec.attributes[0].defines for spec in specs[start:end] if spec.op == "host"])
    groups: dict[tuple[Any, ...], tuple[int, list[KernelSpec]]] = {}
    changes: dict[Buffer, int] = {}  # when each was last written
    last_jump = -1
    open_loops: list[int] = []
    beginning = {start: at for at, (start, _) in enumerate(loops)}
    for position, spec in enumerate(specs):
        if spec.op == "jump":
            open_loops = [at for at in open_loops if position < loops[at][1]]
            open_loops += [beginning[position]] if position in beginning else []
        if spec.op == "matmul" and spec.outputs[0].strides[-1] == 1 and hint(spec.outputs[0].shape[-2]) >= _FEWEST_ROWS:
            b = spec.inputs[1]
            if b.buffer.home is not Home.CONSTANT:  # which the back end packs ahead of time
                sources = [b.buffer, *symbols_of(expressions_in(b.layout))]
                around = [at for at in open_loops if written[at].isdisjoint(sources)]
                start = loops[around[0]][0] if around else position
                scope = (start,) if start < position else (last_jump, changes.get(b.buffer))
                groups.setdefault((b, scope), (start, []))[1].append(spec)
        last_jump = position if spec.op == "jump" else last_jump
        for ref in spec.outputs:
            changes[ref.buffer] = position
    return [(at, found) for at, found in groups.values() if len(found) >= _FEWEST_SHARING or specs[at].op == "jump"]
