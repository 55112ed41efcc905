"""The source of one kernel, and the form of its arguments."""

import hashlib
import struct
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

BLOCK = 256  # threads in every block, as in common.cuh
MOST_BLOCKS = 2**16  # beyond these, each thread takes several elements
BLOCKS_TO_FILL_GPU = 1024
STATUS_WORDS = 3


class Kernel(NamedTuple):
    name: str  # ends in a hash of the source
    source: str
    word_count: int

    def pack(self, status: Sequence[int], words: Sequence[int]) -> bytes:
        """The bytes of its `Words` parameter."""
        return _packer(len(words), self.word_count)(*status, *words)


@cache
def _packer(given: int, word_count: int) -> Callable[..., bytes]:
    return struct.Struct(f"{STATUS_WORDS + given}q{8 * (word_count - given)}x").pack


@lru_cache(maxsize=1024)
def define_kernel(stem: str, header: str, word_count: int, body: str, helpers: str = "") -> Kernel:
    """`body` sees `words`, what `header` declares, and `helpers`."""
    name = f"{stem}_{hashlib.sha256(repr((header, word_count, body, helpers)).encode()).hexdigest()[:20]}"
    source = (
        f'#include "{header}"\n'
        f"namespace in_{name} {{\n{helpers}"
        f'extern "C" __global__ void __launch_bounds__(BLOCK)\n'
        f"{name}(const GRID_CONSTANT Words<{word_count}> words) {{\n"
        f"  if (words.status.has_faulted()) return;\n"
        f"  {body}\n"
        f"}}\n}}\n"
    )
    return Kernel(name, source, word_count)


def ceil_divide(count: int, divisor: int) -> int:
    return -(-count // divisor)


def blocks_for(threads: int) -> int:
    return min(ceil_divide(threads, BLOCK), MOST_BLOCKS)
