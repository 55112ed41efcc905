"""Gathers statements into loops.

Statements are placed from the last to the first. Each may sink into a later loop, but no further
than the first loop or kernel that depends on it, so the order stays valid and the pass is linear.
"""

from opruntime.ir._refs cimport INPUT, Buffer, Ref, is_computed
from opruntime.passes._groups cimport Group, new_group
from opruntime.passes._memory_budget cimport MemoryBudget
from opruntime.passes._statements cimport Statement

cdef enum:
    MOST_STREAMS = 48  # a loop that walks more arrays than this outruns a processor's prefetchers


def fuse(list statements not None, Py_ssize_t max_operands, may_share):
    """The groups, in execution order. `may_share(statement, other)` limits fusion, unless it is None."""
    cdef list groups = [], reads, candidates
    cdef dict next_read = {}, next_write = {}  # the group, for each buffer
    cdef dict loads = {}  # how many later reads need the buffer to be in memory
    cdef dict makers = {}  # the family that writes the buffer
    cdef list families = _families(statements, makers), next_of_family = [None] * len(statements)
    cdef MemoryBudget budget = MemoryBudget(statements)
    cdef Group group, candidate, dependent
    cdef Group scalars = None  # the next loop of scalars, which unrelated ones may as well join
    cdef Statement statement
    cdef Ref ref
    cdef Buffer buffer
    cdef Py_ssize_t position, limit
    cdef Py_ssize_t fence = len(statements)  # a check must finish before the host or the caller's memory sees anything

    for position in range(len(statements) - 1, -1, -1):
        statement, family, group = statements[position], families[position], None
        reads = [ref.buffer for ref in statement.reads if not is_computed(ref.buffer)]
        if statement.shape is not None:
            limit = fence - 1 if statement.op == "check_index" else len(statements)
            dependent, buffer = None, (<Ref>statement.outputs[0]).buffer
            for candidate in [next_read.get(buffer), next_write.get(buffer), *[next_write.get(x) for x in reads]]:
                if candidate is not None and candidate.position <= limit:
                    dependent, limit = candidate, candidate.position
            candidates = [dependent, *[next_read.get(buffer) for buffer in reads]]
            candidates += [None if statement.shape else scalars, next_of_family[family]]
            refused = None
            for candidate in candidates:
                if candidate is None or candidate is refused or candidate.position > limit or candidate.shape is None:
                    continue
                refused = candidate
                if candidate.operand_count + 4 > max_operands or len(candidate.streams) + 4 > MOST_STREAMS:
                    continue
                if not budget.allows(position, candidate.number):
                    continue
                if (may_share is None or may_share(statement, candidate.root)) and candidate.admit(statement, loads):
                    group = candidate
                    break
        if group is None:
            group = new_group(statement, position, len(groups), loads, may_share is not None)
            groups.append(group)
            scalars = group if group.shape == () else scalars
        next_of_family[family] = group
        budget.place(position, group.number)
        if statement.shape:  # what its own family makes is likely to join the loop, and never to be in memory
            group.note_streams([ref for ref in statement.reads if makers.get(ref.buffer) != family])
        for buffer in reads:
            _note_earliest(next_read, buffer, group)
        for ref in statement.outputs:
            _note_earliest(next_write, ref.buffer, group)
        if statement.op == "host" or (statement.outputs and (<Ref>statement.outputs[0]).buffer.home is INPUT):
            fence = min(fence, group.position)
    return groups[::-1]


cdef inline int _note_earliest(dict table, Buffer buffer, Group group) except -1:
    if group.position < (<Group>table.setdefault(buffer, group)).position:
        table[buffer] = group


cdef list _families(list statements, dict makers):
    """The same number for loop statements of one shape that pass values to each other. It fills `makers`.

    The stores of one optimiser update share nothing but earlier work, which is not placed yet when they are.
    """
    cdef list parents = list(range(len(statements)))
    cdef Statement statement
    cdef Ref ref
    cdef Py_ssize_t position, member
    for position, statement in enumerate(statements):
        if statement.shape:
            for ref in statement.reads:
                member = makers.get(ref.buffer, position)
                while member != position and (<Statement>statements[member]).shape == statement.shape:
                    parents[member], member = position, parents[member]
            makers[statement.write.buffer] = position
    for position in reversed(range(len(parents))):  # a parent always comes later
        parents[position] = parents[parents[position]]
    for buffer, position in makers.items():
        makers[buffer] = parents[position]
    return parents
