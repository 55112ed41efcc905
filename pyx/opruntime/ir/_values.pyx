"""The two objects that every primitive makes, whether it is executed or recorded."""

cimport cython

cdef long long serials = 0


cdef long long next_serial() noexcept:
    global serials
    serials += 1
    return serials


@cython.auto_pickle(False)
@cython.freelist(64)
@cython.trashcan(True)  # a long chain of values and nodes is freed without deep recursion
cdef class Value:
    """An array that never changes: a node's output, a graph's input, or a concrete `array`.

    A concrete value is a constant of any graph that uses it, and a literal if `array` is a NumPy scalar.
    `constant` says that it is the same on every run; in eager mode, that it belongs to no device.
    `borrowed` says that `array` is memory that can still change, so whoever keeps the value takes a copy.
    `unwritten` counts, in eager mode, the elements of an `empty` that no `update` has filled yet.
    Gradient tapes know a value by its `serial`.
    """

    def __init__(self, tuple shape, dtype, node=None, bint constant=False):
        self.shape = shape
        self.dtype = dtype
        self.node = node
        self.constant = constant
        self.serial = next_serial()

    @property
    def ndim(self):
        return len(self.shape)

    def holding(self, array):
        """The same value to a gradient tape, with its contents in `array`, or with none."""
        cdef Value twin = new_value(self.shape, self.dtype, array, self.constant)
        twin.serial = self.serial
        return twin

    def __repr__(self):
        return f"{self.dtype}{list(self.shape)}"


@cython.auto_pickle(False)
cdef class Node:
    def __init__(self, primitive, tuple operands, tuple attributes, line, tuple outputs=()):
        self.primitive, self.operands, self.attributes = primitive, operands, attributes
        self.line, self.outputs = line, outputs


cdef Value new_value(tuple shape, object dtype, object array, bint constant):
    cdef Value value = Value.__new__(Value)
    value.shape = shape
    value.dtype = dtype
    value.array = array
    value.constant = constant
    value.serial = next_serial()
    return value


cdef Node new_node(object primitive, tuple operands, tuple attributes, object line):
    cdef Node node = Node.__new__(Node)
    node.primitive, node.operands, node.attributes, node.line, node.outputs = primitive, operands, attributes, line, ()
    return node
