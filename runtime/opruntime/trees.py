"""Nested dicts, lists, tuples, namedtuples and dataclasses, taken apart and put together."""

import copy
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

MAX_DEPTH = 200

Path = tuple[Any, ...]  # the keys that lead to a leaf


class Attribute(str):
    """A key that names an attribute of a plain object. See models.py."""


def children(tree: Any) -> Iterable[tuple[Any, Any]] | None:
    """The (key, child) pairs of a container, or None for a leaf."""
    kind = type(tree)
    if issubclass(kind, dict):
        return tree.items()
    if issubclass(kind, (list, tuple)):
        return zip(tree._fields, tree, strict=True) if hasattr(kind, "_fields") else enumerate(tree)
    if hasattr(kind, "__dataclass_fields__"):
        return [(field.name, getattr(tree, field.name)) for field in dataclasses.fields(tree)]
    return None


def rebuilt_tuple(kind: Any, items: Iterable[Any]) -> Any:
    return kind._make(items) if hasattr(kind, "_make") else kind(items)


def rebuilt(tree: Any, entries: dict[Any, Any]) -> Any:
    kind = type(tree)
    if issubclass(kind, (list, tuple)):
        return rebuilt_tuple(kind, entries.values())
    if kind is dict:
        return entries
    twin = copy.copy(tree)
    for key, child in entries.items():
        if isinstance(twin, dict):
            twin[key] = child
        else:
            object.__setattr__(twin, key, child)  # frozen dataclasses too
    return twin


def map_with_paths(function: Callable[[Path, Any], Any], tree: Any, path: Path = ()) -> Any:
    """A tree of the same structure that holds `function(keys that lead to the leaf, leaf)`."""
    if hasattr(type(tree), "_as_tree"):  # a tracer's stand-in for something from outside the step
        tree = tree._as_tree()
    pairs = children(tree)
    if pairs is None:
        return function(path, tree)
    if len(path) >= MAX_DEPTH:
        raise ValueError(f"containers are nested more than {MAX_DEPTH} deep; does one contain itself?")
    return rebuilt(tree, {key: map_with_paths(function, child, (*path, key)) for key, child in pairs})


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    return map_with_paths(lambda _, leaf: function(leaf), tree)


def leaves_by_path(tree: Any) -> dict[Path, Any]:
    found: dict[Path, Any] = {}
    map_with_paths(found.setdefault, tree)
    return found


def leaves(tree: Any) -> list[Any]:
    return list(leaves_by_path(tree).values())


def with_leaves(tree: Any, replacements: Iterable[Any]) -> Any:
    remaining = iter(replacements)
    return map_with_paths(lambda _path, _leaf: next(remaining), tree)


def spell(name: str, path: Path) -> str:
    """As in `params['w'][0]`."""
    return name + "".join(f".{key}" if type(key) is Attribute else f"[{key!r}]" for key in path)


def dotted(path: Path) -> str:
    """As in `w.0`."""
    return ".".join(map(str, path)) if path else "value"
