"""Files, inputs and ops that a model cannot have, and the ways to give it more."""

import os
import subprocess
import sys

import numpy as np
import pytest

import opruntime as rt
from support.onnx_models import assert_agrees, floats, onnx, parsed, reference

AFFINE = "(float[n, 3] x) => (float[n, 2] y) { p = MatMul(x, w) y = Add(p, b) }"


def affine():
    return parsed(AFFINE, w=floats(3, 2), b=floats(2))


@pytest.fixture
def external(tmp_path):
    """The path of a model whose weights lie beside it, in weights.bin."""
    (tmp_path / "folder").mkdir()
    path = tmp_path / "folder" / "model.onnx"
    onnx.save(affine(), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def edit_external_data(path, key, value):
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = value if entry.key == key else entry.value
    path.write_bytes(model.SerializeToString())


def test_everything_unsupported_is_listed_at_once():
    model = parsed(
        """(float[1] x, string[1] text, bool c) => (float[1] y) {
            a = local.First(x)
            b = Cast<to = 17>(a)
            d = Pad<mode = "spiral">(b, x)
            e = local.Wrapper(d)
            y = If(c) <then_branch = t () => (float[1] u) { u = local.Second(e) },
                       else_branch = f () => (float[1] v) { v = local.First(e) }>
        }""",
        opset=19,
        functions='<domain: "local", opset_import: ["local": 1]> Wrapper (p) => (q) { q = local.Third(p) }',
    )
    with pytest.raises(NotImplementedError) as refusal:
        rt.onnx.load(model)
    for part in ("local.First", "1 more", "local.Second", "local.Third", "string", "'text'", "float8e4m3fn", "spiral"):
        assert part in str(refusal.value)


def test_ops_that_are_newer_than_the_opset():
    graph = "(float[2] x) => (float[2] y) { y = LayerNormalization(x, x) }"
    np.testing.assert_allclose(rt.onnx.load(parsed(graph, opset=11))(np.float32([1, 3]))[0], [-1, 3], rtol=1e-4)
    with pytest.raises(NotImplementedError, match="Gelu in opset 11"):
        rt.onnx.load(parsed("(float[2] x) => (float[2] y) { y = Gelu(x) }", opset=11))


@pytest.mark.parametrize("op", ["RNN", "GRU", "LSTM"])
@pytest.mark.parametrize("attribute", ['activations = ["Tanh", "Odd"]', 'direction = "Odd"'])
def test_a_recurrent_layers_options_are_checked_at_load(op, attribute):
    with pytest.raises(NotImplementedError, match="Odd"):
        rt.onnx.load(parsed(f"(float[1, 1, 1] x) => (float[1, 1, 1, 1] y) {{ y = {op}<{attribute}>(x, x, x) }}"))


@pytest.mark.parametrize(("opset", "message"), [(6, "Add as it was in opset 6"), (999, "opset 999")])
def test_an_opset_out_of_range_is_refused(opset, message):
    with pytest.raises(NotImplementedError, match=message):
        rt.onnx.load(parsed("(float[1] x) => (float[1] y) { y = Add(x, x) }", opset))


@pytest.mark.parametrize("contents", [b"", b"hello\n", b"PK\x03\x04" + bytes(99), b"version https://git-lfs.x"])
def test_a_foreign_file_is_not_onnx(tmp_path, contents):
    (tmp_path / "m.onnx").write_bytes(contents)
    with pytest.raises(ValueError, match=r"m\.onnx is not an ONNX model"):
        rt.onnx.load(tmp_path / "m.onnx")


def test_a_file_cut_anywhere_says_so(tmp_path):
    model = affine()
    del model.opset_import[1]
    whole = model.SerializeToString()
    for length in range(len(whole)):
        (tmp_path / "m.onnx").write_bytes(whole[:length])
        with pytest.raises(ValueError, match="cut short"):
            rt.onnx.load(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Neg(z) z = Neg(y)", "uses 'z', which nothing before it defines"),
        ("z = Neg(x)", "uses 'y'"),
        ("y = Add(x)", "Add node 'y'.*input size 1"),
        ("y = Concat(x, x)", "'axis' is missing"),
        ("y = local.Again(x)", "does one call itself"),
    ],
)
def test_an_invalid_graph_is_refused(nodes, message):
    again = '<domain: "local", opset_import: ["local": 1]> Again (p) => (q) { q = local.Again(p) }'
    with pytest.raises(ValueError, match=message):
        rt.onnx.load(parsed(f"(float[1] x) => (float[1] y) {{ {nodes} }}", functions=again))


def test_external_data_loads_from_any_working_directory(external):
    assert_agrees(rt.onnx.load(os.path.relpath(external)), reference(affine()), floats(4, 3))


def test_a_model_and_its_data_may_be_links_into_a_download_cache(external, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for number, file in enumerate(list(external.parent.iterdir())):
        (snapshot / file.name).symlink_to(file.rename(file.with_name(f"blob{number}")))
    assert_agrees(rt.onnx.load(snapshot / "model.onnx"), reference(affine()), floats(4, 3))


def test_external_data_that_is_missing_or_short_says_so(external):
    data = external.with_name("weights.bin")
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"'weights\.bin' is cut short"):
        rt.onnx.load(external)
    edit_external_data(external, "length", str(2**40))
    with pytest.raises(ValueError, match="its shape needs 24 bytes"):
        rt.onnx.load(external)
    data.unlink()
    with pytest.raises(FileNotFoundError, match=r"external data.*is missing.*weights\.bin"):
        rt.onnx.load(external)


