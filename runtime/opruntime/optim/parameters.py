"""The arrays in trees of parameters and gradients, and the checks that all of `optim` shares."""

from collections.abc import Callable, Container
from typing import Any

import numpy as np

from opruntime import models, trees
from opruntime.backends.base import Array
from opruntime.errors import type_name
from opruntime.tracing.tensor import is_array, is_tensor
from opruntime.trees import Path


def is_floating(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and (leaf.dtype.kind == "f" or leaf.dtype.name == "bfloat16")


def is_trained(path: Path, leaf: Any) -> bool:
    return models.is_parameter(leaf) if models.is_inside_object(path) else is_floating(leaf)


def map_parameters(function: Callable[[Array], Any], params: Any) -> Any:
    """A tree like `params`, with None for what is not trained."""
    return models.map_with_paths(lambda path, leaf: function(leaf) if is_trained(path, leaf) else None, params)


def is_half(leaf: Any) -> bool:
    return is_floating(leaf) and leaf.dtype.itemsize == 2


def working_dtype(array: Array) -> np.dtype[Any]:
    """Half precision is too coarse for running averages and sums of squares."""
    return array.dtype if array.dtype.itemsize > 2 else np.dtype(np.float32)


def widened(array: Array) -> Array:
    return array.astype(working_dtype(array), copy=False)


def trainable(params: Any) -> dict[Path, Array]:
    """The floating-point arrays of `params`, checked to be fit for updates in place."""
    found: dict[Path, Array] = {}
    first_paths: dict[int, Path] = {}
    for path, leaf in models.leaves_by_path(params).items():
        if not is_trained(path, leaf) and models.is_inside_object(path):
            continue
        name = trees.spell("params", path)
        if hasattr(leaf, "dtype") and leaf.dtype.kind == "c":
            raise TypeError(f"{name} is complex; keep its real and imaginary parts as two arrays")
        if not is_floating(leaf):
            continue
        if not (leaf._writeable if is_tensor(leaf) else is_array(leaf) and getattr(leaf.flags, "writeable", True)):
            raise TypeError(f"{name} cannot be updated in place; make it a writable array with np.array")
        if first_paths.setdefault(id(leaf), path) != path:
            first = trees.spell("params", first_paths[id(leaf)])
            raise ValueError(f"{first} and {name} are one array; keep it once in params, and use it twice in the loss")
        found[path] = leaf
    if not found:
        kinds = {f"{x.dtype} arrays" if hasattr(x, "dtype") else f"a {type_name(x)}" for x in trees.leaves(params)}
        problem = "params holds no floating-point array" + (f", only {' and '.join(sorted(kinds))}" if kinds else "")
        raise ValueError(f"{problem}; give an array, or dicts, lists, tuples and objects that hold them")
    return found


def gradients_for(arrays: dict[Path, Array], grads: Any, known: Container[Path]) -> dict[Path, Array]:
    """The gradient of each of `arrays`, but for those whose gradient is None.

    An object may gain arrays that are not `known`, such as a cached activation. They need none.
    """
    given = {path: None if models.is_setting(path, x) else x for path, x in models.leaves_by_path(grads).items()}
    problems = [
        f"{trees.spell('grads', path)} belongs to no floating-point array in params"
        for path, gradient in given.items()
        if path not in arrays and gradient is not None
    ]
    for path, array in arrays.items():
        name, gradient = trees.spell("grads", path), given.get(path)
        if gradient is None:
            is_needed = path in known or not models.is_inside_object(path)
            if is_needed and not any(path[:length] in given for length in range(len(path) + 1)):
                problems.append(f"{name} is missing; give None to leave a parameter as it is")
        elif not hasattr(gradient, "shape"):
            problems.append(f"{name} is a {type(gradient).__name__}, not an array")
        elif gradient.shape != array.shape:
            problems.append(f"{name} has shape {gradient.shape}, not {array.shape}")
    if problems:
        raise ValueError("\n  ".join(["the gradients do not fit the parameters:", *problems]))
    return {path: given[path] for path in arrays if given.get(path) is not None}


def scalar_beside(params: Any, number: Any, dtype: Any) -> Array:
    """A 0-d array on the device of `params`."""
    like = next(iter(trainable(params).values()))
    return np.full_like(like, number, dtype, shape=(1,)).reshape(()).copy()  # CuPy takes `shape=()` for no shape given


def require(is_met: Any, name: str, rule: str, value: Any) -> None:
    if not is_met:
        raise ValueError(f"{name} must be {rule}, not {value!r}")
