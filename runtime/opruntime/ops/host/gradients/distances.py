"""The gradient of `scipy.spatial.distance.cdist`. Between equal points it is taken to be 0, as in PyTorch."""

from functools import partial
from typing import Any

import numpy as np

from opruntime.ops.host.library_gradients import Terms, gradient_of


def _squared(weights: Any, distances: Any, own: Any, others: Any) -> Any:
    centre = others.sum(0) / max(len(others), 1)  # far from the origin, the two terms would cancel
    return 2 * (weights.sum(1)[:, None] * (own - centre) - weights @ (others - centre))


def _euclidean(weights: Any, distances: Any, own: Any, others: Any) -> Any:
    is_apart = distances > 0
    return _squared(np.where(is_apart, weights / np.where(is_apart, 2 * distances, 1), 0), distances, own, others)


def _cityblock(weights: Any, distances: Any, own: Any, others: Any) -> Any:
    return (weights[:, :, None] * np.sign(own[:, None] - others)).sum(1)


def _cosine(weights: Any, distances: Any, own: Any, others: Any) -> Any:
    lengths, directions = np.linalg.norm(own, axis=1)[:, None], others / np.linalg.norm(others, axis=1)[:, None]
    return ((weights * (1 - distances)).sum(1)[:, None] * own / lengths - weights @ directions) / lengths


_METRICS = {"euclidean": _euclidean, "sqeuclidean": _squared, "cityblock": _cityblock, "cosine": _cosine}


@gradient_of("scipy.spatial.distance", "cdist")
def _cdist(cotangents: Any, outputs: Any, XA: Any, XB: Any, metric: Any = "euclidean", **options: Any) -> Terms:
    rule = _METRICS.get(metric)
    if rule is None or options:
        return []
    (weights,), (distances,), (a, b) = cotangents, outputs, (np.astype(x, np.float64) for x in (XA, XB))
    return [(XA, partial(rule, weights, distances, a, b)), (XB, partial(rule, weights.T, distances.T, b, a))]
