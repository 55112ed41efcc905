from collections.abc import Callable
from typing import Any

from opruntime.jit.bytecode import Code
from opruntime.jit.interpreter import Interpreter

_Instruction = Callable[[Interpreter, Frame, Any], Frame | None]

NULL: Any
NO_KEYWORDS: dict[str, Any]

class Raised(BaseException): ...

class Frame:
    code: Code
    scope: dict[str, Any]
    slots: list[Any]
    stack: list[Any]
    pc: int
    entered: Any
    operations: int
    def __init__(self, code: Code, scope: dict[str, Any], slots: list[Any]) -> None: ...
    def caller(self) -> Callable[..., Any]: ...

def run_frames(interpreter: Interpreter, frames: list[Frame], depth: int) -> Any: ...

apply: _Instruction
call: _Instruction
push: _Instruction
push_scope: _Instruction
pop: _Instruction
copy: _Instruction
lift: _Instruction
swap: _Instruction
drop_nulls: _Instruction
load: _Instruction
take: _Instruction
store: _Instruction
make_cell: _Instruction
build: _Instruction
spread: _Instruction
jump: _Instruction
jump_if: _Instruction
enter_loop: _Instruction
begin_iteration: _Instruction
jump_if_exhausted: _Instruction
begin_handler: _Instruction
end_handler: _Instruction
reraise: _Instruction
return_: _Instruction
yield_: _Instruction
