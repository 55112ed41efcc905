"""Library nodes: a function with no rule here is called on each run, between replayed segments.

Tracing calls it once on the traced call's values. That shows which arguments it writes and what it returns.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opruntime.backends.base import Device
from opruntime.errors import AssumptionFailed, trace_error
from opruntime.ir.graph import ArrayType, Value, concrete
from opruntime.ir.layout import Layout, inverse_permutation
from opruntime.ir.symbolic import Expr, Shape, Size, Symbol, expressions_in
from opruntime.ops.host.library_arguments import Arguments, Signature, map_nested, nested_leaves
from opruntime.ops.host.library_gradients import gradient_for, vjp_for
from opruntime.ops.miniatures import axis_order, empty_lying_as, hinted
from opruntime.primitives.dispatch import is_tracing, is_tracked, note, shown, state
from opruntime.primitives.host import LibraryCall
from opruntime.tracing._tensor import dense_layout
from opruntime.tracing.eager import untraced
from opruntime.tracing.eager_values import array_in, held
from opruntime.tracing.tensor import (
    Tensor,
    as_tensor,
    check_dtype,
    is_array,
    is_tensor,
    on_host,
    storage_of,
    wrap,
    write,
)


def call_library(function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """`function(*arguments, **keywords)` for arguments that hold tensors or symbolic scalars."""
    gradient = gradient_for(function)
    if gradient and gradient.on_matrices:
        arguments = [as_tensor(item) if type(item) is list else item for item in arguments]
    keywords = {key: False if key.startswith("overwrite_") else item for key, item in keywords.items()}
    given = Arguments(arguments, keywords)
    device = state.context.device_for(name_of(function), *given.operands)
    is_constant = not given.sizes and all(value.constant for value in given.operands)
    is_constant = is_constant and not (is_tracing() and any(map(is_tracked, given.operands)))
    routine = _routine(function, arguments, keywords, given) if is_tracing() and device.name == "cpu" else ""
    if not is_constant:
        state.context.before_library_call(has_kernel=bool(routine))
    is_placeholder = is_tracing() and not is_constant and gradient and gradient.on_matrices and _has_known_shapes(given)
    numbers: list[Any]
    if is_placeholder:
        arrays, numbers = [_placeholder(value) for value in given.operands], []
    else:
        arrays, numbers = given.examples() if is_tracing() else (list(map(array_in, given.operands)), [])
    call = _Call(function, given, is_repeated=is_tracing() and not is_constant)
    with untraced():
        result, found = call.discover(arrays, numbers, device)
    if not is_tracing():
        outputs = tuple([held(device.upload(array), constant=is_constant) for array in found])
        note(LibraryCall(call.name, function, vjp=call.vjp), tuple(given.operands), ((),), outputs)
    elif is_constant:
        outputs = tuple([concrete(_as_constant(on_host(array))) for array in found])
    else:
        call.routine = routine
        outputs = _record(call, given, found, arrays, numbers)
        if not is_placeholder:
            state.context.arrays.update({v: device.upload(x.copy()) for v, x in zip(outputs, found, strict=True)})
    return call.as_tensors(result, outputs, given.tensors)


def _routine(function: Any, arguments: Sequence[Any], keywords: dict[str, Any], given: Arguments) -> str:
    """See `LibraryCall.routine`."""
    if getattr(function, "__module__", None) != "numpy.linalg" or keywords or len(arguments) != len(given.operands):
        return ""
    from opruntime.backends.cpu.linalg import ROUTINES  # most steps never load it

    are_real = all(value.dtype.char in "fd" and value.ndim <= 3 for value in given.operands)
    return function.__name__ if function.__name__ in ROUTINES and are_real and _has_known_shapes(given) else ""


def _has_known_shapes(given: Arguments) -> bool:
    return not (given.sizes or any(size.late for value in given.operands for size in expressions_in(value.shape)))


def _placeholder(value: Value) -> np.ndarray[Any, Any]:
    """Identity matrices. They spare running the graph so far, and cannot be singular in a branch that is not taken."""
    shape = shown(value.shape)
    return np.broadcast_to(np.eye(*shape[-2:], dtype=value.dtype) if len(shape) > 1 else value.dtype.type(1), shape)


def constant_tensors(result: Any, arguments: Sequence[Any]) -> Any:
    """`result` with a tensor for each new numeric array, so that the step can fill or index it with traced values."""
    sources = [item for item in arguments if isinstance(item, np.ndarray) and is_array(item)]

    def converted(item: Any) -> Any:
        if type(item) is not np.ndarray or item.dtype.char not in "?bBhHiIlLqQefdFD" or not item.dtype.isnative:
            return item
        if any(item is source or np.may_share_memory(item, source) for source in sources):
            return item
        return wrap(concrete(_as_constant(item)), order=axis_order(item))

    return map_nested(converted, result) if isinstance(result, list | tuple) else converted(result)


def name_of(function: Any) -> str:
    """As in `linalg.solve` or `add.reduceat`."""
    name = getattr(function, "__name__", None) or getattr(function, "name", type(function).__name__)
    if isinstance(getattr(function, "__self__", None), np.ufunc):
        return function.__self__.__name__ + ("" if name == "__call__" else f".{name}")
    path = [part for part in (getattr(function, "__module__", None) or "").split(".") if part[:1].isalpha()]
    if path[:1] == ["opruntime"]:
        return name
    return ".".join([*path[path[:1] == ["numpy"] :], name])


def _as_constant(array: np.ndarray[Any, Any]) -> Any:
    return array.copy(order="K") if array.ndim else array[()]


def _copy_in(layout: Layout, array: Any) -> Any:
    """A copy that lies as the argument would in NumPy, since a result's memory order may follow from that."""
    if array.ndim > 1 and isinstance(array, np.ndarray) and not layout.is_dense():
        copy = empty_lying_as(layout, array.shape, array.dtype)
        copy[...] = array
        return copy
    order = layout.axis_order()
    return array.transpose(order).copy().transpose(inverse_permutation(order))


