"""Branches and loops on traced values. Their parts are graphs of their own, which a host node runs."""

from opruntime.control_flow.branches import cond
from opruntime.control_flow.loops import while_loop

__all__ = ["cond", "while_loop"]
