# cython: auto_pickle=False
"""The hot part of `autodiff.tape`: noting a primitive, and walking the entries backwards."""

cimport numpy as cnp

from opruntime.primitives._dispatch cimport ThreadState, applied, current
from opruntime.tracing._recipes cimport CALLS_BEFORE_REHEARSAL, Recipe, recipes
from opruntime.ir._values cimport Node, Value, new_node
from opruntime.tracing._cache_key cimport CacheKey, push_static

from opruntime.autodiff.cotangents import Cotangent
from opruntime.autodiff.rules import gradient_recipe, gradient_terms
from opruntime.errors import user_line
from opruntime.primitives.elementwise import add
from opruntime.primitives.views import STOP_GRADIENT

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    bint is_scalar "PyArray_IsScalar_Generic" (object)

cdef extern from *:
    """
    #define PyArray_IsScalar_Generic(item) PyArray_IsScalar(item, Generic)
    """


cpdef Value kept(Value value):
    """The value as it is now, for use after the memory that it may have borrowed has changed."""
    return current().context.detached(value) if value.borrowed else value


cpdef Value outline(Value value):
    """The value's identity, shape and dtype, without its memory."""
    return value if value.array is None or is_scalar(value.array) else value.holding(None)


cdef class Entries:
    """`entries` pairs each node with the positions of its operands that need a gradient.

    `tracked` holds serials, so that the tape keeps alive only the values that gradient rules read.
    """

    cdef readonly set tracked
    cdef readonly list entries
    cdef public object journal  # if there is one, it is told of every primitive
    cdef readonly set bypassed  # the serials of untracked values that were used before the first entry

    def __init__(self):
        self.tracked = set()
        self.entries = []
        self.bypassed = set()

    def record(self, primitive, tuple operands, tuple attributes, tuple outputs):
        if self.journal is not None:
            self.journal.record(primitive, operands, attributes, outputs)
        self.enter(primitive, operands, attributes, outputs)

    cpdef enter(self, primitive, tuple operands, tuple attributes, tuple outputs):
        cdef Value output
        cdef list positions = [p for p in range(len(operands)) if (<Value>operands[p]).serial in self.tracked]
        if primitive is STOP_GRADIENT:
            return
        if not positions:
            if not self.entries:
                self.bypassed.update([(<Value>operand).serial for operand in operands])
            return
        cdef Py_ssize_t before = len(self.tracked)
        for output in outputs:
            if not _is_integral(output.dtype):
                self.tracked.add(output.serial)
        if len(self.tracked) == before:  # no gradient, or merged with an entry that is here already
            return
        node = (<Value>outputs[0]).node
        if node is None or (<Node>node).primitive is not primitive:
            node = _saved_node(primitive, operands, attributes, outputs, positions)
        self.entries.append((node, tuple(positions)))


cdef inline bint _is_integral(cnp.dtype dtype) noexcept:
    return dtype.kind == b"b" or dtype.kind == b"i" or dtype.kind == b"u"


cdef Node _saved_node(primitive, tuple operands, tuple attributes, tuple outputs, list positions):
    cdef tuple values = operands + outputs
    cdef list saved = [None] * len(values)
    cdef Py_ssize_t index
    for position in positions:
        saves = primitive.saves(position, *attributes)
        for index in range(len(values)) if saves is None else saves:
            if saved[index] is None:
                saved[index] = kept(values[index])
    for index in range(len(values)):
        if saved[index] is None:
            saved[index] = outline(values[index])
    cdef Node node = new_node(primitive, tuple(saved[: len(operands)]), attributes, current().line or user_line())
    node.outputs = tuple(saved[len(operands) :])
    return node


cdef int _accumulate(dict sums, Value value, term, ThreadState thread) except -1:
    """A sum is a value as long as all its terms are, in single or double precision."""
    so_far = sums.get(value.serial)
    if type(term) is Value and (so_far is None or (type(so_far) is Value and value.dtype.itemsize > 2)):
        if so_far is not None and (<Value>so_far).shape == (<Value>term).shape:
            term = applied(thread, add, (so_far, term), ())[0]
        elif so_far is not None:
            term = add(so_far, term)
        sums[value.serial] = term
        return 0
    if type(so_far) is not Cotangent:
        so_far = sums[value.serial] = Cotangent(value.shape, value.dtype, so_far)
    so_far.add(term)
    return 0


cdef inline _total(so_far):
    return so_far.total() if type(so_far) is Cotangent else so_far


cdef _taken(dict sums, Value value):
    """A sum in half precision stays, to be rounded only once."""
    return _total(sums.pop(value.serial, None)) if value.dtype.itemsize > 2 else None


cdef int _describe(CacheKey* key, Node node, tuple positions, list values, list named) except -1:
    """All that a gradient rule can see. It may pick a cheaper formula for a literal."""
    cdef Value value
    key.count = 0
    push_static(key, (node.primitive, node.attributes, positions), named)
    for value in values:
        push_static(key, value if is_scalar(value.array) else value.shape, named)
        push_static(key, value.dtype, named)


cdef list _terms(Node node, list cotangents, tuple positions, ThreadState thread):
    cdef CacheKey key
    cdef list named, registers = [cotangents[0], *node.operands, *node.outputs]
    if len(cotangents) > 1 or not node.primitive.foldable:  # the rule of such a primitive may be the user's
        return gradient_terms(node, cotangents, positions)
    _describe(&key, node, positions, registers, None)
    found = recipes.get(&key) if recipes.accepts(&key) else False
    if found is None or type(found) is int:  # the number of calls so far
        named, found = [], (found or 0) + 1
        _describe(&key, node, positions, registers, named)
        if found > CALLS_BEFORE_REHEARSAL:
            found = gradient_recipe(node, cotangents[0], positions) or False
        recipes.put(&key, named, found)
    if type(found) is not tuple:
        return gradient_terms(node, cotangents, positions)
    (<Recipe?>found[0]).run(registers, thread)
    return [None if place is None else registers[place] for place in found[1]]


def run_backward(list entries, seeds, watched, bint zeros):
    """The cotangent of each watched value, given (output, its cotangent) pairs. It empties `entries`."""
    cdef dict sums = {}
    cdef Node node
    cdef Value value
    cdef tuple positions
    cdef list cotangents, terms
    cdef Py_ssize_t index
    cdef bint reached
    cdef ThreadState thread = current()
    for value, seed in seeds:
        _accumulate(sums, value, seed, thread)
    outer = thread.line, thread.autocast
    thread.autocast = None  # a rule follows the precision of its forward op
    try:
        while entries:
            node, positions = entries.pop()
            reached = False
            for value in node.outputs:
                reached = reached or value.serial in sums
            if not reached:
                continue
            thread.line = node.line
            cotangents = [_total(sums.pop(value.serial, None)) for value in node.outputs]
            if node.primitive.accumulates:
                cotangents += [_taken(sums, node.operands[position]) for position in positions]
            terms = _terms(node, cotangents, positions, thread)
            for index in range(len(positions)):
                if terms[index] is not None:
                    _accumulate(sums, node.operands[positions[index]], terms[index], thread)
    finally:
        thread.line, thread.autocast = outer
    for value in watched:
        missing = Cotangent(value.shape, value.dtype) if zeros and value.serial not in sums else None
        sums[value.serial] = _total(sums.get(value.serial, missing))
    return [sums[value.serial] for value in watched]
