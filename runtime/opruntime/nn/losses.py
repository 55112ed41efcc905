"""Losses. `size_average` and `reduce` are PyTorch's older way to spell `reduction`."""

from typing import Any

from opruntime.ir.graph import Value
from opruntime.ir.symbolic import Shape, product
from opruntime.nn.activations import check_probability, is_zero, shifted_and_log_sum
from opruntime.nn.arguments import Array, float_dtype, layer, shaped, working
from opruntime.nn.tables import checked_index
from opruntime.ops.elementwise.special import log_expit
from opruntime.ops.operands import size_as
from opruntime.ops.shape_arguments import replaced
from opruntime.primitives import elementwise as ew
from opruntime.primitives.dispatch import same_shape, shape_error, shown
from opruntime.primitives.reductions import reduce
from opruntime.primitives.views import INDEX, iota, reshape, stretchable
from opruntime.tracing.tensor import as_tensor, read

_NAME = "cross_entropy"


@layer
def cross_entropy(
    input: Array,
    target: Array,
    weight: Array = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Array:
    """Of logits shaped (C,), (N, C) or (N, C, ...), against class indices or probabilities of the logits' shape."""
    reduction = _reduction(_NAME, size_average, reduce, reduction)
    check_probability(_NAME, "label_smoothing", label_smoothing)
    targets = as_tensor(target)
    has_indices = targets.dtype.kind in "iu"
    dtype = float_dtype(_NAME, input, weight, None if has_indices else targets)
    classes = _Classes(working(input, dtype), weight, label_smoothing)
    if not same_shape(targets._layout.shape, classes.sample_shape if has_indices else classes.shape):
        wanted = f"class indices of shape {shown(classes.sample_shape)} or float probabilities of the input's shape"
        given = f"{targets.dtype} of shape {shown(targets._layout.shape)}"
        raise shape_error(f"{_NAME}: the target for an input of shape {shown(classes.shape)} is {wanted}, not {given}")
    if has_indices:
        losses, total_weight = classes.against_indices(ew.cast(read(targets), INDEX), ignore_index)
    elif ignore_index >= 0:
        raise shape_error(f"{_NAME}: ignore_index needs class indices, but the target holds probabilities")
    else:
        losses, total_weight = classes.against_probabilities(working(targets, dtype))
    losses = reshape(losses, classes.sample_shape) if reduction == "none" else losses
    return ew.cast(_reduced(losses, reduction, total_weight), dtype)


@layer
def mse_loss(
    input: Array,
    target: Array,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Array = None,
) -> Array:
    """The squared differences. With `weight`, which has the input's shape, their mean is a weighted one."""
    name, dtype = "mse_loss", float_dtype("mse_loss", input, _typed(target), weight)
    reduction, x = _reduction(name, size_average, reduce, reduction), working(input, dtype)
    losses = ew.square(ew.subtract(x, _broadcastable(name, "target", target, x)))
    if weight is None:
        return ew.cast(_reduced(losses, reduction), dtype)
    weights = shaped(name, "weight", working(weight, dtype), x.shape)
    return ew.cast(_reduced(ew.multiply(losses, weights), reduction, _total(weights)), dtype)


@layer
def binary_cross_entropy_with_logits(
    input: Array,
    target: Array,
    weight: Array = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Array = None,
) -> Array:
    """Of logits against probabilities of their shape. `pos_weight` multiplies the term of the positive class."""
    name = "binary_cross_entropy_with_logits"
    dtype = float_dtype(name, input, _typed(target), _typed(weight), _typed(pos_weight))
    reduction, x = _reduction(name, size_average, reduce, reduction), working(input, dtype)
    y, log_chance = shaped(name, "the target", working(target, dtype), x.shape), log_expit(x)
    if pos_weight is not None:
        extra = ew.subtract(_broadcastable(name, "pos_weight", pos_weight, x), 1)
        log_chance = ew.multiply(log_chance, ew.add(ew.multiply(extra, y), 1))
    losses = ew.subtract(ew.multiply(ew.subtract(1, y), x), log_chance)
    if weight is not None:
        losses = ew.multiply(losses, _broadcastable(name, "weight", weight, x))
    return ew.cast(_reduced(losses, reduction), dtype)


def _typed(item: Any) -> Array:
    """None for labels and Python numbers, which must not widen a float32 loss."""
    return item if hasattr(item, "dtype") and item.dtype.kind not in "biu" else None


def _broadcastable(name: str, role: str, item: Any, x: Value) -> Value:
    """A target of shape (N,) for an input of shape (N, 1) would compare every pair of samples."""
    value = working(item, x.dtype)
    if stretchable(value.shape, x.shape) is None:
        raise shape_error(f"{name}: {role} {shown(value.shape)} does not broadcast to the input's {shown(x.shape)}")
    return value


def _reduction(name: str, size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    if size_average is not None or reduce is not None:
        return "none" if reduce is not None and not reduce else "mean" if size_average in (None, True) else "sum"
    if reduction not in ("none", "mean", "sum"):
        raise shape_error(f"{name}: reduction must be 'none', 'mean' or 'sum', not {reduction!r}")
    return reduction


def _reduced(losses: Value, reduction: str, total_weight: Value | None = None) -> Value:
    if reduction != "mean":
        return losses if reduction == "none" else _total(losses)
    return ew.divide(
        _total(losses), size_as(product(losses.shape), losses.dtype) if total_weight is None else total_weight
    )


def _total(x: Value) -> Value:
    return reshape(reduce("add", x, range(x.ndim)), ())


class _Classes:
    """Each loss is given with a class axis of size 1, together with the weight that their mean divides by."""

    def __init__(self, logits: Value, weight: Array, smoothing: Any) -> None:
        if not logits.ndim:
            raise shape_error(f"{_NAME}: the input must be shaped (C,), (N, C) or (N, C, ...), not ()")
        self.shape, self.dtype = logits.shape, logits.dtype
        self.axis = min(logits.ndim - 1, 1)
        self.count = self.shape[self.axis]
        self.sample_shape: Shape = replaced(self.shape, self.axis)
        self.shifted, self.log_sum = shifted_and_log_sum(logits, [self.axis])
        self.smoothing = None if is_zero(smoothing) else working(smoothing, self.dtype)
        self.weights = None
        if weight is not None:
            self.weights = self._along(shaped(_NAME, "weight", working(weight, self.dtype), (self.count,)))

    def _along(self, per_class: Value) -> Value:
        return reshape(per_class, (self.count,) + (1,) * (len(self.shape) - 1 - self.axis))

    def _sum(self, x: Value) -> Value:
        return reduce("add", x, [self.axis])

    def _weighted_surprise(self) -> Value:
        surprise = ew.subtract(self.log_sum, self.shifted)
        return surprise if self.weights is None else ew.multiply(surprise, self.weights)

    def _smoothed(self, sharp: Value, even: Value, smoothing: Value) -> Value:
        each = ew.divide(smoothing, size_as(self.count, self.dtype))
        return ew.add(ew.multiply(sharp, ew.subtract(1, smoothing)), ew.multiply(even, each))

    def against_probabilities(self, target: Value) -> tuple[Value, Value]:
        if self.smoothing is not None:
            target = self._smoothed(target, size_as(1, self.dtype), self.smoothing)
        losses = self._sum(ew.multiply(self._weighted_surprise(), target))
        return losses, size_as(product(self.sample_shape), self.dtype)

    def against_indices(self, target: Value, ignore_index: Any) -> tuple[Value, Value]:
        """The target's logit is picked by a mask and not by a gather, so that the whole loss is one loop."""
        target = reshape(target, replaced(self.shape, self.axis, 1))
        counts = ew.not_equal(target, working(ignore_index, INDEX))
        index = checked_index(ew.where(counts, target, 0), self.count, f"{_NAME}: the target")
        is_target = ew.equal(self._along(iota(self.count)), index)
        losses = ew.subtract(self.log_sum, self._sum(ew.where(is_target, self.shifted, 0)))
        shares = ew.cast(counts, self.dtype)
        if self.weights is not None:
            shares = ew.where(counts, self._sum(ew.where(is_target, self.weights, 0)), 0)
            losses = ew.multiply(losses, shares)
        if self.smoothing is not None:
            losses = self._smoothed(losses, self._sum(self._weighted_surprise()), self.smoothing)
        return ew.where(counts, losses, 0), _total(shares)
