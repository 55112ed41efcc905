"""Stands in for `cupy.ndarray` and `cupy.ufunc`. NumPy does the arithmetic, under CuPy's rules about operands."""

import functools
import math
import sys
from types import SimpleNamespace

import numpy as np

from support.simulated import cuda_api, machine
from support.simulated.machine import NUMPY

_SCALARS = (bool, int, float, complex, np.generic)
_DLPACK_CUDA = 2
_PLAIN = (*_SCALARS, str, type, type(None), type(...), np.dtype, range)


def is_array(item):
    return issubclass(type(item), ndarray)  # as in C, `__class__` is not asked


def from_host(values, order="K"):
    values = NUMPY["array"](values, order=order)
    if values.dtype.kind in "OSUMm":
        raise ValueError(f"Unsupported dtype {values.dtype}")
    strides = values.strides if values.size else None
    result = ndarray(values.shape, values.dtype.newbyteorder("="), cuda_api.alloc(values.nbytes), strides)
    result._on_host()[...] = values
    return result


def computed(function, arguments, keywords, *, takes_numpy=False):
    """Call a NumPy function on device arrays. Its views of them come back as views, and the rest as new arrays."""
    originals = {}
    arguments = _unwrapped(tuple(arguments), originals, takes_numpy)
    keywords = {name: _unwrapped(item, originals, takes_numpy) for name, item in keywords.items()}
    with np.errstate(all="ignore"):
        result = function(*arguments, **keywords)
    if function is not np.ndarray.copy and (isinstance(function, np.ufunc) or machine.owner_of(result) is None):
        _require_current_device(originals.values())
    return _wrapped(result, originals)


def _require_current_device(arrays):
    """CuPy's kernels run on the current device, which may have no access to another's memory."""
    if any(array.data.device_id != machine.thread.device for array in arrays):
        raise ValueError("The device where the array resides is different from the current device")


def _unwrapped(item, originals, takes_numpy):
    if is_array(item):
        on_host = item._on_host()
        originals[id(on_host)] = item
        return on_host
    if type(item) in (tuple, list):
        return type(item)([_unwrapped(part, originals, takes_numpy) for part in item])
    if type(item) is slice:
        return slice(*_unwrapped((item.start, item.stop, item.step), originals, takes_numpy))
    if issubclass(type(item), _PLAIN) or callable(item) or (takes_numpy and type(item) is np.ndarray):
        return item
    raise TypeError(f"Unsupported type {type(item)}")


def _wrapped(item, originals):
    if isinstance(item, tuple | list):
        return getattr(item, "_make", type(item))([_wrapped(part, originals) for part in item])
    if id(item) in originals:
        return originals[id(item)]
    if not isinstance(item, np.ndarray | np.generic):
        return item
    viewed = machine.owner_of(item)
    if viewed is None:
        return from_host(item)
    view = ndarray(item.shape, item.dtype, viewed.data + (item.ctypes.data - viewed.data.ptr), item.strides)
    view.base = viewed if viewed.base is None else viewed.base
    return view


class ufunc:
    """It ignores `__array_ufunc__`, and heeds only CuPy's own hook, on positional arguments."""

    __module__ = "cupy"

    def __init__(self, function):
        self._function = function
        self.name = self.__name__ = "cupy_true_divide" if function is np.divide else f"cupy_{function.__name__}"
        self.nin, self.nout, self.nargs, self.types = function.nin, function.nout, function.nargs, function.types

    def __call__(self, *args, **kwargs):
        for argument in args:
            if hasattr(argument, "__cupy_override_elementwise_kernel__"):
                return argument.__cupy_override_elementwise_kernel__(self, *args, **kwargs)
        for argument in args:
            if not (is_array(argument) or issubclass(type(argument), _SCALARS)):
                raise TypeError(f"Unsupported type {type(argument)}")
        if "where" in kwargs:
            raise TypeError(f"Wrong arguments {kwargs}")
        return computed(self._function, args, kwargs)


def _ufunc_method(name):
    def method(self, *args, **kwargs):
        return computed(getattr(self._function, name), args, kwargs)

    method.__name__ = name
    return method


for _name in ("reduce", "accumulate", "reduceat", "outer", "at"):
    setattr(ufunc, _name, _ufunc_method(_name))


class _Flags:
    """CuPy has no `writeable` or `aligned`."""

    def __init__(self, array):
        flags = machine.host_view(array.data.ptr, array.shape, array.dtype, array.strides).flags
        self.c_contiguous, self.f_contiguous, self.owndata = flags.c_contiguous, flags.f_contiguous, array.base is None

    def __getitem__(self, name):
        return getattr(self, name.lower())


