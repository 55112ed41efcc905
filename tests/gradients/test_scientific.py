"""Gradients of linear algebra, Fourier transforms, complex numbers and SciPy, against differences and PyTorch."""

import numpy as np
import pytest
import scipy.fft
import scipy.linalg as sl
import scipy.sparse
import scipy.special as sp
from scipy.spatial.distance import cdist
from scipy.stats import norm

import opruntime as rt
from support.arrays import assert_trees_close
from support.differences import check_gradients

la = np.linalg
SQUARE, TALL, WIDE, VECTOR, STACK = (3, 3), (4, 2), (2, 4), (3,), (2, 3, 3)


def samples(shapes):
    rng = np.random.default_rng(1)
    return [rng.normal(size=shape) for shape in shapes]


def adjoint(x):
    return x.conj().swapaxes(-1, -2)


def definite(a):
    return a @ adjoint(a) + (a[..., :1, :1] * 0 + 1) * identity(a)


def identity(a):
    return np.eye(a.shape[-1]) if isinstance(a, np.ndarray | rt.Tensor) else a.new_ones(a.shape[-1]).diag()


def eigen(values, vectors):
    """What does not depend on the vectors' signs or phases."""
    return values, (vectors * values[..., None, :] ** 2) @ adjoint(vectors), abs(vectors) ** 2


def singular(u, s, vh):
    k = s.shape[-1]
    rest = [x[..., k:] @ adjoint(x[..., k:]) for x in (u, adjoint(vh))]
    return s, u[..., :k] @ vh[..., :k, :], abs(u[..., :k]) ** 2, abs(vh[..., :1, :]) ** 2, rest


def complete(q, r):
    return q[:, :2], q[:, 2:] @ adjoint(q[:, 2:]), r


def cholesky_solve(a, b, lower):
    factor = sl.cho_factor(definite(a), lower)
    return sl.cho_solve(factor, b), np.diag(factor[0])


