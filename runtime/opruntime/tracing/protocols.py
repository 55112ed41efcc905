"""How NumPy hands its calls over to us."""

from collections.abc import Callable
from typing import Any


class Handlers:
    """All that a tensor needs from the stage above it. `ops/shortcuts.py` provides it, once."""

    ufunc: Callable[[Any, str, tuple[Any, ...], dict[str, Any]], Any]  # ufunc, method, inputs, keywords
    function: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # function, arguments, keywords


handlers = Handlers()


class Overrides:
    """NumPy's two dispatch protocols."""

    __slots__ = ()

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **keywords: Any) -> Any:
        return handlers.ufunc(ufunc, method, inputs, keywords)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        return handlers.function(function, arguments, keywords)
