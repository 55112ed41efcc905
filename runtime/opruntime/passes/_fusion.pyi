from collections.abc import Callable

from opruntime.passes._groups import Group
from opruntime.passes._statements import Statement

def fuse(
    statements: list[Statement], max_operands: int, may_share: Callable[[Statement, Statement], bool] | None
) -> list[Group]: ...
