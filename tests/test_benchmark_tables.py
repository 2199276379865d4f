"""The docs' tables, outputs and picture are what benches/ draws from its results."""

import dataclasses
import importlib
import re
import sys
from types import SimpleNamespace

import pytest
from support import ROOT, output_of


@pytest.fixture
def benches(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benches")
    names = ["compare", "layouts", "parts", "picture", "publish", "results", "transcripts"]
    return SimpleNamespace(**{name: importlib.import_module(name) for name in names})


def stale_pages(benches, runs):
    publish, blocks = benches.publish, benches.publish.blocks(runs)
    texts = {page.name: page.read_text() for page in publish.PAGES}
    return [name for name, text in texts.items() if publish.filled(text, blocks) != text]


def test_the_docs_are_drawn_from_the_results(benches):
    runs = benches.results.load()
    assert stale_pages(benches, runs) == [], "run make docs"
    assert benches.picture.description(runs["timeline"]) in benches.picture.FILE.read_text()


def test_another_figure_makes_each_page_that_shows_it_stale(benches):
    runs = benches.results.load()
    (title, *figures), *others = runs["sending"].rows
    changed = dataclasses.replace(runs["sending"], rows=[[title, *figures[::-1]], *others])
    assert stale_pages(benches, runs | {"sending": changed}) == ["README.md", "benchmarks.md"]


def test_every_part_has_a_result_from_a_commit_and_is_shown_once(benches):
    runs, publish = benches.results.load(), benches.publish
    assert runs.keys() == benches.parts.PARTS.keys()
    assert [name for name, run in runs.items() if not re.fullmatch("[0-9a-f]+", run.commit)] == []
    tabled = [part for layout in benches.layouts.LAYOUTS.values() for part in layout.parts.split()]
    assert sorted([*tabled, *benches.transcripts.TRANSCRIPTS, "timeline"]) == sorted(runs)
    shown = [it[2] for page in publish.PAGES for it in publish.BLOCK.finditer(page.read_text())]
    assert sorted(shown) == sorted(publish.blocks(runs))


def test_the_guides_show_the_commands_that_are_run(benches):
    runs = benches.results.load()
    for name, commands in benches.transcripts.TRANSCRIPTS.items():
        assert [line for line, _ in runs[name].rows] == [command.line for command in commands]


def test_the_output_that_needs_no_gpu_is_still_what_its_command_prints(benches):
    (command,) = benches.transcripts.TRANSCRIPTS["would-it-fit"]
    ((_, shown),) = benches.results.load()["would-it-fit"].rows
    assert benches.transcripts.output_of(command) == shown
    assert "fits in 12.00 GiB" in shown


def test_no_table_of_figures_and_no_output_is_written_by_hand(benches):
    for page in benches.publish.PAGES:
        prose = benches.publish.BLOCK.sub("", page.read_text())
        assert re.findall(r"--:\||```console", prose) == [], page
    prose = benches.publish.BLOCK.sub("", (ROOT / "docs/benchmarks.md").read_text())
    assert not re.search(r"^\|", prose, re.M)


def test_with_no_gpu_the_comparison_is_a_replay_that_says_so(benches):
    printed = output_of(sys.executable, ROOT / "benches/compare.py", PINHOLD_BACKEND="cpu")
    peaks = dict(re.findall(r"^(\S.*?) +[▁-█]+ +([\d.]+) GiB$", printed, re.M))
    assert printed.startswith("SIMULATED")
    assert list(peaks) == ["live tensors", "torch, as recorded", "pinhold, simulated"]
    live, torchs, ours = map(float, peaks.values())
    assert live <= ours < 1.02 * live < torchs


def test_a_chart_has_one_scale_and_hides_no_peak(benches):
    curves = {"short": [0, 2**30], "long": [0] * 4801 + [7 * 2**30] + [0] * 4798}
    _, short, long = benches.compare.chart(curves).splitlines()
    assert short.split() == ["short", "▁" * 24 + "▂" * 24, "1.00", "GiB"]
    assert long.split() == ["long", "▁" * 24 + "█" + "▁" * 23, "7.00", "GiB"]
