"""Layers as plain functions, with the names and arguments of `torch.nn.functional`."""

from opruntime.nn.activations import dropout, gelu, log_softmax, relu, silu, softmax
from opruntime.nn.attention import scaled_dot_product_attention
from opruntime.nn.images import avg_pool2d, conv1d, conv2d, conv_transpose2d, max_pool2d
from opruntime.nn.losses import binary_cross_entropy_with_logits, cross_entropy, mse_loss
from opruntime.nn.norms import batch_norm, group_norm, layer_norm, rms_norm
from opruntime.nn.resampling import interpolate
from opruntime.nn.tables import embedding, linear

__all__ = [
    "avg_pool2d",
    "batch_norm",
    "binary_cross_entropy_with_logits",
    "conv1d",
    "conv2d",
    "conv_transpose2d",
    "cross_entropy",
    "dropout",
    "embedding",
    "gelu",
    "group_norm",
    "interpolate",
    "layer_norm",
    "linear",
    "log_softmax",
    "max_pool2d",
    "mse_loss",
    "relu",
    "rms_norm",
    "scaled_dot_product_attention",
    "silu",
    "softmax",
]


def __dir__() -> list[str]:
    return __all__
