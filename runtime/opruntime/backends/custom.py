"""What the back ends share in running an op that a user defined."""

import numpy as np

from opruntime.backends.base import KernelMod
from opruntime.ir.kernel import KernelSpec, Ref
from opruntime.ir.symbolic import Size, product


def custom_kernel_mod(spec: KernelSpec) -> tuple[KernelMod, list[Ref], list[Size]]:
    """A kernel with no launch yet, the arrays that the user's code gets, and their sizes one after another."""
    kernels, _, workspace = spec.attributes
    mod = KernelMod(work=sum(product(output.shape) for output in spec.outputs))
    mod.keep_alive = kernels
    arrays = [*spec.inputs, *spec.outputs]
    if kernels.has_workspace:
        arrays.append(mod.workspace(np.dtype(np.uint8), workspace, zeroed=kernels.zeroed))
    if kernels.zeroed:
        mod.zeroed += [output.buffer for output in spec.outputs]
    return mod, arrays, [size for array in arrays for size in array.shape]
