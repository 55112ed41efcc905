"""Reads and writes safetensors files a block at a time, so that neither needs memory in proportion to the file.

The safetensors library builds a file in memory and maps one to read it, and has no place for a checksum.
"""

import json
import math
import os
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from opruntime.backends import device_of
from opruntime.backends.base import Array
from opruntime.tracing.importing import bfloat16

METADATA = "__metadata__"
CHECKSUM_KEY = "opruntime.checksum"

_BLOCK_BYTES = 1 << 20
_MOST_HEADER_BYTES = 100_000_000  # the format's own limit
_CODES = {"bool": "BOOL", "bfloat16": "BF16", "complex64": "C64"}
_CODES |= {f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
_CODES |= {f"float{bits}": f"F{bits}" for bits in (16, 32, 64)}
_DTYPE_NAMES = {code: name for name, code in _CODES.items()}

Index = tuple[Any, ...]
HostArray = np.ndarray[Any, Any]


def can_hold(dtype: np.dtype[Any]) -> bool:
    return dtype.name in _CODES or dtype.name == "complex128"


def _block_indices(shape: tuple[int, ...], itemsize: int) -> Iterator[Index]:
    """They cover the array in row-major order."""
    if not shape or math.prod(shape) * itemsize <= _BLOCK_BYTES:
        yield (...,)
    elif rows := _BLOCK_BYTES // (math.prod(shape[1:]) * itemsize):
        yield from ((slice(start, start + rows),) for start in range(0, shape[0], rows))
    else:
        yield from ((row, *rest) for row in range(shape[0]) for rest in _block_indices(shape[1:], itemsize))


def host_blocks(array: Array) -> Iterator[HostArray]:
    """Row-major copies, so that what is summed is what is written even if another thread changes the array."""
    device, dtype = device_of(array), array.dtype.newbyteorder("=")
    for index in _block_indices(array.shape, array.itemsize):
        yield np.array(device.download(array[index]), dtype, order="C")


def _bytes_of(block: HostArray) -> Any:
    return block.reshape(-1).view(np.uint8)


def crc_of(array: Array, crc: int = 0) -> int:
    for block in host_blocks(array):
        crc = zlib.crc32(_bytes_of(block), crc)
    return crc


def holds_nan(array: Array) -> bool:
    return array.dtype.kind not in "biu" and any(np.isnan(block).any() for block in host_blocks(array))


def _checksum(covered: list[str], entries: dict[str, Any], crcs: dict[str, int]) -> str:
    tensors = [[name, entries[name]["dtype"], entries[name]["shape"], crcs[name]] for name in sorted(entries)]
    return f"{zlib.crc32(json.dumps([covered, tensors], separators=(',', ':')).encode()):08x}"


def write(file: BinaryIO, arrays: dict[str, Array], metadata: dict[str, str]) -> None:
    """The checksum covers the values of `metadata` too. complex128 is written as pairs, since the format lacks it."""
    entries, end = {}, 0
    for name, array in sorted(arrays.items(), key=lambda item: -item[1].itemsize):  # so that each is aligned
        code, shape = _CODES.get(array.dtype.name), [*array.shape]
        entries[name] = {"dtype": code or "F64", "shape": shape if code else [*shape, 2]}
        entries[name]["data_offsets"] = [end, end := end + array.nbytes]

    def write_header(checksum: str) -> None:
        text = json.dumps({METADATA: metadata | {CHECKSUM_KEY: checksum}} | entries, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        if len(text) > _MOST_HEADER_BYTES:
            raise ValueError(f"the tree's names and strings take {len(text):,} bytes, and a file holds 100,000,000")
        file.seek(0)
        file.write(len(text).to_bytes(8, "little") + text)

    write_header("0" * 8)
    crcs = dict.fromkeys(entries, 0)
    for name in entries:
        for block in map(_bytes_of, host_blocks(arrays[name])):
            crcs[name] = zlib.crc32(block, crcs[name])
            file.write(block)
    write_header(_checksum([*metadata.values()], entries, crcs))


class Stored:
    """An array in an open file."""

    def __init__(self, file: BinaryIO, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self.file, self.offset, self.dtype, self.shape = file, offset, dtype, shape
        self.crc: int | None = None  # once it has been read

    def blocks(self) -> Iterator[tuple[Index, HostArray]]:
        self.file.seek(self.offset)
        crc, whole = 0, np.broadcast_to(False, self.shape)
        for index in _block_indices(self.shape, self.dtype.itemsize):
            block = np.empty(whole[index].shape, self.dtype)
            if self.file.readinto(_bytes_of(block)) != block.nbytes:  # type: ignore[attr-defined]
                raise ValueError(f"{self.file.name} was truncated while it was read")
            crc = zlib.crc32(_bytes_of(block), crc)
            yield index, block
        self.crc = crc

    def read_into(self, target: Array) -> Array:
        device = device_of(target)
        for index, block in self.blocks():
            target[index] = device.upload(block)
        return target

    def read(self, dtype: np.dtype[Any] | None = None) -> HostArray:
        return self.read_into(np.empty(self.shape, self.dtype if dtype is None else dtype))


class TensorFile:
    """The header of an open file, checked against its size. No array is read until it is asked for."""

    def __init__(self, file: BinaryIO) -> None:
        self.name, size = file.name, os.fstat(file.fileno()).st_size
        file.seek(0)
        length = int.from_bytes(file.read(8), "little")
        try:
            if length > min(size - 8, _MOST_HEADER_BYTES):
                raise ValueError("its header is incomplete")
            self._entries = json.loads(file.read(length).decode())
            self.metadata: dict[str, str] = self._entries.pop(METADATA, None) or {}
            if not all(isinstance(value, str) for value in self.metadata.values()):
                raise ValueError("its metadata is not text")
            _check_extents(self._entries, size - 8 - length)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise ValueError(f"{self.name} is truncated or damaged ({error})") from None
        self.arrays = {key: self._stored(file, key, 8 + length) for key in sorted(self._entries)}

    def _stored(self, file: BinaryIO, key: str, base: int) -> Stored:
        entry, place = self._entries[key], f"{key} in {self.name}"
        code, shape, (start, end) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
        if code not in _DTYPE_NAMES:
            raise ValueError(f"{place} has the dtype {code}, which NumPy lacks")
        dtype = bfloat16(place) if code == "BF16" else np.dtype(_DTYPE_NAMES[code])
        if math.prod(shape) * dtype.itemsize != end - start:
            raise ValueError(f"{place} is damaged: {end - start} bytes do not fit its shape and dtype")
        try:
            np.broadcast_to(np.empty((), dtype), shape)
        except ValueError as error:
            raise ValueError(f"{place} has a shape that NumPy cannot hold ({error})") from None
        return Stored(file, base + start, dtype, shape)

    def verify(self, covered_keys: list[str]) -> None:
        """Compare the checksum. It reads the arrays that have not been read."""
        for stored in self.arrays.values():
            if stored.crc is None:
                for _ in stored.blocks():
                    pass
        covered = [self.metadata.get(key, "") for key in covered_keys]
        found = _checksum(covered, self._entries, {key: stored.crc or 0 for key, stored in self.arrays.items()})
        if found != self.metadata.get(CHECKSUM_KEY):
            raise ValueError(f"{self.name} is damaged: its contents do not match its checksum")


def _check_extents(entries: dict[str, Any], size: int) -> None:
    """The arrays must fill the file with no gap or overlap, so that reading them takes no more memory than it has."""
    reached = 0
    for entry in sorted(entries.values(), key=lambda entry: entry["data_offsets"]):
        start, end = entry["data_offsets"]
        are_sizes = all(type(number) is int and number >= 0 for number in (start, end, *entry["shape"]))
        if not (are_sizes and isinstance(entry["dtype"], str) and start == reached <= end):
            raise ValueError("its header is inconsistent")
        reached = end
    if reached != size:
        raise ValueError(f"its header declares {reached:,} bytes of data, and it has {size:,}")
