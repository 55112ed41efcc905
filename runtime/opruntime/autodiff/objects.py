"""Objects that are differentiated. The function gets a twin of each, and what it changes there reaches the original."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from opruntime import models, trees


def rebind(holder: Any, key: Any, value: Any) -> None:
    """The only place where a gradient changes the user's objects and containers. With the key None, all of one."""
    if key is not None:
        object.__setattr__(holder, key, value)
    elif isinstance(holder, list):
        holder[:] = value
    else:
        holder.clear()
        holder.update(value)


class Twins:
    """Pairs the parts of `tree` with those of `twin`, which `models.map_with_paths` has made from it."""

    def __init__(self, tree: Any, twin: Any, name: Callable[[trees.Path], str]) -> None:
        self._originals: dict[int, tuple[Any, Any]] = {}  # by the id of the twin, which each keeps alive
        self._before: list[tuple[Any, Any, dict[Any, Any]]] = []
        self._callables: dict[trees.Path, Any] = {}
        self._pair(tree, twin, ())
        owned = {id(original) for _, original in self._originals.values()}
        for path, function in self._callables.items():
            if not owned.isdisjoint(map(id, _captured(function))):
                problem = f"{name(path)} holds on to the object or one of its arrays, so a gradient would miss it"
                raise TypeError(f"{problem}; make it a method, or an object with __call__")

    def _pair(self, original: Any, twin: Any, path: trees.Path) -> None:
        if twin is original:
            if models.is_inside_object(path):
                found = trees.leaves_by_path(twin) if isinstance(twin, list | tuple | dict) else {(): twin}
                self._callables |= {(*path, *keys): leaf for keys, leaf in found.items() if callable(leaf)}
            return
        if id(twin) in self._originals:
            return
        self._originals[id(twin)] = twin, original
        if type(twin) is MethodType:
            return self._pair(original.__self__, twin.__self__, path)
        pairs, theirs = models.children(twin), dict(models.children(original) or ())
        if (
            pairs is not None
            and not isinstance(twin, tuple)
            and (models.is_object(twin) or models.is_inside_object(path))
        ):
            self._before.append((original, twin, dict(pairs)))
        for key, child in pairs or ():
            self._pair(theirs[key], child, (*path, key))

    def carry_back(self, converted: Callable[[Any], Any]) -> None:
        """As `self.calls += 1` or a new running mean would without a gradient. `converted` is applied to new leaves."""

        def untwinned(item: Any) -> Any:
            if id(item) in self._originals:
                return self._originals[id(item)][1]
            if type(item) is dict:
                return {key: untwinned(value) for key, value in item.items()}
            if type(item) in (list, tuple):
                return type(item)(map(untwinned, item))
            return converted(item)

        for original, twin, before in self._before:
            after = dict(models.children(twin) or ())
            changed = [key for key in after if key not in before or after[key] is not before[key]]
            if not isinstance(twin, list | dict):
                for key in changed:
                    rebind(original, str(key), untwinned(after[key]))
            elif changed or len(after) != len(before):
                rebind(original, None, untwinned([*twin] if isinstance(twin, list) else after))


def _captured(function: Any, depth: int = 4) -> list[Any]:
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
    return found + [inner for item in found if depth and callable(item) for inner in _captured(item, depth - 1)]
