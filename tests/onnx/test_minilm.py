"""A real transformer, from the Hugging Face hub."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import opruntime as rt
from support.onnx_models import reference

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def path(download):
    return download(REPOSITORY, "onnx/model.onnx")


def test_every_length_matches_onnx_runtime_from_three_traces(path):
    model, expected, rng = rt.onnx.load(path), reference(path), np.random.default_rng(0)
    for shape in [*((1, length) for length in range(1, 129)), (3, 20), (2, 7)]:
        tokens = rng.integers(0, 30522, shape)
        inputs = tokens, (np.arange(shape[1]) < 1 + shape[1] * 0.8) + 0 * tokens, tokens % 2
        np.testing.assert_allclose(model(*inputs)[0], expected(*inputs)[0], rtol=0, atol=1e-4)
    assert model.cache_info().traces <= 3


def test_the_example_lowers_the_loss_and_exports_the_tuned_model(download, path, tmp_path):
    pytest.importorskip("tokenizers", "1.0")
    download(REPOSITORY, "tokenizer.json")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "finetune_onnx.py"))
    losses = example["main"](["--steps", "4", "--output", str(tmp_path / "tuned.onnx")])
    assert losses == sorted(losses, reverse=True) and losses[-1] < 0.7 * losses[0]

    tokenizer, tuned = example["load_tokenizer"](), reference(tmp_path / "tuned.onnx")
    phrases, meanings = (
        tuned(*example["tokenized"](tokenizer, side))[0] for side in zip(*example["PAIRS"], strict=True)
    )
    assert rt.nn.cross_entropy(phrases @ meanings.T / example["TEMPERATURE"], np.arange(len(phrases))) < losses[-1]
