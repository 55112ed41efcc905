"""Gradients of solvers and factorisations.

Where a function reads one triangle of a Hermitian matrix, the gradient is that among Hermitian matrices, as in PyTorch
and JAX. Where a factor is unique only up to signs or a choice of basis, it is right for a loss that ignores those.
"""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from opruntime.ops.host.library import call_library
from opruntime.ops.host.library_gradients import Terms, conjugated, gradient_of
from opruntime.primitives.dispatch import apply
from opruntime.primitives.views import STOP_GRADIENT, iota
from opruntime.tracing.scalars import as_size
from opruntime.tracing.tensor import is_tensor, read, wrap

Arrays = Sequence[Any]


def _alone(a: Any, *options: Any, **named: Any) -> bool:
    return not any(map(is_tensor, (*options, *named.values())))


_in_numpy = partial(gradient_of, "numpy.linalg", on_matrices=True, takes_stacks=_alone)
_in_scipy = partial(gradient_of, "scipy.linalg", on_matrices=True)


def _scipy(name: str, *arguments: Any, **keywords: Any) -> Any:
    return call_library(getattr(sys.modules["scipy.linalg"], name), arguments, keywords)


def _adjoint(x: Any) -> Any:
    return conjugated(np.swapaxes(x, -1, -2))


def _hermitian_part(x: Any) -> Any:
    return (x + _adjoint(x)) / 2


def _below(x: Any) -> Any:
    """1 below the diagonal of a matrix like `x`, 0 on it and -1 above it."""
    rows, columns = (wrap(iota(as_size(size))) for size in x.shape[-2:])
    return np.sign(rows[:, None] - columns)


def _triangle(x: Any, lower: Any, *, strictly: bool = False) -> Any:
    """`lower` may be traced, as is the one that `cho_factor` returns."""
    return np.where(_below(x) * (2 * lower - 1) >= strictly, x, 0)


def _diagonal_matrix(entries: Any) -> Any:
    index = wrap(iota(as_size(entries.shape[-1])))
    return np.where(index[:, None] == index, entries[..., None, :], 0)


def _reciprocal_gaps(entries: Any) -> Any:
    """`1 / (entries[j] - entries[i])` at (i, j), and 0 on the diagonal."""
    gaps = entries[..., None, :] - entries[..., :, None]
    is_diagonal = _below(gaps) == 0
    return np.where(is_diagonal, 0, 1 / np.where(is_diagonal, 1, gaps))


def _or_zeros(cotangents: Arrays, outputs: Arrays) -> list[Any]:
    return [np.zeros_like(out) if g is None else g for g, out in zip(cotangents, outputs, strict=True)]


def _of_system(cotangent: Any, x: Any, b: Any, solve_adjoint: Any) -> tuple[Any, Any]:
    """The cotangents of `a` and `b` in `a @ x = b`."""
    if np.ndim(b) == 1:
        cotangent, x = cotangent[..., None], x[..., None]
    of_b = solve_adjoint(cotangent)
    return lambda: -(of_b @ _adjoint(x)), lambda: of_b[..., 0] if np.ndim(b) == 1 else of_b


@_in_numpy("solve", takes_stacks=lambda a, b: np.ndim(a) == np.ndim(b))
def _solve(cotangents: Arrays, outputs: Arrays, a: Any, b: Any) -> Terms:
    of_a, of_b = _of_system(cotangents[0], outputs[0], b, partial(np.linalg.solve, _adjoint(a)))
    return [(a, of_a), (b, of_b)]


