"""The tables of docs/benchmarks.md have the titles and number formats that benches/ prints."""

import ast
import importlib
import re

import pytest
from support import ROOT

TABLES = re.findall(r"<!-- (?!end)([\w-]+) -->", (ROOT / "docs/benchmarks.md").read_text())
# These give their figures as text.
OWN_FORMATS = {"estimator": r"\d+\.\d", "rust": r"[\d,]+"}


@pytest.fixture
def benches(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benches")
    return importlib.import_module


def rows(benches, table):
    pages = benches("pages")
    lines = [line for line in pages.part(pages.PAGE, table).splitlines() if line.startswith("| ")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[1:]]


def titles_of(script, names):
    """A pattern for the script's strings. An f-string's gaps take those, `names` or numbers."""
    nodes = list(ast.walk(ast.parse(script.read_text())))
    texts = [n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)]
    text = f"(?:\\d+|{'|'.join(map(re.escape, [*texts, *names]))})"
    templates = [
        "".join(re.escape(p.value) if isinstance(p, ast.Constant) else text for p in node.values)
        for node in nodes
        if isinstance(node, ast.JoinedStr)
    ]
    return re.compile("|".join([text, *templates]))


def test_every_table_is_one_that_is_regenerated(benches):
    assert sorted(TABLES) == sorted(benches("regenerate").TABLES)


@pytest.mark.parametrize("table", TABLES)
def test_the_row_titles_are_the_scripts(benches, table):
    measure = benches("regenerate").TABLES[table]
    script = ROOT / "benches/regenerate.py" if table == "rust" else measure.args[1]
    has_workloads = table in ("device", "device-streams")
    titles = titles_of(script, benches("device_workloads").WORKLOADS if has_workloads else [])
    assert [title for title, *_ in rows(benches, table) if not titles.fullmatch(title)] == []


@pytest.mark.parametrize("table", TABLES)
def test_the_figures_have_the_scripts_format(benches, table):
    figures = [
        cell for _, *cells in rows(benches, table) for cell in cells if cell not in ("", "fails")
    ]
    assert figures
    if pattern := OWN_FORMATS.get(table):
        assert [cell for cell in figures if not re.fullmatch(pattern, cell)] == []
    else:
        printed = map(benches("tables").cell, map(benches("headlines").number, figures))
        assert figures == list(printed)
