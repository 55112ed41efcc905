"""Runs hand-built kernel specifications on the GPU, below the tracer and the executor."""

import numpy as np

from opruntime.backends import get_device
from opruntime.backends._arguments import PackedArguments
from opruntime.backends._slots import SizeTable, point_at, slot_of
from opruntime.ir.kernel import Buffer, Home, Instruction, KernelSpec, Level, Loop, Ref
from opruntime.ir.layout import row_major
from support.arrays import to_device, to_host


def input_like(array, shape=None):
    """A new input buffer with the layout of `array`, broadcast to `shape`."""
    view = array if shape is None else np.broadcast_to(array, shape)
    strides = tuple(stride // view.itemsize for stride in view.strides)
    return Ref(Buffer(Home.INPUT, array.dtype, array.size), view.shape, strides)


def new_ref(home, dtype, shape):
    return Ref(Buffer(home, np.dtype(dtype), int(np.prod(shape))), shape, row_major(shape).strides)


class LoopBuilder:
    def __init__(self, shape, row_rank=0):
        self.shape, self.row_rank, self.steps = shape, row_rank, []

    def add(self, op, dtype, *arguments, detail=None, level=None):
        if level is None:
            level = max((self.steps[argument].level for argument in arguments), default=Level.SCALAR)
        self.steps.append(Instruction(op, np.dtype(dtype), arguments, detail, level))
        return len(self.steps) - 1

    def load(self, ref, level=Level.ELEMENT):
        return self.add("load", ref.dtype, detail=ref, level=level)

    def literal(self, scalar):
        return self.add("literal", scalar.dtype, detail=scalar)

    def reduce(self, name, value):
        return self.add("reduce", self.steps[value].dtype, value, detail=name, level=Level.ROW)

    def store(self, value, ref, level=Level.ELEMENT):
        self.add("store", ref.dtype, value, detail=ref, level=level)


def fused(*builders, after_check=False):
    loops = tuple(Loop(builder.shape, builder.row_rank, tuple(builder.steps)) for builder in builders)
    return KernelSpec("fused", [], [], loops, after_check=after_check)


class SpecRunner:
    """Does what the executor does, for static sizes. Each arena buffer gets an allocation of its own."""

    def __init__(self, specs, inputs, written=(), results=()):
        self.device = get_device("cuda")
        self.inputs, self.results = inputs, results
        self.launches = []
        for mod in self.device.kernels(specs):
            if mod.work:
                self.launches += [*map(self.device.zero_fill, mod.zeroed), *mod.launches]
        buffers = {word.buffer for launch in self.launches for word in launch.words if isinstance(word, Ref)}
        for buffer in buffers:
            if buffer.home is Home.ARENA and buffer.slot is None:
                memory = self.device.allocate(slot_of(buffer).size)
                point_at(buffer.slot, self.device.address(memory), memory)
        self.packed = [PackedArguments(launch.words, SizeTable()) for launch in self.launches]
        self.binding = self.device.binding(
            [slot_of(ref.buffer) for ref in inputs],
            [ref in written for ref in inputs],
            [slot_of(ref.buffer) for ref in results],
            arena=object(),
        )
        self._replay = None

    def walk(self, stream):
        for launch, arguments in zip(self.launches, self.packed, strict=True):
            stream.launch(launch.function, arguments)

    def __call__(self, *arrays):
        self.binding.enter(list(arrays))
        try:
            for index, ref in enumerate(self.results):
                self.binding.place_result(index, ref.shape)
            self._replay = self._replay or self.binding.capture(self.walk)
            self._replay()
            return self.binding.leave()
        except BaseException:
            self.binding.abandon()
            raise


class Operands:
    """Collects NumPy arrays as the inputs of specs, and after `run` gives what they hold on the device."""

    def __init__(self):
        self._arrays = {}

    def add(self, array, shape=None):
        ref = input_like(array, shape)
        self._arrays[ref] = array
        return ref

    def blank(self, shape, dtype):
        return self.add(np.full(shape, 99, dtype))

    def run(self, *specs):
        on_device = [to_device(array, "cuda") for array in self._arrays.values()]
        SpecRunner(specs, list(self._arrays))(*on_device)
        self._arrays = dict(zip(self._arrays, to_host(on_device), strict=True))

    def __getitem__(self, ref):
        return next(array for known, array in self._arrays.items() if known.buffer is ref.buffer)
