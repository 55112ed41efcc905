"""Gathers statements into loops.

Statements are placed from the last to the first. Each may sink into a later loop, but no further
than the first loop or kernel that depends on it, so the order stays valid and the pass is linear.
"""

from collections.abc import Callable

from opruntime.ir.kernel import Buffer, Home
from opruntime.passes.groups import Group
from opruntime.passes.memory_budget import MemoryBudget
from opruntime.passes.statements import COMPUTED, Statement

Policy = Callable[[Statement, Statement], bool]  # whether a statement may share a loop with that one

_MOST_STREAMS = 48  # a loop that walks more arrays than this outruns a processor's prefetchers


def fuse(statements: list[Statement], max_operands: int, may_share: Policy | None) -> list[Group]:
    """The groups, in execution order. With no policy, statements fuse wherever they can."""
    groups: list[Group] = []
    next_read: dict[Buffer, Group] = {}
    next_write: dict[Buffer, Group] = {}
    loads: dict[Buffer, int] = {}  # how many later reads need the buffer to be in memory
    scalars: Group | None = None  # the next loop of scalars, which unrelated ones may as well join
    families, budget = _families(statements), MemoryBudget(statements)
    makers = {each.write.buffer: family for each, family in zip(statements, families, strict=True) if each.shape}
    next_of_family: dict[int, Group] = {}
    fence = len(statements)  # a check must finish before the host or the caller's memory sees anything

    for position in range(len(statements) - 1, -1, -1):
        statement = statements[position]
        reads = [ref.buffer for ref in statement.reads if ref.buffer.home not in COMPUTED]
        writes = [ref.buffer for ref in statement.outputs]
        group = None
        if statement.shape is not None:
            limit = fence - 1 if statement.op == "check_index" else len(statements)
            dependent = None
            for found in (next_read.get(writes[0]), next_write.get(writes[0]), *map(next_write.get, reads)):
                if found is not None and found.position <= limit:
                    dependent, limit = found, found.position
            siblings = [g for g in map(next_read.get, reads) if g and g is not dependent and g.position <= limit]
            if not statement.shape and scalars and scalars.position <= limit:
                siblings.append(scalars)
            if (relative := next_of_family.get(families[position])) and relative.position <= limit:
                siblings.append(relative)
            for candidate in (dependent, *siblings):
                if candidate is None or candidate.shape is None or candidate.operand_count + 4 > max_operands:
                    continue
                if len(candidate.streams) + 4 > _MOST_STREAMS or not budget.allows(position, candidate.number):
                    continue
                if (may_share is None or may_share(statement, candidate.root)) and candidate.admit(statement, loads):
                    group = candidate
                    break
        if group is None:
            group = Group(statement, position, len(groups), loads, keeps_all=may_share is not None)
            groups.append(group)
            scalars = group if group.shape == () else scalars
        next_of_family[families[position]] = group
        budget.place(position, group.number)
        if statement.shape:  # what its own family makes is likely to join the loop, and never to be in memory
            arrays = [ref for ref in statement.reads if makers.get(ref.buffer) != families[position]]
            group.note_streams(arrays)
        for buffers, table in ((reads, next_read), (writes, next_write)):
            for buffer in buffers:
                if buffer not in table or group.position < table[buffer].position:
                    table[buffer] = group
        if statement.op == "host" or (writes and writes[0].home is Home.INPUT):
            fence = min(fence, group.position)
    return groups[::-1]


def _families(statements: list[Statement]) -> list[int]:
    """The same number for loop statements of one shape that pass values to each other.

    The stores of one optimiser update share nothing but earlier work, which is not placed yet when they are.
    """
    parents = list(range(len(statements)))
    writers: dict[Buffer, int] = {}
    for position, statement in enumerate(statements):
        if statement.shape:
            for ref in statement.reads:
                member = writers.get(ref.buffer, position)
                while member != position and statements[member].shape == statement.shape:
                    parents[member], member = position, parents[member]
            writers[statement.write.buffer] = position
    for position in reversed(range(len(parents))):  # a parent always comes later
        parents[position] = parents[parents[position]]
    return parents
