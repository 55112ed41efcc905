"""Train a small character-level transformer on a text file, and print what it writes.

It saves on Ctrl-C and SIGTERM too. Run it again to go on from its checkpoint, or under `mpiexec -n N` to share each
batch among N processes.
"""

import argparse
import itertools
import signal
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import opruntime as rt
from opruntime import nn

CONTEXT, WIDTH, HEADS, LAYERS, BATCH, DROPOUT = 64, 64, 4, 2, 16, 0.1

State = dict[str, Any]


def make_state(alphabet: str) -> State:
    """With the alphabet in it, a checkpoint for other characters is refused."""

    def weights(*shape: int) -> Any:
        return rt.random.normal(shape, std=0.02)

    def norm() -> list[Any]:
        return [np.ones(WIDTH, np.float32), np.zeros(WIDTH, np.float32)]

    def layer() -> State:
        attention = {"attention_norm": norm(), "qkv": weights(3 * WIDTH, WIDTH), "mix": weights(WIDTH, WIDTH)}
        return attention | {"mlp_norm": norm(), "up": weights(4 * WIDTH, WIDTH), "down": weights(WIDTH, 4 * WIDTH)}

    params = {"characters": weights(len(alphabet), WIDTH), "positions": weights(CONTEXT, WIDTH)}
    params |= {"layers": [layer() for _ in range(LAYERS)], "norm": norm(), "head": weights(len(alphabet), WIDTH)}
    optimizer = rt.optim.AdamW(params, rt.optim.warmup_schedule(3e-3, 50))
    return {"params": params, "optimizer": optimizer, "alphabet": alphabet}


def logits(params: State, tokens: Any, training: bool) -> Any:
    rows, length = tokens.shape
    x = nn.embedding(tokens, params["characters"]) + params["positions"][:length]
    for layer in params["layers"]:
        qkv = nn.linear(nn.layer_norm(x, (WIDTH,), *layer["attention_norm"]), layer["qkv"])
        query, key, value = qkv.reshape(rows, length, 3, HEADS, -1).transpose(2, 0, 3, 1, 4)
        attended = nn.scaled_dot_product_attention(query, key, value, is_causal=True).swapaxes(1, 2).reshape(x.shape)
        x = x + nn.dropout(nn.linear(attended, layer["mix"]), DROPOUT, training=training)
        hidden = nn.gelu(nn.linear(nn.layer_norm(x, (WIDTH,), *layer["mlp_norm"]), layer["up"]))
        x = x + nn.dropout(nn.linear(hidden, layer["down"]), DROPOUT, training=training)
    return nn.linear(nn.layer_norm(x, (WIDTH,), *params["norm"]), params["head"])


def loss_of(params: State, windows: Any) -> Any:
    scores = logits(params, windows[:, :-1], training=True)
    return nn.cross_entropy(scores.reshape(-1, scores.shape[-1]), windows[:, 1:].reshape(-1))


def step(state: State, windows: Any) -> Any:
    loss, grads = rt.distributed.mean(rt.value_and_grad(loss_of)(state["params"], windows))
    state["optimizer"].update(state["params"], rt.optim.clip_by_global_norm(grads, 1.0))
    return loss


def batches(tokens: Any, first_step: int) -> Iterator[Any]:
    """This rank's equal share of each batch. The step's number chooses it, so a resumed run sees the same ones."""
    rank, size = rt.distributed.rank(), rt.distributed.size()
    for number in itertools.count(first_step):
        starts = np.random.default_rng(number).integers(len(tokens) - CONTEXT, size=(max(BATCH // size, 1), size))
        yield tokens[starts[:, rank, None] + np.arange(CONTEXT + 1)]


@rt.jit
def next_token(params: State, window: Any) -> Any:
    """The largest score, once Gumbel noise is added, is a draw from their softmax."""
    scores = logits(params, window[None], training=False)[0, -1]
    return np.argmax(scores - 0.8 * np.log(-np.log(rt.random.uniform(scores.shape))))


def sample(state: State, prompt: Any, length: int) -> str:
    tokens = prompt.tolist()
    for _ in range(length):
        tokens.append(int(next_token(state["params"], np.array(tokens[-CONTEXT:]))))
    return "".join(state["alphabet"][token] for token in tokens[len(prompt) :])


def read_text(path: Path, encoding: str) -> str:
    try:
        text = path.read_text(encoding).removeprefix("\N{BYTE ORDER MARK}")
    except (UnicodeError, LookupError) as error:
        sys.exit(f"{path} is not {encoding} text ({error}); name its encoding, as in --encoding cp1252 or utf-16")
    if "\0" in text:
        sys.exit(f"{path} has NUL characters, so it is not {encoding} text; name its encoding with --encoding")
    if len(text) <= CONTEXT:
        sys.exit(f"{path} has {len(text)} characters, and training needs more than {CONTEXT}")
    return text


def train(options: argparse.Namespace) -> None:
    report = print if rt.distributed.rank() == 0 else lambda line: None
    codes = np.fromiter(map(ord, read_text(options.text, options.encoding)), np.int32)
    characters, tokens = np.unique(codes, return_inverse=True)
    rt.random.seed(0)
    trainer = rt.Trainer(step, partial(make_state, "".join(map(chr, characters))), device=options.device)
    try:
        trainer.restore(options.checkpoint)
        report(f"resumed from {options.checkpoint} at step {trainer.step_count}")
    except FileNotFoundError:
        trainer.save(options.checkpoint)  # find out now if it cannot be written
    except ValueError as error:
        sys.exit(f"{error}\nTo start afresh, name another file with --checkpoint.")

    def save_and_report(trainer: rt.Trainer) -> None:
        trainer.save(options.checkpoint)
        report(f"step {trainer.step_count}: loss {np.mean(trainer.losses[-options.save_every :]):.4f}")

    def save_and_stop(*_: Any) -> None:
        trainer.save(options.checkpoint)
        sys.exit(f"stopped at step {trainer.step_count}; run it again to go on")

    handlers = {number: signal.signal(number, save_and_stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        feed, steps = batches(tokens, trainer.step_count), max(options.steps - trainer.step_count, 0)
        trainer.run(feed, steps, callback=save_and_report, every=options.save_every)
        if steps and trainer.step_count % options.save_every:
            save_and_report(trainer)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    report(sample(trainer.state, tokens[:CONTEXT], options.sample))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="the text file to learn from")
    parser.add_argument("--encoding", default="utf-8", help="of that file (default: %(default)s)")
    parser.add_argument("--checkpoint", type=Path, default="characters.safetensors", help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=2000, help="in all, with earlier runs' (default: %(default)s)")
    parser.add_argument("--save-every", type=int, default=500, help="steps (default: %(default)s)")
    parser.add_argument("--sample", type=int, default=400, help="characters to write (default: %(default)s)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    if options.save_every < 1:
        parser.error("--save-every must be at least 1")
    sys.stdout.reconfigure(errors="replace")  # a console may lack some of the text's characters
    try:
        train(options)
    except (OSError, rt.DeviceError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
