"""Moves trees of arrays between the host and the device under test."""

import copy
import dataclasses
import importlib

import numpy as np
from numpy.lib.array_utils import byte_bounds

import opruntime as rt
from opruntime.backends import is_cuda_array


def map_leaves(function, tree):
    """`tree` with `function` applied to whatever is not a dict, list, tuple or dataclass."""
    if isinstance(tree, dict):
        return type(tree)({key: map_leaves(function, item) for key, item in tree.items()})
    if isinstance(tree, list | tuple):
        items = [map_leaves(function, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        tree = copy.copy(tree)
        for field in dataclasses.fields(tree):
            object.__setattr__(tree, field.name, map_leaves(function, getattr(tree, field.name)))
        return tree
    return function(tree)


def to_device(tree, device):
    """A copy of `tree` on `device`. Arrays keep their strides and share memory as before; scalars stay as they are."""
    arrays = []
    map_leaves(lambda leaf: arrays.append(leaf) if isinstance(leaf, np.ndarray) else None, tree)
    copies = {}
    for low, high, group in _overlapping(arrays):
        low -= low % 16  # keeps each array's alignment
        memory = np.zeros(high - low, np.uint8)
        for array in group:
            _host_view(memory, array.ctypes.data - low, array)[...] = array
        if device != "cpu":
            memory = importlib.import_module("cupy").asarray(memory)
        for array in group:
            view = _host_view if device == "cpu" else _device_view
            copies[id(array)] = view(memory, array.ctypes.data - low, array)
    return map_leaves(lambda leaf: copies.get(id(leaf), leaf), tree)


def to_host(tree):
    """`tree` with a NumPy copy, of the same strides, for each CuPy array."""
    return map_leaves(lambda leaf: _download(leaf) if is_cuda_array(leaf) else leaf, tree)


def _overlapping(arrays):
    groups = []
    for array in sorted(arrays, key=byte_bounds):
        low, high = byte_bounds(array) if array.size else (array.ctypes.data, array.ctypes.data + array.itemsize)
        if groups and low < groups[-1][1]:
            groups[-1][0] = min(groups[-1][0], low)
            groups[-1][1] = max(groups[-1][1], high)
            groups[-1][2].append(array)
        else:
            groups.append([low, high, [array]])
    return groups


def _host_view(memory, offset, like):
    return np.ndarray(like.shape, like.dtype, memory, offset, like.strides)


def _device_view(memory, offset, like):
    return type(memory)(like.shape, like.dtype, memory.data + offset, like.strides)


def _download(array):
    if array.size == 0:
        return array.get()
    spans = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    memory = np.zeros(sum(map(abs, spans)) + array.itemsize, np.uint8)
    result = _host_view(memory, -sum(span for span in spans if span < 0), array)
    result[...] = array.get()
    return result


def assert_same_bits(got, want, message=""):
    """Equal, with zeros of the same sign. Any NaN is as good as another, since NumPy's own vary with the processor."""
    np.testing.assert_array_equal(got, want, err_msg=message, strict=True)
    if np.asarray(want).dtype.kind in "fc":
        for part in (np.real, np.imag):
            signs = [np.signbit(part(x)) & (part(want) == 0) for x in (got, want)]
            np.testing.assert_array_equal(*signs, err_msg=f"the sign of a zero. {message}")


def assert_trees_close(got, want):
    got, want = rt.tree.leaves(to_host(got)), rt.tree.leaves(to_host(want))
    assert [np.shape(x) for x in got] == [np.shape(x) for x in want]
    for a, b in zip(got, want, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-11)