# Each has its function, PyTorch's or None, and the shapes of its arguments. These also take complex arrays.
LINEAR_ALGEBRA = {
    "eigh": (lambda a: eigen(*la.eigh(a + adjoint(a))), lambda t, a: eigen(*t.linalg.eigh(a + a.mH)), STACK),
    "eigvalsh": (lambda a: la.eigvalsh(a + adjoint(a), "U"), lambda t, a: t.linalg.eigvalsh(a + a.mH), SQUARE),
    "svd": (lambda a: singular(*la.svd(a)), lambda t, a: singular(*t.linalg.svd(a)), STACK),
    "svd, tall": (lambda a: singular(*la.svd(a, False)), lambda t, a: singular(*t.linalg.svd(a, False)), TALL),
    "svd, wide and full": (lambda a: singular(*la.svd(a)), None, WIDE),
    "singular values": (
        lambda a: (la.svdvals(a), la.svd(a, compute_uv=False), la.norm(a, 2), la.norm(a, "nuc")),
        lambda t, a: (t.linalg.svdvals(a), t.linalg.svdvals(a), t.linalg.norm(a, 2), t.linalg.norm(a, "nuc")),
        TALL,
    ),
    "qr": (lambda a, b: (*la.qr(a), *la.qr(b)), lambda t, a, b: (*t.linalg.qr(a), *t.linalg.qr(b)), TALL, WIDE),
    "qr, other modes": (lambda a: (complete(*la.qr(a, "complete")), la.qr(a, mode="r")), None, TALL),
    "pinv": (lambda a, b: (la.pinv(a), la.pinv(b)), lambda t, a, b: (t.linalg.pinv(a), t.linalg.pinv(b)), TALL, WIDE),
    "pinv, rank 1": (lambda a: la.pinv(np.outer(a, a[:2]), 1e-10), None, VECTOR),
    "lstsq": (lambda a, b: la.lstsq(a, b), None, TALL, (4,)),
    "lstsq, wide": (lambda a, b: la.lstsq(a, b)[0], lambda t, a, b: t.linalg.lstsq(a, b).solution, WIDE, (2, 3)),
    "matrix_power": (
        lambda a: (la.matrix_power(a, 3), la.matrix_power(definite(a), -2)),
        lambda t, a: (t.linalg.matrix_power(a, 3), t.linalg.matrix_power(definite(a), -2)),
        SQUARE,
    ),
    "square matrices": (
        lambda a, b: (la.solve(a, b), la.inv(a), la.det(a), *la.slogdet(a), la.cholesky(definite(a))),
        lambda t, a, b: (t.linalg.solve(a, b), a.inverse(), a.det(), *a.slogdet(), t.linalg.cholesky(definite(a))),
        SQUARE,
        VECTOR,
    ),
    "scipy solve": (
        lambda a, b: (sl.solve(a, b), sl.solve(definite(a), b, assume_a="pos"), sl.inv(a), sl.det(a)),
        lambda t, a, b: (t.linalg.solve(a, b), t.linalg.solve(definite(a), b), a.inverse(), a.det()),
        SQUARE,
        (3, 2),
    ),
    "scipy solve, options": (
        lambda a, b: (sl.solve(a + a.T, b, True, assume_a="sym"), sl.solve(a.real, b.real, transposed=True)),
        None,
        SQUARE,
        VECTOR,
    ),
    "solve_triangular": (
        lambda a, b: sl.solve_triangular(a, b, lower=True),
        lambda t, a, b: t.linalg.solve_triangular(a, b, upper=False),
        SQUARE,
        (3, 2),
    ),
    "solve_triangular, options": (
        lambda a, b: (sl.solve_triangular(a, b, "T"), sl.solve_triangular(a, b, 2, True, unit_diagonal=True)),
        None,
        SQUARE,
        VECTOR,
    ),
    "scipy cholesky": (
        lambda a: (sl.cholesky(definite(a)), sl.cholesky(definite(a), lower=True)),
        lambda t, a: (t.linalg.cholesky(definite(a), upper=True), t.linalg.cholesky(definite(a))),
        SQUARE,
    ),
    "cho_solve": (
        lambda a, b: (cholesky_solve(a, b, False), cholesky_solve(a, b, True)),
        lambda t, a, b: [(t.linalg.solve(definite(a), b), t.linalg.cholesky(definite(a)).diag())] * 2,
        SQUARE,
        VECTOR,
    ),
    "expm": (lambda a: sl.expm(a), lambda t, a: t.linalg.matrix_exp(a), SQUARE),
}


def transforms(fft, x):
    real = x.real
    return [
        *(fft.fft(x), fft.ifft(x, 7, 0), fft.fft(x, 3, norm="ortho"), fft.ifft(x, norm="forward")),
        *(fft.rfft(real), fft.rfft(real, 6, 0), fft.irfft(x), fft.irfft(x, 5, norm="ortho"), fft.irfft(x, 12, 0)),
        *(fft.hfft(x, 7), fft.ihfft(real), fft.fft2(x), fft.ifftn(x, (3, 6), (0, 1)), fft.rfft2(real)),
        *(fft.irfft2(x), fft.irfftn(x, (5, 3), (1, 0)), fft.rfftn(real), fft.fftshift(x), fft.ifftshift(x, 1)),
    ]


def elementwise(xp, z):
    names = "exp expm1 log log1p log2 sqrt sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arctanh angle"
    return [getattr(xp, name)(z) for name in names.split()], abs(z), z**z, z**3, 1 / z, z.conj() * z[0], z.cumsum(0)


ON_COMPLEX = LINEAR_ALGEBRA | {
    "numpy.fft": (lambda x: transforms(np.fft, x), lambda t, x: transforms(t.fft, x), (4, 5)),
    "scipy.fft": (lambda x: transforms(scipy.fft, x), None, (3, 4)),
    "elementwise": (lambda z: elementwise(np, z), elementwise, VECTOR),
    "products": (
        lambda a, b: (a @ b, a.mean(0), la.norm(b)),
        lambda t, a, b: (a @ b, a.mean(0), b.norm()),
        SQUARE,
        VECTOR,
    ),
}
DENSE = np.array([[0, 2.0, 0], [1, 0, -3], [0, 0, 0], [4, 5, 0]])
SPARSE = [kind(DENSE) for kind in (scipy.sparse.csr_array, scipy.sparse.csc_matrix, scipy.sparse.coo_array)]


