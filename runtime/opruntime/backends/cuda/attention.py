"""Attention and its gradient. The kernels are in attention.cuh."""

from opruntime.backends.attention import attention_words
from opruntime.backends.base import KernelMod, Launch
from opruntime.backends.cuda.expressions import c_type
from opruntime.backends.cuda.kernel import BLOCK, define_kernel
from opruntime.backends.cuda.stream import PerElement
from opruntime.ir.kernel import KernelSpec
from opruntime.ir.symbolic import product

_TILE = 64  # as in attention.cuh


def _attention(spec: KernelSpec) -> KernelMod:
    q, _, v = spec.inputs[:3]
    (*batch, queries, depth), (keys, features) = q.shape, v.shape[-2:]
    heads, has_gradient = product(batch), spec.op != "attention"
    query_tiles, key_tiles = (heads * ((size + _TILE - 1) // _TILE) for size in (queries, keys))
    mod = KernelMod(heads)
    magnitudes = mod.workspace(q.dtype, 2 * (query_tiles + key_tiles))
    words = [magnitudes, mod.workspace(q.dtype, heads * queries) if has_gradient else 0, *attention_words(spec)]
    gradients = {"query_gradients": query_tiles, "key_gradients": key_tiles}
    launches = {"survey": query_tiles + key_tiles} | (gradients if has_gradient else {"attend": query_tiles})
    for function, tiles in launches.items():
        body = f"Attention<{c_type(q.dtype)}, {depth}, {features}>(words.as<AttentionWords>()).{function}();"
        kernel = define_kernel(f"attention_{function}", "attention.cuh", 1 + len(words), body)
        mod.launches.append(Launch(PerElement(kernel), [tiles * BLOCK, *words]))
    return mod


BUILDERS = dict.fromkeys(["attention", "attention_gradient"], _attention)
