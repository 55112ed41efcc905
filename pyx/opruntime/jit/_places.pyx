# cython: auto_pickle=False
"""The hot part of `jit.places`: places, their registers, and the guards on them."""

cimport cython

from opruntime.jit._steps import ABSENT
from opruntime.primitives.dispatch import state

cdef enum:
    LONGEST_NAME = 120


@cython.final
cdef class Place:
    """What the interpreter holds for an object from outside the block. It is guarded only as far as it is looked at.

    `value` is what the traced call found in `register`. `key` is the same for this route in every trace.
    """

    def __init__(self, register, value, str name not None, key, bint is_argument=False):
        _fill(self, register, value, name, key, is_argument)

    def _as_tree(self):
        return state.context.opened(self)


cdef Place _fill(Place place, register, value, str name, key, bint is_argument):
    place.register, place.value, place.key, place.is_argument, place.shown = register, value, key, is_argument, ABSENT
    place.name = name if len(name) <= LONGEST_NAME else f"...{name[-LONGEST_NAME:]}"
    return place


cdef class Registers:
    def __init__(self):
        self.checks, self.shown, self.blank, self.constants, self.expected = [], [], [], {}, []

    cpdef register(self, constant=None):
        self.blank.append(constant)
        return len(self.blank) - 1

    cpdef Place constant(self, value, str name=""):
        key = id(value)
        cdef Place place = self.constants.get(key)
        if place is None:
            place = self.constants[key] = _fill(Place.__new__(Place), self.register(value), value, name, key, False)
            place.is_typed = True
        return place

    cpdef Place child(self, Place parent, route, str name, value, bint is_item=False):
        """A place in a new register, which a step has yet to fill."""
        key = hash((parent.key, route, route == -1))  # -1 and -2 hash alike
        cdef Place place = Place.__new__(Place)
        place.parent = parent
        return _fill(place, self.register(), value, name, key, is_item and parent.is_argument)

    cpdef read(self, kind, Place parent, key, str name, value, bint is_item=False):
        """The place of `value`, which a step of this kind finds at `key`. Or ABSENT, if that is what it finds."""
        cdef Place place = self.child(parent, key, name, value, is_item)
        self.guard(kind(parent.register, key, place.register, value is not ABSENT), place, "there")
        return ABSENT if value is ABSENT else place

    cpdef guard(self, step, Place place, str expected="", line=None):
        self.checks.append(step)
        self.expected.append((step, place, expected, line))

    def notes_by(self, note, describe):
        cdef dict notes = {}
        cdef Place place
        for step, place, expected, line in self.expected:
            if place is None:
                fields = None, "", expected, line
            elif expected == "there":
                fields = None, "", f"{place.name} {'has appeared' if place.value is ABSENT else 'is gone'}", None
            else:
                fields = place.register, place.name, expected or describe(place.value), line
            notes[step] = tuple.__new__(note, fields)
        return notes

    def forget_values(self):
        """A place and what it shows refer to each other, which would keep the call's objects until a collection."""
        cdef Place place
        for place in self.shown:
            place.value = place.shown = None
        Registers.__init__(self)