def normal_of(t, x, loc, scale):
    distribution = t.distributions.Normal(loc, scale.exp())
    z = (x - loc) / scale.exp()
    return distribution.log_prob(x), distribution.cdf(x), distribution.log_prob(x).exp(), t.special.log_ndtr(-z)


ON_REAL = LINEAR_ALGEBRA | {
    "numpy.fft": ON_COMPLEX["numpy.fft"],
    "special": (
        lambda x: (sp.gammaln(x), sp.digamma(x), sp.softplus(x), sp.log_ndtr(x * 9), sp.polygamma(1, x * x + 1)),
        lambda t, x: (
            x.lgamma(),
            x.digamma(),
            x.exp().log1p(),
            t.special.log_ndtr(x * 9),
            t.special.zeta(2, x * x + 1),
        ),
        (5,),
    ),
    "more special": (
        lambda x, y: (sp.gamma(x * x + 1), sp.betaln(x * x + 1, y * y), sp.ndtri(sp.expit(x)), sp.erfinv(np.tanh(x))),
        None,
        VECTOR,
        (2, 1),
    ),
    "normal": (
        lambda x, loc, s: [method(x, loc, scale=np.exp(s)) for method in (norm.logpdf, norm.cdf, norm.pdf, norm.logsf)],
        normal_of,
        VECTOR,
        (2, 1),
        VECTOR,
    ),
    "cdist": (
        lambda a, b: (cdist(a, b), cdist(a, b, "sqeuclidean"), cdist(a, b, metric="cityblock")),
        lambda t, a, b: (t.cdist(a, b), t.cdist(a, b) ** 2, t.cdist(a, b, 1)),
        TALL,
        (3, 2),
    ),
    "cdist, to itself": (lambda a: (cdist(a, a), cdist(a, a[:2] + 1, "cosine")), None, TALL),
    "sparse": (
        lambda x, y: [(matrix @ x, y @ matrix, matrix.dot(y.T[:3])) for matrix in SPARSE],
        lambda t, x, y: [(t.tensor(DENSE) @ x, y @ t.tensor(DENSE), t.tensor(DENSE) @ y.T[:3])] * 3,
        VECTOR,
        WIDE,
    ),
}
CASES = [pytest.param(case, False, id=name) for name, case in ON_REAL.items()]
CASES += [pytest.param(case, True, id=f"{name}, complex") for name, case in ON_COMPLEX.items()]


def on_reals(function, is_complex):
    """A complex argument becomes two real ones along a first axis, and a complex result two results."""

    def run(*arguments):
        found = rt.tree.leaves(function(*[x[0] + 1j * x[1] if is_complex else x for x in arguments]))
        return [part for x in found for part in ((x.real, x.imag) if "complex" in str(x.dtype) else (x,))]

    return run


def arguments_for(shapes, is_complex):
    return samples([(2, *shape) if is_complex else shape for shape in shapes])


@pytest.mark.parametrize(("case", "is_complex"), CASES)
def test_against_differences_to_second_order(case, is_complex):
    check_gradients(on_reals(case[0], is_complex), *arguments_for(case[2:], is_complex), strict=True)


def loss_of(parts):
    return sum(((x + index) ** 2 * (x + 2)).sum() for index, x in enumerate(parts))


@pytest.mark.parametrize(("case", "is_complex"), [case for case in CASES if case.values[0][1]])
def test_against_pytorch(case, is_complex):
    torch = pytest.importorskip("torch")
    arguments = arguments_for(case[2:], is_complex)
    theirs = [torch.tensor(x, requires_grad=True) for x in arguments]
    want = torch.autograd.grad(loss_of(on_reals(lambda *given: case[1](torch, *given), is_complex)(*theirs)), theirs)
    got = rt.grad(lambda given: loss_of(on_reals(case[0], is_complex)(*given)))(arguments)
    for ours, other in zip(got, want, strict=True):
        np.testing.assert_allclose(ours, other, rtol=1e-7, atol=1e-8 * abs(other).max().item())


