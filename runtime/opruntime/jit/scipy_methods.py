"""Stand-ins for the methods of SciPy's objects that losses are built from, for calls that are given a tensor.

They are plain Python, so that a trace reads the object's attributes as it does the user's.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opruntime.ops.host import library_scipy, sparse


def _parts(matrix: Any) -> tuple[str, Any, Any]:
    layout = type(matrix).__name__[:3]
    if layout == "coo":
        return layout, matrix._shape, (matrix.data, *matrix.coords)
    if layout in ("csr", "csc"):
        return layout, matrix._shape, (matrix.data, matrix.indices, matrix.indptr)
    return _parts(matrix.tocsr())


def _matrix_times(matrix: Any, other: Any) -> Any:
    return sparse.times(*_parts(matrix), other)


def _times_matrix(matrix: Any, other: Any) -> Any:
    return sparse.times(*_parts(matrix), other.T, True).T


def _of_normal(formula: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def method(distribution: Any, x: Any, loc: Any = 0, scale: Any = 1) -> Any:
        scale = np.asarray(scale, np.float64)
        return np.where(scale > 0, formula((np.asarray(x, np.float64) - loc) / scale, scale), np.nan)[()]

    return method


def _of_frozen(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda frozen, x: method(frozen.dist, x, *frozen.args, **frozen.kwds)


_ROOT_OF_TWO_PI = math.sqrt(2 * math.pi)
_NORMAL = {
    "pdf": _of_normal(lambda z, scale: np.exp(-z * z / 2) / _ROOT_OF_TWO_PI / scale),
    "logpdf": _of_normal(lambda z, scale: -z * z / 2 - math.log(_ROOT_OF_TWO_PI) - np.log(scale)),
    "cdf": _of_normal(lambda z, scale: library_scipy.special("ndtr", z)),
    "sf": _of_normal(lambda z, scale: library_scipy.special("ndtr", -z)),
    "logcdf": _of_normal(lambda z, scale: library_scipy.special("log_ndtr", z)),
    "logsf": _of_normal(lambda z, scale: library_scipy.special("log_ndtr", -z)),
}
_PRODUCTS = {"__matmul__": _matrix_times, "dot": _matrix_times, "__rmatmul__": _times_matrix}
_OLD_PRODUCTS = _PRODUCTS | {"__mul__": _matrix_times, "__rmul__": _times_matrix}


def method_for(owner: Any, name: str, others: list[Any]) -> Callable[..., Any] | None:
    """`others` are the call's other arguments."""
    kind = type(owner)
    if kind.__module__.startswith("scipy.sparse.") and kind.__name__[3:] in ("_array", "_matrix"):
        is_product = owner.ndim == 2 and len(others) == 1 and getattr(others[0], "ndim", 0) in (1, 2)
        return (_OLD_PRODUCTS if kind.__name__.endswith("matrix") else _PRODUCTS).get(name) if is_product else None
    if not kind.__module__.startswith("scipy.stats.") or name not in _NORMAL:
        return None
    if kind.__name__ == "norm_gen":
        return _NORMAL[name]
    return _of_frozen(_NORMAL[name]) if type(getattr(owner, "dist", None)).__name__ == "norm_gen" else None
