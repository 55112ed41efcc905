"""Replays the primitives that a rule applied before, without running the rule. See `tracing.recipes`."""

from types import EllipsisType, MethodType

import numpy as np

cimport cython
cimport numpy as cnp
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM

from opruntime._apply cimport applied, literal, thread_state
from opruntime._handles cimport Handle, Storage, new_handle, new_storage, storage_in, value_in
from opruntime._values cimport Value

cnp.import_array()

cdef enum:
    MAX_RECIPES = 2048  # of one rule
    MAX_KEY_PARTS = 96

cdef object state = thread_state()
cdef frozenset STATIC_TYPES = frozenset([bool, str, type(None), EllipsisType, type, np.ufunc, type(np.sum)])


cdef class Recipe:
    """Registers hold the given values, then `constants`, then the outputs of each step in turn.

    A step is a primitive, the registers of its operands, and its attributes.
    """

    def __init__(self, list constants, list steps):
        self.constants = constants
        self.steps = steps

    cdef list run(self, list registers, context, tuple tapes):
        cdef tuple step, places, operands
        cdef Py_ssize_t index
        registers.extend(self.constants)
        for step in self.steps:
            places = step[1]
            operands = PyTuple_New(len(places))
            for index in range(len(places)):
                operand = registers[places[index]]
                Py_INCREF(operand)
                PyTuple_SET_ITEM(operands, index, operand)
            registers.extend(applied(context, tapes, step[0], operands, step[2]))
        return registers


@cython.final
cdef class CallRecipe:
    """A call on tensors.

    `loads` has, for each given register, the slot that it is read from and, for a Python float, its dtype.
    `written` is None, or the slot that is overwritten and the register that it gets.
    The result is new memory holding `register` if that is not -1, else a view of `slot` if that is not -1.
    """

    cdef Recipe recipe
    cdef tuple loads, written, path
    cdef Py_ssize_t register_, slot
    cdef object storage_layout, layout, dtype
    cdef bint is_scalar, writeable, is_argument

    def __init__(self, Recipe recipe, tuple loads, tuple written, Py_ssize_t register_, Py_ssize_t slot, Handle result,
                 bint is_argument):
        self.recipe, self.loads, self.written = recipe, loads, written
        self.register_, self.slot, self.is_argument = register_, slot, is_argument
        if result is not None:
            self.storage_layout, self.layout, self.path = result._storage.layout, result._layout, result._path
            self.dtype, self.is_scalar, self.writeable = result._dtype, result._is_scalar, result._writeable

    cdef run(self, list slots, context, tuple tapes, write):
        cdef tuple load
        cdef list registers = []
        cdef Handle result, base
        cdef Value value
        for load in self.loads:
            item = slots[load[0]]
            registers.append(value_in(<Handle>item, context) if load[1] is None else literal(item, load[1]))
        self.recipe.run(registers, context, tapes)
        if self.written is not None:
            write(slots[self.written[0]], registers[self.written[1]])
        if self.register_ >= 0:
            value = registers[self.register_]
            storage = new_storage(context.detached(value) if value.borrowed else value, self.storage_layout, context)
            result = new_handle(storage, self.path, self.layout, self.dtype, self.writeable)
        elif self.slot < 0 or self.is_argument:
            return None if self.slot < 0 else slots[self.slot]
        else:
            base = slots[self.slot]
            result = new_handle(base._storage, base._path + self.path, self.layout, self.dtype, self.writeable)
        result._is_scalar = self.is_scalar
        return result


cdef class Shortcut:
    """Stands in for `rule`. The first call of each kind makes a recipe with `rehearse`, and later ones replay it.

    With `arithmetic`, the rule does not look at the values of scalars, so a recipe serves them all.
    """

    cdef readonly object rule
    cdef object rehearse, write, eager
    cdef bint arithmetic
    cdef dict recipes
    cdef dict __dict__

    def __init__(self, rule, rehearse, write, eager, bint arithmetic):
        self.rule, self.rehearse, self.write, self.eager = rule, rehearse, write, eager
        self.arithmetic = arithmetic
        self.recipes = {}

    def __get__(self, instance, owner):
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *arguments):
        context = state.context
        cdef tuple tapes = state.tapes
        cdef list parts = [state.autocast, len(tapes) > 0]
        cdef list slots = []
        for argument in arguments:
            if not self.describe(argument, parts, slots, context):
                return self.rule(*arguments)
        key = tuple(parts)
        recipe = self.recipes.get(key)
        if recipe is None:
            if len(self.recipes) >= MAX_RECIPES:
                self.recipes.clear()
            recipe = self.recipes[key] = self.rehearse(self.rule, arguments, slots, self.arithmetic) or False
        if recipe is False:
            return self.rule(*arguments)
        return (<CallRecipe>recipe).run(slots, context, tapes, self.write)

    cdef bint describe(self, item, list parts, list slots, context) except -1:
        """Add what the rule may see of `item` to `parts`, and its arrays to `slots`. False if that cannot be done."""
        cdef type kind = type(item)
        if cnp.PyArray_CheckExact(item) and context is self.eager and cnp.PyArray_ISNUMBER(item):
            if not (cnp.PyArray_ISNOTSWAPPED(item) and (self.arithmetic or cnp.PyArray_NDIM(item))):
                return False
            return self.describe_tensor(context.capture(item), parts, slots, context)
        if type(kind) is type and issubclass(kind, Handle):
            return self.describe_tensor(<Handle>item, parts, slots, context)
        if kind is float and self.arithmetic:
            parts.append(Value)
            slots.append(item)
        elif kind is int or kind in STATIC_TYPES or cnp.PyArray_DescrCheck(item):
            parts.append(kind)
            parts.append(item)
        elif kind is float:
            parts.append(kind)
            parts.append(repr(item))
        elif kind is tuple or kind is list or kind is dict or kind is slice:
            children = (item.start, item.stop, item.step) if kind is slice else item.items() if kind is dict else item
            parts.append(kind)
            parts.append(len(children))
            for child in children:
                if len(parts) > MAX_KEY_PARTS or not self.describe(child, parts, slots, context):
                    return False
        else:
            return False
        return True

    cdef bint describe_tensor(self, Handle tensor, list parts, list slots, context) except -1:
        cdef Storage storage = storage_in(tensor, context)
        if type(storage) is not Storage:
            return False
        cdef Value value = storage.value
        # A rule may read a constant's contents, to find a cheaper formula or a static index.
        if value.constant and not self.arithmetic and (context is not self.eager or not tensor._layout[0]):
            return False
        parts.append(tensor._layout)
        parts.append(tensor._dtype)
        parts.append(tensor._is_scalar + 2 * tensor._writeable)
        slots.append(tensor)
        return True