@_in_scipy("solve")
def _scipy_solve(
    cotangents: Arrays,
    outputs: Arrays,
    a: Any,
    b: Any,
    lower: Any = False,
    overwrite_a: Any = False,
    overwrite_b: Any = False,
    check_finite: Any = True,
    assume_a: Any = None,
    transposed: Any = False,
) -> Terms:
    kind = (assume_a or "gen")[:3]
    if kind not in ("gen", "sym", "her", "pos", "upp", "low") or a.ndim < 2 or (transposed and kind != "gen"):
        return []
    mirrored = partial(np.swapaxes, axis1=-1, axis2=-2) if kind == "sym" else _adjoint
    if kind == "gen":
        whole = np.swapaxes(a, -1, -2) if transposed else a
    elif kind in ("upp", "low"):
        whole = _triangle(a, kind == "low")
    else:
        whole = _triangle(a, lower) + mirrored(_triangle(a, lower, strictly=True))
    of_whole, of_b = _of_system(cotangents[0], outputs[0], b, partial(np.linalg.solve, _adjoint(whole)))

    def of_a() -> Any:
        g = of_whole()
        if kind == "gen":
            return np.swapaxes(g, -1, -2) if transposed else g
        return _triangle(g, kind == "low") if kind in ("upp", "low") else (g + mirrored(g)) / 2

    return [(a, of_a), (b, of_b)]


@_in_scipy("solve_triangular")
def _solve_triangular(
    cotangents: Arrays,
    outputs: Arrays,
    a: Any,
    b: Any,
    trans: Any = 0,
    lower: Any = False,
    unit_diagonal: Any = False,
    *unused: Any,
    **unread: Any,
) -> Terms:
    how = {0: "N", 1: "T", 2: "C"}.get(trans, trans)
    options = {"trans": "C" if how == "N" else "N", "lower": lower, "unit_diagonal": unit_diagonal}
    solve = partial(_scipy, "solve_triangular", conjugated(a) if how == "T" else a, check_finite=False, **options)
    of_whole, of_b = _of_system(cotangents[0], outputs[0], b, solve)
    turned = {"N": lambda g: g, "T": lambda g: np.swapaxes(g, -1, -2), "C": _adjoint}[how]
    return [(a, lambda: _triangle(turned(of_whole()), lower, strictly=bool(unit_diagonal))), (b, of_b)]


@_in_scipy("cho_solve")
def _cho_solve(cotangents: Arrays, outputs: Arrays, c_and_lower: Any, b: Any, *unused: Any, **unread: Any) -> Terms:
    c, lower = c_and_lower
    solve = partial(_scipy, "cho_solve", (c, lower), check_finite=False)
    of_whole, of_b = _of_system(cotangents[0], outputs[0], b, solve)

    def of_c() -> Any:
        both, factor = 2 * _hermitian_part(of_whole()), _triangle(c, lower)
        return _triangle(np.where(lower, both @ factor, factor @ both), lower)

    return [(c, of_c), (b, of_b)]


@_in_numpy("inv")
def _inv(cotangents: Arrays, outputs: Arrays, a: Any) -> Terms:
    turned = _adjoint(outputs[0])
    return [(a, lambda: -(turned @ cotangents[0] @ turned))]


@_in_numpy("cholesky")
def _cholesky(cotangents: Arrays, outputs: Arrays, a: Any, upper: Any = False) -> Terms:
    cotangent, factor = (_adjoint(x) if upper else x for x in (cotangents[0], outputs[0]))
    weights = ((_below(factor) + 1) / 2).astype(factor.dtype)  # 1 below the diagonal, 1/2 on it
    inverse = np.linalg.inv(factor)
    return [(a, lambda: _hermitian_part(_adjoint(inverse) @ ((_adjoint(factor) @ cotangent) * weights) @ inverse))]


@_in_scipy("cholesky", "cho_factor")
def _scipy_cholesky(
    cotangents: Arrays, outputs: Arrays, a: Any, lower: Any = False, *unused: Any, **unread: Any
) -> Terms:
    return _cholesky(cotangents, [_triangle(outputs[0], lower)], a, not lower)


@_in_numpy("det")
def _det(cotangents: Arrays, outputs: Arrays, a: Any) -> Terms:
    return [(a, lambda: (cotangents[0] * conjugated(outputs[0]))[..., None, None] * _adjoint(np.linalg.inv(a)))]


