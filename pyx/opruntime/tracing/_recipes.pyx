# cython: auto_pickle=False, boundscheck=False
"""Replays the primitives that a rule applied before, without running the rule. See `tracing.recipes`."""

from types import EllipsisType

import numpy as np

cimport cython
cimport numpy as cnp
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from libc.stdint cimport intptr_t

from opruntime.primitives._dispatch cimport applied, current, literal, note_on
from opruntime.tracing._eager cimport HostDispatch
from opruntime.tracing._tensor cimport (
    Handle, Storage, dense_layout, new_handle, new_storage, new_view, owned, storage_in, value_in
)
from opruntime.ir._values cimport Value
from opruntime.tracing._cache_key cimport MAX_WORDS, KeyTable, CacheKey, push, push_static

cnp.import_array()

recipes = KeyTable()
RECIPES = recipes  # those of every rule, gradient rules too
cdef frozenset STATIC_TYPES = frozenset([int, float, bool, str, type(None), EllipsisType, type, np.ufunc, type(np.sum)])
cdef frozenset NUMPY_REALS = frozenset([np.float32, np.float64])


@cython.final
cdef class Recipe:
    """Registers hold the given values, then `constants`, then the outputs of each step in turn.

    A step is a primitive, the registers of its operands, and its attributes.
    """

    def __init__(self, list constants, list steps):
        self.constants, self.steps = constants, steps

    cdef int run(self, list registers, ThreadState thread) except -1:
        cdef tuple step, places, attributes, operands, outputs
        cdef Py_ssize_t index
        for constant in self.constants:
            registers.append(constant)
        for step in self.steps:
            primitive, places, attributes = step
            operands = PyTuple_New(len(places))
            for index in range(len(places)):
                operand = registers[<Py_ssize_t>places[index]]
                Py_INCREF(operand)
                PyTuple_SET_ITEM(operands, index, operand)
            if isinstance(thread.context, HostDispatch):
                outputs = (<HostDispatch>thread.context).execute(primitive, operands, attributes)
                note_on(thread.tapes, primitive, operands, attributes, outputs)
            else:
                outputs = applied(thread, primitive, operands, attributes)
            for output in outputs:
                registers.append(output)


@cython.final
cdef class CallRecipe:
    """A call on tensors.

    `loads` has, for each given register, the slot that it is read from and, for a Python float, its dtype.
    `written` is None, or the slot that is written, the path within it, and the register that goes there.
    The result is like `result`: new memory that holds `source` if that is not -1, else a view of `slot`.
    """

    cdef Recipe recipe
    cdef tuple loads, written, path
    cdef Py_ssize_t source, slot
    cdef object storage_layout, layout, dtype, write
    cdef bint is_scalar, writeable, is_argument

    def __init__(
        self, Recipe recipe, tuple loads, tuple written, write, Handle result, source, slot, bint is_argument
    ):
        self.recipe, self.loads, self.written, self.write = recipe, loads, written, write
        self.source, self.slot, self.is_argument = source, slot, is_argument
        if result is not None:
            self.storage_layout, self.layout, self.path = result._storage.layout, result._layout, result._path
            self.dtype, self.is_scalar, self.writeable = result._dtype, result._is_scalar, result._writeable

    cdef run(self, list slots, ThreadState thread):
        cdef tuple load
        cdef list registers = []
        cdef Handle result, base
        cdef Value value
        for load in self.loads:
            item = slots[<Py_ssize_t>load[0]]
            registers.append(value_in(<Handle>item, thread) if load[1] is None else literal(item, load[1]))
        self.recipe.run(registers, thread)
        if self.written is not None:
            self.store(slots[self.written[0]], self.written[1], registers[self.written[2]], thread)
        if self.source >= 0:
            value = owned(registers[self.source], thread.context)
            storage = new_storage(value, self.storage_layout, thread.context)
            result = new_handle(storage, self.path, self.layout, self.dtype, self.writeable)
        elif self.slot < 0 or self.is_argument:
            return None if self.slot < 0 else slots[self.slot]
        else:
            base = slots[self.slot]
            result = new_view(base._storage, base._path + self.path, self.layout, self.dtype, self.writeable)
        result._is_scalar = self.is_scalar
        return result

    cdef int store(self, Handle target, tuple path, Value value, ThreadState thread) except -1:
        if path:
            target = new_handle(target._storage, target._path + path, dense_layout(value.shape), target._dtype, True)
        context = thread.context
        if not (isinstance(context, HostDispatch) and (<HostDispatch>context).overwrite(thread, target, value)):
            self.write(target, value)


