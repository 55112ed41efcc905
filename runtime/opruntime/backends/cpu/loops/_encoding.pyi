from opruntime.backends.cpu.loops._values import Value
from opruntime.backends.cpu.loops.splitting import Piece
from opruntime.ir.kernel import Ref
from opruntime.ir.symbolic import Size

class LoopProgram:
    code: bytes
    def words(self, addresses: list[Size | Ref], code_address: int) -> list[Size | Ref]: ...

def encode(piece: Piece, stages: list[tuple[int, list[list[Value]]]], emits: bool) -> LoopProgram: ...
