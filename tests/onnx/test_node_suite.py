"""ONNX's own cases for single ops, through the standard back end interface."""

import warnings

import numpy as np
import pytest

import opruntime as rt
from support.onnx_models import assert_agrees, floats, ints, onnx, parsed, reference

backend = pytest.importorskip("opruntime.onnx.backend")
pytestmark = pytest.mark.slow

LEAST_PASSED = 1890  # of the 1,954 plain numeric cases in onnx 1.24.0
# These expect Softmax to round after each step, so two of 192 results are off by one in the last place.
ROUNDED_OTHERWISE = ["attention_4d_causal_fp16", "attention_4d_causal_fp16_expanded"]
# It counts what the last window overhangs, which ONNX Runtime and PyTorch do not.
AS_IN_ONNX_RUNTIME = "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
# The simulated GPU compiles each kernel, which takes too long for more than a case of each family.
ON_THE_GPU = """
    attention_3d_causal conv_with_autopad_same if loop11 lstm_with_peepholes nonmaxsuppression_two_classes
    qlinearmatmul_2D_uint8_float32 reshape_negative_dim resize_upsample_scales_linear scatternd_add top_k
""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return {case.name.removeprefix("test_"): case for case in load_model_tests(kind="node")}


def is_plain_numeric(case):
    arrays = [array for inputs, outputs in case.data_sets for array in (*inputs, *outputs)]
    return all(
        isinstance(array, np.ndarray | np.generic) and array.dtype.isbuiltin == 1 and array.dtype.kind != "O"
        for array in arrays
    )


def check(case, prepared, tolerances=None):
    for inputs, outputs in case.data_sets:
        for found, output in zip(prepared.run(inputs), outputs, strict=True):
            wanted = onnx.numpy_helper.to_array(output) if isinstance(output, onnx.TensorProto) else np.asarray(output)
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
            if wanted.dtype.name == "bfloat16":  # with the tolerance that ONNX's own runner gives it
                np.testing.assert_allclose(np.float32(found), np.float32(wanted), 2**-6, case.atol)
            else:
                np.testing.assert_allclose(found, wanted, *tolerances or (case.rtol, case.atol))


def test_each_case_passes_or_is_refused_at_load_or_is_a_known_failure(cases):
    passed, faults = [], {}
    for name, case in cases.items():
        try:
            prepared = backend.prepare(case.model)
        except NotImplementedError as refusal:
            assert "not supported" in str(refusal)
            continue
        try:
            check(case, prepared)
            passed.append(case)
        except Exception as error:
            faults[name] = error
    for name in ROUNDED_OTHERWISE:
        check(cases[name], backend.prepare(cases[name].model), (2**-9, 0))
        del faults[name]
    for name in [name for name in faults if name.startswith("bernoulli")]:  # they expect one generator's draws
        ((inputs, (wanted,)),) = cases[name].data_sets
        (found,) = backend.prepare(cases[name].model).run(inputs)
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype) and set(found) <= {0, 1}
        del faults[name]
    assert list(faults) == [AS_IN_ONNX_RUNTIME], faults
    assert sum(map(is_plain_numeric, passed)) >= LEAST_PASSED


def test_the_average_that_fails_is_onnx_runtimes(cases):
    case = cases[AS_IN_ONNX_RUNTIME]
    assert_agrees(rt.onnx.load(case.model), reference(case.model), *case.data_sets[0][0])


@pytest.mark.parametrize("name", ON_THE_GPU)
def test_a_case_on_the_gpu(cases, cuda, name):
    check(cases[name], backend.prepare(cases[name].model, "CUDA"))


def test_the_rest_of_the_interface():
    x, model = floats(2, 3), parsed("(float[2, 3] x) => (float[2, 3] y) { y = Neg(x) }")
    np.testing.assert_array_equal(backend.run_model(model, {"x": x})["y"], -x)
    (y,) = backend.run_node(onnx.helper.make_node("Reshape", ["x", "shape"], ["y"]), [x, ints(3, 2)])
    np.testing.assert_array_equal(y, x.reshape(3, 2))
    assert backend.supports_device("CPU") and not backend.supports_device("TPU")
    assert backend.is_compatible(model)
    assert not backend.is_compatible(parsed("(float[1] x) => (float[1] y) { y = local.Unheard(x) }"))
