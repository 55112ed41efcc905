"""Functions on trees, called as those of `jax.tree`.

A tree is a nest of dicts, lists, tuples, namedtuples, dataclasses and objects that hold arrays. None is a tree without
leaves, and so are an object's settings. The leaves of a dict come in the order of its sorted keys.
"""

from collections.abc import Callable, Iterable
from typing import Any

from opruntime import models, trees
from opruntime.jit.under_gradient import call_under_gradient
from opruntime.primitives.dispatch import state

__all__ = ["Structure", "flatten", "leaves", "map", "structure", "unflatten"]

IsLeaf = Callable[[Any], bool] | None


class _Slot:
    dtype = None  # to `models`, it is an array

    def __repr__(self) -> str:
        return "*"


class _Whole:
    """Keeps `models` from looking into a container."""

    dtype = None

    def __init__(self, item: Any) -> None:
        self.item = item


def _map_with_paths(function: Callable[[trees.Path, Any], Any], tree: Any, is_leaf: IsLeaf = None) -> Any:
    def wrapped(item: Any) -> Any:
        if is_leaf and is_leaf(item):
            return _Whole(item)
        pairs = trees.children(item)
        return item if pairs is None else trees.rebuilt(item, {key: wrapped(child) for key, child in pairs})

    def visit(path: trees.Path, leaf: Any) -> Any:
        if type(leaf) is _Whole:
            return function(path, leaf.item)
        return (
            leaf
            if leaf is None or (models.is_inside_object(path) and models.is_setting(path, leaf))
            else function(path, leaf)
        )

    tree = state.context.opened(tree)
    return models.map_with_paths(visit, wrapped(tree) if is_leaf else tree)


def _outline(tree: Any, paths: list[trees.Path], path: trees.Path = ()) -> Any:
    """Hashable, and equal for equal structures. It adds the paths of the leaves to `paths`, in their order."""
    if type(tree) is _Slot:
        paths.append(path)
        return _Slot
    pairs = models.children(tree) if models.holds_array(tree) or not models.is_inside_object(path) else None
    if pairs is None:
        return None
    if isinstance(tree, dict) and type(tree).__name__ != "OrderedDict":
        pairs.sort(key=lambda pair: pair[0])
    return type(tree), tuple([(key, _outline(child, paths, (*path, key))) for key, child in pairs])


class Structure:
    """A tree without its leaves."""

    def __init__(self, skeleton: Any, own: Iterable[trees.Path]) -> None:
        self._skeleton, paths, visited = skeleton, [], set(own)  # type: ignore[var-annotated]
        self._outline = _outline(skeleton, paths)
        self._paths = [path for path in paths if path in visited]  # an array that an object has twice is one leaf

    @property
    def num_leaves(self) -> int:
        return len(self._paths)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structure) and self._outline == other._outline

    def __hash__(self) -> int:
        return hash(self._outline)

    def __repr__(self) -> str:
        return f"Structure({self._skeleton!r})"


def flatten(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], Structure]:
    """The leaves, and what `unflatten` needs to make the tree again."""
    found: dict[trees.Path, Any] = {}

    def slot(path: trees.Path, leaf: Any) -> _Slot:
        found[path] = leaf
        return _Slot()

    shape = Structure(_map_with_paths(slot, tree, is_leaf), found)
    return [found[path] for path in shape._paths], shape


def unflatten(treedef: Structure, leaves: Iterable[Any]) -> Any:
    given = list(leaves)
    if len(given) != treedef.num_leaves:
        raise ValueError(f"unflatten: the structure has {treedef.num_leaves} leaves, not {len(given)}")
    found = dict(zip(treedef._paths, given, strict=True))
    return _map_with_paths(lambda path, _: found[path], treedef._skeleton)


def leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    return flatten(tree, is_leaf)[0]


def structure(tree: Any, is_leaf: IsLeaf = None) -> Structure:
    return flatten(tree, is_leaf)[1]


def map(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: IsLeaf = None) -> Any:
    """A tree like `tree` that holds `f(leaf, *what the other trees have in its place)`."""
    found, shape = flatten(tree, is_leaf)
    columns = [_parts_at(shape._outline, state.context.opened(other), ()) for other in rest]
    pairs = zip(found, shape._paths, strict=True)
    results = [call_under_gradient(f, [leaf, *[column[path] for column in columns]], {}) for leaf, path in pairs]
    return unflatten(shape, results)


def _parts_at(outline: Any, tree: Any, path: trees.Path) -> dict[trees.Path, Any]:
    """What `tree` has where the outline has leaves."""
    if outline is _Slot or outline is None:
        return {path: tree}
    (kind, parts), children = outline, dict(models.children(tree) or ())
    if type(tree) is not kind or children.keys() != dict(parts).keys():
        raise ValueError(f"tree.map: the trees differ in structure at {trees.spell('tree', path)}")
    return {at: x for key, part in parts for at, x in _parts_at(part, children[key], (*path, key)).items()}
