# cython: auto_pickle=False
"""Writes a scheduled loop as the structs of pyx/kernels/loop.h and loop_driver.cpp, all of whose fields are int64."""

from array import array

cimport cython

from opruntime.backends.cpu.loops._chains cimport links_of
from opruntime.backends.cpu.loops._emitting cimport beats_links, emit
from opruntime.backends.cpu.loops._nest cimport Nest
from opruntime.backends.cpu.loops._values cimport INNER, OUTER, Place, Value, span_where
from opruntime.ir._instructions cimport ELEMENT

from opruntime.backends.cpu.library import VECTOR_BYTES, kernel
from opruntime.backends.cpu.loops._nest import ANY_LENGTHS
from opruntime.backends.cpu.loops.routines import Kind, chain_function, link_handlers, routine
from opruntime.backends.cpu.loops.tiling import expands_broadcasts, holds_whole_rows, nanoseconds_per_element

_VIEW_BYTES = 24
_SPILL_BYTES = 8 * VECTOR_BYTES
_RUN_BYTES = 64 * VECTOR_BYTES
_MOST_TOTALS = 4  # each takes a register from its chain
_STEP_VIEWS = 4
_ABSENT = (Kind.ABSENT, 0)
_TILES = (Kind.TILE, Kind.BOOL_TILE)

_TILE_BYTES = 24 * 1024  # most of a first-level cache
_SMALLEST_TILE, _LARGEST_TILE = 512, 16384
_WHOLE = 1 << 40


@cython.final
cdef class LoopProgram:
    cdef list template
    cdef list addresses  # which word takes which of the kernel's addresses
    cdef list memory  # what the words point to
    cdef readonly bytes code  # of its chains, unless they are links

    def words(self, list addresses not None, code_address):
        cdef list words = self.template.copy()
        words[1] = code_address
        for word, address in self.addresses:
            words[word] = addresses[address]
        return words


@cython.final
cdef class Encoder:
    cdef dict views
    cdef list memory
    cdef bytearray code
    cdef Py_ssize_t spill_bytes
    cdef bint folds_in_chains
    cdef set emitted_values
    cdef set begun_folds  # by the chain that computes what they reduce

    def __cinit__(self, list places, set emitted, bint folds_in_chains):
        self.views = {place: index for index, place in enumerate(places)}
        self.memory, self.code, self.begun_folds = [], bytearray(), set()
        self.emitted_values, self.folds_in_chains = emitted, folds_in_chains

    cdef keep(self, words):
        """The address of a lasting copy."""
        self.memory.append(array("q", words))
        return self.memory[-1].buffer_info()[0]

    cdef tuple list_of(self, list items):
        return self.keep([word for item in items for word in item]), len(items)

    cdef tuple steps(self, list steps):
        return self.list_of([self.step(values) for values in steps])

    cdef list step(self, list values):
        cdef Value value, first = values[0]
        if first.floats is None:
            shown = first.arguments if first.op == "fold" else [*first.arguments, first]
            function, details = routine(first.op, tuple([value.dtype for value in shown]), first.detail)
            views = [self.views[value.place] for value in shown if value.place]
            details = (1, 0) if first in self.begun_folds else details
        elif first in self.emitted_values:
            function, details, views = kernel("loop_emitted_chain"), self.emitted(values, first.floats.itemsize), []
        else:
            function, details, views = chain_function(first.floats), self.chain(values, first.floats.itemsize), []
        return [function, *_flags(first.span), *views, *[0] * (_STEP_VIEWS - len(views)), *details]

    cdef tuple emitted(self, list values, itemsize):
        folds = _sole_row_folds(values)[:_MOST_TOTALS] if self.folds_in_chains else []
        self.begun_folds.update(folds)
        code, entry, spill_bytes, operands = emit(values, itemsize, self.views, folds)
        entry, run_length = len(self.code) + entry, _RUN_BYTES // itemsize if folds else 0
        self.code += code
        self.spill_bytes = max(self.spill_bytes, spill_bytes)
        return self.keep([entry, run_length, *self.list_of([*operands.items()])]), 0

    cdef tuple chain(self, list values, itemsize):
        cdef Value value
        links, spills = links_of(values)
        self.spill_bytes = max(self.spill_bytes, spills * _SPILL_BYTES)
        words, operands = [], {}
        for name, sources in links:
            first, second = (*sources, _ABSENT, _ABSENT)[:2]
            words += link_handlers(name, itemsize, first[0], second[0])
            for kind, where in (first, second):
                if isinstance(where, Place):
                    words.append(self.views[where] * _VIEW_BYTES)
                    operands[self.views[where]] = where.itemsize if kind in _TILES else 0
                else:
                    words.append(-(where + 1) * _SPILL_BYTES)
        places = [value.place for value in values if value.place and value.place.itemsize == itemsize]
        outputs = [(self.views[place],) for place in places if place.operand]
        return self.keep([self.keep(words), *self.list_of([*operands.items()]), *self.list_of(outputs)]), 0


