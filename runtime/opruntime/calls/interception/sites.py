"""Whose code takes a name from a watched module, and whether it calls that on the spot."""

import dis
import os
import site
import sys
from functools import cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

_NEVER_USER_CODE = frozenset({"opruntime", "numpy", "scipy", "cupy", "cupyx"})
_CALL_OPCODES = frozenset(code for name, code in dis.opmap.items() if name in ("CALL", "CALL_KW", "CALL_FUNCTION_EX"))
# The instructions that look up an attribute, and how many flag bits lie below the name in their argument.
_NAME_SHIFTS = {dis.opmap["IMPORT_FROM"]: 0, dis.opmap["LOAD_ATTR"]: int(sys.version_info >= (3, 12))}
if sys.version_info < (3, 12):
    _NAME_SHIFTS[dis.opmap["LOAD_METHOD"]] = 0
_MOST_CODES = 4096


class Code(NamedTuple):
    """What a function's bytecode says about the names that it takes from modules."""

    code: CodeType  # dropping this would let another take its id
    is_users: bool
    package: str | None  # it is user code, too, when the step comes from this package
    # By offset and name, whether the attribute or a method of it is called on the spot. Compiled code has no frame,
    # so a lookup that is not listed here is made by something that the function calls.
    lookups: dict[tuple[int, str], bool]
    by_getattr: bool | None  # False if the function may be making such a lookup with `getattr`


studied_codes: dict[int, Code] = {}  # by id, since hashing a code object takes time in proportion to its length


def study(frame: FrameType) -> Code:
    code, package = frame.f_code, package_of(frame.f_globals.get("__name__"))
    if package in _NEVER_USER_CODE or code.co_name == "<module>":  # an import outlives the trace
        studied = Code(code, False, None, {}, None)
    else:
        is_users = not code.co_filename.startswith(_library_folders())
        studied = Code(code, is_users, package, _lookups(code), False if "getattr" in code.co_names else None)
    if len(studied_codes) >= _MOST_CODES:
        studied_codes.clear()
    studied_codes[id(code)] = studied
    return studied


def _lookups(code: CodeType) -> dict[tuple[int, str], bool]:
    callees, bytecode = _callee_offsets(code), code.co_code
    found: dict[tuple[int, str], bool] = {}
    high, previous = 0, None
    for offset in range(0, len(bytecode), 2):
        opcode, argument = bytecode[offset], bytecode[offset + 1] | high
        high = argument << 8 if opcode == dis.EXTENDED_ARG else 0
        if opcode in _NAME_SHIFTS:
            place = offset, code.co_names[argument >> _NAME_SHIFTS[opcode]]
            found[place] = offset in callees
            if previous is not None and found[place]:  # as `add` is in `np.add.reduce(x)`
                found[previous] = True
            previous = place
        elif opcode not in (0, dis.EXTENDED_ARG):  # 0 fills the interpreter's caches
            previous = None
    return found


def package_of(module_name: str | None) -> str:
    return str(module_name).partition(".")[0]


@cache
def _library_folders() -> tuple[str, ...]:
    folders = [os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages()]
    return ("<frozen ", *(folder + os.sep for folder in folders))


def _callee_offsets(code: CodeType) -> frozenset[int]:
    """The instructions whose result is called at once: `np.float32(x)`, but not `dtype is np.float32`.

    A call's source text begins where its callee's does, and no expression lies between the two in length.
    """
    offsets_by_end: dict[Any, dict[Any, list[int]]] = {}
    calls = []
    opcodes = code.co_code[::2]
    for index, (line, end_line, column, end_column) in enumerate(code.co_positions()):
        if column is not None and opcodes[index]:
            offsets_by_end.setdefault((line, column), {}).setdefault((end_line, end_column), []).append(2 * index)
            if opcodes[index] in _CALL_OPCODES:
                calls.append(((line, column), (end_line, end_column)))
    found: list[int] = []
    for start, end in calls:
        shorter = [other for other in offsets_by_end[start] if other < end]
        if shorter:
            found += offsets_by_end[start][max(shorter)]
    return frozenset(found)
