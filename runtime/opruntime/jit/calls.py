"""What a call means to the tracer: a frame to enter, a handler, array work, or else something for the host."""

import numbers
import operator
import weakref
from collections.abc import Sequence
from functools import partial, singledispatch
from types import BuiltinMethodType, CellType, FunctionType, MethodType, MethodWrapperType
from typing import Any

import numpy as np

from opruntime.jit import attributes, built_ins, draws, matrices, object_arrays, polyfills, reports  # noqa: F401 - the handlers
from opruntime.jit._steps import ABSENT, is_generic_access, lookup
from opruntime.jit.bytecode import decoded
from opruntime.jit.containers import CONTAINERS, constant, entries, item, items, real_type
from opruntime.jit.heap import IMMUTABLE_TYPE
from opruntime.jit.interpreter import NULL, Frame, Generator
from opruntime.jit.libraries import is_array_function, rule_for_call
from opruntime.jit.matrices import Matrix
from opruntime.jit.methods import call_method
from opruntime.jit.operands import (
    Opening,
    cell_contents,
    cell_of,
    compute,
    for_rule,
    is_constant,
    leave_to_numpy,
    pinned,
    taking_self,
)
from opruntime.jit.operators import number_in, python_method
from opruntime.jit.packages import ARRAY_LIBRARIES, is_users, package_of
from opruntime.jit.places import Place, Stop
from opruntime.jit.stand_ins import Bound, Closure
from opruntime.jit.tracer import DESCRIPTORS, HANDLERS, Tracer, handles, is_plain, is_stateless
from opruntime.primitives._dispatch import AutocastBlock
from opruntime.primitives.dispatch import state
from opruntime.tracing.scalars import Symbolic
from opruntime.tracing.tensor import Tensor

Arguments = Sequence[Any]
Keywords = dict[str, Any]

_RECORDING_MODULES = tuple(
    f"opruntime.{name}"
    for name in (
        *(
            "transforms",
            "custom_ops",
            "distributed",
            "nn",
            "onnx.loaded_graph",
            "ops",
            "optim",
            "random",
        ),
        *("tracing.autocast", "tracing.eager", "ir.custom", "tree", "models"),
    )
)
_TRANSFORMS = "opruntime.transforms"  # they look into their arguments only through `trees`
_CHANGE_THE_ARRAY_OBJECT = (
    "setflags",
    "resize",
    "tofile",
    "dump",
    "byteswap",
    "setfield",
    "__setstate__",
    "get",
    "set",
)
_ERRSTATE_DECORATOR = np.errstate()(len).__code__
_DISPATCHING_WRAPPER = singledispatch(len).__code__  # type: ignore[attr-defined]
_CALL_BACK = (np.apply_along_axis, np.apply_over_axes, np.piecewise)  # their rules trace the callback
_GIVE_A_PYTHON_BOOL = (np.allclose, np.array_equal, np.array_equiv)
_TAKE_AN_ARRAY_FIRST = (np.array, np.asarray, np.asanyarray)