@pytest.mark.parametrize(
    "location", ["../other.bin", "sub/../../other.bin", "{root}/other.bin", "link", "up/other.bin"]
)
def test_external_data_outside_the_folder_is_refused(external, tmp_path, location):
    (tmp_path / "other.bin").write_bytes(bytes(100))
    external.with_name("link").symlink_to(tmp_path / "other.bin")
    external.with_name("up").symlink_to(tmp_path)
    edit_external_data(external, "location", location.format(root=tmp_path))
    with pytest.raises(ValueError, match="outside the model's folder"):
        rt.onnx.load(external)


@pytest.mark.parametrize(
    ("inputs", "named", "error", "message"),
    [
        ([], {}, TypeError, "missing input 'x'"),
        ([], {"z": floats(1, 3)}, TypeError, "no input 'z'"),
        ([floats(1, 3)], {"x": floats(1, 3)}, TypeError, "'x' is given twice"),
        ([floats(1, 3)] * 2, {}, TypeError, "is given 2"),
        ([None], {}, TypeError, "'x' must be an array"),
        ([np.ones((1, 3))], {}, TypeError, "'x' must have dtype float32, not float64"),
        ([np.array([["a", "b", "c"]])], {}, TypeError, "'x' must have dtype float32"),
        ([floats(3)], {}, ValueError, "'x' must have rank 2"),
        ([floats(1, 4)], {}, ValueError, r"'x' must have shape \(n, 3\), not \(1, 4\)"),
    ],
)
def test_a_wrong_input_is_named(inputs, named, error, message):
    model = rt.onnx.load(affine())
    model(floats(1, 3))
    with pytest.raises(error, match=message):
        model(*inputs, **named)


def test_an_input_with_a_default_may_be_given_by_name():
    model = rt.onnx.load(parsed("(float[2] b, float[2] x) => (float[2] y) { y = Add(x, b) }", b=np.float32([1, 2])))
    assert model.input_names == ("x",)
    assert model([10, 20])[0].tolist() == [11, 22]
    assert model([10, 20], b=np.float32([3, 4]))[0].tolist() == [13, 24]


def test_names_stay_text(device):
    name, model = 'x"]; */ } #include <y> \\\n', affine()
    model.graph.input[0].name = model.graph.node[0].input[0] = model.graph.node[0].name = name
    model.graph.initializer[1].name = model.graph.node[1].input[1] = name * 2
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    loaded = rt.onnx.load(model, device=device, training=True)
    for rows in (2, 3, 4):
        assert_agrees(lambda x: loaded(**{name: x}), reference(affine()), floats(rows, 3), device=device)
    for line in loaded.graph(floats(2, 3)).to_dot().splitlines():
        outside_quotes = line.replace("\\\\", "").replace('\\"', "").split('"')
        assert len(outside_quotes) % 2 and "include" not in "".join(outside_quotes[::2])


def test_local_functions_take_attributes_and_optional_inputs():
    functions = """
        <domain: "local", opset_import: ["": 18, "local": 1]>
        Outer <slope: float = 0.25> (p, low) => (q, r) { r = local.Inner<a = @slope>(p) q = Clip(r, low) }
        <domain: "local", opset_import: ["": 18]>
        Inner <a> (p) => (q) { q = LeakyRelu<alpha: float = @a>(p) }"""
    graph = "(float[n] x) => (float[n] y, float[n] z) { y = local.Outer(x) unused, z = local.Outer<slope = 2.0>(x) }"
    y, z = rt.onnx.load(parsed(graph, functions=functions))(np.float32([-4, 1]))
    assert (y.tolist(), z.tolist()) == ([-1, 1], [-8, 1])


def test_a_user_registers_an_op_with_a_training_variant():
    @rt.onnx.register("Damp", domain="local")
    def damp(x, shift=None, *, factor=1.0):
        return x * factor + (np.zeros(x.shape, x.dtype) if shift is None else shift), x.sum()

    rt.onnx.register("Damp", domain="local", training=True)(lambda x, **attributes: (-x, x.max()))
    graph = "(float[n] x) => (float[n] y, float s) { y, s = local.Damp<factor = 0.5>(x) }"
    model, x = rt.onnx.load(parsed(graph)), np.float32([2, 4])
    assert [output.tolist() for output in model(x)] == [[1, 2], 6]
    assert rt.grad(lambda x: model(x)[0].sum())(x).tolist() == [0.5, 0.5]
    assert [output.tolist() for output in rt.onnx.load(parsed(graph), training=True)(x)] == [[-2, -4], 4]
    with pytest.raises(NotImplementedError, match="Damp with power=2"):
        rt.onnx.load(parsed(graph.replace("factor = 0.5", "power = 2")))


def test_without_the_package_the_extra_is_named():
    code = "import sys; sys.modules['onnx'] = None; import opruntime; opruntime.onnx"
    assert "opruntime[onnx]" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