def _is_number_or_array(item: Any) -> bool:
    return is_array(item) or isinstance(item, np.generic | int | float | complex)


class _Call:
    """One call site. Its outputs are the arrays in the function's result, then the arguments that it wrote."""

    def __init__(self, function: Callable[..., Any], given: Arguments, *, is_repeated: bool) -> None:
        self.is_repeated = is_repeated  # on each run of a graph; otherwise its result may hold any object
        self.function = function
        self.name = name_of(function)
        self.signature: Signature = given.signature
        self.scalars = [index for index, tensor in enumerate(given.tensors) if tensor._is_scalar]
        self.layouts = [hinted(tensor._layout) for tensor in given.tensors]
        gradient = gradient_for(function)
        self.on_matrices = bool(gradient and gradient.on_matrices)
        if self.on_matrices:  # it may get placeholders, whose rows must not repeat
            self.layouts = [dense_layout(layout.shape, layout.axis_order()) for layout in self.layouts]
        self.vjp = gradient and vjp_for(self.name, gradient.rule, given.signature)
        self._stack_test = gradient and gradient.takes_stacks
        self.takes_device_arrays = str(getattr(function, "__module__", type(function).__module__)).startswith("cupy")
        self.written: list[int] = [0] if getattr(function, "__name__", "") == "at" else []
        self.returned: list[int] = []  # the places of the outputs among the result's leaves
        self.aliases: dict[int, int] = {}  # the leaves that are a written argument itself
        self.viewed: list[int] = []  # the arguments that a result is a view of
        self.leaf_count = 0
        self.routine = ""
        self.is_direct = False  # the function takes and gives just the node's arrays

    def discover(self, arrays: list[Any], numbers: list[Any], device: Device) -> tuple[Any, list[Any]]:
        """Call the function on copies. Returns its result and this node's outputs."""
        originals = [device.upload(array) if self.takes_device_arrays else on_host(array) for array in arrays]
        result, copies = self._probe(originals, numbers)
        leaves = nested_leaves(result)
        self.leaf_count = len(leaves)
        for place, leaf in enumerate(leaves):
            source = next((index for index in self.written if leaf is copies[index]), None)
            if source is not None:
                self.aliases[place] = source
            elif leaf is not None and (self.is_repeated or _is_number_or_array(leaf)):
                self._check_result(leaf, copies)
                self.returned.append(place)
        parts = result if isinstance(result, tuple) else (result,)
        gives_arrays = all(isinstance(part, np.ndarray | np.generic) for part in parts)
        self.is_direct = gives_arrays and not (self.written or self.scalars)
        found = [leaves[place] for place in self.returned] + [copies[index] for index in self.written]
        found = [item if is_array(item) else np.asarray(item) for item in found]
        return result, found

    def _probe(self, originals: list[Any], numbers: list[Any]) -> tuple[Any, list[Any]]:
        """Find the arguments that must be writable, by trying with all others read-only."""
        _, keywords = self.signature.template
        self.written += [slot.index for slot in nested_leaves(keywords.get("out")) if slot is not None]
        named = self.written
        for extra in [[], *([index] for index in range(len(originals)) if index not in named)]:
            self.written = named + extra
            copies = list(map(_copy_in, self.layouts, originals))
            for index, copy in enumerate(copies):
                if isinstance(copy, np.ndarray) and index not in self.written:
                    copy.flags.writeable = False
            try:
                with np.errstate(all="ignore"):
                    result = self.signature.call(self.function, self._with_scalars([*copies, *numbers]))
            except (ValueError, TypeError) as error:
                if "read-only" in str(error) or "writeable" in str(error):
                    continue
                raise
            self.written += [
                index
                for index, (copy, original) in enumerate(zip(copies, originals, strict=True))
                if index not in self.written and self._was_written(copy, original, result)
            ]
            return result, copies
        raise trace_error(f"{self.name} writes to several of its arguments", "Use the results that it returns.")

    def _was_written(self, copy: Any, original: Any, result: Any) -> bool:
        """CuPy has no read-only arrays, and its kernels return the outputs that they are given."""
        if self.takes_device_arrays and any(leaf is copy for leaf in nested_leaves(result)):
            return True
        return on_host(copy).tobytes() != on_host(original).tobytes()

    def _check_result(self, leaf: Any, copies: list[Any]) -> None:
        if not _is_number_or_array(leaf) or (isinstance(leaf, np.ndarray) and type(leaf) is not np.ndarray):
            problem = f"{self.name} returns a {type(leaf).__name__}, which a graph cannot hold"
            raise trace_error(problem, "Call it outside the step.")
        check_dtype(leaf.dtype if is_array(leaf) else np.asarray(leaf).dtype)
        if isinstance(leaf, np.ndarray):
            self.viewed += [index for index, copy in enumerate(copies) if np.may_share_memory(leaf, copy)]

    def _with_scalars(self, given: list[Any]) -> list[Any]:
        for index in self.scalars:
            given[index] = given[index][()]
        return given

    def _outputs_of(self, function: Callable[..., Any], given: Sequence[Any]) -> Sequence[Any]:
        if self.written or self.scalars:
            given = self._with_scalars(list(given))
            for index in self.written:
                given[index] = given[index].copy()
        result = self.signature.call(function, given)
        leaves = nested_leaves(result)
        if len(leaves) != self.leaf_count:
            raise AssumptionFailed(f"{self.name} returned {len(leaves)} arrays, not {self.leaf_count}")
        if len(self.returned) < len(leaves):
            leaves = [leaves[place] for place in self.returned]
        return leaves + [given[index] for index in self.written] if self.written else leaves

    def runner(self, device: Device, found: list[Any]) -> Callable[..., Any]:
        xp, function, dtypes = device.xp, self.function, [array.dtype for array in found]

        def through_host(*given: Any) -> list[Any]:
            outputs = self._outputs_of(function, [on_host(item) if is_array(item) else item for item in given])
            return [xp.asarray(output) for output in outputs]

        def on_cpu(*given: Any) -> list[Any]:
            return list(map(np.asarray, self._outputs_of(function, given)))

        def on_gpu(*given: Any) -> list[Any]:
            outputs = self._outputs_of(function, given)
            return [xp.asarray(output, dtype) for output, dtype in zip(outputs, dtypes, strict=True)]

        def directly(*given: Any) -> Any:
            result = call(function, given)
            return result if isinstance(result, tuple) else (result,)

        call = self.signature.call
        run = through_host if xp is not np else directly if self.is_direct else on_cpu
        if self.takes_device_arrays:  # CuPy's function never stands in for NumPy's: some differ in values or errors
            run = on_gpu
        if any(map(callable, nested_leaves(self.signature.template))):
            run = partial(_run_untraced, run)
        return run if self.name.startswith(("linalg.", "fft.")) else np.errstate(all="ignore")(run)

    def takes_stacks(self, given: Arguments) -> bool:
        if not self._stack_test or self.written or self.scalars or given.sizes:
            return False
        return bool(self.signature.call(self._stack_test, given.tensors))

    def primitive(
        self, run: Callable[..., Any], types: Sequence[ArrayType], late: Sequence[Symbol], takes_stacks: bool
    ) -> LibraryCall:
        def run_and_measure(*given: Any) -> list[Any]:
            outputs = list(run(*given))
            if [output.ndim for output in outputs] != [len(shape) for shape, _ in types]:
                raise AssumptionFailed(f"{self.name} returned an array of another rank")
            return [*outputs, *(size for output in outputs for size in output.shape)]

        function = run_and_measure if late else run
        return LibraryCall(
            self.name,
            function,
            types,
            late,
            assumes=True,
            vjp=self.vjp,
            takes_stacks=takes_stacks,
            routine="" if late else self.routine,
        )

    def as_tensors(self, result: Any, outputs: Sequence[Value], tensors: list[Tensor]) -> Any:
        """Perform the writes, and give `result` with tensors for its leaves."""
        for index, value in zip(self.written, outputs[len(self.returned) :], strict=True):
            write(tensors[index], value)
        values = dict(zip(self.returned, outputs, strict=False))
        places = iter(range(self.leaf_count))

        def tensor_for(leaf: Any) -> Any:
            place = next(places)
            if place not in values:
                return tensors[self.aliases[place]] if place in self.aliases else leaf
            return wrap(values[place], order=axis_order(leaf)) if is_array(leaf) else wrap(values[place], scalar=True)

        tensors_made = map_nested(tensor_for, result)
        if self.viewed:
            self._forbid_writes([tensors[index] for index in self.viewed], nested_leaves(tensors_made))
        return tensors_made

    def _forbid_writes(self, bases: list[Tensor], results: list[Any]) -> None:
        """A copy serves for a view for as long as neither is written, which only a trace can see to."""

        def refuse(storage: Any = None) -> None:
            problem = f"{self.name} returns a view of its argument, and one of the two can be written"
            raise trace_error(problem, "Pass it a copy, and copy its result before writing to that.")

        storages = [storage_of(tensor) for tensor in [*bases, *results] if is_tensor(tensor)]
        if not is_tracing() or any(storage.origin or storage.on_write for storage in storages):
            refuse()
        for storage in storages:
            storage.on_write = refuse