class CallTracer(Tracer):
    def items(self, result: Any) -> Sequence[Any]:
        return items(self, result)

    def call_unhandled(self, function: Any, arguments: Arguments, keywords: Keywords) -> Any:
        if type(function) is np.ufunc:
            values = list(map(self.value, arguments))
            if not keywords and set(map(type, values)) == {Tensor} and rule_for_call(function):
                return self.natively(function, values)
            return self._call_library(function, arguments, keywords)
        kind = real_type(function)
        if (self.skips_reports or self.transforms) and reports.is_report(function):
            if self.skips_reports:
                return None
            if reports.may_defer(self):
                return reports.defer(self, function, arguments, keywords)
        if kind is Bound:
            return self._call_method(function.function, function.owner, arguments, keywords)
        if kind is Closure:
            return self._enter(function, arguments, keywords)
        if kind is FunctionType:
            return self._call_function(function, arguments, keywords)
        if kind in DESCRIPTORS:
            return self._call_descriptor(function, arguments, keywords)
        if issubclass(kind, type):
            return self._instantiate(function, arguments, keywords)
        if type(function) is not Place and kind not in (partial, weakref.ref) and _is_compiled(function):
            return self._call_library(function, arguments, keywords)
        return self._call_object(function, kind, arguments, keywords)

    def _call_object(self, function: Any, kind: type, arguments: Arguments, keywords: Keywords) -> Any:
        if type(function) is MethodType and is_array_function(function.__self__):  # as `cupy.add.at` is
            return self._call_library(function, arguments, keywords)
        if kind in (MethodType, BuiltinMethodType, MethodWrapperType):
            owner = self.value(self.field(function, "__self__"))
            if kind is MethodType and not draws.is_generator(real_type(owner)):
                return self.call(self.field(function, "__func__"), [owner, *arguments], keywords)
            name = constant(self, self.field(function, "__name__"))
            if type(lookup(real_type(owner), name)) is FunctionType and kind is not MethodType:
                raise Stop
            return self.call(attributes.get_attribute(self, owner, name), arguments, keywords)
        if hasattr(kind, "_call_compiled"):
            return self.call(self.field(function, "_function"), arguments, keywords)
        method = self.heap.lookup(kind, "__call__")
        if method is ABSENT or self.value(method) is None:
            raise Stop
        return self.call(taking_self(self, method), [function, *arguments], keywords)

    def _call_method(self, function: Any, owner: Any, arguments: Arguments, keywords: Keywords) -> Any:
        if type(function) is not str:
            return self.call(function, [owner, *arguments], keywords)
        kind = real_type(owner)
        if draws.is_generator(kind):
            return draws.draw(self, owner, function, arguments, keywords)
        is_number = kind is Tensor and function == "item" and not arguments and owner.dtype.kind in "iuf"
        if is_number and not (is_constant(owner) or self.trace.early(owner)):
            return number_in(self, owner, float if owner.dtype.kind == "f" else int)
        if function in _CHANGE_THE_ARRAY_OBJECT and kind is Tensor:
            raise Stop(f"the method {function} of an array")
        is_read = function in ("item", "tolist", "tobytes") and (self.may_stop or self.trace.early(owner))
        if kind in (str, Symbolic) or is_read:
            if function == "join":
                arguments = [items(self, argument) for argument in arguments]
            return compute(self, getattr(self.type_of(owner), function), [owner, *arguments], keywords)
        return self._on_arrays(getattr(owner, function), arguments, keywords)

    def _call_descriptor(self, method: Any, arguments: Arguments, keywords: Keywords) -> Any:
        base, name = method.__objclass__, method.__name__
        if is_generic_access(method) and name != "__delattr__":
            return (attributes.generic_get if name == "__getattribute__" else attributes.generic_set)(self, *arguments)
        if base in CONTAINERS and arguments:
            return call_method(self, method, *arguments, **keywords)
        first: Any = self.value(arguments[0]) if arguments else None
        if type(first) in (Tensor, Symbolic) and issubclass(self.type_of(first), base):
            return self._call_method(name, first, arguments[1:], keywords)
        if name == "__call__" and base is partial:
            given = [*items(self, self.field(first, "args")), *arguments[1:]]
            named = entries(self, self.value(self.field(first, "keywords"))) | keywords
            return self.call(self.field(first, "func"), given, named)
        if name == "__call__" and base is weakref.ref and len(arguments) == 1:
            if type(first) is Place and self.heap.effects:
                raise Stop  # a store may have dropped the last reference
            return self.derived(method, [first]) if type(first) is Place else first()
        if name == "__call__" and base in polyfills.GETTERS and len(arguments) == 2 and not keywords:
            keys = self.derived(polyfills.keys_of, [first]) if type(first) is Place else polyfills.keys_of(first)
            return self.call(polyfills.GETTERS[base], [keys, arguments[1]])
        if name == "__call__" and base is type:
            return self.call(polyfills.construct, arguments, keywords)
        if name == "__init__" and issubclass(base, BaseException) and type(first) is not Place:
            return method(first, *arguments[1:], **keywords)
        if base in (str, bytes, int, float, complex, range, np.dtype):
            return compute(self, method, arguments, keywords)
        raise Stop(f"{base.__name__}.{name}")

    def _instantiate(self, kind: Any, arguments: Arguments, keywords: Keywords) -> Any:
        if draws.is_seeding(kind) or (package_of(kind) in ARRAY_LIBRARIES and not issubclass(kind, BaseException)):
            return self._call_library(kind, arguments, keywords)
        if method := python_method(self, type(kind), "__call__"):
            return self.call(method, [kind, *arguments], keywords)
        if kind.__flags__ & IMMUTABLE_TYPE and id(kind.__new__) not in HANDLERS:
            raise Stop(f"a new {kind.__name__}")
        return self.call(polyfills.construct, [kind, *arguments], keywords)

    def _call_function(self, function: Any, arguments: Arguments, keywords: Keywords) -> Any:
        real = function.value if type(function) is Place else function
        module = str(real.__globals__.get("__name__"))
        if real.__code__ is _ERRSTATE_DECORATOR and type(function) is Place:
            inner, manager = (cell_contents(self, cell_of(self, function, index)) for index in range(2))
            return self.call(polyfills.within_errstate, [manager, inner, *arguments], keywords)
        if real.__code__ is _DISPATCHING_WRAPPER and type(function) is Place and arguments:
            dispatch = self.value(cell_contents(self, cell_of(self, function, 0)))
            chosen = self.derived(operator.call, [dispatch, self.script.constant(self.type_of(arguments[0]))])
            return self.call(chosen, arguments, keywords)
        if module.startswith("scipy.") and arguments and (method := self._scipy_method(real, arguments, keywords)):
            return self.call(self.script.constant(method), arguments, keywords)
        if module.partition(".")[0] in ARRAY_LIBRARIES and not _only_asks_for_a_type(real):
            return self._call_library(pinned(self, function), arguments, keywords)
        if real is polyfills.on_host:
            raise Stop
        if module.startswith(_RECORDING_MODULES) or (module, real.__name__) == ("opruntime.jit.function", "jit"):
            return self._call_ours(function, module, arguments, keywords)
        return self._enter(function, arguments, keywords)

    def _scipy_method(self, function: Any, arguments: Arguments, keywords: Keywords) -> Any:
        """Only where the call cannot be left to the host, as inside a gradient."""
        owner, *others = map(self.value, (*arguments, *keywords.values()))
        if self.may_stop or type(owner) is not Place or not any(type(other) is Tensor for other in others):
            return None
        from opruntime.jit.scipy_methods import method_for  # only SciPy's users wait for it

        self.type_of(owner)
        return method_for(owner.value, function.__name__, others)

    def _enter(self, function: Any, arguments: Arguments, keywords: Keywords) -> Any:
        real = function.value if type(function) is Place else function
        code, scope = (real.code, real.scope) if type(real) is Closure else (real.__code__, real.__globals__)
        program = decoded(code)
        if program.problem:
            self.runs_users_code |= is_users(code.co_filename, scope, self.package)
            stop = Stop(program.problem)
            stop.line = program.problem_line
            raise stop
        slots = program.bind(arguments, keywords, partial(self._default, function))
        if slots is None:
            raise Stop(f"a call whose arguments do not fit the parameters of {code.co_name}")
        if code.co_argcount and type(slots[0]) is Place and slots[0].name.endswith(".__self__"):
            slots[0].name = code.co_varnames[0]
        if count := len(code.co_freevars):
            if type(function) is Place:
                slots[-count:] = [cell_of(self, function, index) for index in range(count)]
            else:
                slots[-count:] = items(self, function.parts["__closure__"])
        for slot in slots:
            if type(slot) is dict and not any(slot is given for given in (*arguments, *keywords.values())):
                self.made(slot)  # that of `**keywords`
        frame = Frame(program, scope, slots)
        return self.unbuildable(Generator(self, frame)) if program.is_generator else frame

    def _default(self, function: Any, key: int | str) -> Any:
        name = "__defaults__" if type(key) is int else "__kwdefaults__"
        defaults = self.value(function.parts.get(name) if type(function) is Closure else self.field(function, name))
        found = ABSENT if defaults is None else item(self, defaults, key)
        return NULL if found is ABSENT else found

    def _call_library(self, function: Any, arguments: Arguments, keywords: Keywords) -> Any:
        if draws.is_seeding(function):
            return draws.seeded(self, function, arguments, keywords)
        if type(function) is BuiltinMethodType and is_plain(owner := function.__self__) and type(owner) is not type:
            return compute(self, getattr(type(owner), function.__name__), [owner, *arguments], keywords)
        if function is np.fromiter and len(arguments) < 3 and "count" not in keywords:
            arguments = [items(self, arguments[0]), *arguments[1:]]
        if function is np.broadcast and not keywords:
            return self.unbuildable(self.finished_call(polyfills.Broadcast, arguments))
        if function is np.broadcast_shapes and is_plain(shapes := [for_rule(self, x) for x in arguments]):
            return compute(self, function, shapes, keywords)  # steps ask it whether shapes fit, and catch its error
        for argument in arguments:
            if type(argument) is Matrix or (type(argument) is Place and type(argument.value) is np.matrix):
                return self._on_matrices(function, arguments, keywords)
        if (rule := rule_for_call(function)) is None:
            if package_of(function) == "scipy":
                leave_to_numpy(self, function, arguments, keywords)
            raise Stop(f"a call of {getattr(function, '__name__', type(function).__name__)}")
        if function in _CALL_BACK:
            if self.may_stop:
                raise Stop
            opened = Opening(self).of
            named = {name: opened(x) for name, x in keywords.items()}
            return self.natively(rule, [opened(x) for x in arguments], named, is_composite=True)
        if function in _TAKE_AN_ARRAY_FIRST and arguments:
            dtype = arguments[1] if len(arguments) > 1 else keywords.get("dtype")
            if self.value(dtype) is object and len(arguments) + len(keywords) == 2:
                return object_arrays.of_ragged(self, arguments[0])
            first = for_rule(self, arguments[0], as_array=True, dtype=dtype)
            rest = {name: for_rule(self, x) for name, x in keywords.items()}
            return self.natively(rule, [first, *[for_rule(self, x) for x in arguments[1:]]], rest)
        as_array = type(function) in (np.ufunc, type(np.sum))
        result = self._on_arrays(rule, arguments, keywords, first_as_array=as_array and function is not np.concatenate)
        if function in _GIVE_A_PYTHON_BOOL and self.may_stop and type(result) is Tensor:
            return self.call(bool, [result]) if is_constant(result) else number_in(self, result, bool)
        return result

    def _on_matrices(self, function: Any, arguments: Arguments, keywords: Keywords) -> Any:
        if not any(type(self.value(argument)) is Matrix for argument in arguments) or state.tapes:
            raise Stop("a matrix given to NumPy")
        if function in matrices.CALL_METHODS and type(self.value(arguments[0])) is Matrix:
            return self.call(
                self.script.constant(getattr(Matrix, matrices.CALL_METHODS[function])), arguments, keywords
            )
        is_elementwise = (
            type(function) is np.ufunc
            and not function.signature
            and (function.nin, function.nout) == (len(arguments), 1)
        )
        if keywords or not (is_elementwise or function in matrices.GIVE_MATRICES or function in matrices.GIVE_ARRAYS):
            raise Stop("a matrix given to NumPy")
        return self.call(
            matrices.on_arrays if function in matrices.GIVE_ARRAYS else matrices.applied, [function, *arguments]
        )

    def _on_arrays(self, rule: Any, arguments: Arguments, keywords: Keywords, *, first_as_array: bool = False) -> Any:
        given = [for_rule(self, x, as_array=first_as_array and not index) for index, x in enumerate(arguments)]
        return self.natively(rule, given, {name: for_rule(self, x) for name, x in keywords.items()})

    def _call_ours(self, function: Any, module: str, arguments: Arguments, keywords: Keywords) -> Any:
        """opruntime's own functions take stand-ins as they are."""
        opening, callbacks = Opening(self), len(self.callbacks)
        is_transform = module.startswith(_TRANSFORMS)
        self.runs_users_code |= is_transform
        function = opening.of(function) if type(function) is Place else function
        owner = self.value(arguments[0]) if arguments else None
        is_new = function.__name__ == "__init__" and type(owner) is not Place

        def prepared(argument: Any) -> Any:
            value = self.value(argument)
            is_kept = function.__closure__ or not callable(value.value if type(value) is Place else value)
            return value if is_transform and is_kept and type(value) not in (Closure, Bound) else opening.of(value)

        given = [owner if is_new and not index else prepared(argument) for index, argument in enumerate(arguments)]
        named = {name: prepared(argument) for name, argument in keywords.items()}
        self.runs_users_code |= len(self.callbacks) > callbacks
        self.is_undone = False
        self.transforms.append((module, None if self.depth else len(self.frames)))
        try:
            result = self.natively(function, given, named, is_composite=True)
        finally:
            self.transforms.pop()
        opening.check_unchanged()
        return reports.after_gradient(self, result) if self.reports and not self.transforms else result

    def call_back(self, function: Any, arguments: Arguments, keywords: Keywords) -> Any:
        result = self.value(self.finished_call(function, arguments, keywords))
        return tuple(map(self.value, items(self, result))) if real_type(result) is tuple else result

    def opened(self, tree: Any) -> Any:
        return Opening(self, as_tree=True).of(tree)

    def rebind(self, holder: Any, key: Any, value: Any) -> None:
        def original(item: Any) -> Any:
            if id(item) in self.originals:
                return self.originals[id(item)][1]
            if type(item) is dict:
                return {name: original(part) for name, part in item.items()}
            return type(item)(map(original, item)) if type(item) in (list, tuple) else item

        holder, value = original(holder), original(value)
        if key is not None:
            self.finished_call(object.__setattr__, [holder, key, value])
        else:
            self.finished_call(polyfills.refill, [holder, value])

    def pin(self, function: Any) -> Any:
        return pinned(self, function)

    def likeness(self, function: Any) -> Any:
        """Something with the function's signature."""
        real = function.value if type(function) is Place else function
        if type(real) not in (Closure, FunctionType):
            return real
        code = real.code if type(real) is Closure else real.__code__
        defaults = [self._default(function, -count) for count in range(code.co_argcount, 0, -1)]
        cells = tuple([CellType() for _ in code.co_freevars])
        twin = FunctionType(code, {}, None, tuple([self.value(x) for x in defaults if x is not NULL]), cells)
        names = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
        twin.__kwdefaults__ = {name: None for name in names if self._default(function, name) is not NULL}
        return twin