_in_scipy("inv")(
    lambda cotangents, outputs, a, *unused, **named: [] if named.get("assume_a") else _inv(cotangents, outputs, a)
)
_in_scipy("det")(lambda cotangents, outputs, a, *unused, **unread: _det(cotangents, outputs, a))


@_in_numpy("slogdet")
def _slogdet(cotangents: Arrays, outputs: Arrays, a: Any) -> Terms:
    of_sign, of_logarithm = cotangents
    if a.dtype.kind == "c" and of_sign is not None:
        of_phase = 1j * (conjugated(outputs[0]) * of_sign).imag
        of_logarithm = of_phase if of_logarithm is None else of_logarithm + of_phase
    if of_logarithm is None:
        return [(a, lambda: np.zeros_like(a))]
    return [(a, lambda: of_logarithm[..., None, None] * _adjoint(np.linalg.inv(a)))]


@_in_numpy("eigh")
def _eigh(cotangents: Arrays, outputs: Arrays, a: Any, UPLO: Any = "L") -> Terms:
    (of_values, of_vectors), (values, vectors) = cotangents, outputs
    core = 0 if of_values is None else _diagonal_matrix(of_values)
    if of_vectors is not None:
        core = core + _reciprocal_gaps(values) * (_adjoint(vectors) @ of_vectors)
    return [(a, lambda: _hermitian_part(vectors @ core @ _adjoint(vectors)))]


@_in_numpy("eigvalsh")
def _eigvalsh(cotangents: Arrays, outputs: Arrays, a: Any, UPLO: Any = "L") -> Terms:
    return _eigh([cotangents[0], None], np.linalg.eigh(a, UPLO), a)


def _leading_columns(cotangent: Any, unitary: Any, count: int) -> tuple[Any, Any]:
    """Those of both. The other columns span their complement, and so turn with them."""
    own = unitary[..., :count]
    if cotangent is None or unitary.shape[-1] == count:
        return cotangent, own
    return cotangent[..., :count] - unitary[..., count:] @ (_adjoint(cotangent[..., count:]) @ own), own


@_in_numpy("svd")
def _svd(
    cotangents: Arrays,
    outputs: Arrays,
    a: Any,
    full_matrices: Any = True,
    compute_uv: Any = True,
    hermitian: Any = False,
) -> Terms:
    if not compute_uv:
        cotangents, outputs = [None, cotangents[0], None], np.linalg.svd(a, False, True, hermitian)
    (of_u, of_s, of_vh), (u, s, vh) = cotangents, outputs
    of_u, u = _leading_columns(of_u, u, s.shape[-1])
    of_v, v = _leading_columns(None if of_vh is None else _adjoint(of_vh), _adjoint(vh), s.shape[-1])

    def of_side(cotangent: Any, own: Any, other: Any) -> Any:
        """For the left vectors. That for the right ones is the adjoint of the same."""
        inner, by_column = _adjoint(own) @ cotangent, s[..., None, :]
        core = _reciprocal_gaps(s * s) * (inner - _adjoint(inner)) * by_column
        if a.dtype.kind == "c":  # the two vectors of a pair share one phase
            core = core + _diagonal_matrix(0.5j * np.diagonal(inner, 0, -2, -1).imag / s)
        found = own @ core
        if own.shape[-2] != own.shape[-1]:
            found = found + (cotangent - own @ inner) / by_column
        return found @ _adjoint(other)

    total = 0 if of_s is None else (u * of_s[..., None, :]) @ _adjoint(v)
    if of_u is not None:
        total = total + of_side(of_u, u, v)
    if of_v is not None:
        total = total + _adjoint(of_side(of_v, v, u))
    return [(a, lambda: _hermitian_part(total) if hermitian else total)]


@_in_numpy("svdvals")
def _svdvals(cotangents: Arrays, outputs: Arrays, x: Any) -> Terms:
    return _svd(cotangents, outputs, x, compute_uv=False)


