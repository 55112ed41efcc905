"""How NumPy hands its calls over to us. The `ops` package fills these tables."""

from collections.abc import Callable
from typing import Any


class Handlers:
    ufunc: Callable[..., Any]  # (ufunc, method, inputs, keywords)
    function: Callable[..., Any]  # (function, arguments, keywords)


handlers = Handlers()


class Overrides:
    """NumPy's two dispatch protocols."""

    __slots__ = ()

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **keywords: Any) -> Any:
        return handlers.ufunc(ufunc, method, inputs, keywords)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        return handlers.function(function, arguments, keywords)