def _only_asks_for_a_type(function: FunctionType) -> bool:
    """As `scipy.sparse.issparse` does. Such a function is traced like the user's own."""
    names = function.__code__.co_names
    return names[:1] == ("isinstance",) and all(isinstance(function.__globals__.get(x), type) for x in names[1:])


def _is_compiled(function: Any) -> bool:
    return (
        is_stateless(function) or type(function) is BuiltinMethodType or package_of(type(function)) in ARRAY_LIBRARIES
    )


@handles(np.errstate)
def _errstate(t: Tracer, **settings: Any) -> Any:
    given = {name: constant(t, setting) for name, setting in settings.items()}
    if "call" in given or not all(setting in (None, "ignore", "warn") for setting in given.values()):
        raise Stop("an np.errstate that does more than silence warnings")
    np.errstate(**given)
    return t.unbuildable(polyfills.QuietErrstate())


@handles(AutocastBlock.__enter__)
def _enter_autocast(t: Tracer, block: Any) -> None:
    dtype = t.value(t.field(t.value(block), "dtype"))
    t.autocasts.append((t.number, state.autocast))
    state.autocast = dtype


@handles(AutocastBlock.__exit__)
def _exit_autocast(t: Tracer, block: Any, *error: Any) -> None:
    if not t.autocasts:
        raise Stop
    _, state.autocast = t.autocasts.pop()


