"""NumPy's functions, methods and operators on tensors, in terms of the primitives.

Each folder is a family of rules. The modules beside them hold what the families share.
"""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
