"""The op table. Each module here is a family, and lists its rows in `ROWS`."""

import importlib
import pkgutil


def families():
    """The rows of each family, by its name."""
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    return {name: importlib.import_module(f"{__name__}.{name}").ROWS for name in names}


def all_rows():
    return [row for rows in families().values() for row in rows]
