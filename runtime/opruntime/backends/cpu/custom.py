"""A user's C function as a launch, which a tape replays like any other."""

from opruntime.backends.base import KernelMod, Launch
from opruntime.backends.cpu.library import kernel
from opruntime.backends.custom import custom_kernel_mod
from opruntime.ir.kernel import KernelSpec


def custom_kernel(spec: KernelSpec) -> KernelMod:
    mod, arrays, sizes = custom_kernel_mod(spec)
    mod.launches.append(Launch(kernel("call_custom"), [spec.attributes[0].c_address, len(arrays), *arrays, *sizes]))
    return mod


BUILDERS = {"custom": custom_kernel}
