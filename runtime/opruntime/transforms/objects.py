"""Objects that are differentiated. The function gets a twin of each, and what it changes there reaches the original."""

from collections.abc import Callable
from types import MethodType
from typing import Any

from opruntime import models, trees
from opruntime.primitives.dispatch import state


class Twins:
    """Pairs the parts of `tree` with those of `twin`, which `models.map_with_paths` has made from it."""

    def __init__(self, tree: Any, twin: Any, name: Callable[[trees.Path], str]) -> None:
        self._originals: dict[int, tuple[Any, Any]] = {}  # by the id of the twin, which each keeps alive
        self._before: list[tuple[Any, Any, dict[Any, Any]]] = []
        self._callables: dict[trees.Path, Any] = {}
        self._pair(tree, twin, ())
        owned = {id(original) for _, original in self._originals.values()}
        for path, function in self._callables.items():
            if not owned.isdisjoint(map(id, models.captured_by(function))):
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
                    state.context.rebind(original, str(key), untwinned(after[key]))
            elif changed or len(after) != len(before):
                state.context.rebind(original, None, untwinned([*twin] if isinstance(twin, list) else after))
