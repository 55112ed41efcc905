"""The distributions of `scipy.stats`, each of whose methods is one library call in a traced step."""

from collections.abc import Callable
from functools import partial
from typing import Any

from opruntime.errors import trace_error
from opruntime.primitives.dispatch import is_tracing


def is_distribution(item: Any) -> bool:
    kind = type(item)
    return str(kind.__module__).startswith("scipy.stats.") and kind.__name__.endswith(("_gen", "_frozen"))


class TracedDistribution:
    """Stands in for `norm`, or with `parameters` for `norm(0, 1)`. `call` applies a function to traced values."""

    def __init__(self, original: Any, call: Callable[..., Any], parameters: Any = None) -> None:
        self.original, self._call, self._parameters = original, call, parameters

    def __call__(self, *arguments: Any, **keywords: Any) -> "TracedDistribution":
        return TracedDistribution(self.original, self._call, (arguments, keywords))

    def __getattr__(self, name: str) -> Any:
        original, parameters = object.__getattribute__(self, "original"), self._parameters
        if name.startswith("_") or not callable(getattr(original, name, None)):
            return getattr(_frozen(original, parameters), name)

        if name == "rvs" and is_tracing():
            raise trace_error("SciPy's rvs would draw only once", "Use np.random, or draw outside the step.")

        def method(parameters: Any, /, *arguments: Any, **keywords: Any) -> Any:
            return getattr(_frozen(original, parameters), name)(*arguments, **keywords)

        method.__name__ = f"scipy.stats.{type(original).__name__.removesuffix('_gen')}.{name}"
        return partial(self._call, method, parameters)


def _frozen(distribution: Any, parameters: Any) -> Any:
    return distribution if parameters is None else distribution(*parameters[0], **parameters[1])