@cython.final
cdef class CachedRule:
    """An early call of each kind makes a recipe with `rehearse`, and later calls replay it.

    An `arithmetic` rule does not look at the values of scalars, so one recipe serves them all.
    """

    cdef object rule, rehearse
    cdef bint arithmetic

    def __init__(self, rule, rehearse, bint arithmetic):
        self.rule, self.rehearse, self.arithmetic = rule, rehearse, arithmetic

    cdef call(self, tuple arguments):
        cdef ThreadState thread = current()
        cdef CacheKey key
        cdef list named, slots = []
        if not self.describe_call(arguments, &key, None, slots, thread):
            return self.rule(*arguments)
        recipe = recipes.get(&key)
        if recipe is None or type(recipe) is int:  # the number of calls so far
            named, slots, recipe = [self], [], (recipe or 0) + 1
            self.describe_call(arguments, &key, named, slots, thread)
            if recipe > CALLS_BEFORE_REHEARSAL:
                recipe = self.rehearse(self.rule, arguments, slots, self.arithmetic) or False
            recipes.put(&key, named, recipe)
        return (<CallRecipe>recipe).run(slots, thread) if type(recipe) is CallRecipe else self.rule(*arguments)

    cdef bint describe_call(self, tuple arguments, CacheKey* key, list named, list slots, ThreadState thread) except -1:
        key.count = 0
        push(key, <intptr_t><void*>self)
        push(key, thread.follows_cupy << 1 | (len(thread.tapes) > 0))
        push_static(key, thread.autocast, named)
        for argument in arguments:
            if not self.describe(argument, key, named, slots, thread.context):
                return False
        return recipes.accepts(key)

    cdef bint describe(self, item, CacheKey* key, list named, list slots, context) except -1:
        """Add what the rule may see of `item` to `key`, and its arrays to `slots`. False if that cannot be done."""
        cdef type kind = type(item)
        if isinstance(item, Handle):
            return self.describe_tensor(<Handle>item, key, named, slots, context)
        if self.arithmetic and kind is float:
            push(key, <intptr_t><void*>kind)
            slots.append(item)
        elif kind is tuple or kind is list or kind is dict or kind is slice:
            children = (item.start, item.stop, item.step) if kind is slice else item.items() if kind is dict else item
            push(key, <intptr_t><void*>kind)
            push(key, len(children))
            for child in children:
                if key.count > MAX_WORDS or not self.describe(child, key, named, slots, context):
                    return False
        elif kind in STATIC_TYPES or cnp.PyArray_DescrCheck(item):
            push_static(key, item, named)
        elif self.arithmetic and kind in NUMPY_REALS:
            return self.describe_tensor(_scalar_tensor(item, context), key, named, slots, context)
        elif cnp.PyArray_CheckExact(item) and isinstance(context, HostDispatch) and _is_ordinary(item):
            item = (<HostDispatch>context).tensor_for(item, True, True)
            return self.describe_tensor(item, key, named, slots, context)
        else:
            return False
        return True

    cdef bint describe_tensor(self, Handle tensor, CacheKey* key, list named, list slots, context) except -1:
        cdef Storage storage = storage_in(tensor, context)
        if type(storage) is not Storage:
            return False
        # A rule may read a constant's contents, to find a cheaper formula or a static index.
        if (<Value>storage.value).constant and not self.arithmetic:
            if not (isinstance(context, HostDispatch) and tensor._layout[0]):
                return False
        push(key, <intptr_t><void*>Handle)
        push(key, (<cnp.dtype>tensor._dtype).type_num << 2 | tensor._is_scalar << 1 | tensor._writeable)
        push_static(key, tensor._layout, named)
        slots.append(tensor)
        return True


cdef inline bint _is_ordinary(cnp.ndarray array) noexcept:
    cdef int kind = cnp.PyArray_TYPE(array)
    is_real = cnp.PyTypeNum_ISNUMBER(kind) and not cnp.PyTypeNum_ISCOMPLEX(kind) and kind != cnp.NPY_LONGDOUBLE
    return is_real and cnp.PyArray_ISBEHAVED_RO(array)


cdef Handle _scalar_tensor(number, context):
    cdef Value value = literal(number, number.dtype)
    cdef Storage storage = new_storage(value, dense_layout(()), context)
    cdef Handle tensor = new_handle(storage, (), storage.layout, value.dtype, False)
    tensor._is_scalar = True
    return tensor


def shortcut(rule, rehearse, bint arithmetic):
    """A function, and so a method too, that stands in for `rule`."""
    cdef CachedRule cached = CachedRule(rule, rehearse, arithmetic)

    def call(*arguments):
        return cached.call(arguments)

    return call
