"""Layers as plain functions, with the names and arguments of `torch.nn.functional`."""

from opruntime.nn.activations import dropout, gelu, log_softmax, relu, softmax
from opruntime.nn.attention import scaled_dot_product_attention
from opruntime.nn.images import avg_pool2d, conv2d, max_pool2d
from opruntime.nn.losses import cross_entropy
from opruntime.nn.norms import batch_norm, layer_norm
from opruntime.nn.tables import embedding, linear

__all__ = [
    "avg_pool2d",
    "batch_norm",
    "conv2d",
    "cross_entropy",
    "dropout",
    "embedding",
    "gelu",
    "layer_norm",
    "linear",
    "log_softmax",
    "max_pool2d",
    "relu",
    "scaled_dot_product_attention",
    "softmax",
]


def __dir__() -> list[str]:
    return __all__
