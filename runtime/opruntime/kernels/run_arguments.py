"""Checks the arrays given to `Executor.run` against a graph's inputs."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from opruntime.backends import copy_with_strides, device_of, is_cuda_array, may_share_memory
from opruntime.backends.base import Array
from opruntime.ir.kernel import Ref
from opruntime.ir.symbolic import Expr, Symbol, evaluate
from opruntime.kernels._runtime_info import cache_graph_op_runtime_info
from opruntime.kernels.graph import KernelGraph
from opruntime.kernels.nodes import KernelNode


def checked_arguments(graph: KernelGraph, given: Sequence[Any]) -> tuple[list[Array], tuple[Any, ...]]:
    """The arrays in the layouts that the kernels read, copied where they differ, and the graph's parameters."""
    if len(given) != len(graph.inputs):
        raise TypeError(f"the graph has {len(graph.inputs)} inputs, but run was given {len(given)} arrays")
    arrays = [_checked(graph, node, item) for node, item in zip(graph.inputs, given, strict=True)]
    cache_graph_op_runtime_info(graph)
    symbols = _solve(graph, arrays) if graph.plan else None
    if symbols is None and graph.retrace(arrays):
        symbols = _solve(graph, arrays)
    if symbols is None:
        expected = ", ".join(f"{node.name} {node.spec.outputs[0].shape}" for node in graph.inputs)
        raise ValueError(f"the shapes {[a.shape for a in arrays]} do not fit the graph, which was made for {expected}")
    _check_writes(graph, arrays)
    refs = [node.spec.outputs[0] for node in graph.inputs]
    laid_out = [_laid_out(array, _value(ref.strides, symbols)) for array, ref in zip(arrays, refs, strict=True)]
    return laid_out, _value(tuple(graph.parameters), symbols)


def _value(item: Any, symbols: dict[Expr, int]) -> Any:
    """Symbols that no shape reveals, such as a Python scalar of the traced call, keep their traced value."""
    return evaluate(item, lambda part: symbols.get(part, part.example) if isinstance(part, Symbol) else None)


def _checked(graph: KernelGraph, node: KernelNode, item: Any) -> Array:
    array = np.asarray(item) if isinstance(item, np.generic) else item
    if type(array) not in (np.ndarray, np.memmap) and not is_cuda_array(array):
        raise TypeError(f"{node.name} must be a NumPy or CuPy array, not {type(item).__name__}")
    if is_cuda_array(array) and device_of(array) is not graph.device:
        raise ValueError(f"{node.name} is on {device_of(array).name}, but the graph runs on {graph.device.name}")
    dtype, device_dtype = (
        (node.dtype, node.device_dtype) if node.dtype is not None else [node.spec.outputs[0].dtype] * 2
    )
    if array.dtype != dtype:
        raise TypeError(f"{node.name} must have dtype {dtype}, not {array.dtype}")
    return array if dtype == device_dtype else array.astype(device_dtype)


def _solve(graph: KernelGraph, arrays: list[Array]) -> dict[Expr, int] | None:
    """The value of each symbol, or None if the shapes do not fit."""
    symbols: dict[Expr, int] = {}
    refs: list[Ref] = [node.spec.outputs[0] for node in graph.inputs]
    for ref, array in zip(refs, arrays, strict=True):
        symbols |= {size: n for size, n in zip(ref.shape, array.shape, strict=False) if isinstance(size, Symbol)}
    if any(_value(ref.shape, symbols) != array.shape for ref, array in zip(refs, arrays, strict=True)):
        return None
    try:
        return symbols if all(_value(guard, symbols) == wanted for guard, wanted in graph.guards.items()) else None
    except ArithmeticError:
        return None


def _check_writes(graph: KernelGraph, arrays: list[Array]) -> None:
    described = list(zip(graph.inputs, graph.written, arrays, strict=True))
    for node, written, array in described:
        if written and not getattr(array.flags, "writeable", True):
            raise ValueError(f"the graph writes to {node.name}, which is read-only")
    for (node, written, a), (other, other_written, b) in combinations(described, 2) if any(graph.written) else ():
        if (written or other_written) and may_share_memory(a, b):
            raise ValueError(f"{node.name} and {other.name} may share memory, and the graph writes to one of them")


def _laid_out(array: Array, strides: tuple[int, ...]) -> Array:
    wanted = tuple([stride * array.itemsize for stride in strides])
    axes = list(zip(array.shape, array.strides, wanted, strict=True))
    if not array.size or (getattr(array.flags, "aligned", True) and all(n == 1 or a == b for n, a, b in axes)):
        return array
    if any(n > 1 and stride == 0 and own != 0 for n, own, stride in axes):
        raise ValueError(f"the graph was made for a broadcast input of shape {array.shape}; trace it with this array")
    copy = copy_with_strides(array, wanted)
    if not (copy == array).all() and not (array != array).any():
        raise ValueError(f"the graph was made for an input of shape {array.shape} whose elements overlap")
    return copy