cdef tuple _flags(int span):
    return span & OUTER != 0, span & INNER != 0


cdef list _sole_row_folds(list chain):
    """The folds along the inner axis that are all that needs a value of the chain in memory."""
    cdef Value value, fold
    members = set(chain)
    folds = []
    for value in chain:
        if value.place is None or value.place.operand or value.dtype != value.floats:
            continue
        fold, *others = [user for user in value.users if user not in members]
        if fold.op == "fold" and not others and fold.span == value.span:
            if (<Value>fold.arguments[-1]).span == value.span & OUTER:
                folds.append(fold)
    return folds


cdef tuple _tile_limits(Nest nest, list stages, list places):
    """How many elements a tile should have, and how far it must at least reach along its outer and its inner axis."""
    cdef Place place
    tile = span_where(nest.shape[-1] != 1, nest.shape[-2] != 1)
    full = [place for place in places if place.span == tile]
    elements = max(_SMALLEST_TILE, _TILE_BYTES // max(sum([place.itemsize for place in full]), 1))
    if sum([step[0].span == tile for _, steps in stages for step in steps]) <= 1:
        elements = _LARGEST_TILE  # no step reads what another has left in the cache
    elements = min(elements, _LARGEST_TILE) // 64 * 64
    if holds_whole_rows(nest):
        return elements, 1 if nest.rows[-2] else _WHOLE, 64 if nest.rows[-1] else _WHOLE
    if any([place.operand and place.operand.strides[-1] not in (0, 1) for place in full]):
        return min(elements, 4096), 32, 64  # so that each cache line fetched is used whole
    folds_lines = nest.rows[-1] != nest.rows[-2] and nest.positions(["reduce" if nest.rows[-1] else "column_sum"])
    return elements, 8 if folds_lines else 1, 64


def encode(piece, list stages not None, bint emits):
    """`emits` changes how chains run, and nothing that could change a result."""
    cdef Nest nest = piece.nest
    cdef Value value, each
    cdef Place place
    cdef LoopProgram result = LoopProgram.__new__(LoopProgram)
    values = [value for _, steps in stages for step in steps for value in step]
    places = [*{each.place: None for value in values for each in (*value.arguments, value) if each.place is not None}]
    operands = [place for place in places if place.operand is not None and not place.operand.partial]
    operands += [place for place in places if place.operand is not None and place.operand.partial]
    chains = [step for _, steps in stages for step in steps if step[0].floats is not None]
    emitted = {value for chain in chains if emits and beats_links(chain) for value in chain}
    viewed = {each.place for value in values if value not in emitted for each in value.arguments}
    constants = [(place, place.constant) for place in places if place.constant and place in viewed]
    slots = {}
    for place in places:
        if not place.operand and not place.constant:
            slots.setdefault(place.span, []).append(place)

    views = [*operands, *dict(constants), *[slot for group in slots.values() for slot in group]]
    cdef Encoder encoder = Encoder(views, emitted, nest.shape[-1] != 1 and not expands_broadcasts(nest))
    setup = encoder.steps(stages[0][1])
    later = [(level == ELEMENT, *encoder.steps(steps)) for level, steps in stages[1:] if steps]
    groups = [
        (*_flags(span), *encoder.list_of(sizes), sum([size for (size,) in sizes]))
        for span, group in slots.items()
        for sizes in [[(slot.itemsize,) for slot in group]]
    ]
    is_shared = piece.parts != 1 and nest.shape[piece.shared_axis] != 1
    program = [
        len(nest.shape),
        sum([1 << axis for axis in nest.axes(rows=True)]),
        *_tile_limits(nest, stages, places),
        piece.shared_axis,
        piece.parts,
        round(1000 * nanoseconds_per_element(nest)) if is_shared else 0,
        len(operands),
        *encoder.list_of([(place.itemsize,) for place in operands if place.operand.partial]),
        bool(nest.positions(["column_sum"])),
        *encoder.list_of([(encoder.keep(contents.ljust(16, b"\0")),) for _, contents in constants]),
        *encoder.list_of(groups),
        len(views),
        encoder.spill_bytes,
        *setup,
        *encoder.list_of(later),
    ]

    words = [encoder.keep(program), 0, piece.partial_count, piece.partial_stride, *nest.shape]
    addresses = [(len(words) - 1, 0)] if nest.shape[-1] in ANY_LENGTHS else []
    for place in operands:
        addresses.append((len(words), place.operand.address))
        words += [0, *[stride * place.itemsize for stride in place.operand.strides]]
    result.template, result.addresses = words, addresses
    result.memory, result.code = encoder.memory, bytes(encoder.code)
    return result
