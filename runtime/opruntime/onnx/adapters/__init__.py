"""An adapter for each ONNX op, by family: NumPy calls on traced tensors.

An attribute that later became an input is one parameter here, which gets a list or a tensor. The defaults of
attributes come from the op's schema. An op that has no adapter is expanded if ONNX defines it as a function.
"""

from opruntime.onnx.adapters import (  # noqa: F401 - each registers its adapters
    control,
    detection,
    elementwise,
    indexing,
    normalization,
    products,
    quantization,
    randomness,
    recurrent,
    reductions,
    resampling,
    sequences,
    shaping,
    spectra,
    windows,
)
