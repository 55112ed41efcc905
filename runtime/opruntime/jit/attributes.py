"""Python's rules for attributes, variables and imports, followed step by step so that each read gets its guard."""

import operator
import sys
import threading
from types import (
    CellType,
    ClassMethodDescriptorType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple

import numpy as np

from opruntime.jit import operations as ops
from opruntime.jit import polyfills
from opruntime.jit._steps import ABSENT, ReadCell, is_generic_access, lookup
from opruntime.jit.containers import constant, item, items, place_of, real_type, store
from opruntime.jit.draws import is_generator
from opruntime.jit.heap import IMMUTABLE_TYPE
from opruntime.jit.interpreter import Generator
from opruntime.jit.matrices import Matrix
from opruntime.jit.operands import cell_contents, for_rule, taking_self, variables_of
from opruntime.jit.packages import ARRAY_LIBRARIES
from opruntime.jit.places import Place, Stop
from opruntime.jit.stand_ins import STAND_INS, Bound, Closure, Range, Super, View
from opruntime.jit.tracer import Tracer, handles, is_plain, is_stateless
from opruntime.tracing.eager import untraced
from opruntime.tracing.protocols import Overrides
from opruntime.tracing.scalars import Symbolic
from opruntime.tracing.tensor import Tensor

_METHODS = (FunctionType, MethodDescriptorType, WrapperDescriptorType)
_COMPILED_METHODS = ("_lru_cache_wrapper", "cython_function_or_method")
_FUNCTION_FIELDS = (
    "__name__",
    "__qualname__",
    "__module__",
    "__doc__",
    "__type_params__",
    "__annotations__",
    "__annotate__",
)
_ARRAY_FIELDS = ("shape", "ndim", "size", "dtype")


class _Deferred(NamedTuple):
    """An attribute that a call will give, unless that raises AttributeError."""

    function: Any
    arguments: tuple[Any, ...]


def _name(t: Tracer, name: Any) -> str:
    if type(name := constant(t, name)) is not str:
        raise Stop
    return name


@handles(getattr)
def get_attribute(t: Tracer, owner: Any, name: Any, default: Any = ABSENT, /) -> Any:
    owner, name = t.value(owner), name if type(name) is str else _name(t, name)
    found = _find(t, owner, name)
    return _outcome(t, found, owner, name, default) if found is ABSENT or type(found) is _Deferred else found


def _outcome(t: Tracer, found: Any, owner: Any, name: str, default: Any = ABSENT) -> Any:
    if type(found) is _Deferred:
        if default is ABSENT:
            return t.call(*found)
        return t.call(polyfills.unless_raises, [AttributeError, default, found.function, *found.arguments])
    if found is ABSENT and default is ABSENT:
        raise t.raising(AttributeError(f"{t.type_of(owner).__name__!r} object has no attribute {name!r}"))
    return default if found is ABSENT else found


@handles(hasattr)
def _has_attribute(t: Tracer, owner: Any, name: Any, /) -> Any:
    found = _find(t, t.value(owner), _name(t, name))
    return t.call(polyfills.has_attribute, [owner, name]) if type(found) is _Deferred else found is not ABSENT


def generic_get(t: Tracer, owner: Any, name: Any) -> Any:
    """`object.__getattribute__`."""
    owner, name = t.value(owner), _name(t, name)
    return _outcome(t, _of_instance(t, owner, real_type(owner), name), owner, name)


def _find(t: Tracer, owner: Any, name: str) -> Any:
    kind = real_type(owner)
    if name == "__class__" and (kind in (Tensor, Symbolic, Matrix) or kind in STAND_INS):
        return t.type_of(owner)
    if kind is Symbolic and name in ("real", "numerator") and owner.__class__ is not bool:
        return owner
    if issubclass(kind, Overrides) or kind.__name__ == "Flags":
        return _of_array(t, owner, name)
    if kind is Generator:
        raise Stop(f"the attribute {name} of a generator")
    if kind in STAND_INS:
        return _of_stand_in(t, owner, name)
    if kind is ModuleType:
        if name not in vars(owner) and owner.__name__.partition(".")[0] in (*ARRAY_LIBRARIES, "opruntime"):
            with untraced():
                getattr(owner, name, None)  # they import some parts at first use
        found = item(t, t.value(t.script.constant(vars(owner))), name, f"{owner.__name__}.{name}")
        if found is ABSENT and (name.startswith("__") or "__getattr__" in vars(owner)):
            raise Stop(f"{owner.__name__}.{name}, which the module computes")
        return found
    if (kind is str or is_generator(kind)) and callable(lookup(kind, name)) and name[0] != "_":
        return Bound(name, owner)
    if type(owner) is not Place and not issubclass(kind, type | ModuleType) and _is_frozen(owner):
        found = getattr(owner, name, ABSENT)
        return found if found is ABSENT or is_plain(found) or is_stateless(found) else t.unbuildable(found)
    access = t.heap.lookup(kind, "__getattribute__")
    if issubclass(kind, type) and t.value(access) is type.__getattribute__:
        found = _of_class(t, owner, name)
    elif (
        is_generic_access(access := t.value(access)) or access is threading.local.__getattribute__ or kind is MethodType
    ):
        found = _of_instance(t, owner, kind, name)
    else:
        found = _Deferred(taking_self(t, access), (owner, name))
    if (found is ABSENT or type(found) is _Deferred) and (fallback := t.heap.lookup(kind, "__getattr__")) is not ABSENT:
        fallback = taking_self(t, fallback)
        if found is ABSENT:
            return _Deferred(fallback, (owner, name))
        return _Deferred(polyfills.attribute_or_fallback, (*found, fallback, owner, name))
    return found


def _is_frozen(owner: Any) -> bool:
    return (is_plain(owner) and type(owner) not in (list, dict, set, tuple)) or is_stateless(owner)


def _of_array(t: Tracer, owner: Any, name: str) -> Any:
    kind = t.type_of(owner)
    described = getattr(kind, name, ABSENT)
    if described is ABSENT and real_type(owner) in (Tensor, Symbolic):
        return ABSENT
    if name == "device" and type(owner) is Tensor and kind is not Tensor:
        number = t.trace.device.name.removeprefix("cuda:")
        return t.unbuildable(polyfills.StepsDevice(int(number))) if t.trace.is_cupys(owner) else "cpu"
    if name.startswith("_") and not callable(described):
        raise Stop(f"an array's {name}")
    return Bound(name, owner) if callable(described) else t.natively(getattr, [owner, name])


def _of_stand_in(t: Tracer, owner: Any, name: str) -> Any:
    if type(owner) is Super:
        is_class = issubclass(t.type_of(owner.owner), type) and issubclass(t.value(owner.owner), owner.kind)
        kind = t.value(owner.owner) if is_class else t.type_of(owner.owner)
        for base in kind.__mro__[kind.__mro__.index(owner.kind) + 1 :]:
            if _defines(t, base, name):
                return _bind(t, t.heap.lookup(base, name), ABSENT if is_class else owner.owner, kind)
        return ABSENT
    if type(owner) is Closure:
        if name == "__dict__" or name in owner.parts or name in owner.attributes:
            return {**owner.parts, **owner.attributes}.get(name, owner.attributes)
        if name in _FUNCTION_FIELDS and not (name == "__annotations__" and owner.parts.get("__annotate__")):
            cells = tuple([CellType() for _ in owner.code.co_freevars])
            return getattr(FunctionType(owner.code, owner.scope, closure=cells), name, ABSENT)
    if type(owner) is Bound and name in ("__self__", "__func__") and type(owner.function) is not str:
        return owner.owner if name == "__self__" else owner.function
    if type(owner) is Range and name in ("start", "stop", "step"):
        return owner.bounds[("start", "stop", "step").index(name)]
    if type(owner) in (Closure, Range, View) and not hasattr(owner.apparent_type, name):
        return ABSENT
    if name == "__call__" and type(owner) in (Closure, Bound):
        return owner
    raise Stop(f"the attribute {name} of a {owner.apparent_type.__name__}")


def _defines(t: Tracer, kind: type, name: str) -> Any:
    if kind.__flags__ & IMMUTABLE_TYPE:
        return name in vars(kind)
    return t.value(t.derived(operator.contains, [t.script.constant(vars(kind), kind.__name__), place_of(t, name)]))


def _form(t: Tracer, found: Any) -> type:
    """The type of a class's attribute. A function's guard says that too."""
    return t.type_of(t.value(found) if type(found) is Place and type(found.value) is FunctionType else found)


def _is_data_descriptor(t: Tracer, found: Any) -> bool:
    if found is ABSENT:
        return False
    kind = _form(t, found)
    return t.heap.lookup(kind, "__set__") is not ABSENT or t.heap.lookup(kind, "__delete__") is not ABSENT


def _of_instance(t: Tracer, owner: Any, kind: type, name: str) -> Any:
    found = t.heap.lookup(kind, name)
    if not _is_data_descriptor(t, found) and (variables := _variables(t, owner, kind)) is not None:
        own = item(t, variables, name, f"{getattr(owner, 'name', '') if type(owner) is Place else ''}.{name}")
        if own is not ABSENT:
            return own
    if found is ABSENT and kind is MethodType:
        return _find(t, t.value(t.field(owner, "__func__")), name)
    return found if found is ABSENT else _bind(t, found, owner, kind)


def _variables(t: Tracer, owner: Any, kind: type) -> Any:
    if issubclass(kind, threading.local):
        return t.value(t.field(owner, "__dict__"))
    return variables_of(t, owner) if kind.__dictoffset__ else None


def _of_class(t: Tracer, kind: type, name: str) -> Any:
    on_meta = t.heap.lookup(type(kind), name)
    if not _is_data_descriptor(t, on_meta) and (found := t.heap.lookup(kind, name)) is not ABSENT:
        return _bind(t, found, ABSENT, kind)
    return on_meta if on_meta is ABSENT else _bind(t, on_meta, kind, type(kind))


def _bind(t: Tracer, found: Any, instance: Any, kind: type) -> Any:
    """What a class's attribute gives through `instance`, or through the class if that is ABSENT."""
    form = _form(t, found)
    if form is not FunctionType and (get := t.heap.lookup(form, "__get__")) is ABSENT:
        return found
    found = t.value(found)
    if form is staticmethod:
        return t.field(found, "__func__")
    if form in (classmethod, ClassMethodDescriptorType):
        return Bound(t.field(found, "__func__") if form is classmethod else found, kind)
    is_method = form in _METHODS or hasattr(form, "_call_compiled") or form.__name__ in _COMPILED_METHODS
    if not is_method and type(t.value(get)) is Place:
        return _Deferred(get, (found, None if instance is ABSENT else instance, kind))
    if instance is ABSENT and (is_method or form is property or is_stateless(found)):
        return found
    if is_method:
        return Bound(found, instance)
    if form is property:
        return _Deferred(t.field(found, "fget"), (instance,))
    if form.__name__ == "_tuplegetter":
        return item(t, instance, found.__reduce__()[1][0])
    if form is MemberDescriptorType or form is GetSetDescriptorType:
        return _native_field(t, found, instance, kind)
    raise Stop(f"a {form.__name__} as an attribute")


def _native_field(t: Tracer, descriptor: Any, instance: Any, kind: type) -> Any:
    name = descriptor.__name__
    if name == "__class__":
        return kind
    if name == "__dict__" and not issubclass(kind, type):
        return variables_of(t, instance)
    if issubclass(kind, type) and name != "__dict__":
        return t.field(t.script.constant(instance, instance.__name__), name)
    if type(instance) is not Place:  # an exception has its own words, cause and context only once the host raises it
        return _raise_stop(name) if issubclass(kind, type | BaseException) else getattr(instance, name, ABSENT)
    is_readable = descriptor.__objclass__ in (FunctionType, MethodType, type(len)) or (
        descriptor.__objclass__ is np.ndarray and name in _ARRAY_FIELDS
    )
    is_field = type(descriptor) is MemberDescriptorType or is_readable
    is_final = is_field and t.heap.lookup(kind, "__getattr__") is ABSENT
    if is_final and (is_generic_access(t.value(t.heap.lookup(kind, "__getattribute__"))) or kind is MethodType):
        return t.field(instance, name)
    return _raise_stop(name)


def _raise_stop(name: str) -> Any:
    raise Stop(f"the attribute {name}, which compiled code computes")


@handles(setattr)
def _set_attribute(t: Tracer, owner: Any, name: Any, new: Any, /) -> Any:
    owner, name = t.value(owner), _name(t, name)
    kind = real_type(owner)
    if kind is Closure and (name in _FUNCTION_FIELDS or not hasattr(FunctionType, name)):
        t.changing(owner)
        (owner.parts if name in _FUNCTION_FIELDS else owner.attributes)[name] = new
        return None
    if kind is ModuleType and not name.startswith("__"):
        return store(t, t.value(t.script.constant(vars(owner))), name, new)
    setter = t.value(t.heap.lookup(kind, "__setattr__"))
    if setter is type.__setattr__ and not owner.__flags__ & IMMUTABLE_TYPE and not name.startswith("__"):
        if _is_data_descriptor(t, t.heap.lookup(kind, name)):
            raise Stop
        t.changing(owner)
        return t.heap.store_in_class(owner, name, new)
    if is_generic_access(setter) or setter is threading.local.__setattr__:
        return generic_set(t, owner, name, new)
    return t.call(taking_self(t, setter), [owner, name, new])


def generic_set(t: Tracer, owner: Any, name: Any, new: Any) -> Any:
    """`object.__setattr__`."""
    owner, name = t.value(owner), _name(t, name)
    kind = real_type(owner)
    if kind is Tensor and name in ("shape", "real", "imag", "flat") and not t.may_stop:
        t.is_undone = False
        return t.natively(setattr, [owner, name, for_rule(t, new)])
    if kind in STAND_INS or issubclass(kind, Overrides) or (type(owner) is not Place and not _is_ours(t, owner)):
        raise Stop(f"setting an attribute of a {t.type_of(owner).__name__}")
    found = t.heap.lookup(kind, name)
    if not _is_data_descriptor(t, found):
        if (variables := _variables(t, owner, kind)) is None:
            raise Stop
        return store(t, variables, name, new)
    form, found = t.type_of(found), t.value(found)
    if form is property:
        return t.call(t.field(found, "fset"), [owner, new])
    if form is not MemberDescriptorType or found.__objclass__.__flags__ & IMMUTABLE_TYPE:
        return t.call(t.heap.lookup(form, "__set__"), [found, owner, new])
    t.changing(owner)
    return t.store_field(owner, found, new) if type(owner) is Place else found.__set__(owner, new)


def _is_ours(t: Tracer, owner: Any) -> bool:
    """Whether the block made it, and may change it."""
    return not is_stateless(owner) and id(owner) not in t.opaque


@handles(delattr)
def _delete_attribute(t: Tracer, owner: Any, name: Any) -> Any:
    owner, name = t.value(owner), _name(t, name)
    kind = real_type(owner)
    if kind in STAND_INS or issubclass(kind, Overrides | threading.local) or not _is_ours(t, owner):
        raise Stop
    if not is_generic_access(deleter := t.value(t.heap.lookup(kind, "__delattr__"))):
        return t.call(taking_self(t, deleter), [owner, name])
    variables = _variables(t, owner, kind)
    if _is_data_descriptor(t, t.heap.lookup(kind, name)) or variables is None or item(t, variables, name) is ABSENT:
        raise Stop
    return t.call(dict.__delitem__, [variables, name])


@handles(vars)
def _vars(t: Tracer, owner: Any) -> Any:
    return get_attribute(t, owner, "__dict__")


@handles(super)
def _super(t: Tracer, kind: Any, owner: Any) -> Super:
    return Super(t.value(kind), t.value(owner))


@handles(ops.special_method)
def _special_method(t: Tracer, manager: Any, name: str) -> Any:
    manager = t.value(manager)
    if (found := t.heap.lookup(real_type(manager), name)) is ABSENT:
        raise Stop
    return _outcome(t, _bind(t, found, manager, real_type(manager)), manager, name)


@handles(ops.load_global)
def _load_global(t: Tracer, scope: Place, name: str) -> Any:
    if scope.value is polyfills.__dict__:
        return ops.load_global(scope.value, name)
    found = item(t, t.value(scope), name, name)
    if found is ABSENT:
        found = item(t, t.value(t.script.constant(ops.builtins_of(scope.value))), name, name)
    if found is ABSENT:
        raise t.raising(NameError(f"name {name!r} is not defined", name=name))
    return found


@handles(globals)
def _globals(t: Tracer) -> Place:
    return t.globals_of(t.frames[-1])


@handles(ops.load_cell)
def _load_cell(t: Tracer, cell: Any, name: str, is_free: bool) -> Any:
    if (found := cell_contents(t, cell)) is ABSENT:
        raise t.raising(ops.unbound(name, is_free))
    return found


@handles(ops.store_cell)
def _store_cell(t: Tracer, new: Any, cell: Any) -> None:
    t.changing(cell := t.value(cell))
    if type(cell) is Place:
        t.heap.store(cell, ReadCell, CellType.cell_contents.__set__, new)
    else:
        cell.cell_contents = new


@handles(ops.make_function)
def _make_function(t: Tracer, code: Any, scope: Place, names: tuple[str, ...], *parts: Any) -> Closure:
    attributes = dict(zip(names, parts, strict=True))
    if type(flat := attributes.get("__annotations__")) is tuple:
        attributes["__annotations__"] = dict(zip(flat[::2], flat[1::2], strict=True))
    function: Closure = t.made(Closure(t.value(code), scope.value, attributes, t.made({})))
    return function


@handles(ops.import_name)
def _import(t: Tracer, level: int, names: Any, scope: Place, name: str) -> Any:
    """Of a module that is loaded already."""
    if level:
        base = str(scope.value.get("__package__")).rsplit(".", level - 1)[0]
        name = f"{base}.{name}" if name else base
    modules = t.value(t.script.constant(sys.modules, "sys.modules"))
    module = item(t, modules, name)
    if module is ABSENT or t.is_same(module, None) or getattr(module.value.__spec__, "_initializing", False):
        raise Stop(f"the first import of {name}")
    if names and any(_find(t, t.value(module), part) is ABSENT for part in items(t, names)):
        raise Stop(f"the first import from {name}")
    return module if names else item(t, modules, name.partition(".")[0])


@handles(ops.import_from)
def _import_from(t: Tracer, module: Any, name: str) -> Any:
    return get_attribute(t, module, name)
