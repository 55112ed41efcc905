"""The GPT-2 example, with distilgpt2 from the Hugging Face hub, against the same model in PyTorch."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import opruntime as rt

REPOSITORY = "distilbert/distilgpt2"
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def example(download):
    pytest.importorskip("tokenizers", "1.0")
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        download(REPOSITORY, name)
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / "gpt2.py"))


def logits_by_torch(weights, tokens):
    nn = pytest.importorskip("torch").nn.functional

    def normed(x, name):
        return nn.layer_norm(x, (768,), weights[f"{name}.weight"], weights[f"{name}.bias"])

    def linear(x, name):
        return nn.linear(x, weights[f"{name}.weight"].T, weights[f"{name}.bias"])

    x = nn.embedding(tokens, weights["wte.weight"]) + weights["wpe.weight"][: tokens.shape[1]]
    for name in (f"h.{number}" for number in range(6)):
        qkv = linear(normed(x, f"{name}.ln_1"), f"{name}.attn.c_attn").unflatten(2, (3, 12, 64)).permute(2, 0, 3, 1, 4)
        attended = nn.scaled_dot_product_attention(*qkv, is_causal=True).transpose(1, 2).flatten(2)
        x = x + linear(attended, f"{name}.attn.c_proj")
        hidden = nn.gelu(linear(normed(x, f"{name}.ln_2"), f"{name}.mlp.c_fc"), approximate="tanh")
        x = x + linear(hidden, f"{name}.mlp.c_proj")
    return nn.linear(normed(x, "ln_f"), weights["wte.weight"])


def test_it_writes_and_learns_as_pytorch_does(example):
    torch, files = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    saved = files.load_file(example["hf_hub_download"](REPOSITORY, "model.safetensors"))
    weights = {name.removeprefix("transformer."): x.requires_grad_() for name, x in saved.items()}
    model, tokenizer = example["load"](REPOSITORY)
    prompt = list(tokenizer.encode("The keeper of the lighthouse was a").ids)
    written = np.array([example["generate"](model, prompt, 12)])
    tokens = torch.tensor(written)
    assert logits_by_torch(weights, tokens)[0, len(prompt) - 1 : -1].argmax(1).tolist() == written[0, -12:].tolist()
    assert example["next_logits"].cache_info().traces <= 3

    reference, wanted = torch.optim.AdamW(weights.values(), 1e-4), []
    for _ in range(3):
        reference.zero_grad()
        loss = torch.nn.functional.cross_entropy(logits_by_torch(weights, tokens[:, :-1])[0], tokens[0, 1:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        reference.step()
        wanted.append(loss.item())
    trainer = rt.Trainer(example["step"], {"model": model, "optimizer": rt.optim.AdamW(model, 1e-4)})
    assert trainer.run([written], 3) == pytest.approx(wanted, 1e-3)


def test_it_runs_from_end_to_end(example, tmp_path, capsys):
    example["main"](["--steps=3", "--tokens=4", f"--output={tmp_path / 'tuned'}"])
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Losses:")]
    first, _, last = map(float, lines[0].split()[1:])
    assert last < 0.8 * first
    assert rt.load(tmp_path / "tuned").embeddings.shape == (50257, 768)
    (tmp_path / "tuned").unlink()
