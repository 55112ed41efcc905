"""NumPy's functions, methods and operators on tensors, by family, written in terms of the primitives."""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
