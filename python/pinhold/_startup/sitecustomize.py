"""Installs pinhold once torch is imported, in every Python process under `pinhold run`.

This folder is on those processes' PYTHONPATH. Until torch is imported, nothing else is.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType


class _AfterTorch:
    """Lets the other finders find torch, and adds a step to its loading."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (f.find_spec(name, path, target) for f in later if hasattr(f, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_install(module: ModuleType) -> None:
                load(module)
                if module.__name__ == "torch":
                    _install()

            spec.loader.exec_module = load_and_install  # type: ignore[method-assign]
        return spec


def _install() -> None:
    try:
        from pinhold.torch import install
    except ImportError as error:
        print(f"pinhold run: {sys.executable} keeps torch's allocator: {error}", file=sys.stderr)
    else:
        install()


def _run_the_hidden_sitecustomize() -> None:
    """Runs the module of this name that would have run but for this one."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    if "torch" in sys.modules:
        _install()
    else:
        sys.meta_path.insert(0, _AfterTorch())
    _run_the_hidden_sitecustomize()
