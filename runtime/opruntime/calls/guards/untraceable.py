"""Arrays that a graph cannot hold. As hidden state they are an error only if the step uses them."""

from typing import Any, NoReturn

import numpy as np

from opruntime.backends import is_cuda_array
from opruntime.calls.guards.recipe import Place, Recipe
from opruntime.errors import TraceError, trace_error
from opruntime.jit._guard import Equals, Is
from opruntime.tracing.tensor import check_array, is_tensor

_MOST_ITEMS_COMPARED = 1024


def check_addressable(place: Place) -> None:
    array = place.value
    check_array(array)
    address = array.data.ptr if is_cuda_array(array) else 0
    strides = [stride for size, stride in zip(array.shape, array.strides, strict=True) if size > 1]
    if not getattr(array.flags, "aligned", True) or any(step % array.itemsize for step in [address, *strides]):
        problem = f"The elements of {place.name} are not aligned, as in a field of a packed record"
        raise trace_error(problem, "Pass a copy of it.")


def untraceable(recipe: Recipe, place: Place, error: TraceError) -> Any:
    """What the step sees in place of a hidden array that `check_addressable` refuses with `error`."""
    array = place.value
    recipe.guard.check(Is(place.register, array), place)
    if type(array) is not np.ndarray or not (array.dtype.kind in "SUTmM" or _holds_labels_or_tensors(array)):
        return _Refused(place.name, str(error))
    if array.size <= _MOST_ITEMS_COMPARED:
        recipe.constant(array.tolist())  # objects are compared by address, which no other may take meanwhile
        read: Any = np.ndarray.tolist if array.dtype.kind == "T" else np.ndarray.tobytes
        contents = recipe.derived(place, read)
        recipe.guard.expect(Equals(contents.register, contents.value), f"the contents of {place.name} changed")
    return array


def _holds_labels_or_tensors(array: np.ndarray[Any, Any]) -> bool:
    """An eager tensor is live however the step comes by it. An array or a number would be frozen."""
    items = array.flat[:_MOST_ITEMS_COMPARED] if array.dtype.kind == "O" else [0]
    return all(item is None or isinstance(item, str) or is_tensor(item) for item in items)


class _Refused:
    def __init__(self, name: str, reason: str) -> None:
        self.__name, self.__reason = name, reason

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise trace_error(f"The step uses {self.__name}", self.__reason)

    __getattr__ = __getitem__ = __setitem__ = __len__ = __array__ = __array_ufunc__ = __array_function__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __matmul__ = __neg__ = __lt__ = __gt__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rpow__ = __rmatmul__ = __le__ = __ge__ = _refuse
    __eq__ = __ne__ = _refuse
    __hash__ = object.__hash__
