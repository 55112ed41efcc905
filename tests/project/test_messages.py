"""The mistakes that new users make get a message that names the real cause."""

import numpy as np
import pytest

import opruntime as rt

X, W = np.ones((4, 3), np.float32), np.ones(3, np.float32)
COLUMN = np.broadcast_to(np.float32(1), (2**40, 1))


def trainer():
    return rt.Trainer(lambda state, x: (x @ state).sum(), W.copy())


MISTAKES = {
    "keyword arguments do not count": lambda: rt.grad(lambda w: w.sum())(w=W),
    r"second call, as in rt.grad\(f\)\(x\)": lambda: rt.grad(np.sum, W),
    "returned None; is its return statement missing": lambda: rt.grad(lambda w: None)(W),
    "arguments do not fit the parameters of <lambda>$": lambda: rt.jit(lambda x: x).graph(),
    "only int64 arrays": lambda: rt.optim.Adam({"w": np.zeros(3, np.int64)}),
    "only a generator": lambda: rt.optim.Adam(w for w in [W]),
    "lr must be a number, not the string '1e-3'": lambda: rt.optim.Adam(W, "1e-3"),
    r"as batches of \(x, y\)": lambda: trainer().run(X, X),
    "steps must be an integer, not float$": lambda: trainer().run([X], 1e3),
    "the second argument is normalized_shape": lambda: rt.nn.layer_norm(X, W, W),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_misused_call(message):
    with pytest.raises((TypeError, ValueError, rt.TraceError), match=message):
        MISTAKES[message]()


@pytest.mark.parametrize("key", [0, slice(None)])
def test_a_differentiated_value_written_into_a_plain_array(key):
    outer = np.zeros(3)

    def loss(w):
        outer[key] = w[key] * 2
        return outer.sum()

    line = loss.__code__.co_firstlineno + 1
    with pytest.raises(rt.TraceError, match=f"written into a plain array.*test_messages.py, line {line}"):
        rt.grad(loss)(W)
    assert not outer.any()


@pytest.mark.parametrize(
    "call",
    [
        lambda: rt.jit(lambda w: np.zeros((2**40, 2**40)) + w[0])(W),
        lambda: rt.jit(lambda x: (x + x.T).sum())(COLUMN),
        lambda: rt.jit(lambda x: x + x.T, dynamic=True)(COLUMN),
        lambda: rt.jit(lambda x: x + x.T, dynamic=True)(COLUMN[: 2**31]),
        lambda: rt.asarray(COLUMN) + COLUMN.T,
    ],
)
def test_a_shape_beyond_any_memory(call):
    with pytest.raises(ValueError, match=r"too (big|large)"):
        call()


def test_a_pytorch_batch_in_bfloat16_is_taken_and_one_in_float8_is_named():
    torch = pytest.importorskip("torch")
    batch = torch.full((4, 3), 1.5, dtype=torch.bfloat16)
    assert trainer().run([batch]) == [18]
    rt.asarray(batch)[0] = 2
    assert batch[0].tolist() == [2, 2, 2]
    with pytest.raises(TypeError, match=r"torch.Tensor of dtype torch.float8_e5m2; convert it"):
        trainer().run([batch.to(torch.float8_e5m2)])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("strict", [False, True])
def test_an_error_inside_a_gradient_is_not_blamed_on_replay(strict):
    def step(w, x):
        return rt.value_and_grad(lambda w: (x @ w).sum())(w)

    with pytest.raises(ValueError, match="matmul"):
        rt.jit(step, strict=strict)(W, X.T)
