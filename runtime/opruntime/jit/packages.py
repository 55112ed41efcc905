"""Whose code a function is. It decides what is worth interpreting, and never what is right."""

import os
import site
from functools import cache
from typing import Any

ARRAY_LIBRARIES = frozenset({"numpy", "scipy", "cupy", "cupyx"})


def package_of(item: Any) -> str:
    """Of a function, a class, or else an object's class."""
    scope = getattr(item, "__globals__", None)
    module = scope.get("__name__") if type(scope) is dict else getattr(item, "__module__", None)
    return str(module or type(item).__module__).partition(".")[0]


def is_users(filename: str, scope: dict[str, Any], package: str) -> bool:
    """Whether the code is not installed, or else belongs to `package`, which is that of the step."""
    own = str(scope.get("__name__")).partition(".")[0]
    return own != "opruntime" and own not in ARRAY_LIBRARIES and (own == package or not _is_installed(filename))


@cache
def _is_installed(filename: str) -> bool:
    folders = [os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages()]
    return filename.startswith(("<frozen ", *(folder + os.sep for folder in folders)))
