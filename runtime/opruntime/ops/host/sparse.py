"""A sparse matrix of SciPy's times an array. The matrix reaches a graph as the arrays that it consists of."""

import sys
from typing import Any

import numpy as np

from opruntime.ops.host.library import call_library
from opruntime.ops.host.library_gradients import Terms, gradient_of

_TRANSPOSED = {"csr": "csc", "csc": "csr", "coo": "coo"}


def sparse_product(layout: str, shape: tuple[int, int], data: Any, first: Any, second: Any, x: Any) -> Any:
    """`first` and `second` are the indices and the pointers, or for the layout coo the rows and the columns."""
    parts = (data, (first, second)) if layout == "coo" else (data, first, second)
    return getattr(sys.modules["scipy.sparse"], f"{layout}_array")(parts, shape=shape) @ x


def times(layout: str, shape: Any, parts: Any, x: Any, is_transposed: bool = False) -> Any:
    data, first, second = parts
    if is_transposed:
        layout, shape = _TRANSPOSED[layout], shape[::-1]
        first, second = (second, first) if layout == "coo" else (first, second)
    return call_library(sparse_product, (layout, tuple(map(int, shape)), data, first, second, x), {})


@gradient_of(__name__, "sparse_product")
def _gradient(
    cotangents: Any, outputs: Any, layout: str, shape: Any, data: Any, first: Any, second: Any, x: Any
) -> Terms:
    parts = np.conjugate(data) if data.dtype.kind == "c" else data, first, second
    return [(x, lambda: times(layout, shape, parts, cotangents[0], is_transposed=True))]
