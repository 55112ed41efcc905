"""`save` and `load`: trees in safetensors files."""

import json
import os
from importlib import import_module
from typing import Any

import numpy as np

from opruntime import trees
from opruntime.errors import trace_error
from opruntime.primitives.dispatch import is_tracing
from opruntime.training.atomic import write_atomically
from opruntime.training.leaves import differences, of_same_kind
from opruntime.training.outline import Arrays, dotted, put_together, take_apart

FilePath = str | os.PathLike[str]

_FORMAT_VERSION = 1
_VERSION_KEY, _OUTLINE_KEY = "opruntime.format_version", "opruntime.tree"


def save(path: FilePath, tree: Any) -> None:
    """Write the arrays, numbers and strings of `tree` to a safetensors file. If that fails, the old file stays."""
    from safetensors.numpy import save as serialize

    name = _file_name(path, "save(path, tree)")
    outline, arrays = take_apart(tree)
    metadata = {_VERSION_KEY: str(_FORMAT_VERSION), _OUTLINE_KEY: json.dumps(outline, separators=(",", ":"))}
    _require_memory(2 * sum(array.nbytes for array in arrays.values()), f"saving {name}")  # it copies its result
    write_atomically(name, serialize(arrays, metadata))


def load(path: FilePath, *, like: Any = None) -> Any:
    """The tree in a file, with NumPy arrays. Another program's safetensors file gives a dict of arrays by name.

    With `like`, the file must fit that tree, and the result has its classes and devices.
    """
    name = _file_name(path, "load(path)")
    metadata, arrays = _read(name)
    is_ours = _VERSION_KEY in metadata
    tree = _tree_in(name, metadata, arrays) if is_ours else arrays
    if like is None:
        return tree
    wanted = trees.leaves_by_path(like)
    if is_ours:
        found = trees.leaves_by_path(tree)
    else:
        paths = {dotted(keys): keys for keys in wanted}
        found = {paths.get(key, (key,)): array for key, array in arrays.items()}
        found = {keys: None for keys, leaf in wanted.items() if leaf is None} | found
    refuse_differences(name, differences("tree", wanted, found))
    return trees.map_with_paths(lambda keys, leaf: of_same_kind(leaf, found[keys]), like)


def refuse_differences(name: FilePath, lines: list[str]) -> None:
    if lines:
        raise ValueError("\n  ".join([f"{name} does not fit, so nothing was loaded:", *lines]))


def _file_name(path: FilePath, usage: str) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a path, not a {type(path).__name__}; the call is rt.{usage}")
    if is_tracing():
        raise trace_error(f"rt.{usage} would run only while the step is traced", "Call it outside the step.")
    return os.fsdecode(path)


def _require_memory(size: int, purpose: str) -> None:
    """The library would panic or abort the process. Pages that are never touched cost nothing."""
    try:
        np.empty(size, np.uint8)
    except MemoryError:
        raise MemoryError(f"{purpose} needs {size / 2**30:,.1f} GiB of memory, which is not to be had") from None


def _read(name: str) -> tuple[dict[str, str], Arrays]:
    from safetensors import SafetensorError, safe_open

    with open(name, "rb") as file:  # Python's errors say more than the library's
        start = file.read(32)
    has_header = start[8:9] == b"{"
    if has_header:
        _require_memory(os.path.getsize(name), f"loading {name}")
    try:
        with safe_open(name, framework="np") as opened:
            metadata = opened.metadata() or {}
            _check_version(name, metadata.get(_VERSION_KEY, "1"))
            return metadata, {key: _array_in(opened, key, name) for key in opened.keys()}  # noqa: SIM118 - no dict
    except SafetensorError as error:
        cause = "is truncated or damaged" if has_header else "is not a safetensors file"
        if start.startswith(b"PK\x03\x04"):
            cause += ", but a zip archive such as torch.save and np.savez write"
        if start.startswith(b"version https://git-lfs"):
            cause += ", but a Git LFS pointer to one; fetch it with git lfs pull"
        raise ValueError(f"{name} {cause if start else 'is empty'} ({error})") from None


def _check_version(name: str, version: str) -> None:
    if version != str(_FORMAT_VERSION):
        remedy = "upgrade opruntime" if version.isdecimal() and int(version) > _FORMAT_VERSION else "it is damaged"
        raise ValueError(f"{name} has format version {version}, and this release reads {_FORMAT_VERSION}; {remedy}")


def _array_in(opened: Any, key: str, name: str) -> Any:
    dtype = opened.get_slice(key).get_dtype()
    if dtype == "BF16":
        try:
            import_module("ml_dtypes")  # it teaches NumPy the name
        except ImportError:
            raise ImportError(f"{key} in {name} is bfloat16, which needs ml_dtypes: pip install ml_dtypes") from None
    try:
        return opened.get_tensor(key)
    except (AttributeError, TypeError):
        raise ValueError(f"{key} in {name} has the dtype {dtype}, which NumPy lacks") from None
    except ValueError as error:
        raise ValueError(f"{key} in {name} has a shape that NumPy cannot hold ({error})") from None


def _tree_in(name: str, metadata: dict[str, str], arrays: Arrays) -> Any:
    try:
        tree = put_together(json.loads(metadata[_OUTLINE_KEY]), arrays)
    except KeyError as error:
        raise ValueError(f"{name} is damaged: {error} is missing") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{name} is damaged: its outline cannot be read ({error})") from None
    if arrays:
        raise ValueError(f"{name} is damaged: its outline has no place for {', '.join(arrays)}")
    return tree
