"""Turns a run of float operations into the links of a chain. See Note [Chains] in pyx/kernels/loop_chain.h."""

from opruntime.backends.cpu.loops._values cimport Value, new_value

from opruntime.backends.cpu.loops.routines import BOOL, Kind

cdef object TILE = Kind.TILE, SPILL = Kind.SPILL, SCALAR = Kind.SCALAR
cdef object BOOL_TILE = Kind.BOOL_TILE, BOOL_SCALAR = Kind.BOOL_SCALAR
_SYMMETRIC = frozenset(
    [
        *("add", "multiply", "equal", "not_equal", "logical_and", "logical_or", "logical_xor"),
        *("multiply_add", "multiply_subtract"),  # in their first two arguments
    ]
)


cdef list _with_mask_loads(list chain):
    """Each value with its arguments. Only a load takes booleans from memory, so one is added for each outsider."""
    cdef Value value, argument
    members, masks, steps = set(chain), {}, []
    for value in chain:
        for argument in value.arguments:
            if argument not in members and argument.dtype == BOOL and argument not in masks:
                masks[argument] = new_value("load", BOOL, [], argument.span, argument.level)
                steps.append((masks[argument], [argument]))
        steps.append((value, [masks.get(argument, argument) for argument in value.arguments]))
    return steps


cdef list _joined(list links):
    """A store takes longer than the step to the next link, so it takes on a load after it, or the chain's end."""
    cdef list joined = links[:1]
    for name, operands in links[1:]:
        last_name, before = joined[-1]
        if last_name == "store" and name == "load" and all([kind <= SCALAR for kind, _ in before + operands]):
            joined[-1] = "store", before + operands
        else:
            joined.append((name, operands))
    joined[-1] = "store_last", joined[-1][1]
    return joined


cdef tuple _source(Value value, int span, dict spills):
    if value.place is None or value in spills:
        return SPILL, spills[value]
    if value.dtype == BOOL:
        return BOOL_TILE if value.varies_within(span) else BOOL_SCALAR, value.place
    return TILE if value.varies_within(span) else SCALAR, value.place


cdef tuple links_of(list chain):
    """The links, and how many spills they need.

    A link is a name and its operands. An operand is a `Kind`, and a place or the number of a spill.
    """
    cdef int span = (<Value>chain[0]).span
    cdef Value value, previous = None
    cdef list arguments, steps = _with_mask_loads(chain), free = [], links = []
    cdef list held = []  # which argument each value finds in the accumulator, if any
    cdef dict spills = {}, last_reads = {}  # from memory
    for position, (value, arguments) in enumerate(steps):
        held.append(arguments.index(previous) if previous in arguments else None)
        for index, argument in enumerate(arguments):
            if index != held[position]:
                last_reads[argument] = position
        previous = value

    for position, (value, arguments) in enumerate(steps):
        index = held[position] or 0
        if held[position] is None:
            links.append(("load", (_source(arguments[0], span, spills),)))
        if value.op != "load":
            name = value.op if index == 0 or (index == 1 and value.op in _SYMMETRIC) else f"{value.op}:{index}"
            links.append((name, tuple([_source(x, span, spills) for at, x in enumerate(arguments) if at != index])))
        free += [spills.pop(each) for each in arguments if each in spills and last_reads[each] == position]
        if value.place is not None:
            links.append(("store", ((BOOL_TILE if value.dtype == BOOL else TILE, value.place),)))
        if value in last_reads and (value.place is None or value.dtype == BOOL):
            spills[value] = free.pop() if free else len(spills)
            links.append(("store", ((SPILL, spills[value]),)))
    return _joined(links), len(spills) + len(free)
