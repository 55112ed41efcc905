"""A tree as named arrays and an outline in JSON. docs/checkpoints.md has this format, which must stay readable."""

import dataclasses
import math
from collections import namedtuple
from types import SimpleNamespace
from typing import Any

import numpy as np

from opruntime import trees
from opruntime.backends.base import Array
from opruntime.errors import type_name
from opruntime.tracing.tensor import is_array
from opruntime.training import generators
from opruntime.training.leaves import from_other_library, is_number, is_numeric, is_numpy_scalar, on_host, real_array
from opruntime.training.objects import Fields, data_of
from opruntime.training.tensor_files import METADATA, Stored, can_hold
from opruntime.trees import Path

Arrays = dict[str, Array]
Outline = dict[str, Any]


class _UnsaveableError(Exception):
    """The arguments are a path, and what is wrong there."""


def take_apart(tree: Any, name: str = "tree") -> tuple[Outline, Arrays]:
    """The arrays are the tree's own, on their devices. `name` is what an error calls it."""
    arrays: Arrays = {}
    try:
        return _outline(data_of(tree), (), arrays), arrays
    except _UnsaveableError as error:
        raise TypeError(f"{trees.spell(name, error.args[0])} {error.args[1]}") from None


def _outline(tree: Any, path: Path, arrays: Arrays) -> Outline:
    pairs = trees.children(tree)
    if pairs is None:
        return _leaf_outline(tree, path, arrays)
    if len(path) >= trees.MAX_DEPTH:
        raise ValueError(f"containers are nested more than {trees.MAX_DEPTH} deep; does one contain itself?")
    items = [[_plain_key(key, path), _outline(child, (*path, key), arrays)] for key, child in pairs]
    if isinstance(tree, dict):
        return {"kind": "object" if isinstance(tree, Fields) else "dict", "items": items}
    if isinstance(tree, list | tuple) and not hasattr(tree, "_fields"):
        return {"kind": "list" if isinstance(tree, list) else "tuple", "items": items}
    kind = "namedtuple" if isinstance(tree, tuple) else "dataclass"
    return {"kind": kind, "class": type(tree).__name__, "items": items}


def _plain_key(key: Any, path: Path) -> Any:
    if isinstance(key, tuple):
        return [_plain_key(part, path) for part in key]
    plain = key.item() if isinstance(key, np.generic) else key
    if plain is None or isinstance(plain, str | int) or (isinstance(plain, float) and math.isfinite(plain)):
        return plain
    raise _UnsaveableError(path, f"has the key {key!r}, which cannot be saved; use strings, finite numbers or tuples")


def _leaf_outline(leaf: Any, path: Path, arrays: Arrays) -> Outline:
    leaf = real_array(from_other_library(leaf))
    if generators.can_be_rebuilt(leaf):
        return {"kind": "generator", "state": _outline(generators.state_of(leaf), path, arrays)}
    if not is_numeric(leaf):
        if leaf is None or isinstance(leaf, str | int):
            return {"kind": "literal", "value": leaf}
        raise _cannot_save(path, f"a {type_name(leaf)}")
    if isinstance(leaf, np.ma.MaskedArray):
        raise _cannot_save(path, "a masked array")
    array = leaf if is_array(leaf) and not isinstance(leaf, np.ndarray) else on_host(leaf)
    if not can_hold(array.dtype):
        raise _cannot_save(path, f"an array of dtype {array.dtype}")
    name = _unused(trees.dotted(path), arrays)
    arrays[name] = array
    outline = {"kind": "number" if is_number(leaf) else "scalar" if is_numpy_scalar(leaf) else "array", "name": name}
    return outline | {"pairs": True} if array.dtype.name == "complex128" else outline


def _cannot_save(path: Path, what: str) -> _UnsaveableError:
    remedy = "use numeric arrays, numbers, strings, generators and None"
    return _UnsaveableError(path, f"is {what}, which cannot be saved; {remedy}")


def _unused(wanted: str, taken: Arrays) -> str:
    name, count = wanted, 1
    while name in taken or name == METADATA:
        count += 1
        name = f"{wanted}#{count}"
    return name


def put_together(outline: Outline, arrays: Arrays) -> Any:
    """The tree, whose arrays are taken out of `arrays`. No class is imported: each is made anew from its fields."""
    kind = outline["kind"]
    if kind == "literal":
        return outline["value"]
    if kind in ("array", "scalar", "number"):
        array = arrays.pop(outline["name"])
        if outline.get("pairs"):
            array = on_host(array).view(np.complex128).reshape(array.shape[:-1])
        return array if kind == "array" else on_host(array)[()] if kind == "scalar" else on_host(array).item()
    if kind == "generator":
        state = put_together(outline["state"], arrays)
        return generators.rebuilt(trees.map_leaves(lambda x: x.read() if type(x) is Stored else x, state))
    items = {_hashable(key): put_together(child, arrays) for key, child in outline["items"]}
    if kind == "dict":
        return items
    if kind == "object":
        return SimpleNamespace(**items)
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(items.values())
    if kind == "namedtuple":
        return namedtuple(outline["class"], list(items), rename=True)(*items.values())
    if kind == "dataclass":
        return dataclasses.make_dataclass(outline["class"], list(items))(*items.values())
    raise ValueError(f"nothing is of the kind {kind!r}")


def _hashable(key: Any) -> Any:
    return tuple(map(_hashable, key)) if isinstance(key, list) else key
