"""Pooling and its gradients. The kernels are in pooling.cuh."""

import numpy as np

from opruntime.backends.base import KernelMod, Launch
from opruntime.backends.cuda.expressions import c_type
from opruntime.backends.cuda.sliding import image_words
from opruntime.backends.cuda.stream import per_element
from opruntime.ir.kernel import KernelSpec, Ref
from opruntime.ir.sliding import Slides, window_counts
from opruntime.ir.symbolic import product


def _launch(
    function: str, slides: Slides, images: Ref, out: Ref, cotangent: Ref | int = 0, places: Ref | int = 0
) -> Launch:
    words = [product(out.shape), out, cotangent, places]
    words += image_words(images, slides, window_counts(slides, images.shape))
    return per_element("pooling.cuh", function, c_type(images.dtype), f"Pooling<{len(slides)}>", words)


def _pool(spec: KernelSpec) -> KernelMod:
    (images,), (out,), (slides,) = spec.inputs, spec.outputs, spec.attributes
    return KernelMod(product(out.shape), _launch(spec.op, slides, images, out))


def _gradient(spec: KernelSpec) -> KernelMod:
    (cotangent, *images), (out,), slides = spec.inputs, spec.outputs, spec.attributes[0]
    mod = KernelMod(product(out.shape))
    places: Ref | int = 0
    if images:
        places = mod.workspace(np.dtype(np.int64), product(cotangent.shape))
        mod.launches.append(_launch("max_pool_indices", slides, images[0], places))
    mod.launches.append(_launch("pool_gradient", slides, out, out, cotangent, places))
    return mod


BUILDERS = {
    **dict.fromkeys(["max_pool", "max_pool_indices", "sum_pool"], _pool),
    **dict.fromkeys(["max_pool_gradient", "sum_pool_gradient"], _gradient),
}
