"""Reverse-mode gradients: a tape over immutable values."""
