"""NumPy's functions, methods and operators on tensors, in terms of the primitives.

Each folder is a family of rules. The modules beside them hold what the families share. Only the rules that most
steps use load with the package, and the rest when one is first missed. Those of operators and ufuncs must load here.
"""

from opruntime.ops import registry, shortcuts  # noqa: F401
from opruntime.ops.arrangement import attributes, creation, joining  # noqa: F401
from opruntime.ops.elementwise import casts, pointwise  # noqa: F401
from opruntime.ops.host import library_cupy  # noqa: F401
from opruntime.ops.statistics import moments  # noqa: F401

registry.defer_the_rest()
