from opruntime.backends.cpu.loops._nest import Nest
from opruntime.backends.cpu.loops._values import Value

def schedule(nest: Nest) -> list[tuple[int, list[list[Value]]]]: ...
