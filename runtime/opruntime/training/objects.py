"""The objects in a saved tree: what of them is saved, and how that comes back into them."""

from collections.abc import Sized
from enum import Enum
from typing import Any

import numpy as np

from opruntime import models, trees
from opruntime.tracing.tensor import is_array
from opruntime.training import generators
from opruntime.training.leaves import is_numeric, real_array
from opruntime.trees import Attribute, Path


class Fields(dict[Any, Any]):
    """The data of one object."""


LEFT_OUT = "<not saved>"  # in a container, where there was a function or an object that is saved elsewhere


class Absent:
    """In place of an attribute, it means that there is none."""


def data_of(tree: Any) -> Any:
    """`tree` with `Fields` for its objects. Their functions, and objects that were met before, are left out."""
    seen: set[int] = set()

    def is_left_out(item: Any) -> bool:
        return id(item) in seen if models.is_object(item) else _is_code(item)

    def converted(path: Path, leaf: Any) -> Any:
        if (models.is_object(leaf) or models.is_inside_object(path)) and is_left_out(leaf):
            return LEFT_OUT
        if not models.is_object(leaf):
            return leaf
        seen.add(id(leaf))
        fields = Fields()
        for name, value in models.children(leaf) or ():
            if not is_left_out(value):
                fields[name] = trees.map_with_paths(converted, value, (*path, name))
        return fields

    return trees.map_with_paths(converted, tree)


def _is_code(item: Any) -> bool:
    """Such as a function, a dtype or a logger. A set or a sparse matrix may hold what was learnt, so it is not."""
    if item is None or is_numeric(item) or generators.kind_of(item) or trees.children(item) is not None:
        return False
    is_constant = isinstance(item, frozenset | range | bytes | type | np.dtype)
    return is_constant or not (isinstance(item, Sized | int) or type(item).__name__ in ("Generator", "RandomState"))


def fixed_attributes(data: Any) -> set[Path]:
    """Those that hold arrays or generators, or are strings. A file must match them, and decides what the others are."""
    fixed = set()
    for path, leaf in trees.leaves_by_path(data).items():
        if is_array(real_array(leaf)) or generators.kind_of(leaf):
            fixed |= {path[: length + 1] for length in range(len(path))}
        elif isinstance(leaf, str):
            fixed.add(path)
    return fixed


def take_free_attributes(own: Any, saved: Any, fixed: set[Path], path: Path = ()) -> dict[Path, Any]:
    """Removes from two results of `data_of` the attributes that steps may create or reshape, such as a cache or a log.

    Returns what the file has for each.
    """
    free: dict[Path, Any] = {}
    if isinstance(own, Fields) and isinstance(saved, Fields):
        for name in map(Attribute, own | saved):
            if (*path, name) not in fixed and _is_plain(own.get(name)) and _is_plain(saved.get(name)):
                ours, theirs = own.pop(name, None), saved.pop(name, Absent)
                if theirs is not Absent or models.holds_array(ours):  # a setting that is newer than the file stays
                    free[*path, name] = theirs
    children = dict(trees.children(saved) or ())
    for key, child in trees.children(own) or ():
        if key in children:
            free |= take_free_attributes(child, children[key], fixed, (*path, key))
    return free


def _is_plain(data: Any) -> bool:
    """Whether it has no class or function that would have to come from the code."""
    pairs = trees.children(data)
    if pairs is None:
        return not (isinstance(data, str) and data == LEFT_OUT) and not isinstance(data, Enum)
    return type(data) in (dict, list, tuple) and all(_is_plain(child) for _, child in pairs)


def with_value(tree: Any, path: Path, value: Any) -> Any:
    """`tree` with `value` at `path`. All containers but tuples change in place, since the user holds them."""
    if not path:
        return value
    key, is_indexed = path[0], isinstance(tree, dict | list | tuple) and not hasattr(tree, "_fields")
    before = tree[key] if is_indexed else getattr(tree, key, Absent)
    after = with_value(before, path[1:], value)
    if after is before:
        return tree
    if isinstance(tree, tuple):
        return trees.rebuilt_tuple(type(tree), [after if k == key else x for k, x in trees.children(tree) or ()])
    if is_indexed:
        tree[key] = after
    elif after is Absent:
        object.__delattr__(tree, key)
    else:
        object.__setattr__(tree, str(key), after)
    return tree
