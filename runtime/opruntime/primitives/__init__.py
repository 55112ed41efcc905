"""The few ops that graphs are made of, each with its shape, dtype and gradient rules."""
