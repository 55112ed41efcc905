"""Arguments for the kernels of pyx/kernels/pooling.cpp."""

from opruntime.backends.base import KernelMod
from opruntime.backends.cpu.library import single_launch
from opruntime.backends.cpu.sliding import image_words, sweeps_of
from opruntime.ir.kernel import KernelSpec, Ref
from opruntime.ir.symbolic import product


def _kernel(spec: KernelSpec, images: Ref, pooled: Ref, gradient: Ref | int) -> KernelMod:
    words = [*image_words(images, sweeps_of(spec.attributes[0], pooled.shape[2:])), pooled, gradient]
    return single_launch(f"{spec.op}_{images.dtype.name}", words, product(spec.outputs[0].shape))


def _pool(spec: KernelSpec) -> KernelMod:
    return _kernel(spec, spec.inputs[0], spec.outputs[0], 0)


def _gradient(spec: KernelSpec) -> KernelMod:
    (cotangent, *images), (gradient,) = spec.inputs, spec.outputs
    return _kernel(spec, images[0] if images else gradient, cotangent, gradient)


BUILDERS = {
    **dict.fromkeys(["max_pool", "max_pool_indices", "sum_pool"], _pool),
    **dict.fromkeys(["max_pool_gradient", "sum_pool_gradient"], _gradient),
}
