from opruntime.ir.kernel import KernelSpec
from opruntime.passes._groups import Group

def kernel_specs(groups: list[Group], max_loops: int, max_operands: int) -> list[KernelSpec]: ...
