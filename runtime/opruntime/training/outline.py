"""A tree as named arrays and an outline in JSON. docs/training.md describes this format, which must stay readable."""

import dataclasses
import math
from collections import namedtuple
from typing import Any

import numpy as np

from opruntime import trees
from opruntime.errors import type_name
from opruntime.tracing.tensor import is_tensor
from opruntime.training.leaves import is_number, is_numeric, is_numpy_scalar, on_host
from opruntime.trees import Path

Arrays = dict[str, np.ndarray[Any, Any]]
Outline = dict[str, Any]

_RESERVED_NAME = "__metadata__"


def dotted(path: Path) -> str:
    return ".".join(map(str, path)) if path else "value"


def take_apart(tree: Any) -> tuple[Outline, Arrays]:
    arrays: Arrays = {}
    return _outline(tree, (), arrays), arrays


def _outline(tree: Any, path: Path, arrays: Arrays) -> Outline:
    pairs = trees.children(tree)
    if pairs is None:
        return _leaf_outline(tree, path, arrays)
    if len(path) >= trees.MAX_DEPTH:
        raise ValueError(f"containers are nested more than {trees.MAX_DEPTH} deep; does one contain itself?")
    items = [[_plain_key(key, path), _outline(child, (*path, key), arrays)] for key, child in pairs]
    if isinstance(tree, dict):
        return {"kind": "dict", "items": items}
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
    place = trees.spell("tree", path)
    raise TypeError(f"{place} has the key {key!r}, which cannot be saved; use strings, finite numbers or tuples")


def _leaf_outline(leaf: Any, path: Path, arrays: Arrays) -> Outline:
    if not is_numeric(leaf):
        if leaf is None or isinstance(leaf, str | int):
            return {"kind": "literal", "value": leaf}
        raise TypeError(_cannot_save(path, f"a {type_name(leaf)}"))
    if not is_tensor(leaf) and isinstance(leaf, np.ma.MaskedArray):
        raise TypeError(_cannot_save(path, "a masked array"))
    array = on_host(leaf)
    if not (array.dtype.kind in "biufc" and array.dtype.char not in "gG") and array.dtype.name != "bfloat16":
        raise TypeError(_cannot_save(path, f"an array of dtype {array.dtype}"))
    name = _unused(dotted(path), arrays)
    outline = {"kind": "number" if is_number(leaf) else "scalar" if is_numpy_scalar(leaf) else "array", "name": name}
    array = np.asarray(array, array.dtype.newbyteorder("="), order="C")  # safetensors ignores strides
    if array.dtype == np.complex128:  # which it lacks
        arrays[name] = array[..., None].view(np.float64)
        return outline | {"pairs": True}
    arrays[name] = array
    return outline


def _cannot_save(path: Path, what: str) -> str:
    place = trees.spell("tree", path)
    return f"{place} is {what}, which cannot be saved; use numeric arrays, numbers, strings and None"


def _unused(wanted: str, taken: Arrays) -> str:
    name, count = wanted, 1
    while name in taken or name == _RESERVED_NAME:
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
            array = array.view(np.complex128).reshape(array.shape[:-1])
        return array if kind == "array" else array[()] if kind == "scalar" else array.item()
    items = {_hashable(key): put_together(child, arrays) for key, child in outline["items"]}
    if kind == "dict":
        return items
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(items.values())
    if kind == "namedtuple":
        return namedtuple(outline["class"], list(items), rename=True)(*items.values())
    if kind == "dataclass":
        return dataclasses.make_dataclass(outline["class"], list(items))(*items.values())
    raise ValueError(f"nothing is of the kind {kind!r}")


def _hashable(key: Any) -> Any:
    return tuple(map(_hashable, key)) if isinstance(key, list) else key
