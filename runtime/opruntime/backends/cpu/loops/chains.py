"""Turns a run of float operations into the links of a chain. See Note [Chains] in pyx/kernels/loop_chain.h."""

from typing import NamedTuple

from opruntime.backends.cpu.loops._values import Place, Value
from opruntime.backends.cpu.loops.routines import BOOL, Kind

_SYMMETRIC = frozenset(
    [
        *("add", "multiply", "equal", "not_equal", "logical_and", "logical_or", "logical_xor"),
        *("multiply_add", "multiply_subtract"),  # in their first two arguments
    ]
)


class Source(NamedTuple):
    kind: Kind
    where: Place | int  # the number of a spill


class Link(NamedTuple):
    name: str
    operands: tuple[Source, ...] = ()


def _with_mask_loads(chain: list[Value]) -> list[tuple[Value, list[Value]]]:
    """Each value with its arguments. Only a load takes booleans from memory, so one is added for each outsider."""
    members = set(chain)
    masks: dict[Value, Value] = {}
    steps = []
    for value in chain:
        for argument in value.arguments:
            if argument.dtype == BOOL and argument not in members and argument not in masks:
                masks[argument] = argument.loaded()
                steps.append((masks[argument], [argument]))
        steps.append((value, [masks.get(argument, argument) for argument in value.arguments]))
    return steps


def _joined(links: list[Link]) -> list[Link]:
    """A store takes longer than the step to the next link, so it takes on a load after it, or the chain's end."""
    joined = links[:1]
    for link in links[1:]:
        operands = (*joined[-1].operands, *link.operands)
        if (joined[-1].name, link.name) == ("store", "load") and all(each.kind <= Kind.SCALAR for each in operands):
            joined[-1] = Link("store", operands)
        else:
            joined.append(link)
    joined[-1] = Link("store_last", joined[-1].operands)
    return joined


def links_of(chain: list[Value]) -> tuple[list[Link], int]:
    """The links, and how many spills they need."""
    span = chain[0].span
    steps = _with_mask_loads(chain)
    # Which argument each value finds in the accumulator, if any, and when each is last read from memory.
    held: list[int | None] = []
    last_reads: dict[Value, int] = {}
    for position, (_, arguments) in enumerate(steps):
        previous = steps[position - 1][0] if position else None
        held.append(arguments.index(previous) if previous is not None and previous in arguments else None)
        last_reads.update({argument: position for index, argument in enumerate(arguments) if index != held[position]})

    spills: dict[Value, int] = {}
    free: list[int] = []
    links = []

    def source(value: Value) -> Source:
        if value.place is None or value in spills:
            return Source(Kind.SPILL, spills[value])
        varies = value.varies_within(span)
        if value.dtype == BOOL:
            return Source(Kind.BOOL_TILE if varies else Kind.BOOL_SCALAR, value.place)
        return Source(Kind.TILE if varies else Kind.SCALAR, value.place)

    for position, (value, arguments) in enumerate(steps):
        index = held[position] or 0
        if held[position] is None:
            links.append(Link("load", (source(arguments[0]),)))
        if value.op != "load":
            name = value.op if index == 0 or (index == 1 and value.op in _SYMMETRIC) else f"{value.op}:{index}"
            links.append(Link(name, tuple([source(each) for at, each in enumerate(arguments) if at != index])))
        free += [spills.pop(each) for each in arguments if each in spills and last_reads[each] == position]
        if value.place is not None:
            links.append(Link("store", (Source(Kind.BOOL_TILE if value.dtype == BOOL else Kind.TILE, value.place),)))
        if value in last_reads and (value.place is None or value.dtype == BOOL):
            spills[value] = free.pop() if free else len(spills)
            links.append(Link("store", (Source(Kind.SPILL, spills[value]),)))
    return _joined(links), len(spills) + len(free)
