"""Ops that users define with kernels of their own."""

from opruntime.custom_ops.definition import define_op

__all__ = ["define_op"]
