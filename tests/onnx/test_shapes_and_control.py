"""Sizes that change, shapes that are inputs, branches and loops, against ONNX Runtime."""

import numpy as np
import pytest

import opruntime as rt
from support.arrays import to_device
from support.onnx_models import assert_agrees, floats, from_torch, ints, onnx, parsed, reference

SCALARS = {"zero": np.array(0), "one": np.array(1), "two": np.array(2), "first": ints(0), "rest": ints(-1)}
HALVING = """(float[n] x, int64 most) => (float[n] last, float[iterations, n] all) {
    start = Constant<value = bool {1}>()
    last, all = Loop(most, start, x) <body = step (int64 i, bool c, float[n] v) => (bool go, float[n] h, float[n] row) {
        half = Constant<value = float {0.5}>()
        h = Mul(v, half)
        step = Cast<to = 1>(i)
        row = Add(h, step)
        peak = ReduceMax<keepdims = 0>(h)
        go = Greater(peak, half)
    }>
}"""
BRANCHES = """(float[n] x, bool c) => (float[m] y) {
    y = If(c) <then_branch = t () => (float[m] u) { u = Mul(x, x) }, else_branch = f () => (float[m] v) { v = OTHER }>
}"""


def loaded(proto):
    return rt.onnx.load(proto), reference(proto)


def test_shape_arithmetic_launches_nothing_and_needs_no_new_trace():
    graph = """(float[b, n, 6] x) => (float[p, q, r] y) {
        shape = Shape(x)
        b = Gather(shape, zero) n = Gather(shape, one) width = Gather(shape, two)
        rows = Mul(b, n) half = Div(width, two)
        rows1 = Unsqueeze(rows, first) half1 = Unsqueeze(half, first)
        target = Concat<axis = 0>(rows1, half1, rest)
        folded = Reshape(x, target)
        y = Relu(folded)
    }"""
    model, expected = loaded(parsed(graph, **SCALARS))
    for shape in [(2, 3), (4, 5), (7, 2), (3, 9)]:
        assert_agrees(model, expected, floats(*shape, 6))
    assert model.cache_info().traces == 2
    assert len(rt.jit(model, dynamic=True).graph(floats(2, 3, 6)).execution_order) == 1


def test_a_shape_may_be_an_input(device):
    graph = (
        "(float[24] x, int64[2] shape) => (float[m] y) { a = Reshape(x, shape) y = ReduceSum<keepdims = 0>(a, first) }"
    )
    model, expected = loaded(parsed(graph, **SCALARS))
    for shape in [(4, 6), (3, 8), (12, 2)]:
        assert_agrees(model, expected, floats(24), ints(*shape), device=device)
    assert model.cache_info().traces == 1
    assert_agrees(model, expected, floats(24), ints(-1, 3), device=device)
    with pytest.raises(ValueError, match="cannot reshape"):
        model(floats(24), ints(5, 5))


def test_the_bounds_of_a_slice_are_clamped_as_onnx_says():
    graph = "(float[5] x, int64[1] start, int64[1] end) => (float[m] y) { y = Slice(x, start, end, first, rest) }"
    model, expected = loaded(parsed(graph, **SCALARS))
    for start, end in [(3, 0), (99, -99), (-2, 1), (-99, -(2**63)), (1, 3)]:
        assert_agrees(model, expected, floats(5), ints(start), ints(end))


@pytest.mark.parametrize("noop", [0, 1])
def test_axes_may_be_an_input_and_empty(noop):
    graph = (
        f"(float[2, 3] x, int64[k] axes) => (float[a, b] y) {{ y = ReduceSum<noop_with_empty_axes = {noop}>(x, axes) }}"
    )
    model, expected = loaded(parsed(graph))
    for axes in [(), (0,), (1,), (0,), (-1, 0), (0, 1), ()]:
        assert_agrees(model, expected, floats(2, 3), ints(*axes))


