"""`define_op`, and the node that a call of such an op records."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opruntime.custom_ops.kernels import c_address, cuda_source
from opruntime.custom_ops.shapes import ShapeRule
from opruntime.errors import DeviceError, at_line, user_line
from opruntime.ir.custom import CustomKernels
from opruntime.ir.graph import ArrayType, Node, Primitive, Value
from opruntime.primitives.dispatch import apply_many, is_tracing, same_shape, shape_error, shown, state
from opruntime.primitives.elementwise import cast
from opruntime.primitives.host import LibraryCall
from opruntime.tracing.eager import array_of, untraced
from opruntime.tracing.tensor import as_tensor, is_tensor, read, wrap


def define_op(
    name: str,
    shape: Callable[..., Any],
    *,
    cpu: Any = None,
    cuda: Any = None,
    launch: Callable[..., Any] | None = None,
    gradient: Callable[..., Any] | None = None,
    values: Sequence[str] = (),
    workspace: Callable[..., int] | int = 0,
    zeroed: bool = False,
) -> Callable[..., Any]:
    """An op with kernels of your own, as a function of arrays. It runs exactly where and as often as it is called.

    `shape(*inputs)` gives `(shape, dtype)`, or a list of those. It sees the shape and dtype of each input, and the
    contents of those whose parameters are named in `values`. `workspace` is bytes of scratch memory, or a function
    like `shape`. `zeroed` clears the outputs and the workspace before each launch.

    `cpu` is a Python function from arrays to arrays, or a C function `void(void** arrays, const int64_t* sizes)`.
    `cuda` is CUDA source or a `cupy.RawKernel`, and `launch(*arrays)` gives its `(grid, block, arguments)`.
    `gradient(cotangent, output, *inputs)` gives a gradient, or None, for each input.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"define_op: the name must be a string, not {name!r}")
    address = c_address(cpu)
    functions = {"shape": shape, "launch": launch, "gradient": gradient, "cpu": None if address else cpu}
    for role, function in functions.items():
        if not callable(function) and (function is not None or role == "shape"):
            raise TypeError(f"{name}: {role} must be a function, not a {type(function).__name__}")
    if address == 0:
        raise ValueError(f"{name}: cpu is a null function pointer")
    if cpu is None and cuda is None:
        raise ValueError(f"{name}: an op needs a cpu or a cuda kernel")
    source = None if cuda is None else cuda_source(name, cuda)
    kernels = CustomKernels(name, address, cpu, source, launch, workspace != 0, bool(zeroed))
    rule = ShapeRule(name, shape, workspace, [values] if isinstance(values, str) else values)
    return _Op(kernels, rule, functions["cpu"], gradient)


class _Custom(Primitive):
    """Attributes: see ir/custom.py."""

    name = "custom"
    effect = is_sealed = True
    mergeable = foldable = False

    def __init__(self, vjp: Callable[..., list[Any]]) -> None:
        self.vjp = vjp

    def infer(self, operands: tuple[Value, ...], *attributes: Any) -> Sequence[ArrayType]:
        return attributes[1]

    def backward(self, cotangents: Sequence[Value | None], positions: Sequence[int], node: Node) -> list[Any]:
        return self.vjp(cotangents, positions, node)


class _Op:
    def __init__(self, kernels: CustomKernels, rule: ShapeRule, python_kernel: Any, gradient: Any) -> None:
        self.__name__ = kernels.name
        self._kernels, self._rule, self._python_kernel, self._gradient = kernels, rule, python_kernel, gradient
        self._primitive = _Custom(self._vjp)

    def __repr__(self) -> str:
        return f"<op {self.__name__}>"

    def __call__(self, *inputs: Any) -> Any:
        name, kernels = self.__name__, self._kernels
        operands = tuple([read(as_tensor(item)) for item in inputs])
        on_cpu = state.context.device_for(name, *operands).name == "cpu"
        if (kernels.c_owner if on_cpu else kernels.cuda) is None:
            missing = "cpu" if on_cpu else "cuda"
            raise DeviceError(at_line(f"{name} was defined without a {missing} kernel", user_line()))
        types, workspace, is_list = self._rule.infer(inputs, operands)
        if on_cpu and self._python_kernel:
            sizes = [size for shape, _ in types for size in shape]
            run = self._python_runner(state.context.for_host(self._python_kernel), len(operands), types)
            outputs = LibraryCall(name, run, types, effect=True, rehearsal=run, vjp=self._vjp)(operands, sizes)
        else:
            primitive = _Custom(self._vjp) if is_tracing() else self._primitive  # a trace works on a copy of this op
            outputs = apply_many(primitive, operands, kernels, types, workspace)
        results: list[Any] = [wrap(value) for value in outputs]
        if not (is_tracing() or state.tapes or any(map(is_tensor, inputs))):
            results = [array_of(tensor) for tensor in results]
        return tuple(results) if is_list else results[0]

    def _python_runner(self, kernel: Any, count: int, types: Sequence[ArrayType]) -> Callable[..., list[Any]]:
        line = user_line()

        def run(*given: Any) -> list[Any]:
            arrays, sizes = [np.asarray(array).view() for array in given[:count]], iter(given[count:])
            for array in arrays:
                array.flags.writeable = False
            with untraced():
                returned = kernel(*arrays)
            results = [np.asarray(x) for x in (returned if isinstance(returned, tuple | list) else [returned])]
            found = [(result.shape, result.dtype) for result in results]
            wanted = [(tuple([next(sizes) for _ in shape]), dtype) for shape, dtype in types]
            if found != wanted:
                problem = f"{self.__name__}: the cpu kernel returned {found}, but the shape function gave {wanted}"
                raise ValueError(at_line(problem, line))
            return results

        return run

    def _vjp(self, cotangents: Sequence[Value | None], positions: Sequence[int], node: Node) -> list[Value | None]:
        name = self.__name__
        if self._gradient is None:
            raise NotImplementedError(f"{name} has no gradient rule")
        outputs = tuple(map(wrap, node.outputs))
        seeds = tuple([wrap(c) if c else np.zeros_like(out) for c, out in zip(cotangents, outputs, strict=True)])
        leading = (seeds, outputs) if len(outputs) > 1 else (seeds[0], outputs[0])
        returned = self._gradient(*leading, *map(wrap, node.operands))
        gradients = returned if isinstance(returned, tuple | list) else [returned]
        if len(gradients) != len(node.operands):
            raise shape_error(f"{name}: the gradient gave {len(gradients)} results for {len(node.operands)} inputs")

        def checked(position: int) -> Value | None:
            if gradients[position] is None:
                return None
            value, operand = read(as_tensor(gradients[position])), node.operands[position]
            if not same_shape(value.shape, operand.shape):
                shapes = f"shape {shown(value.shape)}, not {shown(operand.shape)}"
                raise shape_error(f"{name}: the gradient of input {position} has {shapes}")
            return cast(value, operand.dtype)

        return [checked(position) for position in positions]