@pytest.mark.parametrize("name", ["eigh", "svd, tall", "qr", "expm", "cho_solve", "numpy.fft", "special", "sparse"])
def test_forward_mode_and_batches(name):
    is_complex = name == "numpy.fft"
    function, arguments = on_reals(ON_REAL[name][0], is_complex), arguments_for(ON_REAL[name][2:], is_complex)

    def loss(*given):
        return loss_of(function(*given))

    batch = [np.stack([x, x * 0.7 + 0.1]) for x in arguments]
    want = np.stack([rt.grad(loss)(*example) for example in zip(*batch, strict=True)])
    np.testing.assert_allclose(rt.vmap(rt.jacfwd(loss))(*batch), want, rtol=1e-8, atol=1e-10 * abs(want).max())


def test_on_the_gpu(cuda):
    check_gradients(lambda a: (la.eigvalsh(a + a.T), sp.gammaln(a)), *samples([SQUARE]), device="cuda", strict=True)


def test_a_complex_argument_has_the_gradient_of_jax(mode):
    jax = pytest.importorskip("jax")
    z = np.array([1 + 2j, -0.5j])

    def loss(xp, z):
        return (xp.abs(xp.fft.fft(z * z)) + z.imag).sum()

    with jax.enable_x64():
        want = [jax.grad(loss, 1)(jax.numpy, z), jax.jvp(lambda z: loss(jax.numpy, z), (z,), (z * 1j,))[1]]
    got = mode(lambda z: [rt.grad(loss, 1)(np, z), rt.jvp(lambda z: loss(np, z), (z,), (z * 1j,))[1]])(z)
    assert_trees_close(got, list(map(np.asarray, want)))


@pytest.mark.filterwarnings("ignore:.*plain Python")
def test_other_spellings(mode):
    banded, old = scipy.sparse.diags([1.0, -2], [0, 1], (3, 3)), SPARSE[1]

    def loss(x):
        return (banded @ x).sum() + (old * x).sum() + (old.T @ np.append(x, 0)).sum() + norm(x, 2).logpdf(1).sum()

    (x,) = samples([VECTOR])
    assert_trees_close(mode(rt.grad(loss))(x), [1, -1, -1] + DENSE.sum(0) + DENSE.sum(1)[:3] + (1 - x) / 4)


def test_a_step_sees_a_sparse_matrix_change():
    matrix = SPARSE[0].copy()
    step = rt.jit(rt.grad(lambda x: (matrix @ x).sum()), strict=True)
    step(np.ones(3))
    matrix.data *= 2
    assert_trees_close(step(np.ones(3)), 2 * DENSE.sum(0))


def test_a_size_may_change():
    def loss(x):
        return (abs(np.fft.rfft(x[0])) ** 2).sum() + la.svdvals(x).sum() + (la.qr(x)[1] ** 2).sum()

    step = rt.jit(rt.grad(loss), dynamic=True)
    for x in samples([(3, 3), (6, 4), (4, 9), (5, 5), (7, 4)]):
        assert_trees_close(step(x), rt.grad(loss)(x))


def test_float32_stays_float32(mode):
    def loss(a):
        return la.eigh(a @ a.T)[1][0, 0] ** 2 + la.qr(a)[0].sum() + np.fft.irfft(np.fft.rfft(a))[0, 0] + sp.psi(a).sum()

    (a,) = samples([SQUARE])
    got = mode(rt.grad(loss))(a.astype(np.float32))
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, rt.grad(loss)(a), rtol=1e-3)


@pytest.mark.parametrize(
    "function",
    [
        lambda a: cdist(a, a, "chebyshev"),
        lambda a: cdist(np.eye(3), np.eye(3), w=a[0] ** 2),
        lambda a: sp.zeta(a * a + 2, 2),
        lambda a: la.qr(a, "raw")[0],
        lambda a: np.prod(a * 1j).real,
        lambda a: np.sign(a + 1j).real,
    ],
)
def test_what_has_no_rule_is_refused(function):
    with pytest.raises(NotImplementedError, match="no gradient rule"):
        rt.grad(lambda a: function(a).sum())(*samples([SQUARE]))
