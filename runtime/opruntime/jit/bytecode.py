"""From the bytecode of Python 3.11 to 3.14 to the interpreter's few instructions. It needs no source text.

The stack keeps the heights that CPython's has, so CPython's table of exception handlers holds for it too.
"""

import builtins
import dis
import inspect
import operator
import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from types import CodeType, FunctionType
from typing import Any

from opruntime.errors import Line
from opruntime.jit import _instructions as do
from opruntime.jit import operations as ops
from opruntime.jit import polyfills
from opruntime.jit.interpreter import NULL

Instruction = tuple[Callable[..., Any], Any]

_VERSION = sys.version_info[:2]
_MOST_CODES = 4096
_BINARY: dict[str, Callable[..., Any]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "//": operator.floordiv,
    "%": ops.modulo, "**": operator.pow, "@": operator.matmul, "&": operator.and_, "|": operator.or_,
    "^": operator.xor, "<<": operator.lshift, ">>": operator.rshift, "[]": operator.getitem,
    "+=": operator.iadd, "-=": operator.isub, "*=": operator.imul, "/=": operator.itruediv, "%=": ops.modulo_in_place,
    "//=": operator.ifloordiv, "**=": operator.ipow, "@=": operator.imatmul, "&=": operator.iand, "|=": operator.ior,
    "^=": operator.ixor, "<<=": operator.ilshift, ">>=": operator.irshift,
    "<": operator.lt, "<=": operator.le, "==": operator.eq, "!=": operator.ne, ">": operator.gt, ">=": operator.ge,
}  # fmt: skip
_CONVERSIONS: tuple[Any, ...] = (None, str, repr, ascii)
_COMMON_CONSTANTS = (AssertionError, NotImplementedError, tuple, all, any)
_FUNCTION_PARTS = {1: "__defaults__", 2: "__kwdefaults__", 4: "__annotations__", 8: "__closure__", 16: "__annotate__"}
_IGNORED = ("NOP", "RESUME", "EXTENDED_ARG", "PRECALL", "NOT_TAKEN", "COPY_FREE_VARS")
_JUMPS = (do.jump, do.jump_if, do.jump_if_exhausted)
_ENDS = (do.jump, do.return_, do.reraise)
_POP = (do.pop, None)


class UnsupportedError(Exception):
    """The function has a construct that the interpreter lacks."""


def _apply(function: Callable[..., Any], count: int) -> Instruction:
    return do.apply, (function, count)


def _push(constant: Any) -> Instruction:
    return do.push, constant


