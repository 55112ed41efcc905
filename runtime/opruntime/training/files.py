"""`save` and `load`: trees in safetensors files."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from opruntime import models, trees
from opruntime.errors import trace_error
from opruntime.optim.parameters import is_floating
from opruntime.primitives.dispatch import is_tracing
from opruntime.tracing.tensor import is_array
from opruntime.training import foreign, tensor_files
from opruntime.training.atomic import write_atomically
from opruntime.training.leaves import differences, from_other_library, of_same_kind, real_array
from opruntime.training.migration import with_new_fields
from opruntime.training.objects import data_of, fixed_attributes, take_free_attributes, with_value
from opruntime.training.outline import Arrays, put_together, take_apart
from opruntime.training.tensor_files import CHECKSUM_KEY, TensorFile

FilePath = str | os.PathLike[str]

_FORMAT_VERSION = 2
_VERSION_KEY, _OUTLINE_KEY = "opruntime.format_version", "opruntime.tree"


def save(path: FilePath, tree: Any) -> None:
    """Write the arrays, numbers, strings and generators of `tree` to a safetensors file.

    If that fails, the old file stays.
    """
    name = _file_name(path, "save(path, tree)")
    outline, arrays = take_apart(tree)
    metadata = {_VERSION_KEY: str(_FORMAT_VERSION), _OUTLINE_KEY: json.dumps(outline, separators=(",", ":"))}
    write_atomically(name, partial(tensor_files.write, arrays=arrays, metadata=metadata))


def load(path: FilePath, *, like: Any = None, dtype: Any = None) -> Any:
    """The tree in a file, with NumPy arrays. Other programs' files give a dict of arrays by name.

    Those are safetensors files, the index or the folder of sharded ones, and .npz files. Floating-point arrays are
    converted to `dtype`. With `like`, the file must fit that tree, and the result has its classes and devices.
    """
    name = foreign.file_in(_file_name(path, "load(path)"))
    if dtype is not None and not is_floating(np.empty(0, dtype)):
        raise TypeError(f"dtype must be a floating-point type, not {np.dtype(dtype)}")
    with open(name, "rb") as file:
        kind = foreign.kind_of(file)
        if kind == "safetensors":
            tensors, arrays = _read(file, dtype)
            is_ours = _VERSION_KEY in tensors.metadata
            tree = _tree_in(tensors, arrays) if is_ours else arrays
        elif kind == "npz":
            is_ours, tree = False, foreign.read_npz(file, partial(_converted_dtype, dtype))
        else:
            is_ours, tree = False, foreign.read_shards(file, lambda shard: _read(shard, dtype)[1])
    return tree if like is None else _fitted(name, tree, like, is_ours)


@contextmanager
def opened(path: FilePath) -> Iterator[Any]:
    """The tree in a file that is intact, with a `Stored` for each array."""
    with open(_file_name(path, "Trainer.restore(path)"), "rb") as file:
        if foreign.kind_of(file) != "safetensors":
            yield None
            return
        tensors = _checked_header(file)
        _verify(tensors)
        yield _tree_in(tensors, dict(tensors.arrays)) if _VERSION_KEY in tensors.metadata else None


def _fitted(name: str, tree: Any, like: Any, is_ours: bool) -> Any:
    result = models.map_leaves(from_other_library, like, whole=True)
    own, free = data_of(result), {}
    if is_ours:
        saved = data_of(tree)
        free = take_free_attributes(own, saved, fixed_attributes(own))
        wanted, found = trees.leaves_by_path(own), with_new_fields(trees.leaves_by_path(saved), own)
    else:
        wanted = trees.leaves_by_path(own)
        paths = {trees.dotted(keys): keys for keys in wanted}
        found = {paths.get(key, (key,)): array for key, array in tree.items()}
        settings = [keys for keys, leaf in wanted.items() if leaf is None or _is_setting(keys, leaf)]
        found = {keys: wanted[keys] for keys in settings} | found
    refuse_differences(name, differences("tree", wanted, found))
    values = {keys: of_same_kind(leaf, found[keys]) for keys, leaf in wanted.items() if found[keys] is not leaf}
    tied: dict[int, Any] = {}
    for keys, value in values.items():
        if is_array(real_array(value)) and models.is_inside_object(keys):
            value = tied.setdefault(id(wanted[keys]), value)
        result = result if value is wanted[keys] else with_value(result, keys, value)
    for keys, value in free.items():
        result = with_value(result, keys, value)
    return result


def _is_setting(keys: trees.Path, leaf: Any) -> bool:
    """Another program's file has only an object's arrays."""
    return models.is_inside_object(keys) and not is_array(real_array(leaf))


def refuse_differences(name: FilePath, lines: list[str]) -> None:
    if lines:
        raise ValueError("\n  ".join([f"{name} does not fit, so nothing was loaded:", *lines]))


def _file_name(path: FilePath, usage: str) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a path, not a {type(path).__name__}; the call is rt.{usage}")
    if is_tracing():
        raise trace_error(f"rt.{usage} would run only while the step is traced", "Call it outside the step.")
    return os.fsdecode(path)


def _converted_dtype(dtype: Any, array: Any) -> np.dtype[Any]:
    return np.dtype(dtype) if dtype is not None and is_floating(array) else array.dtype


def _read(file: BinaryIO, dtype: Any) -> tuple[TensorFile, Arrays]:
    tensors = _checked_header(file)
    exact = _exact_names(tensors) if dtype is not None else set()
    try:
        arrays = {
            key: x.read(_converted_dtype(None if key in exact else dtype, x)) for key, x in tensors.arrays.items()
        }
    except MemoryError:
        size = os.fstat(file.fileno()).st_size
        raise MemoryError(
            f"loading {file.name} needs {size / 2**30:,.1f} GiB of memory, which is not to be had"
        ) from None
    _verify(tensors)
    return tensors, arrays


def _exact_names(tensors: TensorFile) -> set[str]:
    """The tensors that are not floating-point arrays in the tree: its numbers, and the halves of complex ones."""
    names = set()

    def note(node: dict[str, Any]) -> None:
        if node.get("kind") in ("number", "scalar") or node.get("pairs"):
            names.add(str(node.get("name")))

    with suppress(ValueError, RecursionError):  # reading the tree says what is wrong
        json.loads(tensors.metadata.get(_OUTLINE_KEY, "0"), object_hook=note)
    return names


def _checked_header(file: BinaryIO) -> TensorFile:
    tensors = TensorFile(file)
    version = tensors.metadata.get(_VERSION_KEY, "1")
    if version not in map(str, range(1, _FORMAT_VERSION + 1)):
        remedy = "upgrade opruntime" if version.isdecimal() and int(version) > _FORMAT_VERSION else "it is damaged"
        reads = f"this release reads up to {_FORMAT_VERSION}"
        raise ValueError(f"{tensors.name} has format version {version}, and {reads}; {remedy}")
    return tensors


def _verify(tensors: TensorFile) -> None:
    """Format 1 and other programs' files have no checksum."""
    if CHECKSUM_KEY in tensors.metadata or tensors.metadata.get(_VERSION_KEY, "1") != "1":
        tensors.verify([_VERSION_KEY, _OUTLINE_KEY])


def _tree_in(tensors: TensorFile, arrays: Arrays) -> Any:
    name = tensors.name
    try:
        tree = put_together(json.loads(tensors.metadata[_OUTLINE_KEY]), arrays)
    except KeyError as error:
        raise ValueError(f"{name} is damaged: {error} is missing") from None
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{name} is damaged: its outline cannot be read ({error})") from None
    if arrays:
        raise ValueError(f"{name} is damaged: its outline has no place for {', '.join(arrays)}")
    return tree
