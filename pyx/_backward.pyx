"""The hot part of `autodiff.tape`: noting a primitive, and walking the entries backwards."""

cimport cython
cimport numpy as cnp

from opruntime._apply cimport applied, thread_state
from opruntime._recipes cimport Recipe
from opruntime._values cimport Node, Value, new_node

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

cdef enum:
    MAX_RECIPES = 4096

cdef object state = thread_state()
cdef dict _recipes = {}


cpdef Value kept(Value value):
    """The value as it is now, for use after the memory that it may have borrowed has changed."""
    return state.context.detached(value) if value.borrowed else value


cpdef Value outline(Value value):
    """The value's identity, shape and dtype, without its memory."""
    return value if value.array is None or is_scalar(value.array) else value.holding(None)


@cython.auto_pickle(False)
cdef class Entries:
    """`entries` pairs each node with the positions of its operands that need a gradient.

    `tracked` holds serials, so that the tape keeps alive only the values that gradient rules read.
    """

    cdef readonly set tracked
    cdef readonly list entries

    def __init__(self):
        self.tracked = set()
        self.entries = []

    def record(self, primitive, tuple operands, tuple attributes, tuple outputs):
        cdef Py_ssize_t position
        cdef Value output
        cdef list positions = [p for p in range(len(operands)) if (<Value>operands[p]).serial in self.tracked]
        if not positions or primitive is STOP_GRADIENT:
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
    cdef Node node = new_node(primitive, tuple(saved[: len(operands)]), attributes, state.line or user_line())
    node.outputs = tuple(saved[len(operands) :])
    return node


cdef int _accumulate(dict sums, Value value, term, context, tuple tapes) except -1:
    """A sum is a value as long as all its terms are."""
    so_far = sums.get(value.serial)
    if type(term) is Value and type(so_far) is not Cotangent:
        if so_far is not None and (<Value>so_far).shape == (<Value>term).shape:
            term = applied(context, tapes, add, (so_far, term), ())[0]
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


cdef list _terms(Node node, list cotangents, tuple positions, context, tuple tapes):
    cdef Value value
    if len(cotangents) > 1 or not node.primitive.foldable:  # those that are not may run the user's code
        return gradient_terms(node, cotangents, positions)
    cdef list registers = [cotangents[0], *node.operands, *node.outputs]
    cdef list parts = [node.primitive, node.attributes, positions]
    for value in registers:
        parts.append(value if is_scalar(value.array) else value.shape)
        parts.append(value.dtype)
    key = tuple(parts)
    found = _recipes.get(key)
    if found is None:
        if len(_recipes) >= MAX_RECIPES:
            _recipes.clear()
        found = _recipes[key] = gradient_recipe(node, cotangents[0], positions) or False
    if found is False:
        return gradient_terms(node, cotangents, positions)
    (<Recipe?>found[0]).run(registers, context, tapes)
    return [None if place is None else registers[place] for place in found[1]]


def run_backward(list entries, seeds, watched):
    """The cotangent of each watched value, given (output, its cotangent) pairs. It empties `entries`."""
    cdef dict sums = {}
    cdef Node node
    cdef Value value
    cdef tuple positions, tapes = state.tapes
    cdef list cotangents, terms
    cdef Py_ssize_t index
    cdef bint reached
    context = state.context
    for value, seed in seeds:
        _accumulate(sums, value, seed, context, tapes)
    outer_line = state.line
    try:
        while entries:
            node, positions = entries.pop()
            reached = False
            for value in node.outputs:
                reached = reached or value.serial in sums
            if not reached:
                continue
            state.line = node.line
            cotangents = [_total(sums.pop(value.serial, None)) for value in node.outputs]
            terms = _terms(node, cotangents, positions, context, tapes)
            for index in range(len(positions)):
                if terms[index] is not None:
                    _accumulate(sums, node.operands[positions[index]], terms[index], context, tapes)
    finally:
        state.line = outer_line
    for value in watched:
        sums[value.serial] = _total(sums.get(value.serial) or Cotangent(value.shape, value.dtype))
    return [sums[value.serial] for value in watched]
