"""Layers as plain functions, with the names and arguments of `torch.nn.functional`."""
