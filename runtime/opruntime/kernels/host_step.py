"""Running a host node: Python, on array views of the cached addresses."""

from collections.abc import Callable, Sequence
from typing import Any

from opruntime.backends import device_of
from opruntime.backends._slots import SizeTable, slot_of
from opruntime.backends.base import Array, Device
from opruntime.errors import AssumptionFailed, at_line
from opruntime.ir.kernel import Home, Ref
from opruntime.kernels.nodes import KernelNode


def viewer(ref: Ref, sizes: SizeTable, device: Device) -> Callable[[], Array]:
    """What gives an array over `ref` in the current plan, wherever its input or result lies by then."""
    slot, dtype = slot_of(ref.buffer), ref.dtype
    shape, strides, offset = sizes.value((ref.shape, ref.strides, ref.offset))
    strides = tuple([stride * dtype.itemsize for stride in strides])

    def view() -> Array:
        if 0 in shape:
            return device.xp.empty(shape, dtype)
        return device.view(slot.owner, slot.ptr + offset * dtype.itemsize, dtype, shape, strides)

    if ref.buffer.home in (Home.INPUT, Home.RESULT):
        return view
    fixed = view()
    return lambda: fixed


class HostStep:
    """A host node bound to one plan. `found_sizes` takes its late sizes, and lays out what depends on them."""

    def __init__(
        self,
        node: KernelNode,
        sizes: SizeTable,
        device: Device,
        wait: Callable[[], None],
        found_sizes: Callable[[KernelNode, Sequence[Any]], None] | None,
    ) -> None:
        self.node, self.sizes, self.device, self.wait, self.found_sizes = node, sizes, device, wait, found_sizes
        self.call, arguments = node._spec.attributes
        self.arguments = sizes.value(arguments)
        self.inputs = [viewer(ref, sizes, device) for ref in node._reads]
        self.outputs = [] if found_sizes else self._output_viewers()

    def _output_viewers(self) -> list[Callable[[], Array]]:
        return [viewer(ref, self.sizes, self.device) for ref in self.node._writes]

    def __call__(self) -> None:
        self.wait()
        results = self.call.function(*[view() for view in self.inputs], *self.arguments)
        outputs = self.outputs
        if self.found_sizes:
            self.found_sizes(self.node, results[len(self.call.types) :])
            outputs = self._output_viewers()
        for view, result in zip(outputs, results, strict=False):
            target = view()
            if result.shape != target.shape or result.dtype != target.dtype:
                problem = f"{self.call.name} gave {result.dtype}{result.shape}, not {target.dtype}{target.shape}"
                raise (AssumptionFailed if self.call.assumes else ValueError)(at_line(problem, self.node.line))
            target[...] = result if device_of(result) is self.device else self.device.upload(result)
