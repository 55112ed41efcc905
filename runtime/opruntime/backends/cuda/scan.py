"""Accumulation along the last axis, and products in order. The kernels are in scan.cuh."""

from opruntime.backends.base import KernelMod, Launch
from opruntime.backends.cuda.expressions import COMBINERS, arithmetic_type, c_type, ufunc_call
from opruntime.backends.cuda.kernel import BLOCK, BLOCKS_TO_FILL_GPU, Kernel, blocks_for, define_kernel
from opruntime.backends.cuda.stream import CudaStream, Operation, per_element
from opruntime.ir.kernel import KernelSpec
from opruntime.ir.symbolic import call, product

_LONGEST_ROW_FOR_A_THREAD = 32
_SHORTEST_SLICE = 16 * BLOCK


def _splits(rows: int, length: int) -> int:
    """Blocks for each row, or 0 for one thread."""
    if length <= _LONGEST_ROW_FOR_A_THREAD or not rows:
        return 0
    return max(1, min(BLOCKS_TO_FILL_GPU // rows, length // _SHORTEST_SLICE))


def _total_count(rows: int, length: int) -> int:
    splits = _splits(rows, length)
    return rows * splits if splits > 1 else 0


class _Scan(Operation):
    kernel: Kernel

    def __init__(self, kernel: Kernel, in_any_order: bool) -> None:
        self.kernel = kernel
        self._in_any_order = in_any_order

    def enqueue(self, stream: CudaStream, words: list[int]) -> None:
        rows, length = words[:2]
        splits = _splits(rows, length) if self._in_any_order else 0
        if splits > 1:
            stream.run(self.kernel, rows * splits, [*words, splits, True])
        if length:
            stream.run(self.kernel, rows * splits or blocks_for(rows), [*words, splits, False])


def ordered_product(spec: KernelSpec) -> KernelMod:
    (x,), (out,) = spec.inputs, spec.outputs
    launch = per_element("scan.cuh", "multiply_in_order", c_type(x.dtype), "Product", [*x.shape, x, out], counts=(0, 2))
    return KernelMod(product(out.shape), launch)


def scan(spec: KernelSpec) -> KernelMod:
    (x,), (out,), (name,) = spec.inputs, spec.outputs, spec.attributes
    rows, length = product(x.shape[:-1]), x.shape[-1]
    element = c_type(x.dtype)
    # NumPy rounds float16 after each step, by so much that the order shows. In another order a product may overflow.
    is_product = name == "multiply" and x.dtype.kind == "f"
    in_any_order = name in COMBINERS and element == arithmetic_type(x.dtype) and not is_product
    step = ufunc_call(name, ("a", "b"), (x.dtype, x.dtype), x.dtype)
    body = (
        f"scan_by_threads<{element}>(words.as<Scan>(), []({element} a, {element} b) {{ return {element}({step}); }});"
    )
    mod = KernelMod(work=rows * length)
    total_count = 0
    if in_any_order:
        by_blocks = f"scan_by_blocks<{COMBINERS[name]}, {element}>(words.as<Scan>());"
        body = f"if (words.as<Scan>().splits) {by_blocks}\n  else {body}"
        total_count = call(_total_count, rows, length, kind=int, nonnegative=True)
    words = [rows, length, x, out, mod.workspace(x.dtype, total_count) if total_count != 0 else 0]
    mod.launches.append(Launch(_Scan(define_kernel("scan", "scan.cuh", len(words) + 2, body), in_any_order), words))
    return mod
