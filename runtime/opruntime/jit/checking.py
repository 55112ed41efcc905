"""OPRUNTIME_CHECK=1."""

from typing import Any


def checked_call(jitted: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return jitted._call_compiled(arguments, keywords)
