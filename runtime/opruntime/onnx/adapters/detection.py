"""Choosing among the boxes that a detector proposes."""

from typing import Any

import numpy as np

from opruntime.onnx.adapters.common import Array
from opruntime.onnx.registry import register
from opruntime.onnx.repetition import Iteration, repeat
from opruntime.ops.arrangement import creation


@register("NonMaxSuppression")
def non_max_suppression(
    boxes: Array, scores: Array, most: Array = None, most_overlap: Array = None, least_score: Array = None, *,
    center_point_box: int,
) -> Array:  # fmt: skip
    """Each iteration takes the best remaining box of every image and class."""
    if most is None or not scores.size:
        return creation.zeros((0, 3), np.int64)
    first, second = boxes[:, None, :, :2], boxes[:, None, :, 2:]
    first, second = (first - second / 2, first + second / 2) if center_point_box else (first, second)
    low, high = np.minimum(first, second), np.maximum(first, second)

    def iteration(index: Any, remaining: Array) -> Iteration:
        best = np.argmax(np.where(remaining, scores, -np.inf), 2, keepdims=True)
        best_low, best_high = (np.take_along_axis(corner, best[..., None], 2) for corner in (low, high))
        shared = np.maximum(np.minimum(high, best_high) - np.maximum(low, best_low), 0).prod(-1)
        overlap = shared / ((high - low).prod(-1) + (best_high - best_low).prod(-1) - shared)
        is_spent = (overlap > (0 if most_overlap is None else most_overlap)) | (
            creation.arange(scores.shape[2]) == best
        )
        left = remaining & ~is_spent
        return Iteration(
            [left], [np.where(remaining.any(2), best[..., 0], -1)], left.any() & (index + 1 < most.reshape(()))
        )

    candidates = scores > (-np.inf if least_score is None else least_score)
    _, (picks,) = repeat(iteration, [candidates], None, most > 0)
    picks = np.moveaxis(picks, 0, -1)
    images, classes, iterations = np.nonzero(picks >= 0)
    return np.stack([images, classes, picks[images, classes, iterations]], 1)
