# cython: auto_pickle=False
"""Has a chain emitted as machine code. See Note [Emitting] in pyx/kernels/emit_chain.cpp."""

from array import array
from functools import cache

from libc.stdint cimport int64_t, intptr_t

from opruntime.backends.cpu.loops._values cimport OUTER, Place, Value

from opruntime.backends.cpu.library import LIBRARY, kernel
from opruntime.backends.cpu.loops.routines import BOOL, FLOAT_LINKS, identity

cdef enum:  # the kinds of `Instruction` in emit_chain.cpp
    APPLY, LITERAL, LOAD, LOAD_BOOLEANS, TILE_SCALAR, LINE_SCALAR, LINE_BOOLEAN
    STORE, STORE_OUTPUT, STORE_BOOLEANS, FOLD

cdef enum:
    INSTRUCTION_WORDS = 5
    MOST_NESTED_FUNCTIONS = 2
    MOST_FUNCTIONS = 32

cdef double FUNCTION_CYCLES = FLOAT_LINKS["exp"]  # and all that cost more


cdef struct Emitted:
    const char* code
    int64_t size, entry, spill_bytes


ctypedef void (*Emitter)(const void* instructions, int count, int itemsize, int is_scalar, void* emitted) noexcept


cdef bint beats_links(list chain) except -1:
    """It does unless the chain is mostly functions such as `tanh`, beside which a step between links costs nothing.

    Links then win if the functions wait for each other, by taking twice as many vectors at a time; or if there are
    many, by sharing one copy of each in the instruction cache.
    """
    cdef Value value
    cdef list cycles = [FLOAT_LINKS.get(value.op, 0.5) for value in chain]
    cdef list functions = [cost for cost in cycles if cost >= FUNCTION_CYCLES]
    cdef dict depths = {}
    if 3 * sum(functions) < 2 * sum(cycles):
        return True
    for value, cost in zip(chain, cycles):
        depths[value] = max([depths.get(argument, 0) for argument in value.arguments]) + (cost >= FUNCTION_CYCLES)
    return max(depths.values()) <= MOST_NESTED_FUNCTIONS and len(functions) <= MOST_FUNCTIONS


@cache
def _operation(str name):
    number = LIBRARY.loop_find_operation(name.encode())
    if number < 0:
        raise NotImplementedError(f"{name} has a link, but the emitter does not know it")
    return number


cdef _bits(bytes contents):
    return int.from_bytes(contents, "little", signed=True)


cdef _add(list words, int kind, detail, list arguments):
    words += (kind, detail)
    words += arguments
    words += (0,) * (INSTRUCTION_WORDS - 2 - len(arguments))
    return len(words) // INSTRUCTION_WORDS - 1


cdef _fetch(list words, Value value, int span, dict views, dict operands):
    cdef Place place = value.place
    cdef bint is_boolean = value.dtype == BOOL, varies = value.varies_within(span)
    if place.constant:
        return _add(words, LITERAL, -any(place.constant) if is_boolean else _bits(place.constant), [])
    operands[views[place]] = place.itemsize * varies
    if is_boolean:
        return _add(words, LOAD_BOOLEANS if varies else LINE_BOOLEAN, views[place], [])
    return _add(words, LOAD if varies else LINE_SCALAR if value.span & OUTER else TILE_SCALAR, views[place], [])


cdef tuple emit(list chain, Py_ssize_t itemsize, dict views, list folds):
    """The code, its entry, the bytes that it spills, and the item size in each view, or 0 where that holds a scalar.

    A value that one of `folds` reduces is not stored: its place gets the total of each lane.
    """
    cdef int span = (<Value>chain[0]).span
    cdef list words = []
    cdef dict positions = {}, operands = {}
    cdef Value value
    cdef Emitted emitted
    for value in chain:
        for argument in value.arguments:
            if argument not in positions:
                positions[argument] = _fetch(words, argument, span, views, operands)
        position = positions[value] = _add(words, APPLY, _operation(value.op), [positions[x] for x in value.arguments])
        if value.place is None:
            continue
        view = views[value.place]
        operands[view] = value.place.itemsize
        if own_folds := [user for user in value.users if user in folds]:
            ufunc = "add" if own_folds[0].detail == "compensated" else own_folds[0].detail
            start = _add(words, LITERAL, _bits(identity(ufunc, value.dtype)), [])
            _add(words, FOLD, view, [position, start, _operation(ufunc)])
        else:
            kind = STORE_BOOLEANS if value.dtype == BOOL else STORE if value.place.operand is None else STORE_OUTPUT
            _add(words, kind, view, [position])

    cdef bytes packed = array("q", words).tobytes()
    cdef Emitter emitter = <Emitter><intptr_t>kernel("loop_emit")
    emitter(<char*>packed, len(words) // INSTRUCTION_WORDS, itemsize, not span, &emitted)
    return emitted.code[: emitted.size], emitted.entry, emitted.spill_bytes, operands
