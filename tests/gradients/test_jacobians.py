"""`rt.jvp`, the Jacobians and `rt.tree`, against JAX and against each other."""

import threading
from collections import OrderedDict, namedtuple

import numpy as np
import pytest

import opruntime as rt
from gradients.test_vmap import FUNCTIONS, XS, Model, W, normal
from support.arrays import assert_trees_close, to_device


@pytest.fixture(scope="module")
def jax():
    module = pytest.importorskip("jax")
    with module.enable_x64():
        yield module


def two_of_each(xp):
    def f(params, scale):
        hidden = xp.tanh(params["w"] @ params["x"]) * scale
        return {"hidden": hidden, "energy": (hidden**2).sum()}, hidden.max()

    return f


@pytest.mark.parametrize("name", ["jacfwd", "jacrev", "hessian"])
@pytest.mark.parametrize("argnums", [0, (1, 0)])
def test_jacobians_have_the_structure_of_jax(jax, strictly, name, argnums):
    arguments = {"w": normal(2, 3), "x": normal(3)}, 0.7
    want = jax.jit(getattr(jax, name)(two_of_each(jax.numpy), argnums, has_aux=True))(*arguments)
    got = strictly(getattr(rt, name)(two_of_each(np), argnums, has_aux=True))(*arguments)
    assert jax.tree.structure(got) == jax.tree.structure(want)
    assert_trees_close(got, jax.tree.map(np.asarray, want))


def test_jvp_is_that_of_jax(jax, strictly):
    primals, tangents = (({"w": normal(2, 3), "x": normal(3)}, np.float64(0.7)) for _ in range(2))
    want = jax.jvp(two_of_each(jax.numpy), primals, tangents, has_aux=True)
    got = strictly(lambda *given: rt.jvp(two_of_each(np), *given, has_aux=True))(primals, tangents)
    assert_trees_close(got, jax.tree.map(np.asarray, want))


@pytest.mark.slow
def test_a_nest_of_transforms_is_that_of_jax(jax, strictly):
    def nest(lib, xp, scan, cond):
        def energy(x):
            step = lambda h, k: (cond(h[0] > k, xp.sin, lambda h: xp.tanh(h @ W * x), h), h @ h)  # noqa: E731
            return scan(step, x, xp.linspace(-1, 1, 3))[1].sum()

        return lib.grad(lambda xs: (lib.vmap(lib.hessian(energy))(xs) ** 2).sum())

    want = jax.jit(nest(jax, jax.numpy, jax.lax.scan, jax.lax.cond))(XS)
    assert_trees_close(strictly(nest(rt, np, rt.scan, rt.cond))(XS), np.asarray(want))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_forward_and_reverse_mode_agree(strictly, name):
    def flat(x):
        return np.concatenate([np.ravel(part) for part in rt.tree.leaves(FUNCTIONS[name](x))])

    def both(x, direction):
        return rt.jacfwd(flat)(x), rt.jacrev(flat)(x), rt.jvp(flat, (x,), (direction,))[1]

    x, direction = XS[2], XS[0]
    want = np.stack([rt.grad(lambda x, at: flat(x)[at])(x, at) for at in range(len(rt.jit(flat)(x)))])
    assert_trees_close(strictly(both)(x, direction), (want, want, want @ direction))


@pytest.mark.parametrize("outer", [rt.jacfwd, rt.jacrev])
@pytest.mark.parametrize("inner", [rt.jacfwd, rt.jacrev])
def test_each_order_gives_the_hessian(strictly, outer, inner):
    def f(x):
        return sum(np.sum(FUNCTIONS[name](x) ** 2) for name in ("writes", "while of each example", "custom rule"))

    want = np.stack([rt.grad(lambda x, at: rt.grad(f)(x)[at])(XS[2], at) for at in range(3)])
    assert_trees_close(strictly(outer(inner(f)))(XS[2]), want)


def test_no_product_is_spent_on_the_basis():
    step = rt.jit(rt.jacfwd(lambda x, w: w @ x), strict=True)
    assert_trees_close(step(XS[0], W), W)
    assert "matmul" not in [node.spec.op for node in step.graph(XS[0], W).execution_order]


def test_a_hessian_on_the_gpu(cuda, strictly):
    hessian = rt.hessian(lambda x: FUNCTIONS["scan"](x)[1].sum())
    assert_trees_close(strictly(hessian)(to_device(XS[0], "cuda")), hessian(XS[0]))


