from collections.abc import Sequence

from opruntime.backends._slots import SizeTable
from opruntime.ir.kernel import Ref
from opruntime.ir.symbolic import Size

class PackedArguments:
    count: int
    def __init__(self, words: Sequence[Size | Ref], sizes: SizeTable) -> None: ...
    def resolve(self) -> list[int]: ...
