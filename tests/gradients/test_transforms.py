"""`grad`, `value_and_grad` and `vjp`: what they take, what they give, and what they refuse."""

import math
import tracemalloc
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose

import opruntime as rt
from support.arrays import to_host

X = np.array([1.0, 2.0, 3.0])
Pair = namedtuple("Pair", "left right")


@dataclass
class Layer:
    weight: object
    bias: object = None


def test_results_are_of_the_kind_given(mode, xp):
    both = mode(rt.value_and_grad(lambda x: (x * x).sum()))
    loss, gradient = both(xp.asarray(X, np.float32))
    assert (type(loss), type(gradient)) == (np.float32 if xp is np else xp.ndarray, xp.ndarray)
    assert (float(loss), gradient.tolist(), gradient.dtype) == (14, [2, 4, 6], np.float32)
    tensor = rt.asarray(xp.asarray(X))
    assert [(type(result), result.device) for result in both(tensor)] == [(rt.Tensor, tensor.device)] * 2


def test_nested_inputs_argnums_and_aux(mode, xp):
    def loss(tree, count, y, *, scale):
        value = (tree["a"][0].left * tree["b"].weight * y).sum() * scale * count
        return value, {"y": y + 1, "note": "kept"}

    x = xp.asarray(X)
    tree = {"a": [Pair(x, x * 0)], "b": Layer(x + 1)}
    (of_y, of_tree), aux = mode(rt.grad(loss, argnums=(-1, 0), has_aux=True))(tree, 2, x * 2, scale=0.5)
    assert of_y.tolist() == [2, 6, 12] and (aux["y"].tolist(), aux["note"]) == ([3, 5, 7], "kept")
    assert type(of_tree["a"][0]) is Pair and [part.tolist() for part in of_tree["a"][0]] == [[4, 12, 24], [0, 0, 0]]
    assert (of_tree["b"].weight.tolist(), of_tree["b"].bias) == ([2, 8, 18], None)
    assert type(aux["y"]) is type(of_tree["a"][0].right) is xp.ndarray


def test_gradients_belong_to_the_caller(mode, xp):
    x = xp.asarray(X)
    first, second = mode(rt.grad(lambda a, b: (a + b).sum(), argnums=(0, 1)))(x, x)
    first[0] = 5
    assert (first.tolist(), second.tolist(), x.tolist()) == ([5, 1, 1], [1, 1, 1], [1, 2, 3])


def test_any_order(mode):
    function = lambda x: x**4 * np.sin(x * 0 + math.pi / 2)  # noqa: E731
    for want in (32, 48, 48, 24, 0):
        function = rt.grad(function)
        assert mode(function)(2.0) == pytest.approx(want)


def test_nested_gradients_are_not_confused(mode):
    assert mode(rt.grad(lambda x: x * rt.grad(lambda y: x + y)(x)))(3.0) == 1
    assert mode(rt.grad(lambda x: x * rt.grad(lambda y: x * y)(1.0)))(3.0) == 6
    assert mode(rt.grad(lambda x: x * rt.stop_gradient({"x": x})["x"]))(3.0) == 3


def test_python_control_flow_on_values(xp):
    def halved(x):
        while x.sum() > 1:
            x = x / 2
        return x.sum() if x[0] > 0 else -x.sum()

    assert rt.grad(halved)(xp.asarray(X)).tolist() == [1 / 8] * 3
    assert rt.grad(halved)(xp.asarray(-X)).tolist() == [-1] * 3


def test_a_constant_loss_has_zero_gradient(mode, xp):
    gradient = mode(rt.grad(lambda x: 1.5))(xp.asarray(X))
    assert type(gradient) is xp.ndarray and gradient.tolist() == [0, 0, 0]


def test_wrt_finds_tensors_however_they_are_reached(mode, device):
    flat = rt.asarray(np.arange(4.0), device)
    layer, twin = Layer(flat[:3], flat[3:]), flat.copy()
    unused = rt.asarray(X, device)

    @mode
    def step(x):
        loss = lambda: ((layer.weight * x).sum() + flat[3] ** 2) * twin[1]  # noqa: E731
        value, (gradients, nothing) = rt.value_and_grad(loss, wrt=(layer, unused))()
        layer.weight -= gradients.weight
        return value, gradients.bias, nothing

    for want in (17, 3, -11):
        value, of_bias, nothing = step(rt.asarray(X, device))
        assert (float(value), of_bias.tolist(), nothing.tolist()) == (want, [6], [0, 0, 0])


@pytest.mark.parametrize("inner", [rt.jit, lambda function: function])
def test_a_function_that_goes_around_its_argument_is_told_of_wrt(mode, inner):
    weights = {"w": rt.asarray(np.ones(2))}
    model = inner(lambda x: (weights["w"] * x).sum())
    with pytest.raises(ValueError, match=r"ignores argument 0 \(params\['w'\]\).*wrt="):
        mode(lambda: rt.grad(lambda params: model(2.0))(weights))()
    assert mode(lambda x: rt.grad(lambda unused, y: y.sum())(x, x))(weights["w"]).tolist() == [0, 0]
    assert mode(rt.grad(lambda w: (w * weights["w"]).sum()))(weights["w"]).tolist() == [1, 1]


def test_wrt_nests(mode):
    w = rt.asarray(X.copy())
    first = rt.grad(lambda: (w**3).sum(), wrt=w)
    assert mode(rt.grad(lambda: first().sum(), wrt=w))().tolist() == [6, 12, 18]