@handles(np.asmatrix)
def _as_matrix(t: Tracer, data: Any, /) -> Any:
    if type(data := t.value(data)) is Matrix:
        return data
    is_plain_numpy = t.trace.device.name == "cpu" and not (state.tapes or t.trace.takes_tensors)
    array = t.value(t.call(np.asarray, [data])) if is_plain_numpy and type(data) is not str else None
    if type(array) is not Tensor or array.ndim > 2:
        raise Stop("a call of asmatrix")
    return t.made(matrices.standing_for(t.natively(array.__getitem__, [(*[None] * (2 - array.ndim), ...)])))


handles(np.matrix)(lambda t, data, /: _as_matrix(t, t.call(np.array, [for_rule(t, data, as_array=True)])))


@handles(np.isscalar)
def _is_scalar(t: Tracer, item: Any) -> bool:
    kind = t.type_of(item)
    return kind in np.ScalarType or issubclass(kind, np.generic | numbers.Number)


@handles(operator.itemgetter)
def _itemgetter(t: Tracer, key: Any, *more: Any) -> Any:
    return t.made(operator.itemgetter(key, *more))


@handles(operator.attrgetter)
def _attrgetter(t: Tracer, *paths: Any) -> Any:
    return t.made(operator.attrgetter(*[constant(t, path) for path in paths]))
