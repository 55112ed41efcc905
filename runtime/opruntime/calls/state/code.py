"""Which code is the user's, and which names it mentions."""

import dis
import os
import site
import sys
from dataclasses import dataclass, field
from functools import cache
from types import CodeType
from weakref import WeakKeyDictionary

_ARRAY_LIBRARIES = frozenset({"numpy", "scipy", "cupy", "cupyx", "torch", "jax", "pandas", "matplotlib"})
# These parts of opruntime keep state in plain objects, as a user's own layers and optimisers do.
_BUILT_ON_JIT = ("opruntime.optim", "opruntime.random", "opruntime.train", "opruntime.onnx.model")
_REFLECTIVE_NAMES = frozenset(
    {"__dict__", "__setattr__", "__getattribute__", "deepcopy", "attrgetter", "methodcaller", "getmembers"}
)
_REFLECTIVE_GLOBALS = _REFLECTIVE_NAMES | {
    "getattr",
    "setattr",
    "delattr",
    "vars",
    "copy",
    "replace",
    "pickle",
    "eval",
    "exec",
}

_EXTENDED_ARG, _LOAD_GLOBAL = dis.opmap["EXTENDED_ARG"], dis.opmap["LOAD_GLOBAL"]
_IMPORT_NAME, _IS_OP = dis.opmap["IMPORT_NAME"], dis.opmap["IS_OP"]
_GLOBAL_OPCODES = {code for name, code in dis.opmap.items() if name.endswith(("_GLOBAL", "_GLOBALS", "LOAD_NAME"))}
_NAME_OPCODES = frozenset(dis.hasname)
_STORE_OPCODES = {code for name, code in dis.opmap.items() if name.startswith(("STORE_", "DELETE_"))}
_CELL_STORES = {dis.opmap["STORE_DEREF"], dis.opmap["DELETE_DEREF"]}
_FLAG_BITS = {_LOAD_GLOBAL: 1}  # the low bits of an argument that are not part of the name's index
if sys.version_info >= (3, 12):
    _FLAG_BITS |= {dis.opmap["LOAD_ATTR"]: 1, dis.opmap["LOAD_SUPER_ATTR"]: 2}


@dataclass(eq=False, repr=False)
class Mentions:
    """The names in some code and in the functions defined inside it."""

    globals: set[str] = field(default_factory=set)
    called: set[str] = field(default_factory=set)  # the globals that it calls
    attributes: set[str] = field(default_factory=set)  # with any text that could be given to `getattr`
    stored: set[str] = field(default_factory=set)  # the globals and attributes that it assigns or deletes
    probed: set[str] = field(default_factory=set)  # the text in code that calls `getattr` or `hasattr`
    imports: set[str] = field(default_factory=set)
    stores_cells: bool = False
    compares_identities: bool = False  # with `is`, and not just to None

    def absorb(self, other: "Mentions") -> bool:
        """Add the other's names to these, and say whether that may put more attributes within reach."""
        reach = len(self.attributes), self.is_reflective, self.may_construct
        self.globals |= other.globals
        self.attributes |= other.attributes
        self.stored |= other.stored
        self.probed |= other.probed
        self.compares_identities |= other.compares_identities
        return reach != (len(self.attributes), self.is_reflective, self.may_construct)

    @property
    def may_construct(self) -> bool:
        """Whether it may call the class of an object without naming the class."""
        return not (
            self.globals.isdisjoint(("type", "replace")) and self.attributes.isdisjoint(("__class__", "replace"))
        )

    @property
    def is_reflective(self) -> bool:
        """Whether it may reach attributes without naming them."""
        return not (self.globals.isdisjoint(_REFLECTIVE_GLOBALS) and self.attributes.isdisjoint(_REFLECTIVE_NAMES))


_mentions: WeakKeyDictionary[CodeType, Mentions] = WeakKeyDictionary()


def mentions(code: CodeType) -> Mentions:
    if code not in _mentions:
        found = Mentions()
        _scan(code, found)
        _mentions[code] = found
    return _mentions[code]


def _scan(code: CodeType, found: Mentions) -> None:
    # `dis.get_instructions` would take twenty times as long, which a first call would feel.
    instructions, high_bits = code.co_code, 0
    for opcode, low_bits in zip(instructions[::2], instructions[1::2], strict=True):
        argument = high_bits | low_bits
        high_bits = argument << 8 if opcode == _EXTENDED_ARG else 0
        if opcode in _NAME_OPCODES:
            name = code.co_names[argument >> _FLAG_BITS.get(opcode, 0)]
            if opcode == _IMPORT_NAME:
                found.imports.add(name)
            else:
                (found.globals if opcode in _GLOBAL_OPCODES else found.attributes).add(name)
            if opcode in _STORE_OPCODES:
                found.stored.add(name)
            elif opcode == _LOAD_GLOBAL and argument & 1:
                found.called.add(name)
        elif opcode in _CELL_STORES:
            found.stores_cells = True
        elif opcode == _IS_OP:
            found.compares_identities = True
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _scan(constant, found)
        for text in constant if isinstance(constant, tuple | frozenset) else [constant]:
            if isinstance(text, str) and text.isidentifier():
                found.attributes.add(text)
                if "getattr" in code.co_names or "hasattr" in code.co_names:
                    found.probed.add(text)
    if "str" in found.called or "repr" in found.called:
        found.attributes |= {"__str__", "__repr__"}


class UserCode:
    """The modules whose functions and objects a trace looks into: all but Python's own and installed ones."""

    def __init__(self) -> None:
        self._admitted: set[str] = set()

    def admit(self, module_name: object) -> None:
        """Count an installed package as the user's."""
        self._admitted.add(str(module_name).partition(".")[0])

    def __contains__(self, module_name: object) -> bool:
        name = str(module_name)
        package = name.partition(".")[0]
        if package == "opruntime":
            return name.startswith(_BUILT_ON_JIT)
        if package in _ARRAY_LIBRARIES:
            return False
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__") or ""
        if file.startswith(_installed_folders()):
            return package in self._admitted
        is_shadowed = bool(file) and not file.startswith(os.path.dirname(os.__file__))  # as by a user's own code.py
        return package not in sys.stdlib_module_names or is_shadowed


@cache
def _installed_folders() -> tuple[str, ...]:
    return tuple(folder + os.sep for folder in [*site.getsitepackages(), site.getusersitepackages()])
