"""The steps that make real arrays of a block's tensors, sharing memory wherever NumPy's would."""

import operator
from collections import Counter
from collections.abc import Callable
from functools import partial

import numpy as np

from opruntime.backends import device_of
from opruntime.backends.base import Array
from opruntime.ir.graph import Value
from opruntime.ir.layout import inverse_permutation
from opruntime.ir.symbolic import Expr, Shape, expressions_in
from opruntime.jit._steps import Call, Gather, Step, ToScalar, view_of
from opruntime.jit.block_trace import BlockTrace
from opruntime.ops.selection.indexing import Row
from opruntime.primitives.views import transpose
from opruntime.tracing.eager import tensor_over, tensor_owning
from opruntime.tracing.scalars import Symbolic, scalar_value
from opruntime.tracing.tensor import Storage, Tensor, confirm_copies, handle, read, storage_of, with_sources


class ArrayResults:
    """`outputs` are the graph's, by register. `add_steps` has to come before any step that uses a `register_for`."""

    def __init__(self, trace: BlockTrace) -> None:
        self.outputs: dict[int, Value] = {}
        self._trace, self._script = trace, trace.script
        self._arrays: dict[Storage, list[tuple[Tensor, int, bool]]] = {}
        self._memories: dict[Storage, int] = {}

    def register_for(self, tensor: Tensor, *, as_tensor: bool) -> int:
        register = self._script.register()
        self._arrays.setdefault(storage_of(tensor), []).append((tensor, register, as_tensor))
        return register

    def number(self, size: object) -> int:
        if not (isinstance(size, Expr) and size.late):
            return self._script.number(size)
        found = self._output(scalar_value(Symbolic(size), np.dtype(size.kind)))
        return self._script.call(operator.methodcaller("item"), [found])

    def _numbers(self, sizes: Shape) -> int:
        return self.tuple_of(list(map(self.number, sizes))) if expressions_in(sizes) else self.number(sizes)

    def tuple_of(self, registers: list[int]) -> int:
        self._script.steps.append(Gather(registers, target := self._script.register()))
        return target

    def tensors(self) -> list[tuple[Tensor, int]]:
        """The traced tensors that each call builds, with their registers."""
        return [(tensor, register) for wanted in self._arrays.values() for tensor, register, _ in wanted]

    def add_steps(self) -> None:
        """Once it is known which of the tensors share memory."""
        seen = with_sources([*self._arrays, *(source.storage for source in self._trace.sources.values())])
        doubts = Counter(size for storage in seen for size in set(storage.unless_written) if not size.late)
        confirm_copies(size for size, count in doubts.items() if count > 1)  # the caller could write to either
        sharers = Counter(_table_of(storage) for storage, wanted in self._arrays.items() for _ in wanted)
        for storage, wanted in self._arrays.items():
            table = _table_of(storage)
            # To find a row of the caller's array on a GPU, the host would have to wait for its index.
            is_callers = table.origin is not None and (table is storage or self._trace.device.name == "cpu")
            is_alone = sharers[table] == 1 or (table.origin is not None and len(wanted) == 1)
            if is_alone and not is_callers and (table is not storage or _is_like_a_copy(wanted[0][0])):
                self._separate_array(*wanted[0])
                continue
            base = self._memory_of(storage, wanted[0][2])
            for tensor, register, tensors in wanted:
                self._view(tensor, base, register, tensors)

    def _memory_of(self, storage: Storage, tensors: bool) -> int:
        """The register of an array that is laid out as `storage` is: the caller's, a new one, or a row of either."""
        if storage.origin is not None:
            return self._trace.sources[storage.origin].place.register
        if type(storage) is Row:
            base = self._memory_of(storage_of(storage.table), tensors)
            self._view(storage.table, base, table := self._script.register(), tensors=False)
            return self._script.call(_row_of, [table, *map(self._output, storage.indices)])
        if storage not in self._memories:
            register = self._output(transpose(storage.value, storage.layout.axis_order()))
            if not tensors and self._goes_to_host(handle(storage)):
                register = self._script.call(self._trace.device.download, [register])
            self._memories[storage] = register
        return self._memories[storage]

    def _output(self, value: Value, register: int | None = None) -> int:
        register = self._script.register() if register is None else register
        self.outputs[register] = value
        return register

    def _goes_to_host(self, tensor: Tensor) -> bool:
        return self._trace.device.name != "cpu" and not self._trace.is_cupys(tensor)

    def _separate_array(self, tensor: Tensor, target: int, tensors: bool) -> None:
        layout, trace = tensor._layout, self._trace
        axes = tuple(range(tensor.ndim))
        order = layout.order_of_copy() or axes
        conversions: list[Callable[[int, int], Step]] = []
        if not tensors and self._goes_to_host(tensor):
            conversions.append(lambda source, to: Call(trace.device.download, [source], to))
        if order != axes:
            turn = operator.methodcaller("transpose", inverse_permutation(order))
            conversions.append(lambda source, to: Call(turn, [source], to))
        if tensors:
            conversions.append(lambda source, to: Call(partial(tensor_owning, scalar=tensor._is_scalar), [source], to))
        elif tensor._is_scalar and not trace.is_cupys(tensor):
            conversions.append(lambda source, to: ToScalar(source, None, to))
        self._output(transpose(read(tensor), order), target)
        self._script.steps += [convert(target, target) for convert in conversions]

    def _view(self, tensor: Tensor, base: int, target: int, tensors: bool) -> None:
        layout = tensor._layout
        numbers = [
            *map(self._numbers, (layout.shape, layout.strides)),
            *map(self.number, (layout.offset, tensor._writeable)),
        ]
        is_numpys = self._trace.device.xp is np
        self._script.steps.append(Call(view_of if is_numpys else _view_of, [base, *numbers], target))
        if tensors:
            self._script.steps.append(Call(tensor_over, [target], target))
        elif tensor._is_scalar and not self._trace.is_cupys(tensor):
            self._script.steps.append(ToScalar(target, None, target))


def _view_of(base: Array, shape: tuple[int, ...], strides: tuple[int, ...], offset: int, writeable: bool) -> Array:
    device, itemsize = device_of(base), base.itemsize
    address = device.address(base) + offset * itemsize
    view = device.view(base, address, base.dtype, shape, tuple([stride * itemsize for stride in strides]))
    if not writeable and isinstance(view, np.ndarray):
        view.flags.writeable = False
    return view


def _is_like_a_copy(tensor: Tensor) -> bool:
    """Gaps and steps backwards decide whether a later reshape is a view, so an array with those keeps its base."""
    return tensor._is_scalar or (tensor._writeable and tensor._layout.is_dense())


def _table_of(storage: Storage) -> Storage:
    """The storage whose memory this one lies in."""
    return _table_of(storage_of(storage.table)) if type(storage) is Row else storage


def _row_of(table: Array, *indices: Array) -> Array:
    return table[(*map(int, indices), ...)]
