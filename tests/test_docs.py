"""The examples and links in the docs."""

import os
import re
import sys

import pinhold.torch
import pytest
from ranks import gloo, nccl, on_ranks, values
from support import ROOT, output_of

PAGES = {path.stem: path for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]}
TORCH = "import pinhold.torch, torch; pinhold.torch.install(); out = torch.zeros(1024).cuda()"
CUPY = (
    "import cupy, pinhold; host, out = pinhold.host(), cupy.ones(9); "
    "stream = cupy.cuda.Stream(non_blocking=True)"
)
ONE_RANK = (
    "import os; os.environ.update(RANK='0', WORLD_SIZE='1', MASTER_ADDR='127.0.0.1', "
    "MASTER_PORT='0', NCCL_SOCKET_IFNAME='lo')"
)

# What is true after each example, and what it takes for granted.
ANYWHERE = {
    ("README", 0): ("pinhold.torch.status().installed", ""),
    ("estimate", 0): ("estimate.peak_node == 'relu'", ""),
    ("host", 0): ("host.stats().requested_bytes == batch.nbytes", ""),
    ("host", 1): ("pinhold.host().stats().requested_bytes == batch.nbytes", ""),
    ("host", 2): ("host.stats().held_bytes == 0", ""),
    ("pools", 0): ("host.stats().requested_bytes == batch.nbytes", ""),
    ("pools", 1): ("pool['bytes_by_hold']['idle'] > 0", "import pinhold; pinhold.host().empty(1)"),
    ("snapshots", 0): ("b'<module>' in open('snapshot.pickle', 'rb').read()", ""),
    ("torch", 0): ("pinhold.host().limit == 2**34", ""),
}
ON_A_GPU = {
    ("device", 0): ("torch.cuda.get_allocator_backend() == 'pinhold'", "import torch"),
    ("graphs", 0): ("out.sum().item() == 1024", TORCH),
    ("graphs", 1): ("pinhold.snapshot()[0]['blocks'][0]['holds'] == ['owner', 'graph']", CUPY),
    ("mem-pools", 0): ("any(p.stats.reserved_bytes >= cache.nbytes for p in pinhold.pools())", ""),
    ("mem-pools", 1): ("not bucket.any().item()", ONE_RANK),
    ("mem-pools", 2): ("torch.ones(9).cuda().sum().item() == 9 and bool(pinhold.pools())", ""),
    ("sharing", 0): ("weight.cpu().equal(model.weight)", ""),
    ("sharing", 1): ("Path('weight.bin').read_bytes() == weight.cpu().numpy().tobytes()", ""),
}
ON_RANKS = [("symmetric", 0), ("dispatch", 0), ("symmetric", 1), ("collectives", 0)]


def examples(page):
    return re.findall(r"```python\n(.*?)```", PAGES[page].read_text(), re.S)


def run_example(page, number):
    names = {}
    exec(examples(page)[number], names)
    return names


def test_every_example_has_a_test():
    found = {(page, number) for page in PAGES for number in range(len(examples(page)))}
    assert found == {*ANYWHERE, *ON_A_GPU, *ON_RANKS}


@pytest.mark.parametrize(
    ("page", "number"),
    [*ANYWHERE, *(pytest.param(*key, marks=pytest.mark.kernels) for key in ON_A_GPU)],
)
def test_an_example_runs_as_a_program(page, number, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check, prelude = (ANYWHERE | ON_A_GPU)[page, number]
    code = f"{prelude}\n{examples(page)[number]}assert {check}; print('checked')"
    assert "checked" in output_of(sys.executable, "-c", code)


@pytest.mark.kernels
@on_ranks(3)
def test_the_examples_give_the_right_results(rank, size, folder):
    gloo(rank, size, folder)
    assert values(run_example(*ON_RANKS[0])["total"]) == {0 + 1 + 2}
    assert values(run_example(*ON_RANKS[1])["x"].grad) == {2}


@pytest.mark.kernels
@on_ranks(2)
def test_the_example_of_torchs_backend_gives_the_right_result(rank, size, folder):
    gloo(rank, size, folder)
    assert values(run_example(*ON_RANKS[2])["tensor"]) == {2}


@pytest.mark.kernels
@on_ranks(2)
def test_the_example_of_a_hold_gives_the_right_result(rank, size, folder):
    pinhold.torch.install(device=True)
    nccl(rank, size, folder / "nccl")
    assert values(run_example(*ON_RANKS[3])["whole"]) == {1}


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", sorted(PAGES))
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert os.path.exists(target), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