def _run_untraced(run: Callable[..., Any], *given: Any) -> Any:
    with untraced():
        return run(*given)


def _record(
    call: _Call, given: Arguments, found: list[Any], arrays: list[Any], numbers: list[Any]
) -> tuple[Value, ...]:
    device = state.context.device
    follows_inputs = isinstance(call.function, np.ufunc) or (call.on_matrices and len(set(arrays[0].shape[-2:])) == 1)
    late: list[Symbol] = []
    shapes: list[Shape]
    if state.context.library_shapes_vary and not follows_inputs:
        symbols = [tuple([Symbol(f"{call.name} size", size, late=True) for size in array.shape]) for array in found]
        late = [symbol for shape in symbols for symbol in shape]
        shapes = list(symbols)
    else:
        sources = [(value.shape, array.shape) for value, array in zip(given.operands, arrays, strict=True)]
        sources += [((size,), (n,)) for size, n in zip(given.sizes, numbers, strict=True) if size.kind is int]
        shapes = [_likely_shape(array.shape, sources) for array in found]
    types = [(shape, array.dtype) for shape, array in zip(shapes, found, strict=True)]
    with untraced():
        run = call.runner(device, found)
    return call.primitive(run, types, late, not late and call.takes_stacks(given))(given.operands, given.sizes)


def _likely_shape(shape: tuple[int, ...], sources: list[tuple[Shape, tuple[int, ...]]]) -> Shape:
    """`shape` in terms of the inputs' sizes. A wrong guess costs a new trace, since each run checks it."""

    def likely_size(axis: int) -> Size:
        matches = [
            (len(sizes) == len(shape) and place == axis, len(sizes) - place == len(shape) - axis, size)
            for sizes, examples in sources
            for place, size in enumerate(sizes)
            if examples[place] == shape[axis]
        ]
        best = max(matches, key=lambda match: (*match[:2], isinstance(match[2], Expr)), default=None)
        return shape[axis] if best is None else best[2]

    return tuple(map(likely_size, range(len(shape))))
