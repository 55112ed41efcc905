"""A whole job: the loop around a step, and checkpoints."""

from opruntime.training.files import load, save
from opruntime.training.trainer import Trainer

__all__ = ["Trainer", "load", "save"]