@pytest.mark.parametrize("pack", [lambda a, b: (a, b), lambda a, b: {"a": a, "b": [b]}])
def test_vjp_takes_trees_and_can_be_called_again(mode, xp, pack):
    @mode
    def pulled(x, y):
        _, pullback, aux = rt.vjp(lambda x, y: (pack(x * y, y.sum()), x + 1), x, y, has_aux=True)
        return pullback(pack(x, 2.0)), pullback(pack(None, 1.0)), aux

    first, second, aux = to_host(pulled(xp.asarray(X), xp.asarray(X + 1)))
    assert_allclose([*first, *second, aux], [X * (X + 1), X * X + 2, 0 * X, X**0, X + 1])


@pytest.mark.parametrize("kind", ["array", "shared tensor", "own tensor"])
def test_changes_after_the_forward_pass_do_not_reach_the_gradient(mode, xp, kind):
    make = {"array": xp.array, "shared tensor": lambda x: rt.asarray(xp.array(x))}.get(kind)
    x, scale, index = map(make or (lambda x: rt.asarray(xp.array(x)) + 0), (X, X, np.array([0, 0, 2])))

    @mode
    def pulled(x, scale, index):
        out, pullback = rt.vjp(lambda x: np.exp((x * x * scale)[index] / 27), x)
        for array in (x, scale, index, out):
            array[:] = 1
        pullback(out)[0][:] = 0
        return pullback(out)[0]

    assert_allclose(pulled(x, scale, index).tolist(), [4 / 27 * math.exp(1 / 27), 0, 2 / 3 * math.e])


def test_a_buffer_that_is_refilled_during_the_forward_pass():
    buffer = np.zeros(3)

    def loss(x):
        total = 0
        for step in range(3):
            buffer[:] = X * step
            total = total + (x * buffer).sum()
        return total

    assert rt.grad(loss)(X).tolist() == [3, 6, 9]


def test_a_write_to_an_argument_reaches_the_caller(mode, xp):
    def loss(x):
        x[1:] *= x[:-1]
        return (x * x).sum()

    x = xp.array(X)
    assert mode(rt.grad(loss))(x).tolist() == [10, 40, 24]
    assert x.tolist() == [1, 2, 6]


def test_values_that_backward_does_not_need_are_freed():
    def chain(x):
        for _ in range(20):
            x = (x + 1)[::-1] * 0.5
        return np.exp(x)

    x = np.zeros(100_000)
    rt.vjp(chain, x)  # fills the caches
    tracemalloc.start()
    try:
        out, pullback = rt.vjp(chain, x)
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 2.5 * x.nbytes and peak < 6 * x.nbytes  # the result, and the tape's copy of it
    assert_allclose(pullback(x + 1)[0], out / 2**20)


def test_a_number_is_differentiated_beside_arrays(mode, xp):
    of_scale, of_x = mode(rt.grad(lambda scale, x: (scale**2 * x).sum(), (0, 1)))(2.0, xp.asarray(X))
    assert (float(of_scale), of_x.tolist()) == (24, [4, 4, 4])


def test_a_gradient_lies_where_its_argument_does(cuda):
    gradient = rt.grad(rt.jit(lambda x: (x * x).sum(), device="cuda"))(X)
    assert type(gradient) is np.ndarray and gradient.tolist() == [2, 4, 6]


REFUSALS = {
    "array loss": (lambda x: rt.grad(np.sin)(x), TypeError, r"scalar.*sin returned shape \(3,\)"),
    "tuple loss": (lambda x: rt.grad(lambda x: (x.sum(), x))(x), TypeError, "tuple.*has_aux"),
    "no loss": (lambda x: rt.grad(lambda x: None)(x), TypeError, "returned None"),
    "integer loss": (lambda x: rt.grad(np.argmax)(x), TypeError, "argmax returned dtype int64"),
    "integer": (lambda x: rt.grad(lambda p: 0.0)({"n": x.astype(int)}), TypeError, r"argument 0 \(p\['n'\]\).*int64"),
    "python int": (lambda x: rt.grad(lambda x, n: 0.0, 1)(x, 2), TypeError, r"argument 1 \(n\).*int"),
    "text": (lambda x: rt.grad(np.sum)([x, "a"]), TypeError, r"argument 0\[1\] is a str"),
    "argnums": (lambda x: rt.grad(np.sum, 1)(x), TypeError, "argnums=1"),
    "argnums type": (lambda x: rt.grad(np.sum, "x")(x), TypeError, "argnums"),
    "no pair": (lambda x: rt.grad(np.sum, has_aux=True)(x), TypeError, "has_aux"),
    "wrt": (lambda x: rt.grad(np.sum, wrt=[1.0])(x), TypeError, r"wrt\[0\]"),
    "structure": (lambda x: rt.vjp(lambda x: {"a": x}, x)[1]({"b": x}), TypeError, r"cotangent\['a'\]"),
    "too many": (lambda x: rt.vjp(np.sin, x)[1]((x, x)), TypeError, "cotangent has the wrong structure"),
    "shape": (lambda x: rt.vjp(np.sin, x)[1](x[:2]), ValueError, r"cotangent has shape \(2,\)"),
    "complex cotangent": (lambda x: rt.vjp(np.sin, x)[1](x * 1j), TypeError, "cotangent.*complex"),
    "no rule": (lambda x: rt.grad(lambda x: np.linalg.eigvals(np.diag(x))[0].real)(x), NotImplementedError, "eigvals"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_bad_input_names_the_argument_or_the_op(mode, case):
    function, error, message = REFUSALS[case]
    with pytest.raises(error, match=message):
        mode(function)(X)
    assert rt.grad(np.sum)(X).tolist() == [1, 1, 1]


def test_an_operator_that_declines_leaves_the_work_to_the_tensor():
    class Scale(float):
        def __mul__(self, other):
            return NotImplemented

    assert rt.grad(lambda x: (Scale(2) * x).sum())(np.ones(2)).tolist() == [2, 2]
