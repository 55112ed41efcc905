"""Branches and loops on traced values."""

from opruntime.control_flow.branches import cond
from opruntime.control_flow.loops import while_loop

__all__ = ["cond", "while_loop"]
