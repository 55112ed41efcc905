"""Matrix and tensor products, `einsum`, and linear algebra with no factorisation."""

import numpy as np

from ops.rows import COMPLEX, EVERY_DTYPE, TYPICAL, Array, M, N, Row

X, Y, SQUARE, LINE, COLUMN = Array(N, M), Array(M, 5), Array(M, M), Array(M), Array(N)
STACK, OTHER_STACK = Array(2, N, M), Array(2, M, 3)
WITH_COMPLEX = (*TYPICAL, COMPLEX[0])
DOMINANT = Array(M, M, then=lambda x: x + 30 * np.eye(len(x), dtype=x.dtype))


def einsum(subscripts, *operands, **options):
    return Row(lambda *arrays: np.einsum(subscripts, *arrays), *operands, **{"grad": True, **options})


ROWS = [
    Row(np.matmul, X, Y, dtypes=EVERY_DTYPE, grad=True),
    Row(lambda x, v, u: (x @ v, u @ x, v @ v), X, LINE, COLUMN, dtypes=EVERY_DTYPE, grad=True),
    Row(lambda s, t, y: (s @ t, s @ y, y.T @ t), STACK, OTHER_STACK, Y, grad=True),
    Row(lambda s, v, t: (s @ v, v @ t), STACK, LINE, OTHER_STACK, grad=True),
    Row(lambda s, t: (s[:, None] @ t, s @ t[:1, None]), STACK, OTHER_STACK, grad=True),
    Row(lambda u, v: (u[:, None] @ v[None], v[None] @ v[:, None]), COLUMN, LINE, grad=True),
    Row(lambda x, y: (x @ y, np.linalg.matmul(x, y)), X, Array(M, 2, dtype="float64")),
    Row(lambda x, y, z: np.matmul(x, y, out=z), X, Y, Array(N, 5), grad=True),
    Row(lambda x, y: (np.matmul(x, y, dtype=np.float64), [[1, 2, 3, 4, 5]] @ y.T), X, Y),
    Row(lambda x, y: x.T @ y, X, Y, raises=ValueError),
    Row(lambda x: x @ 2, X, raises=ValueError),
    Row(np.matmul, STACK, Array(3, M, 2), raises=ValueError),
    Row(lambda x, v: (np.vecdot(x, v), np.linalg.vecdot(x, x, axis=0)), X, LINE, dtypes=WITH_COMPLEX, grad=True),
    *[
        Row(getattr(np, name), *operands, dtypes=WITH_COMPLEX, grad=True)
        for name, operands in (("matvec", (STACK, Array(2, M))), ("vecmat", (LINE, OTHER_STACK)))
        if hasattr(np, name)
    ],
    Row(np.dot, X, Y, dtypes=EVERY_DTYPE, grad=True, zero_d=True),
    Row(lambda s, t, v: (s.dot(t), s.dot(v), v.dot(t), v.dot(v), np.dot(v, 2)), STACK, OTHER_STACK, LINE, grad=True),
    Row(lambda x, y: np.dot(x, y, np.empty((x.shape[0], 5), x.dtype)), X, Y),
    Row(np.dot, X, X, raises=ValueError),
    Row(lambda x, s, v: (np.inner(x, s), np.inner(v, v), np.inner(x, v)), X, STACK, LINE, grad=True),
    Row(np.vdot, X, X, dtypes=WITH_COMPLEX, grad=True, zero_d=True),
    Row(lambda x, v: (np.outer(x, v), np.linalg.outer(v, v)), X, LINE, dtypes=EVERY_DTYPE, grad=True),
    Row(lambda x, y, v: (np.kron(x, y), np.kron(v, x)), X, Array(2, 3), LINE, grad=True),
    Row(lambda x, v: (np.cross(x, v), np.linalg.cross(v, v * v)), Array(N, 3), Array(3), grad=True),
    Row(lambda x, y: np.cross(x, y, axis=0), Array(3, N), Array(3, N)),
    Row(np.cross, Array(4), Array(4), raises=ValueError),
    Row(lambda s, x: (np.tensordot(s, x), np.tensordot(x, x, 0), np.tensordot(x, x)), STACK, X, grad=True),
    Row(
        lambda s, t: (np.tensordot(s, t, ([2, 0], [1, 0])), np.linalg.tensordot(s, t, axes=(0, 0))), STACK, OTHER_STACK
    ),
    Row(lambda x: np.tensordot(x, x, 1), X, raises=ValueError),
    einsum("ij,jk->ik", X, Y, dtypes=EVERY_DTYPE),
    einsum("bij,bjk->kbi", STACK, OTHER_STACK),
    einsum("ij,ij->i", X, X),
    einsum("bij,bj->bi", STACK, Array(2, M)),
    einsum("ij,j", X, LINE),
    einsum("i,j->ji", COLUMN, LINE),
    einsum("ij,kl->", X, Y),
    einsum("...ij,...jk", Array(3, 1, N, M), OTHER_STACK),
    einsum("ij,ij->j", X, Array(1, M)),
    einsum("i,ij,jk,kl,l", COLUMN, X, SQUARE, Y, Array(5), tolerance=10),
    einsum("ii", SQUARE),
    einsum("iij,j->i", Array(M, M, 3), Array(3)),
    einsum("bij->j", STACK, dtypes=("float32", "int8", "bool")),
    einsum(",ij", Array(), X),
    Row(lambda x: (np.einsum("ii->i", x), np.einsum("ba", x)), SQUARE, grad=True),
    Row(lambda x, y: np.einsum(x, [0, 1], y, [1, 2], [2, 0], optimize=True), X, Y),
    Row(lambda x, y, z: np.einsum("ij,jk", x, y, out=z), X, Y, Array(N, 5)),
    *[
        einsum(subscripts, X, Y, raises=ValueError, grad=False)
        for subscripts in ("ij", "ij,ij", "i,jk", "ij,jk->q", "ij,jk->ii", "i1,jk", "ii,jk", "...,jk->j")
    ],
    Row(lambda x: (np.linalg.norm(x), np.linalg.norm(x, axis=1, keepdims=True)), X, dtypes=EVERY_DTYPE, grad=True),
    Row(lambda x: [np.linalg.norm(x, p, 1) for p in (1, 2, 3, 0, 0.5, -1, np.inf, -np.inf)], X, grad=True),
    Row(lambda x: [np.linalg.norm(x, p) for p in ("fro", 1, -1, np.inf, -np.inf)], Array(3, M), grad=True),
    Row(lambda x: (np.linalg.norm(x, 2), np.linalg.norm(x, "nuc")), Array(3, M)),
    Row(lambda s: (np.linalg.vector_norm(s, axis=(0, 2), ord=1), np.linalg.matrix_norm(s)), STACK, grad=True),
    Row(lambda x: np.linalg.norm(x, 3), X, raises=ValueError),
    Row(lambda x, s: (np.trace(x), x.trace(1), np.linalg.trace(s)), X, STACK, grad=True),
    Row(lambda u, x, s, y: np.linalg.multi_dot([u, x, s, y]), COLUMN, X, SQUARE, Y, grad=True, tolerance=10),
    Row(lambda x, s, v: np.linalg.multi_dot((x, s, v)), X, SQUARE, LINE, grad=True),
    Row(lambda x: [np.linalg.matrix_power(x, n) for n in (0, 1, 2, 5)], SQUARE, grad=True, tolerance=50),
    Row(lambda x: np.linalg.matrix_power(x, -2), DOMINANT),
    Row(lambda x: np.linalg.matrix_power(x, 2), X, raises=np.linalg.LinAlgError),
    Row(lambda a: np.einsum("ij,kj", a, a, optimize=np.einsum_path("ij,kj", a, a)[0]), Array(3, 4)),
]
