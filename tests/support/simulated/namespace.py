"""Builds the stand-in `cupy` package. As in CuPy, its functions ignore NumPy's protocols."""

import importlib.machinery
import types

import numpy as np

from support.simulated import cuda_api, nccl
from support.simulated.array import computed, from_host, is_array, ndarray, ufunc
from support.simulated.machine import NUMPY
from support.simulated.raw_kernel import RawKernel

_NOT_IN_CUPY = """block bmat einsum_path errstate frompyfunc geomspace histogram_bin_edges insert isnat matvec matrix
nanpercentile nanquantile polyder polydiv polyint seterr geterr spacing unstack vecdot vecmat asmatrix test
bytes_ str_ object_ void record character flexible longdouble clongdouble float96 float128 complex192 complex256
datetime64 timedelta64 datetime_as_string datetime_data busday_count busday_offset is_busday nested_iters fromregex
info get_include show_runtime getbufsize setbufsize geterrcall seterrcall"""
_NOT_IN_LINALG = "svdvals multi_dot trace diagonal outer tensordot matrix_norm vector_norm vecdot test"
_SHARED_WITH_NUMPY = """dtype finfo iinfo issubdtype isdtype promote_types broadcast_shapes ndindex s_ index_exp newaxis
pi e inf nan euler_gamma"""
_CALL_A_METHOD = "sum prod mean max min amax amin var std argmax argmin reshape transpose swapaxes clip take dot"


def _named(function, name, module):
    """A function whose globals are that module's by name, since the tracer tells CuPy's code by those."""
    named = eval("lambda *args, **kwargs: function(*args, **kwargs)", {"__name__": module, "function": function})
    named.__name__ = named.__qualname__ = name
    named.__wrapped__ = function
    return named


def _computing(function):
    return lambda *args, **kwargs: computed(function, args, kwargs)


def _calling_method(name):
    def call(a, *args, **kwargs):
        if name == "reshape" and not args:
            args = (kwargs.pop("shape"),)
        if name == "transpose" and "axes" in kwargs:
            args = (kwargs.pop("axes"),)
        return getattr(a, name.removeprefix("a") if name in ("amax", "amin") else name)(*args, **kwargs)

    return call


def array(obj, dtype=None, copy=True, order="K", subok=False, ndmin=0, *, blocking=False):
    if not is_array(obj) and hasattr(obj, "__cuda_array_interface__"):
        interface = obj.__cuda_array_interface__
        pointer = cuda_api.MemoryPointer(cuda_api.UnownedMemory(interface["data"][0], 0, obj), 0)
        obj = ndarray(interface["shape"], interface["typestr"], pointer, interface.get("strides"))
    if is_array(obj) and obj.device != cuda_api.Device():
        obj = obj.get()
    if type(obj) is np.ndarray:
        return from_host(NUMPY["array"](obj, dtype, ndmin=ndmin), "A" if order in ("K", None) else order)
    keywords = {"dtype": dtype, "copy": copy, "order": order, "ndmin": ndmin}
    return computed(NUMPY["array"], (obj,), keywords, takes_numpy=True)


def asarray(a, dtype=None, order=None, *, copy=None, blocking=False):
    return array(a, dtype, copy, order)


def asnumpy(a, stream=None, order="C"):
    return a.get(order=order) if is_array(a) else NUMPY["asarray"](a, order=order)


def from_dlpack(array, **keywords):
    return array.__dlpack__().array.view()


def may_share_memory(a, b, max_work=None):
    """CuPy looks only within one allocation, so it misses two imports of the same memory."""
    return a.data.mem.ptr == b.data.mem.ptr and computed(NUMPY["may_share_memory"], (a, b), {})


def _module(name, members):
    module = types.ModuleType(name)
    module.__spec__ = importlib.machinery.ModuleSpec(name, None, is_package=True)
    module.__path__ = []
    vars(module).update(members)
    return module


def _mirror(source, name, missing=""):
    members = {}
    for member in set(source.__all__) - set(missing.split()):
        item = getattr(source, member)
        if isinstance(item, np.ufunc) and item.signature is None:
            members[member] = ufunc(item)
        elif isinstance(item, type):
            if issubclass(item, np.generic | Exception):
                members[member] = item
        elif callable(item):
            members[member] = _named(_computing(item), member, name)
    return members


def build_modules():
    """The package and its submodules, by name."""
    top = _mirror(np, "cupy", _NOT_IN_CUPY)
    for member, function in top.items():  # aliases such as abs and absolute are one object
        if isinstance(function, ufunc):
            top[member] = top.get(function._function.__name__, function)
    top |= {member: getattr(np, member) for member in _SHARED_WITH_NUMPY.split()}
    top |= {member: _named(_calling_method(member), member, "cupy") for member in _CALL_A_METHOD.split()}
    own = (array, asarray, asnumpy, from_dlpack, may_share_memory)
    top |= {item.__name__: _named(item, item.__name__, "cupy") for item in own}
    top["RawKernel"] = RawKernel
    top["get_default_memory_pool"] = cuda_api.MemoryPool
    top |= {"ndarray": ndarray, "ufunc": ufunc, "asanyarray": asarray, "__version__": "14.0.0+simulated"}
    top["get_array_module"] = lambda *args: modules["cupy"] if any(map(is_array, args)) else np

    contents = {
        "cupy": top,
        "cupy.linalg": _mirror(np.linalg, "cupy.linalg", _NOT_IN_LINALG),
        "cupy.fft": _mirror(np.fft, "cupy.fft"),
        "cupy.cuda": cuda_api.CUDA,
        "cupy.cuda.runtime": cuda_api.RUNTIME,
        "cupy.cuda.driver": cuda_api.DRIVER,
        "cupy.cuda.nccl": nccl.MEMBERS,
        "cupy.cuda.nvrtc": cuda_api.NVRTC,
    }
    modules = {name: _module(name, members) for name, members in contents.items()}
    for name, module in modules.items():
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(modules[parent], child, module)
    return modules
