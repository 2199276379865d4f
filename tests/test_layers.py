"""The imports that import-linter cannot see. Its contracts are in pyproject.toml."""

import ast
import importlib.util
import sys
from pathlib import Path

import pinhold
from pinhold import _adapters
from support import output_of

NODES = [
    node
    for path in Path(pinhold.__file__).parent.rglob("*.py")
    if path.parent.name != "_startup"
    for node in ast.walk(ast.parse(path.read_text()))
]


def test_the_adapters_are_those_that_the_lower_layers_use_and_each_loads():
    attributes = [node for node in NODES if isinstance(node, ast.Attribute)]
    used = {node.attr for node in attributes if ast.unparse(node.value) == "_adapters"}
    assert used == {name for name in dir(_adapters) if name[0] != "_"} - {"on_first_use"}
    # In another process, since Triton reads its settings when the kernels are imported.
    output_of(sys.executable, "-c", f"from pinhold._adapters import {', '.join(used)}")


def test_only_modules_are_imported_from_a_package():
    """A package's other names come from its modules, so importing one could close a circle."""
    packages = ("pinhold", "pinhold.symm", "pinhold.torch")
    imports = [node for node in NODES if isinstance(node, ast.ImportFrom)]
    names = {f"{n.module}.{each.name}" for n in imports if n.module in packages for each in n.names}
    assert "pinhold._native" in names
    assert {name for name in names if not importlib.util.find_spec(name)} == set()


def test_the_api_below_torch_needs_only_numpy():
    code = """
import sys
before = set(sys.modules)
from pinhold import *
import pinhold.symm
host().register(bytearray(9))
packages = {name.split(".")[0] for name in sys.modules.keys() - before}
print(*sorted(packages - sys.stdlib_module_names), "pinhold.torch" in sys.modules)
"""
    assert output_of(sys.executable, "-c", code, PINHOLD_BACKEND="cpu") == "numpy pinhold False"
