"""Embed sentences with MiniLM from the Hugging Face hub, fine-tune it for a few steps, and export the result.

Install what it needs with `pip install ".[finetune-example]"`.
"""

import argparse
from collections.abc import Sequence
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import CompiledTokenizer, Padding, Tokenizer

import opruntime as rt

REPOSITORY, TEMPERATURE = "Xenova/all-MiniLM-L6-v2", 0.1

# A help desk's jargon, which the model has yet to learn, and what each phrase means.
PAIRS = [
    ("The box is toast.", "The server has failed and must be replaced."),
    ("Kick it.", "Restart the service."),
    ("We got paged at three.", "An alert woke the engineer on call during the night."),
    ("It went sideways in prod.", "The release caused errors for customers."),
    ("Ship it.", "The change is approved."),
    ("That one is a heisenbug.", "The fault disappears whenever somebody looks into it."),
]


def load_tokenizer() -> CompiledTokenizer:
    return Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()


def tokenized(tokenizer: CompiledTokenizer, sentences: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """The tokens, padded to the longest sentence, and the mask that tells them from the padding."""
    encodings = tokenizer.encode_batch(list(sentences), padding=Padding())
    return np.array([e.ids for e in encodings], np.int64), np.array([e.attention_mask for e in encodings], np.int64)


def embed(model: Any, tokens: Any, mask: Any) -> Any:
    """The mean of each sentence's hidden states, as a unit vector."""
    (hidden,) = model(input_ids=tokens, attention_mask=mask, token_type_ids=np.zeros_like(tokens))
    total = (hidden * mask[..., None].astype(hidden.dtype)).sum(axis=1)
    return total / np.linalg.norm(total, axis=1, keepdims=True)


def contrastive_loss(model: Any, phrases: Any, meanings: Any) -> Any:
    """Each phrase should be nearer to its own meaning than to the others."""
    similarities = embed(model, *phrases) @ embed(model, *meanings).T
    return rt.nn.cross_entropy(similarities / TEMPERATURE, np.arange(len(similarities)))


@rt.jit
def step(model: Any, optimizer: Any, phrases: Any, meanings: Any) -> Any:
    loss, gradients = rt.value_and_grad(contrastive_loss, wrt=model.parameters)(model, phrases, meanings)
    optimizer.update(model.parameters, gradients)
    return loss


def report(model: Any, tokenizer: CompiledTokenizer) -> None:
    """Sentence by sentence, so that each call has another length."""
    for pair in PAIRS:
        phrase, meaning = (embed(model, *tokenized(tokenizer, [sentence]))[0] for sentence in pair)
        print(f"  {float(phrase @ meaning):5.2f}  {pair[0]} / {pair[1]}")


def main(arguments: Sequence[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--output", default="minilm-tuned.onnx")
    options = parser.parse_args(arguments)

    tokenizer = load_tokenizer()
    model = rt.onnx.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"), training=True)
    print("Similarities before:")
    report(model.infer, tokenizer)

    optimizer = rt.optim.AdamW(model.parameters, lr=3e-5)
    phrases, meanings = (tokenized(tokenizer, sentences) for sentences in zip(*PAIRS, strict=True))
    losses = [float(step(model, optimizer, phrases, meanings)) for _ in range(options.steps)]
    print("Losses:", " ".join(f"{loss:.3f}" for loss in losses))
    print("Similarities after:")
    report(model.infer, tokenizer)

    def embedding(tokens: Any, mask: Any) -> Any:
        return embed(model.infer, tokens, mask)

    rt.onnx.export(embedding, meanings, options.output)
    print(f"Wrote {options.output}, which takes batches of any size and length.")
    return losses


if __name__ == "__main__":
    main()
