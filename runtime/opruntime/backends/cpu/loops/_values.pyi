from typing import Any

import numpy as np

from opruntime.ir.kernel import Instruction

class Value: ...

def chain_dtypes(instructions: tuple[Instruction, ...]) -> list[np.dtype[Any] | None]: ...
