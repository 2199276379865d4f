"""Names that a module imports on first use.

Under `pinhold run`, every process that imports torch pays for what the packages import at once.
"""

import importlib
import sys
from collections.abc import Callable
from typing import Any


def on_first_use(
    importer: str, modules: dict[str, list[str]]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The importer's `__getattr__` and `__dir__`, given the names that it takes from each module.

    The name `x` of the module `.x` is that module.
    """
    sources = {name: module for module, names in modules.items() for name in names}
    namespace = vars(sys.modules[importer])

    def find(name: str) -> Any:
        if name not in sources:
            raise AttributeError(f"module {importer!r} has no attribute {name!r}")
        module = importlib.import_module(sources[name], importer)
        value = module if sources[name] == f".{name}" else getattr(module, name)
        return namespace.setdefault(name, value)

    return find, lambda: sorted({*namespace, *sources})
