"""Stands in for `cupy.RawKernel`."""

import ctypes
from functools import cache

import numpy as np

from support.simulated import cuda_api, toolchain
from support.simulated.array import is_array


class RawKernel:
    __module__ = "cupy"

    def __init__(self, code, name, options=()):
        self.code, self.name, self.options = code, name, options

    def compile(self):
        _function(self.code, self.name, cuda_api.Device().id)

    def __call__(self, grid, block, args, *, shared_mem=0, stream=None):
        if shared_mem:
            raise NotImplementedError("dynamic shared memory is not simulated")
        function = _function(self.code, self.name, cuda_api.Device().id)
        values = [_bytes_of(argument) for argument in args]
        # CuPy checks nothing here, and the kernel would read garbage.
        assert list(map(len, values)) == function.parameter_sizes, f"the arguments do not fit {self.name}"
        sizes = [max(size, 1) for given in (grid, block) for size in (*given, 1, 1)[:3]]
        pointers = (ctypes.c_char_p * len(values))(*values)
        cuda_api.set_device(cuda_api.Device().id)
        stream = stream or cuda_api.get_current_stream()
        cuda_api.launch_kernel(function.ptr, *sizes, 0, stream.ptr, ctypes.addressof(pointers), 0)


@cache
def _function(code, name, _device):
    module = cuda_api.Module()
    module.load(toolchain.compile_source(code, {}))
    return module.get_function(name)


def _bytes_of(argument):
    if is_array(argument):
        return np.uint64(argument.data.ptr).tobytes()
    if isinstance(argument, bool | int | float):
        argument = np.dtype(type(argument)).type(argument)
    if not isinstance(argument, np.generic):
        raise TypeError(f"Unsupported type {type(argument)}")
    return argument.tobytes()
