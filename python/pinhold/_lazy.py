"""Names that a package imports on first use.

Under `pinhold run`, every process that imports torch pays for what the packages import at once.
"""

import importlib
import sys
from collections.abc import Callable
from typing import Any


def on_first_use(
    package: str, modules: dict[str, list[str]]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The package's `__getattr__` and `__dir__`, given the names that each of its modules has."""
    homes = {name: module for module, names in modules.items() for name in names}
    namespace = vars(sys.modules[package])

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package}.{homes[name]}")
        return namespace.setdefault(name, module if name == homes[name] else getattr(module, name))

    return find, lambda: sorted({*namespace, *homes})
