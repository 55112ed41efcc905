"""Aligned host memory."""

import numpy as np

from opruntime._cpu import address

ALIGNMENT = 64


def allocate(size: int) -> np.ndarray:
    block = np.empty(size + ALIGNMENT, np.uint8)
    start = -address(block) % ALIGNMENT
    return block[start : start + size]
