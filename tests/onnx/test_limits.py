"""Small files that declare too much. Each is refused before the work is done."""

import numpy as np
import pytest

import opruntime as rt
from support.onnx_models import assert_agrees, floats, ints, onnx, parsed, reference

TERABYTE = (2**19, 2**19)
HEADER = '<domain: "local", opset_import: ["": 18, "local": 1]>'
CONSTANTS = {
    "square": ints(*TERABYTE), "long": ints(2**38), "many": ints(2**31), "ends": ints(0, 2**38), "unit": ints(1),
    "zero": np.array(0), "one": np.array(1), "far": np.array(2**38), "tiny": np.float32([1e-9]),
    "start": np.float32(0), "step": np.float32(1), "end": np.float32(1e30),
}  # fmt: skip
ITERATION = (
    "iteration (int64 i, bool c, float[k] v) => (bool go, float[j] w) { go = Identity(c) w = Concat<axis = 0>(v, v) }"
)


def model_of(nodes, functions="", **constants):
    return parsed(f"(float[1] x) => (float[n] y) {{ {nodes} }}", functions=functions, **constants)


@pytest.mark.parametrize(("shape", "message"), [(TERABYTE, "1,024 GiB"), ((30,), "does not hold"), ((-1,), "shape")])
def test_a_tensor_must_hold_what_it_declares(shape, message):
    model = model_of("y = Add(x, w)", w=floats(2))
    model.graph.initializer[0].dims[:] = shape
    with pytest.raises(ValueError, match=f"'w'.*{message}"):
        rt.onnx.load(model)


def test_a_sparse_tensor_is_filled_in_unless_it_is_a_terabyte():
    model, from_array = model_of("y = Add(x, w)"), onnx.numpy_helper.from_array
    sparse = onnx.helper.make_sparse_tensor(from_array(np.float32([2, 3]), "w"), from_array(ints(1, 4)), (6,))
    model.graph.sparse_initializer.append(sparse)
    assert_agrees(rt.onnx.load(model), reference(model), floats(1))
    model.graph.sparse_initializer[0].dims[:] = TERABYTE
    with pytest.raises(ValueError, match="too large"):
        rt.onnx.load(model)


def test_a_terabyte_of_external_data_is_refused_before_its_file_is_read():
    model = model_of("y = Add(x, w)")
    tensor = model.graph.initializer.add(name="w", dims=TERABYTE, data_type=1, data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="weights.bin")
    with pytest.raises(ValueError, match="1,024 GiB"):
        rt.onnx.load(model)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = ConstantOfShape(square)", "1,024 GiB"),
        ("y = Expand(x, square)", "1,024 GiB"),
        ("folded = Tile(tiny, long) y = ReduceSum(folded)", "'folded'.*1,024 GiB"),
        ("y = Pad(x, ends)", "1,024 GiB"),
        ("y = Range(zero, far, one)", "2,048 GiB"),
        ("y = Range(start, end, step)", "GiB"),
        ("y = Range(start, step, start)", "GiB"),
        ("shape = Expand(unit, many) y = Reshape(x, shape)", "numbers in a shape"),
        ("wide = Expand(x, many) parts = SplitToSequence(wide) y = SequenceAt(parts, zero)", "tensors in a sequence"),
        ('y = Resize<mode = "linear", antialias = 1>(x, , tiny)', "taps"),
        (f"y = Loop(far, , x) <body = {ITERATION}>", "iterations of a loop"),
    ],
)
def test_what_a_model_computes_has_limits(nodes, message):
    model = rt.onnx.load(model_of(nodes, **CONSTANTS))
    with pytest.raises(ValueError, match=message):
        model(floats(1))


@pytest.mark.parametrize(
    "wrapping",
    [
        "q = Neg(s) ",
        "q = If(p) <then_branch = t () => (float[1] s) { CALLS }, else_branch = f () => (float[1] u) { u = Neg(p) }>",
    ],
    ids=["plain", "in a branch"],
)
def test_functions_that_multiply_into_a_billion_nodes_are_refused(wrapping):
    def function(level):
        calls = " ".join(f"{name} = local.F{level + 1}(p)" for name in "abcdefghis")
        body = wrapping.replace("CALLS", calls) if "CALLS" in wrapping else f"{calls} {wrapping}"
        return f"{HEADER} F{level} (p) => (q) {{ {body} }}"

    with pytest.raises(ValueError, match="more than 1,000,000 nodes"):
        rt.onnx.load(model_of("y = local.F0(x)", " ".join(map(function, range(9)))))


def test_functions_that_call_each_other_are_refused():
    functions = f"{HEADER} A (p) => (q) {{ q = local.B(p) }} {HEADER} B (p) => (q) {{ q = local.A(p) }}"
    with pytest.raises(ValueError, match="does one call itself"):
        rt.onnx.load(model_of("y = local.A(x)", functions))


@pytest.mark.parametrize("depth", [40, 2000])
def test_graphs_that_nest_too_deeply_are_refused(depth, tmp_path):
    source = model_of("y = Neg(x)")
    graph = source.graph
    for _ in range(depth):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
    if depth < 100:  # protobuf writes no more
        (tmp_path / "m.onnx").write_bytes(source.SerializeToString())
        source = tmp_path / "m.onnx"
    with pytest.raises(ValueError, match="32 deep"):
        rt.onnx.load(source)