_TRUTH, _NOT, _NULL = _apply(operator.truth, 1), _apply(operator.not_, 1), _push(NULL)
_AS_METHOD = [_NULL, (do.swap, 2)] if _VERSION == (3, 12) else [_NULL]  # as CPython has it around a comprehension
_NEXT = [(do.copy, 1), _push(ops.EXHAUSTED), _apply(next, 2)]
_FIXED: dict[str, list[Instruction]] = {
    **{name: [] for name in ("KW_NAMES", "SET_FUNCTION_ATTRIBUTE", "CLEANUP_THROW", "INTRINSIC_STOPITERATION_ERROR")},
    **{name: [_POP] for name in ("POP_TOP", "POP_ITER")},
    **{name: [_apply(iter, 1)] for name in ("GET_ITER", "GET_YIELD_FROM_ITER")},
    **{name: [_apply(tuple, 1)] for name in ("LIST_TO_TUPLE", "INTRINSIC_LIST_TO_TUPLE")},
    **{name: [_apply(operator.pos, 1)] for name in ("UNARY_POSITIVE", "INTRINSIC_UNARY_POSITIVE")},
    "RETURN_GENERATOR": [],
    "END_FOR": [_POP, _POP] if _VERSION == (3, 12) else [_POP],
    "GET_LEN": [(do.copy, 1), _apply(len, 1)],
    "MATCH_SEQUENCE": [(do.copy, 1), _apply(type, 1), _push(ops.IS_SEQUENCE), _apply(ops.has_flag, 2)],
    "MATCH_MAPPING": [(do.copy, 1), _apply(type, 1), _push(ops.IS_MAPPING), _apply(ops.has_flag, 2)],
    "MATCH_KEYS": [(do.copy, 2), (do.copy, 2), _apply(polyfills.match_keys, 2)],
    "END_SEND": [(do.swap, 2), _POP],
    "PUSH_NULL": [_NULL],
    "RETURN_VALUE": [(do.return_, None)],
    "YIELD_VALUE": [(do.yield_, None)],
    "UNARY_NEGATIVE": [_apply(operator.neg, 1)],
    "UNARY_INVERT": [_apply(operator.invert, 1)],
    "UNARY_NOT": [_NOT],
    "TO_BOOL": [_TRUTH],
    "BINARY_SUBSCR": [_apply(operator.getitem, 2)],
    "STORE_SUBSCR": [(do.lift, 3), _apply(operator.setitem, 3), _POP],
    "DELETE_SUBSCR": [_apply(operator.delitem, 2), _POP],
    "BINARY_SLICE": [_apply(slice, 2), _apply(operator.getitem, 2)],
    "STORE_SLICE": [_apply(slice, 2), (do.lift, 3), _apply(operator.setitem, 3), _POP],
    "FORMAT_SIMPLE": [_apply(format, 1)],
    "FORMAT_WITH_SPEC": [_apply(format, 2)],
    "LOAD_ASSERTION_ERROR": [_push(AssertionError)],
    "LOAD_BUILD_CLASS": [_push(builtins.__build_class__)],
    "PUSH_EXC_INFO": [(do.begin_handler, None)],
    "POP_EXCEPT": [(do.end_handler, None)],
    "RERAISE": [(do.reraise, None)],
    "CHECK_EXC_MATCH": [(do.copy, 2), (do.swap, 2), _apply(isinstance, 2)],
    "WITH_EXCEPT_START": [(do.copy, 5 if _VERSION >= (3, 14) else 4), (do.copy, 2), _apply(ops.exit_with, 2)],
    "BEFORE_WITH": [
        *[(do.copy, 1), _push("__exit__"), _apply(ops.special_method, 2), (do.swap, 2)],
        *[_push("__enter__"), _apply(ops.special_method, 2), _apply(operator.call, 1)],
    ],
}
_COLLECTING: dict[str, Callable[..., Any]] = {
    "LIST_APPEND": list.append, "LIST_EXTEND": list.extend, "SET_ADD": set.add, "SET_UPDATE": set.update,
    "DICT_UPDATE": ops.merge_mapping, "DICT_MERGE": ops.merge_keywords,
}  # fmt: skip