class ndarray:
    __module__ = "cupy"
    __slots__ = ("__weakref__", "base", "data", "dtype", "shape", "strides")
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        self.shape = tuple(map(int, shape)) if isinstance(shape, tuple | list) else (int(shape),)
        self.dtype, self.base = np.dtype(dtype), None
        if strides is None and not self.size:
            strides = [0] * self.ndim
        elif strides is None:
            inside = (lambda axis: self.shape[axis + 1 :]) if order == "C" else (lambda axis: self.shape[:axis])
            strides = [self.itemsize * math.prod(inside(axis)) for axis in range(self.ndim)]
        self.strides = tuple(strides)
        self.data = cuda_api.alloc(self.nbytes) if memptr is None else memptr

    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.size * self.itemsize)
    flags = property(_Flags)
    device = property(lambda self: cuda_api.Device(self.data.device_id))

    def _on_host(self):
        """CuPy's own work is ordered on the current stream, and on no other."""
        stream = cuda_api.get_current_stream(self.data.device_id)
        stream.refuse_while_capturing()
        stream.queue.drain()
        return machine.host_view(self.data.ptr, self.shape, self.dtype, self.strides, self)

    def get(self, stream=None, order="C", out=None, blocking=True):
        return self._on_host().copy(order)

    def set(self, arr, stream=None):
        if (arr.shape, arr.dtype) != (self.shape, self.dtype):
            raise ValueError(f"cannot set a {self.dtype}{self.shape} array to a {arr.dtype}{arr.shape} one")
        self._on_host()[...] = arr

    def __array__(self, dtype=None, copy=None):
        raise TypeError(
            "Implicit conversion to a NumPy array is not allowed. "
            "Please use `.get()` to construct a NumPy array explicitly."
        )

    @property
    def __cuda_array_interface__(self):
        strides = None if self.flags.c_contiguous else self.strides
        data = (self.data.ptr if self.size else 0, False)
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": data, "strides": strides}

    def __dlpack_device__(self):
        return _DLPACK_CUDA, self.data.device_id

    def __dlpack__(self, **keywords):
        return SimpleNamespace(array=self)  # only the stand-in's `from_dlpack` can take it

    def __array_ufunc__(self, function, method, *inputs, **kwargs):
        if "out" in kwargs:
            (kwargs["out"],) = kwargs["out"]
        operands = (*inputs, kwargs.get("out", self))
        if not all(issubclass(type(item), (ndarray, np.ndarray, *_SCALARS)) for item in operands):
            return NotImplemented
        own = getattr(sys.modules["cupy"], function.__name__, None) or ufunc(function)
        return (own if method == "__call__" else getattr(own, method))(*inputs, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        try:
            path = [*function.__module__.split(".")[1:], function.__name__]
            own = functools.reduce(getattr, path, sys.modules["cupy"])
        except AttributeError:
            return NotImplemented
        return own(*args, **kwargs) if all(issubclass(kind, ndarray | np.ndarray) for kind in types) else NotImplemented

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        as_view = () if any(part is ... for part in key) else (...,)  # an element is a 0-d view, not a scalar
        return computed(np.ndarray.__getitem__, (self, key + as_view), {}, takes_numpy=True)

    def __setitem__(self, key, value):
        if type(value) is np.ndarray and value.ndim:
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        computed(np.ndarray.__setitem__, (self, key, value), {}, takes_numpy=True)

    def __len__(self):
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __copy__(self, memo=None):
        return self.copy("K")

    __deepcopy__ = __copy__

    def __reduce__(self):
        return from_host, (self.get(),)


def _method(name):
    return lambda self, *args, **kwargs: computed(getattr(np.ndarray, name), (self, *args), kwargs)


def _read_on_host(name):
    return lambda self, *args: getattr(self.get(), name)(*args)


def _attribute(name):
    return property(lambda self: computed(getattr, (self, name), {}))


def _operator(function, *, reflected=False):
    def apply(self, *other):
        if other and getattr(other[0], "__array_ufunc__", True) is None:
            return NotImplemented
        if other and other[0] is None and function in (np.equal, np.not_equal):
            return computed(function, (self, None), {})
        return function(*other, self) if reflected else function(self, *other)

    return apply


def _in_place_operator(function):
    own = ufunc(function)
    return lambda self, other: own(self, other, self)


_METHODS = """all any argmax argmin argpartition argsort astype choose clip compress conj conjugate copy cumprod cumsum
diagonal dot fill flatten max mean min nonzero partition prod put ravel repeat reshape round searchsorted sort squeeze
std sum swapaxes take trace transpose var view"""
_HOST_READS = "item tolist tobytes __bool__ __int__ __float__ __complex__ __repr__ __str__ __format__"
_ARITHMETIC = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "floordiv": np.floor_divide,
    "mod": np.remainder, "pow": np.power, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "lshift": np.left_shift, "rshift": np.right_shift, "matmul": np.matmul, "divmod": np.divmod,
}  # fmt: skip
_OTHER_OPERATORS = {
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal, "ne": np.not_equal,
    "neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert,
}  # fmt: skip

for _name, _member in {
    **{name: _method(name) for name in _METHODS.split()},
    **{name: _read_on_host(name) for name in _HOST_READS.split()},
    **{name: _attribute(name) for name in ("T", "mT", "real", "imag")},
    **{f"__{name}__": _operator(function) for name, function in (_ARITHMETIC | _OTHER_OPERATORS).items()},
    **{f"__r{name}__": _operator(function, reflected=True) for name, function in _ARITHMETIC.items()},
    **{f"__i{name}__": _in_place_operator(f) for name, f in _ARITHMETIC.items() if name not in ("matmul", "divmod")},
}.items():
    setattr(ndarray, _name, _member)
