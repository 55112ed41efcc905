"""Gathers statements into loops.

Statements are placed from the last to the first. Each may sink into a later loop, but no further
than the first loop or kernel that depends on it, so the order stays valid and the pass is linear.
"""

from opruntime.ir._refs cimport INPUT, Ref, is_computed
from opruntime.passes._groups cimport Group, new_group
from opruntime.passes._memory_budget cimport MemoryBudget
from opruntime.passes._statements cimport Statement
from opruntime.passes._usage cimport Usage, Usages, usage_of

cdef enum:
    MOST_STREAMS = 48  # a loop that walks more arrays than this outruns a processor's prefetchers


def fuse(list statements not None, Py_ssize_t max_operands, may_share):
    """The groups, in execution order. `may_share(statement, other)` limits fusion, unless it is None."""
    cdef list groups = [], candidates
    cdef Usages usages = Usages(statements)
    cdef list families = _families(statements, usages), next_of_family = [None] * len(statements)
    cdef MemoryBudget budget = MemoryBudget(statements, usages)
    cdef Group group, candidate
    cdef Group scalars = None  # the next loop of scalars, which unrelated ones may as well join
    cdef Statement statement
    cdef Ref ref
    cdef Usage* usage
    cdef Py_ssize_t position, family, limit, dependent
    cdef Py_ssize_t fence = len(statements)  # a check must finish before the host or the caller's memory sees anything

    for position in range(len(statements) - 1, -1, -1):
        statement, family, group = statements[position], families[position], None
        if statement.shape is not None:
            usage = usage_of(usages, statement.write.buffer)
            dependent, candidates = max(usage.next_read, usage.next_write), [None]
            for ref in statement.reads:
                usage = usage_of(usages, ref.buffer)
                dependent = max(dependent, usage.next_write)
                if usage.next_read >= 0:
                    candidates.append(groups[usage.next_read])
            candidates += (None if statement.shape else scalars, next_of_family[family])
            limit = fence - 1 if statement.op == "check_index" else len(statements)
            if dependent >= 0:
                candidates[0] = candidate = groups[dependent]
                limit = min(limit, candidate.position)
            refused = None
            for candidate in candidates:
                if candidate is None or candidate is refused or candidate.position > limit or candidate.shape is None:
                    continue
                refused = candidate
                if candidate.operand_count + 4 > max_operands or len(candidate.streams) + 4 > MOST_STREAMS:
                    continue
                if statement.op == "check_index" and _may_skip(candidate.shape, statement.shape):
                    continue
                if not budget.allows(position, candidate.number):
                    continue
                if (may_share is None or may_share(statement, candidate.root)) and candidate.admit(statement, usages):
                    group = candidate
                    break
        if group is None:
            group = new_group(statement, position, len(groups), usages, may_share is not None)
            groups.append(group)
            scalars = group if group.shape == () else scalars
        next_of_family[family] = group
        budget.place(position, group.number)
        if statement.shape:
            group.note_streams(usages, family)
        for ref in statement.reads:
            if not is_computed(ref.buffer):
                usage = usage_of(usages, ref.buffer)
                usage.next_read = max(usage.next_read, group.number)
        for ref in statement.outputs:
            usage = usage_of(usages, ref.buffer)
            usage.next_write = max(usage.next_write, group.number)
        if statement.op == "host" or (statement.outputs and (<Ref>statement.outputs[0]).buffer.home is INPUT):
            fence = min(fence, group.position)
    return groups[::-1]


cdef bint _may_skip(loop_shape, shape) except -1:
    """Whether the loop may be empty while `shape` is not. A check in it would then not run."""
    for size in loop_shape:
        if (type(size) is not int or size == 0) and size not in shape:
            return True
    return False


cdef list _families(list statements, Usages usages):
    """The same number for loop statements of one shape that pass values to each other. It notes the makers.

    The stores of one optimiser update share nothing but earlier work, which is not placed yet when they are.
    """
    cdef list parents = list(range(len(statements)))
    cdef Statement statement
    cdef Ref ref
    cdef Py_ssize_t position, member
    for position, statement in enumerate(statements):
        if statement.shape:
            for ref in statement.reads:
                member = usage_of(usages, ref.buffer).maker
                while 0 <= member != position and (<Statement>statements[member]).shape == statement.shape:
                    parents[member], member = position, parents[member]
            usage_of(usages, statement.write.buffer).maker = position
    for position in reversed(range(len(parents))):  # a parent always comes later
        parents[position] = parents[parents[position]]
    for position in range(len(usages.buffers)):
        if usages.table[position].maker >= 0:
            usages.table[position].maker = parents[usages.table[position].maker]
    return parents
