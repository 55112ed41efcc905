"""Finds the native code for each operation: a link of a chain, a routine of ours, or a loop of NumPy's."""

import ctypes
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from opruntime.backends.cpu import library
from opruntime.backends.cpu._ufunc_loops import inner_loop

BOOL, FLOAT16, FLOAT32, FLOAT64 = map(np.dtype, (np.bool_, np.float16, np.float32, np.float64))
CHAIN_FLOATS: dict[Any, np.dtype[Any]] = {FLOAT32: FLOAT32, FLOAT64: FLOAT64}  # the values compare by identity

# What a chain can do to floats, and about how many cycles that takes for a vector.
FLOAT_LINKS = {
    "negative": 0.5, "absolute": 0.5, "square": 0.5, "sign": 1.5, "sqrt": 5, "exp": 8, "expm1": 11,
    "log": 12, "log1p": 17, "tanh": 9, "erf": 18,
    "add": 0.5, "subtract": 0.5, "multiply": 0.5, "divide": 3, "maximum": 1, "minimum": 1,
    "less": 0.5, "less_equal": 0.5, "equal": 0.5, "not_equal": 0.5,
    "multiply_add": 1, "multiply_subtract": 1, "where": 1,
}  # fmt: skip
MASK_LINKS = frozenset(["logical_and", "logical_or", "logical_xor", "logical_not"])
_OWN_ROUTINES = frozenset(["iota", "random_bits", "integer_power", "check_index"])
_SLOW_WITH_SCALARS = frozenset(["logical_and", "logical_or", "maximum", "minimum", "fmax", "fmin", "ldexp", "arctan2"])
_BLOCK_SIZES = 4


class Kind(IntEnum):
    """Where a link finds an operand. pyx/kernels/loop_links.cpp has the same list."""

    ABSENT = 0
    TILE = 1
    SPILL = 2
    SCALAR = 3
    BOOL_TILE = 4
    BOOL_SCALAR = 5


class Routine(NamedTuple):
    function: int
    details: tuple[int, int] = (0, 0)


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "V" and dtype.name == "bfloat16"


_find_link = library.LIBRARY.loop_find_link
_find_link.restype = ctypes.POINTER(ctypes.c_int64 * _BLOCK_SIZES)


@cache
def link_handlers(name: str, itemsize: int, first: Kind, second: Kind) -> list[int]:
    return list(_find_link(name.encode(), itemsize, first, second).contents)


@cache
def chain_function(dtype: np.dtype[Any]) -> int:
    return library.kernel(f"loop_chain_{dtype.name}")


def _cast_name(source: np.dtype[Any], target: np.dtype[Any]) -> str:
    return f"loop_cast_{source.name}_{target.name}"


@cache
def cast_stopover(source: np.dtype[Any], target: np.dtype[Any]) -> np.dtype[Any] | None:
    """The dtype to go through, if no single routine or link does this cast. Going through it changes no result."""
    if hasattr(library.LIBRARY, _cast_name(source, target)) or (source == BOOL and target in CHAIN_FLOATS):
        return None
    for dtype in (source, target):
        if dtype.kind == "c":
            return np.finfo(dtype).dtype
    return FLOAT32 if any(dtype == FLOAT16 or is_bfloat16(dtype) for dtype in (source, target)) else np.dtype(np.int64)


@cache
def routine(op: str, dtypes: tuple[np.dtype[Any], ...], detail: Any) -> Routine:
    """`dtypes` are those of the step's views. A fold's detail is its ufunc's name, and a check's its fault code."""
    result = dtypes[-1]
    if op in ("copy", "expand", "gather", "where"):
        return Routine(library.kernel(f"loop_{op}_{result.itemsize}"))
    if op in _OWN_ROUTINES:
        return Routine(library.kernel(f"loop_{op}"), (detail or 0, 0))
    if op == "cast":
        return Routine(library.kernel(_cast_name(*dtypes)))
    if op in ("maximum", "minimum") and result.name in ("int32", "int64"):
        return Routine(library.kernel(f"loop_{op}_{result.name}"))
    if op in _SLOW_WITH_SCALARS and dtypes[0].itemsize == dtypes[1].itemsize <= 8:
        function = library.kernel(f"loop_ufunc_without_scalars_{dtypes[0].itemsize}")
        return Routine(function, inner_loop(getattr(np, op), dtypes))
    if op == "power" and result in CHAIN_FLOATS:
        return Routine(library.kernel(f"loop_power_{result.name}"), inner_loop(np.power, dtypes))
    if op != "fold":
        return Routine(library.kernel(f"loop_ufunc_{len(dtypes) - 1}"), inner_loop(getattr(np, op), dtypes))
    if dtypes[0] != result:
        return Routine(library.kernel("loop_fold_count"))
    if result in CHAIN_FLOATS or result == np.int64:
        return Routine(library.kernel(f"loop_fold_{detail}_{result.name}"))
    return Routine(library.kernel("loop_fold_ufunc"), inner_loop(getattr(np, detail), (result,) * 3))


@cache
def identity(ufunc: str, dtype: np.dtype[Any]) -> bytes:
    """The reduction of no elements."""
    value: Any
    if ufunc in ("add", "multiply"):
        value = ufunc == "multiply"
    elif dtype.kind in "iu":
        value = np.iinfo(dtype).max if ufunc == "minimum" else np.iinfo(dtype).min
    elif dtype == BOOL:
        value = ufunc == "minimum"
    else:
        bound = np.inf if ufunc == "minimum" else -np.inf
        value = complex(bound, bound) if dtype.kind == "c" else bound
    return dtype.type(value).tobytes()
