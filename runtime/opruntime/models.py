"""Trees that may also hold instances of plain classes, which is how NumPy users write models.

An object's attributes are its children. Inside one, only writable floating-point arrays are parameters, and what is
met twice, such as a tied weight or a layer's parent, counts once.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from types import FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from opruntime import trees
from opruntime.trees import Attribute, Path

_IMMUTABLE_TYPE = 1 << 8  # in `type.__flags__`
_ARRAY_PROTOCOLS = ("__array__", "__array_ufunc__", "__array_priority__", "__dlpack__")


def is_inside_object(path: Path) -> bool:
    return Attribute in map(type, path)


@lru_cache(maxsize=1024)
def _is_plain_class(kind: type) -> bool:
    def is_plain(base: type) -> bool:
        package = str(base.__module__).partition(".")[0]
        if package in ("abc", "typing") or base in (object, SimpleNamespace):
            return True
        if package == "opruntime":
            return False
        is_system = package in sys.stdlib_module_names
        return not (is_system or base.__flags__ & _IMMUTABLE_TYPE)

    is_other = kind is object or any(hasattr(kind, name) for name in (*_ARRAY_PROTOCOLS, "__dataclass_fields__"))
    return not is_other and all(map(is_plain, kind.__mro__))


def is_object(item: Any) -> bool:
    """Of a class that is written in Python, and is no container, array or part of the standard library."""
    kind: Any = type(item)
    return _is_plain_class(kind)


def attributes_of(item: Any) -> dict[str, Any]:
    """Without running any of its code."""
    found = {}
    for base in type(item).__mro__:
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            with suppress(AttributeError):  # it is not set
                if type(member) is MemberDescriptorType:
                    found[name] = member.__get__(item)
    with suppress(AttributeError):
        found |= object.__getattribute__(item, "__dict__")
    return found


def children(tree: Any) -> list[tuple[Any, Any]] | None:
    if is_object(tree):
        return [(Attribute(name), value) for name, value in attributes_of(tree).items()]
    pairs = trees.children(tree)
    return None if pairs is None else list(pairs)


def _is_array(leaf: Any) -> bool:
    return hasattr(type(leaf), "dtype") and not is_object(leaf)


def holds_array(tree: Any, seen: set[int] | None = None) -> bool:
    seen = set() if seen is None else seen

    def holds(leaf: Any) -> bool:
        leaf = leaf.__self__ if type(leaf) is MethodType else leaf
        if not is_object(leaf) or id(leaf) in seen:
            return _is_array(leaf)
        seen.add(id(leaf))
        return any(holds_array(value, seen) for value in attributes_of(leaf).values())

    return any(map(holds, trees.leaves(tree)))


def map_with_paths(function: Callable[[Path, Any], Any], tree: Any, *, whole: bool = False) -> Any:
    """As `trees.map_with_paths`. An object gives a new one of its class, whose `__init__` is not called.

    An object or an attribute that holds no array is one leaf, unless `whole`, which also visits a tied array twice.
    """
    made: dict[int, Any] = {}

    def visit(path: Path, leaf: Any) -> Any:
        if not made and type(leaf) is np.ndarray:  # most trees hold nothing else
            return function(path, leaf)
        if id(leaf) in made:
            return made[id(leaf)]
        if is_object(leaf) and (whole or holds_array(leaf)):
            twin = made[id(leaf)] = (SimpleNamespace if isinstance(leaf, SimpleNamespace) else object).__new__(
                type(leaf)
            )
            for name, value in attributes_of(leaf).items():
                inner = (*path, Attribute(name))
                is_opened = whole or trees.children(value) is None or holds_array(value)
                result = trees.map_with_paths(visit, value, inner) if is_opened else function(inner, value)
                object.__setattr__(twin, name, result)
            return twin
        if type(leaf) is MethodType and is_object(leaf.__self__) and holds_array(leaf.__self__):
            return MethodType(leaf.__func__, visit((*path, Attribute("__self__")), leaf.__self__))
        result = function(path, leaf)
        return made.setdefault(id(leaf), result) if not whole and is_inside_object(path) and _is_array(leaf) else result

    try:
        return trees.map_with_paths(visit, tree)
    finally:
        # It refers to itself, which would keep `function` and its arrays until a collection.
        visit = None  # type: ignore[assignment]


def map_leaves(function: Callable[[Any], Any], tree: Any, *, whole: bool = False) -> Any:
    return map_with_paths(lambda _, leaf: function(leaf), tree, whole=whole)


def leaves_by_path(tree: Any, *, whole: bool = False) -> dict[Path, Any]:
    found: dict[Path, Any] = {}
    map_with_paths(found.setdefault, tree, whole=whole)
    return found


def arrays_by_path(tree: Any) -> dict[Path, Any]:
    """The leaves, but for None and the settings."""
    found = leaves_by_path(tree)
    return {path: leaf for path, leaf in found.items() if leaf is not None and not is_setting(path, leaf)}


def is_setting(path: Path, leaf: Any) -> bool:
    """Whether it is an object without arrays, or lies inside an object and is no array."""
    return not _is_array(leaf) and (is_inside_object(path) or is_object(leaf))


def map_arrays(function: Callable[[Any], Any], tree: Any) -> Any:
    """None and the settings stay as they are."""
    return map_with_paths(lambda path, x: x if x is None or is_setting(path, x) else function(x), tree)


def is_parameter(leaf: Any) -> bool:
    """Whether, inside an object, it has a gradient and is trained."""
    if not _is_array(leaf) or not (leaf.dtype.kind == "f" or getattr(leaf.dtype, "name", "") == "bfloat16"):
        return False
    if hasattr(type(leaf), "_writeable"):  # a Tensor
        return leaf._writeable and not leaf._is_scalar
    return hasattr(leaf, "flags") and getattr(leaf.flags, "writeable", True)


def captured_by(function: Any, depth: int = 4) -> list[Any]:
    """What a closure, a partial or a wrapper holds, and what those hold in turn."""
    found = [getattr(function, "__wrapped__", None)]
    if isinstance(function, partial):
        found += [function.func, *function.args, *function.keywords.values()]
    elif type(function) is MethodType:
        found.append(function.__self__)
    elif type(function) is FunctionType:
        found += function.__defaults__ or ()
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is empty
                found.append(cell.cell_contents)
    return found + [inner for item in found if depth and callable(item) for inner in captured_by(item, depth - 1)]
