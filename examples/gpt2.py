"""GPT-2 in plain NumPy: load distilgpt2, write text with a KV cache, fine-tune it, and write again.

Install what it needs with `pip install ".[gpt2-example]"`.
"""

import argparse
import json
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import opruntime as rt

Array = Any
BATCH, WINDOW = 2, 32

LOGBOOK = """The keeper of the lighthouse wrote three lines each night. The lamp is lit. The wind is from the west.
No ships have passed. On Sundays he added a fourth, that the gulls were well and the kettle was on.
"""


class Linear:
    def __init__(self, weights: dict[str, Array], name: str) -> None:
        self.weight, self.bias = weights[f"{name}.weight"], weights[f"{name}.bias"]

    def __call__(self, x: Array) -> Array:
        return x @ self.weight + self.bias


class LayerNorm:
    def __init__(self, weights: dict[str, Array], name: str, epsilon: float) -> None:
        self.weight, self.bias, self.epsilon = weights[f"{name}.weight"], weights[f"{name}.bias"], epsilon

    def __call__(self, x: Array) -> Array:
        centred = x - x.mean(-1, keepdims=True)
        return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + self.epsilon) * self.weight + self.bias


def gelu(x: Array) -> Array:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


class Block:
    def __init__(self, weights: dict[str, Array], name: str, config: dict[str, Any]) -> None:
        self.heads = config["n_head"]
        self.attention_norm = LayerNorm(weights, f"{name}.ln_1", config["layer_norm_epsilon"])
        self.qkv, self.mix = Linear(weights, f"{name}.attn.c_attn"), Linear(weights, f"{name}.attn.c_proj")
        self.mlp_norm = LayerNorm(weights, f"{name}.ln_2", config["layer_norm_epsilon"])
        self.up, self.down = Linear(weights, f"{name}.mlp.c_fc"), Linear(weights, f"{name}.mlp.c_proj")

    def __call__(self, x: Array, cache: Array, start: int) -> Array:
        rows, length, width = x.shape
        end, qkv = start + length, self.qkv(self.attention_norm(x))
        query, keys, values = qkv.reshape(rows, length, 3, self.heads, -1).transpose(2, 0, 3, 1, 4)
        if cache is not None:
            cache[0, :, :, start:end], cache[1, :, :, start:end] = keys, values
            keys, values = cache[0, :, :, :end], cache[1, :, :, :end]
        scores = query @ keys.swapaxes(-1, -2) / math.sqrt(width // self.heads)
        is_visible = np.arange(end) <= np.arange(start, end)[:, None]
        attended = softmax(np.where(is_visible, scores, -np.inf)) @ values
        x = x + self.mix(attended.swapaxes(1, 2).reshape(x.shape))
        return x + self.down(gelu(self.up(self.mlp_norm(x))))


class GPT2:
    def __init__(self, weights: dict[str, Array], config: dict[str, Any]) -> None:
        weights = {name.removeprefix("transformer."): array for name, array in weights.items()}
        self.embeddings, self.positions = weights["wte.weight"], weights["wpe.weight"]
        self.blocks = [Block(weights, f"h.{number}", config) for number in range(config["n_layer"])]
        self.norm = LayerNorm(weights, "ln_f", config["layer_norm_epsilon"])

    def new_caches(self, length: int) -> list[Array]:
        """For each block, room for the keys and values of one text."""
        heads, width = self.blocks[0].heads, self.embeddings.shape[1]
        return [np.zeros((2, 1, heads, length, width // heads), np.float32) for _ in self.blocks]

    def features(self, tokens: Array, caches: Sequence[Array] | None = None, start: int = 0) -> Array:
        """With `caches`, the tokens follow the `start` tokens that those hold."""
        x = self.embeddings[tokens] + self.positions[start : start + tokens.shape[1]]
        for number, block in enumerate(self.blocks):
            x = block(x, None if caches is None else caches[number], start)
        return self.norm(x)

    def logits(self, features: Array) -> Array:
        return features @ self.embeddings.T


@rt.jit
def next_logits(model: GPT2, caches: list[Array], tokens: Array, start: int) -> Array:
    return model.logits(model.features(tokens, caches, start)[0, -1])


def generate(model: GPT2, prompt: list[int], count: int) -> list[int]:
    """The likeliest next token, `count` times. After the prompt, each call computes one position."""
    tokens, caches, start = list(prompt), model.new_caches(len(prompt) + count), 0
    for _ in range(count):
        logits = next_logits(model, caches, np.array([tokens[start:]]), start)
        start = len(tokens)
        tokens.append(int(logits.argmax()))
    return tokens


def loss_of(model: GPT2, windows: Array) -> Array:
    logits = model.logits(model.features(windows[:, :-1]))
    shifted = logits - logits.max(-1, keepdims=True)
    return (np.log(np.exp(shifted).sum(-1)) - np.take_along_axis(shifted, windows[:, 1:, None], -1)[..., 0]).mean()


def step(state: dict[str, Any], windows: Array) -> Array:
    loss, grads = rt.value_and_grad(loss_of)(state["model"], windows)
    state["optimizer"].update(state["model"], rt.optim.clip_by_global_norm(grads, 1.0))
    return loss


def fine_tune(model: GPT2, tokens: Array, steps: int, lr: float) -> list[float]:
    def batches(epoch: int) -> Iterator[Array]:
        rng = np.random.default_rng(epoch)
        for _ in range(len(tokens) // (BATCH * WINDOW) + 1):
            yield tokens[rng.integers(len(tokens) - WINDOW, size=(BATCH, 1)) + np.arange(WINDOW + 1)]

    return rt.Trainer(step, {"model": model, "optimizer": rt.optim.AdamW(model, lr)}).run(batches, steps)


def load(source: str) -> tuple[GPT2, Any]:
    """The model and its tokenizer, from a folder or the Hugging Face hub."""

    def file(name: str) -> str:
        return str(Path(source, name)) if Path(source).is_dir() else hf_hub_download(source, name)

    weights = rt.load(source if Path(source).is_dir() else file("model.safetensors"), dtype=np.float32)
    model = GPT2(weights, json.loads(Path(file("config.json")).read_bytes()))
    return model, Tokenizer.from_file(file("tokenizer.json")).compile()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 on the hub, or its folder")
    parser.add_argument("--prompt", default="The keeper of the lighthouse wrote three")
    parser.add_argument("--tokens", type=int, default=30, help="to write (default: %(default)s)")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to fine-tune on (default: a few lines)")
    parser.add_argument("--steps", type=int, default=12, help="of fine-tuning (default: %(default)s)")
    parser.add_argument("--lr", type=float, default=1e-4, help="default: %(default)s")
    parser.add_argument("--output", type=Path, help="where to save the tuned model, for rt.load(output, like=model)")
    options = parser.parse_args(arguments)
    sys.stdout.reconfigure(errors="replace")  # a console may lack some of the model's characters

    try:
        text = options.text.read_text("utf-8-sig") if options.text else LOGBOOK
    except (OSError, UnicodeError) as error:
        sys.exit(f"cannot read {options.text} as UTF-8: {error}")
    model, tokenizer = load(options.model)
    prompt, tokens = list(tokenizer.encode(options.prompt).ids), np.array(tokenizer.encode(text).ids, np.int64)
    if not prompt or options.tokens < 0 or len(prompt) + options.tokens > len(model.positions):
        sys.exit(f"the prompt must not be empty, and with --tokens it may have {len(model.positions)} tokens")
    if len(tokens) <= WINDOW:
        sys.exit(f"the text has {len(tokens)} tokens, and fine-tuning needs more than {WINDOW}")

    print("Before:", tokenizer.decode(generate(model, prompt, options.tokens)))
    print("Losses:", *(f"{loss:.3f}" for loss in fine_tune(model, tokens, options.steps, options.lr)))
    if options.output:
        rt.save(options.output, model)
    print("After:", tokenizer.decode(generate(model, prompt, options.tokens)))


if __name__ == "__main__":
    main()
