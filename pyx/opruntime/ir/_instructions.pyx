# cython: auto_pickle=False
"""The steps of a fused loop."""

from enum import IntEnum

cimport cython

Level = IntEnum("Level", {"SCALAR": SCALAR, "ROW": ROW, "ELEMENT": ELEMENT}, module=__name__)
Level.__doc__ = "How often a value changes in a loop. An argument of a lower level is broadcast."
cdef tuple LEVELS = tuple(Level)


@cython.final
@cython.no_gc
cdef class Instruction:
    """One step of a loop. `arguments` are the positions of earlier instructions.

    | op            | arguments     | detail       | yields |
    |---------------|---------------|--------------|--------|
    | load          |               | Ref          | the element |
    | literal       |               | NumPy scalar | that scalar |
    | size          |               | Size         | that size, as int64 |
    | iota          |               | Layout       | `offset + sum(index * strides)`, as int64 |
    | cast          | x             |              | `x.astype(dtype)` |
    | where         | mask, a, b    |              | as NumPy |
    | erf           | x             |              | the error function, float32 or float64 |
    | random_bits   | key, counter  |              | Philox2x32-10 of the uint64 counter; see the primitive |
    | a ufunc name  | as the ufunc  |              | as NumPy; the arguments have the dtypes of one of its loops |
    | check_index   | index, size   | fault code   | `index`, plus `size` if negative; if out of range, 0 and a fault |
    | gather        | offset        | Ref          | the element that lies `offset` elements further on |
    | reduce        | x             | ufunc name   | add, multiply, maximum or minimum over the row, in x's dtype |
    | store         | x             | Ref          | nothing; at level ROW it writes once a row |
    | column_sum    | x             | Ref          | nothing; writes the sum over all rows, for each place in a row |

    A Ref or Layout here has the loop's shape. The reduction of an empty row is the identity (the
    lowest or highest value for maximum and minimum). bfloat16 meets only load, literal, cast, where and store.
    """

    def __init__(self, str op not None, dtype, tuple arguments not None, detail, level):
        self.op, self.dtype, self.arguments, self.detail, self.frequency = op, dtype, arguments, detail, level

    @property
    def level(self):
        return LEVELS[self.frequency]

    def _replace(self, **changes):
        return Instruction(**(dict(zip(("op", "dtype", "arguments", "detail", "level"), self)) | changes))

    def __iter__(self):
        return iter((self.op, self.dtype, self.arguments, self.detail, LEVELS[self.frequency]))

    def __eq__(self, other):
        return type(other) is Instruction and tuple(self) == tuple(other)

    def __hash__(self):
        return hash(tuple(self))

    def __repr__(self):
        return f"Instruction{tuple(self)}"


cdef Instruction new_instruction(str op, dtype, tuple arguments, detail, int level):
    cdef Instruction step = Instruction.__new__(Instruction)
    step.op, step.dtype, step.arguments, step.detail, step.frequency = op, dtype, arguments, detail, level
    return step