class Code:
    """`handlers` has, by instruction: where its handler begins, the stack's height there, and CPython's `lasti`."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        cells = [name for name in code.co_cellvars if name not in code.co_varnames]
        self.names = (*code.co_varnames, *cells, *code.co_freevars)
        self.is_generator = bool(code.co_flags & inspect.CO_GENERATOR)
        self.has_try = False
        self.instructions: list[Instruction] = []
        self.lines: list[Line] = []
        self.handlers: dict[int, tuple[int, int, bool]] = {}
        self.heads: dict[int, int] = {}  # the offset in the bytecode for each `begin_iteration`
        self.problem: str | None = None  # why it cannot be interpreted
        self.problem_line: Line = code.co_filename, code.co_firstlineno
        self._callers: dict[int, CodeType] = {}
        try:
            self._decode()
        except UnsupportedError as error:
            self.problem = str(error)

    def _decode(self) -> None:
        code, bytecode = self.code, dis.Bytecode(self.code)
        if (
            code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR)
            or not code.co_flags & inspect.CO_OPTIMIZED
        ):
            raise UnsupportedError("a coroutine or a class's body")
        found = _with_one_head(list(bytecode))
        kept = [item for item in found if item.opname not in _IGNORED]
        starts, index, line = {}, 0, (code.co_filename, code.co_firstlineno)
        heads = {item.argval for item in kept if "JUMP_BACKWARD" in item.opname and "INTERRUPT" not in item.opname}
        for item in found:
            starts[item.offset] = len(self.instructions)
            if item.offset in heads:
                self.heads[len(self.instructions) + 1] = item.offset
                self.instructions += [(do.enter_loop, None), (do.begin_iteration, kept[index].opname == "FOR_ITER")]
            if item.opname not in _IGNORED:
                if item.positions and item.positions.lineno not in (None, line[1]):
                    line = self.problem_line = code.co_filename, item.positions.lineno
                self.instructions += self._translated(kept, index)
                self.lines += [line] * (len(self.instructions) - len(self.lines))
                index += 1
        for at, (instruction, argument) in enumerate(self.instructions):
            if instruction in _JUMPS:
                target = starts[argument[0]]
                is_repeat = target < at and argument[0] in heads
                self.instructions[at] = instruction, (target + is_repeat, *argument[1:])
        for entry in bytecode.exception_entries:  # type: ignore[attr-defined]
            covered = range(starts[entry.start], starts.get(entry.end, len(self.instructions)))
            self.handlers.update(dict.fromkeys(covered, (starts[entry.target], entry.depth, entry.lasti)))

    def _translated(self, items: list[dis.Instruction], index: int) -> list[Instruction]:
        item, before, after = items[index], items[index - 1], items[(index + 1) % len(items)]
        name, number, value = item.opname.replace("_BORROW", ""), item.arg or 0, item.argval
        name = item.argrepr if name == "CALL_INTRINSIC_1" else name
        self._check_supported(item, before, after)
        if name in _FIXED:
            return _FIXED[name]
        if name in _COLLECTING:
            return [(do.copy, number + 1), (do.swap, 2), _apply(_COLLECTING[name], 2), _POP]
        if "JUMP" in name:
            return _jump(name, value, is_bool=_VERSION >= (3, 13))
        match name:
            case "LOAD_FAST" | "LOAD_FAST_CHECK" | "LOAD_CLOSURE":
                return [(do.load, number)]
            case "STORE_FAST":
                return [(do.store, number)]
            case "LOAD_FAST_LOAD_FAST" | "STORE_FAST_LOAD_FAST" | "STORE_FAST_STORE_FAST":
                first, second = [do.load if part == "LOAD" else do.store for part in name.split("_")[::2]]
                return [(first, number >> 4), (second, number & 15)]
            case "LOAD_FAST_AND_CLEAR":
                return [(do.take, number)]
            case "DELETE_FAST":
                return [(do.load, number), _POP, _NULL, (do.store, number)]
            case "LOAD_CONST" | "LOAD_SMALL_INT":
                return [_push(value)]
            case "RETURN_CONST":
                return [_push(value), (do.return_, None)]
            case "LOAD_COMMON_CONSTANT":
                return [_push(_COMMON_CONSTANTS[number])]
            case "COPY" | "SWAP":
                return [(do.copy if name == "COPY" else do.swap, number)]
            case "MAKE_CELL":
                return [(do.make_cell, number)]
            case "LOAD_DEREF":
                return self._on_cell(ops.load_cell, number)
            case "STORE_DEREF":
                return [(do.load, number), _apply(ops.store_cell, 2), _POP]
            case "DELETE_DEREF":
                return [*self._on_cell(ops.delete_cell, number), _POP]
            case "LOAD_GLOBAL":
                loading = [(do.push_scope, None), _push(value), _apply(ops.load_global, 2)]
                return loading if not number & 1 else [*loading, _NULL] if _VERSION >= (3, 13) else [_NULL, *loading]
            case "STORE_GLOBAL":
                return [(do.push_scope, None), _push(value), (do.lift, 3), _apply(dict.__setitem__, 3), _POP]
            case "DELETE_GLOBAL":
                return [(do.push_scope, None), _push(value), _apply(ops.delete_global, 2), _POP]
            case "LOAD_ATTR" | "LOAD_METHOD":
                is_method = name == "LOAD_METHOD" or (_VERSION >= (3, 12) and number & 1)
                return [_push(value), _apply(getattr, 2), *_AS_METHOD * is_method]
            case "LOAD_SUPER_ATTR":
                return [_apply(operator.call, 3), _push(value), _apply(getattr, 2), *_AS_METHOD * (number & 1)]
            case "LOAD_SPECIAL":
                return [_push(item.argrepr), _apply(ops.special_method, 2), _NULL]
            case "STORE_ATTR":
                return [_push(value), (do.lift, 3), _apply(setattr, 3), _POP]
            case "DELETE_ATTR":
                return [_push(value), _apply(delattr, 2), _POP]
            case "BINARY_OP":
                return [_apply(_BINARY[item.argrepr], 2)]
            case "COMPARE_OP":
                return [_apply(_BINARY[value], 2), *[_TRUTH] * item.argrepr.startswith("bool")]
            case "IS_OP":
                return [_apply(operator.is_, 2), *[_NOT] * number]
            case "CONTAINS_OP":
                return [(do.swap, 2), _apply(operator.contains, 2), *[_NOT] * number]
            case "BUILD_TUPLE" | "BUILD_LIST":
                return [(do.build, (tuple if name == "BUILD_TUPLE" else list, number))]
            case "BUILD_SET":
                return [_apply(ops.make_set, number)]
            case "BUILD_MAP":
                return [_apply(ops.make_dict, 2 * number)]
            case "BUILD_CONST_KEY_MAP":
                return [_apply(ops.make_dict_with_keys, number + 1)]
            case "BUILD_SLICE":
                return [_apply(slice, number)]
            case "BUILD_STRING":
                return [_apply(ops.joined, number)]
            case "MAP_ADD":
                return [(do.copy, number + 2), (do.lift, 3), (do.lift, 3), _apply(dict.__setitem__, 3), _POP]
            case "UNPACK_SEQUENCE" | "UNPACK_EX":
                counts = (number, None) if name == "UNPACK_SEQUENCE" else (number & 255, number >> 8)
                return [*map(_push, counts), _apply(ops.unpacked, 3), (do.spread, None)]
            case "CONVERT_VALUE":
                return [_apply(_CONVERSIONS[number], 1)]
            case "FORMAT_VALUE":
                converting = [(do.swap, 2), _apply(_CONVERSIONS[number & 3], 1), (do.swap, 2)] if number & 3 else []
                return [*[_push("")] * (not number & 4), *converting, _apply(format, 2)]
            case "FOR_ITER":
                return [*_NEXT, (do.jump_if_exhausted, (value, 2 if _VERSION == (3, 11) else 0))]
            case "SEND":
                return [_POP, *_NEXT, (do.jump_if_exhausted, (value, 1 if _VERSION == (3, 11) else 0))]
            case "CALL" if not number and (before.opname, before.argval) == ("LOAD_GLOBAL", "super"):
                return [*self._arguments_of_super(), (do.call, (2, ()))]
            case "CALL":
                return [
                    (do.call, (number, self.code.co_consts[before.arg or 0] if before.opname == "KW_NAMES" else ()))
                ]
            case "CALL_KW":
                return [_POP, (do.call, (number, before.argval))]
            case "CALL_FUNCTION_EX":
                return [(do.drop_nulls, 4 if _VERSION >= (3, 14) else 3 + (number & 1)), _apply(ops.call_spread, 3)]
            case "MAKE_FUNCTION":
                return _function(items, index)
            case "MATCH_CLASS":
                return [_push(number), _apply(polyfills.match_class, 4)]
            case "RAISE_VARARGS":
                return [_apply(ops.throw, number)]
            case "IMPORT_NAME":
                return [(do.push_scope, None), _push(value), _apply(ops.import_name, 4)]
            case "IMPORT_FROM":
                return [(do.copy, 1), _push(value), _apply(ops.import_from, 2)]
        raise UnsupportedError(f"Python's {name}")

    def _check_supported(self, item: dis.Instruction, before: dis.Instruction, after: dis.Instruction) -> None:
        name, value = item.opname, item.argval
        self.has_try |= name == "PUSH_EXC_INFO"
        is_delegating = before.opname == "SEND"
        ends_delegation = name == "END_SEND" or (name == "JUMP_BACKWARD_NO_INTERRUPT" and _VERSION == (3, 11))
        if ((name == "YIELD_VALUE" and not is_delegating) or ends_delegation) and after.opname != "POP_TOP":
            raise UnsupportedError("a generator that uses the value of a `yield`")
        is_bare_call = name == "CALL" and not item.arg and before.opname == "LOAD_GLOBAL"
        if (
            (name == "LOAD_GLOBAL" and value in ("locals", "eval", "exec", "breakpoint"))
            or (name in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD") and value in ("_getframe", "currentframe"))
            or (is_bare_call and (value := before.argval) in ("vars", "dir"))
        ):
            raise UnsupportedError(f"{value}(), which reads the frame")

    def _on_cell(self, function: Callable[..., Any], slot: int) -> list[Instruction]:
        is_free = slot >= len(self.names) - len(self.code.co_freevars)
        return [(do.load, slot), _push(self.names[slot]), _push(is_free), _apply(function, 3)]

    def _arguments_of_super(self) -> list[Instruction]:
        if "__class__" not in self.code.co_freevars or not self.code.co_argcount:
            raise UnsupportedError("super() outside a method")
        first = self._on_cell(ops.load_cell, 0) if self.names[0] in self.code.co_cellvars else [(do.load, 0)]
        return [*self._on_cell(ops.load_cell, self.names.index("__class__")), *first]

    def bind(
        self, arguments: Sequence[Any], keywords: dict[str, Any], default: Callable[[int | str], Any]
    ) -> list[Any] | None:
        """The variables at the start of a call, but for its closure. None if the arguments do not fit.

        `default` takes a position from the end, or a keyword-only name, and gives NULL where there is no default.
        """
        code, slots = self.code, [NULL] * len(self.names)
        positional = code.co_argcount
        named = rest = positional + code.co_kwonlyargcount
        slots[: min(len(arguments), positional)] = arguments[:positional]
        if code.co_flags & inspect.CO_VARARGS:
            slots[rest] = tuple(arguments[positional:])
            rest += 1
        elif len(arguments) > positional:
            return None
        others: dict[str, Any] | None = None
        if code.co_flags & inspect.CO_VARKEYWORDS:
            slots[rest] = others = {}
        for name, item in keywords.items():
            if name in self.names[code.co_posonlyargcount : named]:
                if slots[slot := self.names.index(name)] is not NULL:
                    return None
                slots[slot] = item
            elif others is None:
                return None
            else:
                others[name] = item
        for slot in range(min(len(arguments), positional), named):
            if slots[slot] is NULL:
                slots[slot] = default(slot - positional if slot < positional else self.names[slot])
                if slots[slot] is NULL:
                    return None
        return slots

    def caller(self, at: int, scope: dict[str, Any]) -> Callable[..., Any]:
        line = self.lines[at][1]
        if line not in self._callers:
            code = self.code
            self._callers[line] = _CALLER.replace(
                co_filename=code.co_filename, co_name=code.co_name, co_qualname=code.co_qualname, co_firstlineno=line
            )
        return FunctionType(self._callers[line], scope)

    @cached_property
    def live(self) -> list[int]:
        """For each instruction, a bit for each variable that may be read from there on before it is set."""
        live, is_changing = [0] * (len(self.instructions) + 1), True
        while is_changing:
            is_changing = False
            for at in reversed(range(len(self.instructions))):
                instruction, argument = self.instructions[at]
                bits = (0 if instruction in _ENDS else live[at + 1]) | (
                    live[argument[0]] if instruction in _JUMPS else 0
                )
                if instruction is do.store:
                    bits &= ~(1 << argument)
                elif instruction in (do.load, do.take, do.make_cell):
                    bits |= 1 << argument
                bits |= live[self.handlers[at][0]] if at in self.handlers else 0
                is_changing |= bits != live[at]
                live[at] = bits
        return live


def _with_one_head(items: list[dis.Instruction]) -> list[dis.Instruction]:
    """Up to Python 3.13 a `while` ends with a copy of its test. A `continue` goes there, so that the loop can roll."""
    places = {item.offset: index for index, item in enumerate(items)}
    jumps = {index: places[item.argval] for index, item in enumerate(items) if "JUMP_BACKWARD" in item.opname}
    for index, head in jumps.items():
        end = max([at for at, inner in jumps.items() if head < inner <= index < at], default=index)
        test = items[head].opname, items[head].positions
        if copy := next((item for item in items[index + 1 : end] if (item.opname, item.positions) == test), None):
            forward = items[index].opname.replace("_BACKWARD", "")
            items[index] = items[index]._replace(opname=forward, argval=copy.offset)
    return items


def _jump(name: str, target: int, *, is_bool: bool) -> list[Instruction]:
    if "_IF_" not in name:
        return [(do.jump, (target,))]
    if name.endswith("NONE"):
        return [_push(None), _apply(operator.is_, 2), (do.jump_if, (target, "NOT" not in name))]
    test = [*[_TRUTH] * (not is_bool), (do.jump_if, (target, "TRUE" in name))]
    return [(do.copy, 1), *test, _POP] if name.endswith("OR_POP") else test


def _function(items: list[dis.Instruction], index: int) -> list[Instruction]:
    """The parts lie below the code, in the order of `flags`."""
    flags = [flag for flag in _FUNCTION_PARTS if flag & (items[index].arg or 0)]
    while items[index := index + 1].opname == "SET_FUNCTION_ATTRIBUTE":
        flags.insert(0, items[index].arg or 0)
    names, count = tuple([_FUNCTION_PARTS[flag] for flag in flags]), len(flags) + 3
    return [(do.push_scope, None), _push(names), *[(do.lift, count)] * len(flags), _apply(ops.make_function, count)]


_CALLER = (lambda function, arguments, keywords: function(*arguments, **keywords)).__code__
_CALLER = _CALLER.replace(co_linetable=b"\xe8\x00" * (len(_CALLER.co_code) // 2))  # one line, with no columns
_codes: dict[int, Code] = {}  # by id, since code objects from two files can be equal


def decoded(code: CodeType) -> Code:
    found = _codes.get(id(code))
    if found is None:
        if len(_codes) >= _MOST_CODES:
            _codes.clear()
        found = _codes[id(code)] = Code(code)
    return found
