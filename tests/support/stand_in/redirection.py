"""CuPy links the CUDA runtime statically, so no library can take its place. Its functions are made to jump to ours."""

import ctypes
import mmap
import os
import subprocess

_LOAD_R11, _JUMP_TO_R11 = b"\x49\xbb", b"\x41\xff\xe3"  # x86-64; no call passes anything in r11

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mprotect.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)


def redirect_runtime(module, stand_in):
    """Only this process's copy of the extension module changes."""
    listing = subprocess.check_output(["nm", "--defined-only", module.__file__], text=True)
    offsets = {name: int(offset, 16) for offset, _, name in map(str.split, listing.splitlines())}
    base = _address_of(ctypes.CDLL(module.__file__).PyInit_runtime) - offsets["PyInit_runtime"]
    for name, offset in offsets.items():
        if name.startswith("cuda") and hasattr(stand_in, name):
            _overwrite(base + offset, _LOAD_R11 + _address_of(stand_in[name]).to_bytes(8, "little") + _JUMP_TO_R11)


def _address_of(function):
    return ctypes.cast(function, ctypes.c_void_p).value


def _overwrite(address, code):
    _protect(address, len(code), mmap.PROT_READ | mmap.PROT_WRITE)
    ctypes.memmove(address, code, len(code))
    _protect(address, len(code), mmap.PROT_READ | mmap.PROT_EXEC)


def _protect(address, size, access):
    lead = address % mmap.PAGESIZE
    if _libc.mprotect(address - lead, lead + size, access):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