@_in_numpy("qr")
def _qr(cotangents: Arrays, outputs: Arrays, a: Any, mode: Any = "reduced") -> Terms:
    if mode not in ("reduced", "complete", "r"):
        return []
    if mode == "r":
        cotangents, outputs = [None, cotangents[0]], np.linalg.qr(a)
    (of_q, of_r), (q, r) = _or_zeros(cotangents, outputs), outputs
    rank = a.shape[-2] if a.shape[-2] < a.shape[-1] else a.shape[-1]
    of_q, q = _leading_columns(of_q, q, rank)
    of_r, is_wide = _triangle(of_r[..., :rank, :], False), a.shape[-1] != rank
    if is_wide:  # the square on the left decides q
        of_q = of_q + a[..., rank:] @ _adjoint(of_r[..., rank:])
    square = r[..., :rank, :rank]
    inner = square @ _adjoint(of_r[..., :rank]) - _adjoint(of_q) @ q
    mirrored = _hermitian_part(inner * (_below(inner) + 1).astype(inner.dtype))
    left = _adjoint(np.linalg.solve(square, _adjoint(of_q + q @ mirrored)))
    return [(a, lambda: np.concatenate([left, q @ of_r[..., rank:]], -1) if is_wide else left)]


def _through_pseudoinverse(cotangent: Any, a: Any, inverse: Any) -> Any:
    """Among matrices of the same rank."""
    turned, back = _adjoint(inverse), _adjoint(cotangent)
    left, right = back @ inverse @ turned, turned @ inverse @ back
    return left - a @ (inverse @ left) + right - (right @ inverse) @ a - turned @ cotangent @ turned


@_in_numpy("pinv")
def _pinv(
    cotangents: Arrays, outputs: Arrays, a: Any, rcond: Any = None, hermitian: Any = False, **unread: Any
) -> Terms:
    gradient = _through_pseudoinverse(cotangents[0], a, outputs[0])
    return [(a, lambda: _hermitian_part(gradient) if hermitian else gradient)]


@gradient_of("numpy.linalg", "lstsq")
def _lstsq(cotangents: Arrays, outputs: Arrays, a: Any, b: Any, rcond: Any = None) -> Terms:
    (of_x, of_squares, _, of_s), (x, squares, _, s) = cotangents, outputs
    of_x = np.zeros_like(x) if of_x is None else of_x
    of_x, x, columns = (y[:, None] if np.ndim(b) == 1 else y for y in (of_x, x, b))
    precision = np.finfo(s.dtype).eps
    cutoff = precision * int(max(a.shape)) if rcond is None else precision if rcond < 0 else rcond
    inverse, residual = np.linalg.pinv(a, float(cutoff)), columns - a @ x
    of_b = through_x = _adjoint(inverse) @ of_x
    if of_squares is not None and squares.size:
        of_b = of_b + 2 * residual * of_squares

    def of_a() -> Any:
        unseen = of_x - inverse @ (a @ of_x)  # what lies in the null space
        total = (
            residual @ _adjoint(inverse @ through_x) + (_adjoint(inverse) @ x) @ _adjoint(unseen) - of_b @ _adjoint(x)
        )
        return total if of_s is None else total + _svdvals([of_s], [s], a)[0][1]()

    return [(a, of_a), (b, lambda: of_b[:, 0] if np.ndim(b) == 1 else of_b)]


@_in_scipy("expm")
def _expm(cotangents: Arrays, outputs: Arrays, A: Any) -> Terms:
    """The derivative at `x` along `g` is the upper right block of the exponential of `[[x, g], [0, x]]`."""
    if A.ndim < 2:
        return []
    (cotangent,), size = cotangents, A.shape[-1]
    largest = np.max(np.abs(wrap(apply(STOP_GRADIENT, (read(cotangent),)))), (-2, -1), keepdims=True, initial=0)
    scale, turned = np.where(largest > 0, largest, 1), _adjoint(A)  # a large block would cost squarings, and accuracy
    rows = [np.concatenate(row, -1) for row in ([turned, cotangent / scale], [np.zeros_like(turned), turned])]
    return [(A, lambda: _scipy("expm", np.concatenate(rows, -2))[..., :size, size:] * scale)]