@pytest.mark.parametrize(("other", "traces"), [("Neg(x)", 1), ("Concat<axis = 0>(x, x)", 3)])
def test_if_follows_its_condition_and_has_a_gradient(other, traces):
    model, expected = loaded(parsed(BRANCHES.replace("OTHER", other)))
    x, gradient = floats(3), rt.jit(rt.grad(lambda x, c: model(x, c)[0].sum()))
    for condition in (True, False, True):
        assert_agrees(model, expected, x, np.array(condition))
        wanted = 2 * x if condition else np.full(3, -1 if traces == 1 else 2)
        np.testing.assert_allclose(gradient(x, np.array(condition)), wanted)
    assert model.cache_info().traces <= traces


def test_a_loop_collects_as_many_rows_as_it_has_iterations(device):
    model, expected = loaded(parsed(HALVING))
    for peak, most in [(8, 99), (100, 2**62), (100, 2), (0, 5)]:
        assert_agrees(model, expected, np.float32([peak, 1]), np.array(most), device=device)
    assert model(*to_device([np.float32([1, 1]), np.array(0)], device))[1].shape == (0, 2)
    assert model.cache_info().traces == 1


def test_a_loop_is_exported_as_a_loop(tmp_path):
    model = rt.onnx.load(parsed(HALVING))
    rt.onnx.export(model, (floats(2), np.array(3)), tmp_path / "again.onnx")
    onnx.checker.check_model(tmp_path / "again.onnx", full_check=True)
    for x, most in [([8, 1], 99), ([100, 1, 2], 2), ([1, 1], 0)]:
        assert_agrees(reference(tmp_path / "again.onnx"), model, np.float32(x), np.array(most))


@pytest.mark.parametrize("wrapped", [lambda f: f, rt.jit])
def test_a_loop_has_a_gradient(wrapped):
    model = rt.onnx.load(parsed(HALVING))
    gradient = wrapped(rt.grad(lambda x: model(x, np.array(99))[0].sum()))
    for peak, iterations in [(4, 3), (16, 5), (4, 3)]:
        assert gradient(np.float32([peak, 1])).tolist() == [0.5**iterations] * 2


def test_a_carried_value_may_grow():
    graph = """(float[1] x, int64 most) => (float[m] y) {
        y = Loop(most, , x) <body = step (int64 i, bool c, float[k] v) => (bool go, float[j] w) {
            go = Identity(c) w = Concat<axis = 0>(v, v)
        }>
    }"""
    model, expected = loaded(parsed(graph))
    for most in (2, 4, 0):
        assert_agrees(model, expected, floats(1), np.array(most))


@pytest.mark.parametrize("op", ["RNN", "GRU", "LSTM"])
def test_recurrent_layers_heed_lengths_in_both_directions(op):
    rows = 4 * {"RNN": 1, "GRU": 3, "LSTM": 4}[op]
    graph = f"""(float[t, 3, 5] x, int32[3] lengths) => (float[t, 2, 3, 4] y, float[2, 3, 4] h) {{
        y, h = {op}<hidden_size = 4, direction = "bidirectional", clip = 2.0>(x, w, r, b, lengths)
    }}"""
    model, expected = loaded(parsed(graph, w=floats(2, rows, 5), r=floats(2, rows, 4) / 2, b=floats(2, 2 * rows)))
    for steps in (4, 7, 9, 6):
        assert_agrees(model, expected, floats(steps, 3, 5), np.int32([steps, 1, steps - 2]))
    assert model.cache_info().traces == 2


def test_a_sequence_may_have_no_steps():
    graph = """(float[t, 1, 2] x, float[1, 1, 3] h) => (float[t, 1, 1, 3] y, float[1, 1, 3] last, float[t, 1, 2] z) {
        y, last = GRU<hidden_size = 3>(x, w, r, , , h)
        z = Scan<num_scan_inputs = 1, body = step (float[1, 2] row) => (float[1, 2] out) { out = Neg(row) }>(x)
    }"""
    model, h = rt.onnx.load(parsed(graph, w=floats(1, 9, 2), r=floats(1, 9, 3))), floats(1, 1, 3)
    for steps in (0, 2, 3, 0):
        y, last, z = model(x := floats(steps, 1, 2), h)
        assert y.shape == (steps, 1, 1, 3)
        np.testing.assert_array_equal(last, y[-1] if steps else h)
        np.testing.assert_array_equal(z, -x, strict=True)


