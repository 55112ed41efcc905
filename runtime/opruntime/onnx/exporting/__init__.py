"""`export`: trace a function, translate its primitives to ONNX ops, and write the file."""

import os
from collections.abc import Callable
from typing import Any

from opruntime.errors import TraceError
from opruntime.onnx.exporting import control, elementwise, images, indexing, reductions, views  # noqa: F401 - the writers
from opruntime.onnx.exporting.files import save
from opruntime.onnx.exporting.tracing import trace_for_export
from opruntime.onnx.exporting.translation import Translator


def export(fn: Callable[..., Any], args: Any, path: str | os.PathLike[str]) -> None:
    """Write `fn(*args)` to `path` as an ONNX model. A dict `args` holds keyword arguments.

    The arrays in `args` become the model's inputs, and every other array that `fn` reads becomes an initializer.
    An input's axis may have any size unless `fn` needs the example's. `fn` is traced, not run.
    If it cannot be exported, a TraceError lists every cause and no file is touched.
    """
    if not callable(fn):
        raise TypeError(f"export takes a function or a loaded model, not {type(fn).__name__}")
    path = os.fsdecode(path)
    traced = trace_for_export(fn, args)
    translator = Translator()
    graph = translator.whole(traced)
    if causes := dict.fromkeys([*traced.refusals, *translator.refusals]):
        raise TraceError("\n  ".join([f"{traced.name} cannot be exported to ONNX:", *causes]))
    save(graph, traced.name, path)