def test_nested_tangents_are_not_confused(strictly):
    def slope(f, x):
        return rt.jvp(f, (x,), (1.0,))[1]

    assert strictly(lambda x: slope(lambda x: x * slope(lambda y: x + y, x), x))(np.float64(3)) == 1


def test_python_may_branch_on_the_primal(mode):
    def f(x):
        return x**2 if x.sum() > 0 else -x

    for x, want in ((XS[0], np.diag(2 * XS[0])), (XS[3], -np.eye(3))):
        for transform in (rt.jacfwd, rt.jacrev):
            assert_trees_close(mode(transform(f))(x), want)


def test_a_missing_rule_matters_only_if_the_result_needs_it(mode):
    def f(x, is_stopped):
        roots = np.linalg.eigvals(np.diag(x)).real
        return x * (rt.stop_gradient(roots) if is_stopped else roots)

    assert_trees_close(mode(lambda x: rt.jvp(lambda x: f(x, True), (x,), (x,))[1])(XS[0]), XS[0] ** 2)
    with pytest.raises(NotImplementedError, match="eigvals has no gradient rule"):
        mode(lambda x: rt.jvp(lambda x: f(x, False), (x,), (x,)))(XS[0])


def test_work_on_another_thread_is_refused():
    def f(x):
        found = []
        thread = threading.Thread(target=lambda: found.append(x * 2))
        thread.start()
        thread.join()
        return found[0]

    with pytest.raises(rt.TraceError, match="another thread"):
        rt.jvp(f, (XS[0],), (XS[1],))


def test_forward_mode_through_a_loop_keeps_no_iterations():
    def last(x):
        return rt.scan(lambda h, _: (np.sin(h), None), x, None, length=1000)[0]

    step, x = rt.jit(lambda x: rt.jvp(last, (x,), (x,)), strict=True), normal(100)
    step(x)
    assert step.graph(x).arena_size < 20 * x.nbytes


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rt.jvp(np.sin, XS, XS), TypeError, "must be tuples"),
        (lambda: rt.jvp(np.sin, (XS,), (XS, XS)), TypeError, "differ in structure"),
        (lambda: rt.jvp(np.sin, (XS,), (W,)), ValueError, "must have shape"),
        (lambda: rt.jacfwd(np.sin)(np.arange(3)), TypeError, "not int64"),
        (lambda: rt.jacrev(np.argmax)(XS), TypeError, "not int64"),
        (lambda: rt.jvp(lambda x: float(x), (1.0,), (1.0,)), rt.TraceError, "would lose the gradient"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


Pair = namedtuple("Pair", "first second")
TREE = {"b": [1, None, (2, 3)], "a": Pair(4, OrderedDict(z=5, y=6)), "c": {}}


def test_trees_are_those_of_jax(jax):
    for is_leaf in (None, lambda item: item is None or type(item) is tuple):
        leaves, structure = rt.tree.flatten(TREE, is_leaf)
        assert leaves == jax.tree.leaves(TREE, is_leaf) == rt.tree.leaves(TREE, is_leaf)
        assert rt.tree.unflatten(structure, leaves) == TREE
    deeper = jax.tree.map(lambda leaf: [leaf, leaf], TREE)
    assert rt.tree.map(lambda a, b: a * b, TREE, deeper) == jax.tree.map(lambda a, b: a * b, TREE, deeper)
    assert rt.tree.structure({"a": 1, "b": 2}) == rt.tree.structure({"b": 0, "a": 0}) != rt.tree.structure({"a": 1})
    with pytest.raises(ValueError, match=r"differ in structure at tree\['b'\]"):
        rt.tree.map(max, TREE, {**TREE, "b": [1]})
    with pytest.raises(ValueError, match="6 leaves, not 1"):
        rt.tree.unflatten(rt.tree.structure(TREE), [1])


def test_trees_in_a_step(strictly):
    structure = rt.tree.structure({"w": W, "x": XS})

    def step(model, leaves):
        named = rt.tree.unflatten(structure, leaves)
        gradient = rt.grad(lambda model: model(named["x"]).sum())(model)
        flat, again = rt.tree.flatten(named)
        return rt.tree.map(lambda p, g: p - g, model, gradient), rt.tree.unflatten(again, [2 * x for x in flat])

    model, doubled = strictly(step)(Model(W), [W, XS])
    assert model.name == "tanh"
    assert_trees_close([model, doubled], [W - XS.T @ (1 - np.tanh(XS @ W) ** 2), 2 * W, 2 * XS])
