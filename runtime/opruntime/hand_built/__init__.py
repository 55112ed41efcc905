"""Graphs that are declared node by node."""

from opruntime.hand_built.graph import HandBuiltGraph as KernelGraph

__all__ = ["KernelGraph"]
