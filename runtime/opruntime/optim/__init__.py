"""Optimisers, clipping, schedules and loss scaling. They are plain NumPy, so they work with and without `jit`."""

from opruntime.optim.clipping import clip_by_global_norm, global_norm
from opruntime.optim.loss_scaling import LossScaler
from opruntime.optim.optimizers import SGD, Adam, AdamW
from opruntime.optim.schedules import (
    cosine_schedule,
    exponential_schedule,
    linear_schedule,
    step_schedule,
    warmup_schedule,
)

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "LossScaler",
    "clip_by_global_norm",
    "cosine_schedule",
    "exponential_schedule",
    "global_norm",
    "linear_schedule",
    "step_schedule",
    "warmup_schedule",
]
