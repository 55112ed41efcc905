"""Runs hand-built kernel specifications on NumPy arrays, with guard bytes around every buffer."""

import numpy as np

from opruntime.backends import get_device
from opruntime.backends._arguments import PackedArguments
from opruntime.backends._slots import SizeTable, point_at, slot_of
from opruntime.ir.kernel import Buffer, Home, Ref

GUARD_BYTES = 256
GUARD = 0xFF  # NaN in every float type, so that a stray read shows too


def refer(array, home=Home.INPUT):
    """A Ref to the array where it lies."""
    buffer = Buffer(home, array.dtype, array.size, array if home is Home.CONSTANT else None)
    point_at(slot_of(buffer), array.ctypes.data, array)
    return Ref(buffer, array.shape, tuple(stride // array.itemsize for stride in array.strides))


class Guards:
    """Makes arrays that are surrounded by guard bytes, and checks that nothing else was written."""

    def __init__(self):
        self.made = []

    def copy(self, values, order=None, steps=None):
        """`values` with its axes laid out in `order`, outermost first, and `steps` elements apart along each."""
        values = np.asarray(values)
        order = range(values.ndim) if order is None else order
        steps = steps or [1] * values.ndim
        shape = [values.shape[axis] * abs(steps[axis]) for axis in order]
        size = int(np.prod(shape)) * values.itemsize
        block = np.full(size + 2 * GUARD_BYTES, GUARD, np.uint8)
        whole = block[GUARD_BYTES : GUARD_BYTES + size].view(values.dtype).reshape(shape).transpose(np.argsort(order))
        array = whole[(*[slice(None, None, step) for step in steps], ...)]
        array[...] = values
        self.made.append((block, array))
        return array

    def check(self):
        for block, array in self.made:
            items = array.view(f"V{array.itemsize}")
            values = items.copy()
            items[...] = np.void(bytes([GUARD]) * array.itemsize)
            assert (block == GUARD).all(), f"a kernel wrote outside an array of shape {array.shape}"
            items[...] = values


def record(module, guards=None):
    """A tape of the kernel's launches, with its workspaces placed."""
    device = get_device("cpu")
    for buffer in module.workspaces:
        size = buffer.count * buffer.dtype.itemsize
        block = device.allocate(size + 2 * GUARD_BYTES)
        block[:] = GUARD
        memory = block[GUARD_BYTES : GUARD_BYTES + size]
        point_at(slot_of(buffer), block.ctypes.data + GUARD_BYTES, block)
        if guards:
            guards.made.append((block, memory))

    def walk(stream):
        for launch in [*map(device.zero_fill, module.zeroed), *module.launches] if module.work != 0 else []:
            stream.launch(launch.function, PackedArguments(launch.words, SizeTable()))

    return device.binding([], [], [], None).capture(walk)


def run_spec(spec, guards=None):
    """Runs a spec whose sizes are all ints, then checks the guards, its workspaces' included."""
    guards = guards or Guards()
    (module,) = get_device("cpu").kernels([spec])
    record(module, guards)()
    guards.check()
