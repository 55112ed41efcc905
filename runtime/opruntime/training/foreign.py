"""Weights as other programs write them: sharded safetensors, .npz files, and the pickles that are refused."""

import json
import os
import zipfile
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO, Literal

import numpy as np

from opruntime.training.outline import Arrays

_MOST_INDEX_BYTES = 100_000_000


def file_in(path: str) -> str:
    """`path`, or if that is a folder its one index, or else its one safetensors file."""
    if not os.path.isdir(path):
        return path
    names = sorted(name for name in os.listdir(path) if not name.startswith("."))
    found = [x for x in names if x.endswith(".safetensors.index.json")] or [
        x for x in names if x.endswith(".safetensors")
    ]
    if len(found) != 1:
        raise IsADirectoryError(f"{path} is a folder with {', '.join(found) or 'no safetensors file'}; name one file")
    return os.path.join(path, found[0])


def kind_of(file: BinaryIO) -> Literal["safetensors", "npz", "index"]:
    """By its contents, whatever it is called. Any other kind is refused, with the cause."""
    start, name = file.read(64), file.name
    file.seek(0)
    if start[4:9] == b"\0\0\0\0{":
        return "safetensors"
    if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{") and b"\0" not in start:
        return "index"
    is_zip = start.startswith((b"PK\x03\x04", b"PK\x05\x06"))
    if is_zip and all(member.endswith(".npy") for member in _members(file)):
        return "npz"
    problem = f"{name} is not a safetensors file"
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(f"{problem}, but a Git LFS pointer to one; fetch it with git lfs pull")
    if start.startswith(b"\x93NUMPY"):
        raise ValueError(f"{problem}, but a single array; read it with np.load")
    is_torch = (
        any(member.endswith(".pkl") for member in _members(file)) if is_zip else b"l\xfc\x9cF\xf9 j\xa8P" in start
    )
    if is_torch or (start[:1] == b"\x80" and start[1:2] in b"\2\3\4\5" and start[2:3] not in b"\0"):
        read = f"torch.load({name!r}, 'cpu', weights_only=True)" if is_torch else f"pickle.load(open({name!r}, 'rb'))"
        line = f"rt.save({os.path.splitext(name)[0] + '.safetensors'!r}, {read})"
        raise ValueError(f"{problem}, but a pickle, which can run any code. If you trust it, convert it:\n  {line}")
    raise ValueError(f"{problem}{', but a zip archive' * is_zip}" if start else f"{name} is empty")


def _members(file: BinaryIO) -> list[str]:
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.namelist()
    except zipfile.BadZipFile as error:
        raise ValueError(f"{file.name} is a zip archive that is truncated or damaged ({error})") from None
    finally:
        file.seek(0)


def read_npz(file: BinaryIO, dtype_for: Callable[[Any], np.dtype[Any]]) -> Arrays:
    arrays = {}
    with np.load(file, allow_pickle=False) as archive:
        for key in archive.files:
            try:
                array = archive[key]
            except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
                raise ValueError(f"{key} in {file.name} is damaged, or a pickle ({error})") from None
            arrays[key] = array.astype(dtype_for(array).newbyteorder("="), copy=False)
    return arrays


def read_shards(index: BinaryIO, read: Callable[[BinaryIO], Arrays]) -> Arrays:
    """The arrays that a Hugging Face index lists. Its shards must lie beside it."""
    try:
        homes: dict[str, str] = json.loads(index.read(_MOST_INDEX_BYTES))["weight_map"]
        shards = {home: os.path.join(os.path.dirname(index.name), home) for home in homes.values()}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise ValueError(f"{index.name} is not a safetensors file, nor an index of them with a weight_map") from None
    for home, path in shards.items():
        if os.path.basename(home) != home:
            raise ValueError(f"{index.name} names {home!r}, which is not in its folder")
        if not os.path.isfile(path):
            raise FileNotFoundError(f"{index.name} names {home}, which is missing")
    contents = {}
    for home, path in shards.items():
        with open(path, "rb") as shard:
            if kind_of(shard) != "safetensors":
                raise ValueError(f"{path} is not a safetensors file")
            contents[home] = read(shard)
    for key, home in homes.items():
        if key not in contents[home]:
            raise ValueError(f"{index.name} says that {key} is in {home}, but it is not")
    return {key: contents[home][key] for key, home in homes.items()}
