"""Attention and its gradient. The kernels are in pyx/kernels/attention.cpp."""

from opruntime.backends.attention import attention_words
from opruntime.backends.base import KernelMod
from opruntime.backends.cpu.library import single_launch
from opruntime.ir.kernel import KernelSpec
from opruntime.ir.symbolic import product


def _attention(spec: KernelSpec) -> KernelMod:
    q = spec.inputs[0]
    return single_launch(f"{spec.op}_{q.dtype.name}", attention_words(spec), product(q.shape[:-2]))


BUILDERS = dict.fromkeys(["attention", "attention_gradient"], _attention)