def test_a_mapped_graph_sees_the_enclosing_one():
    graph = """(float[n] x) => (float[m] y) {
        negated = Neg(x) items = SequenceConstruct(x, negated)
        all = SequenceMap<body = f (float[n] a, float[n] b) => (float[n] d) { c = Add(a, b) d = Mul(c, x) }>(items, x)
        y = ConcatFromSequence<axis = 0>(all)
    }"""
    assert_agrees(*loaded(parsed(graph)), floats(3))


def _pytorch_models():
    torch = pytest.importorskip("torch")
    nn, functional = torch.nn, torch.nn.functional

    class Of(nn.Module):
        def __init__(self, function, layer=None):
            super().__init__()
            self.function, self.layer = function, layer

        def forward(self, x):
            return self.function(x if self.layer is None else self.layer(x))

    def masked(x):
        mask = torch.arange(x.shape[2])[None, :] <= torch.arange(x.shape[2])[:, None]
        scores = (x @ x.transpose(2, 3) / x.shape[3] ** 0.5).masked_fill(~mask.expand(x.shape[0], 1, -1, -1), -1e9)
        return torch.cat([part.softmax(-1) for part in scores.chunk(2, 1)], -1)

    def assigned(x):
        y = functional.pad(x, (1, 2, 0, 1), "reflect")
        y[:, 1, 1:] = 0
        return y.roll(1, 2).repeat(1, 2, 1, 1)[..., ::2, -3:], x[x > 0].sum()

    torch.manual_seed(0)
    pools = [nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.AvgPool2d(2, ceil_mode=True)]
    encoder = nn.TransformerEncoderLayer(4, 2, 8, activation="gelu")
    return {
        "convolutions": nn.Sequential(
            nn.Conv2d(4, 6, 3, 1, 1, groups=2), nn.SiLU(), *pools, nn.ConvTranspose2d(6, 2, 3, 2)
        ),
        "norms": nn.Sequential(nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.PReLU(), nn.InstanceNorm2d(4), nn.Hardswish()),
        "upsampling": nn.Sequential(nn.Upsample(scale_factor=1.5, mode="bilinear"), nn.Upsample(scale_factor=2)),
        "resizing": Of(lambda x: functional.interpolate(x, (x.shape[2] + 3, x.shape[3] // 2), mode="bicubic")),
        "attention": Of(masked),
        "assignment": Of(assigned),
        "lstm": nn.Sequential(Of(lambda x: x.flatten(2).permute(2, 0, 1)), Of(lambda y: y[0], nn.LSTM(4, 3, 2))),
        "transformer": nn.Sequential(Of(lambda x: x.mean((2, 3))[None]), encoder),
    }


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize(
    "name", ["convolutions", "norms", "upsampling", "resizing", "attention", "assignment", "lstm", "transformer"]
)
def test_a_model_from_pytorch_at_changing_sizes(name, opset, tmp_path):
    opset = max(opset, 14) if name == "transformer" else opset
    model, expected = loaded(
        from_torch(_pytorch_models()[name].eval(), floats(2, 4, 8, 6), opset=opset, dynamic=[2, 3])
    )
    rt.onnx.export(model, (floats(2, 4, 8, 6),), tmp_path / "again.onnx")
    exported = reference(tmp_path / "again.onnx")
    for height, width in [(8, 6), (10, 12), (14, 8), (12, 16), (9, 7)]:
        assert_agrees(model, expected, floats(2, 4, height, width), atol=1e-4)
        assert_agrees(exported, expected, floats(2, 4, height, width), atol=1e-4)
    assert model.cache_info().traces <= 3, model.explain()
