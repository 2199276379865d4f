"""The examples in the docs."""

import os
import re
import sys

import pinhold.torch
import pytest
from ranks import gloo, nccl, on_ranks, values
from support import ROOT, output_of

KERNELS = pytest.mark.kernels


def example(page, number):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)[number]


def run_example(page, number):
    names = {}
    exec(example(page, number), names)
    return names


@pytest.mark.parametrize(
    ("page", "number", "check"),
    [
        ("host.md", 0, "host.stats().requested_bytes == batch.nbytes"),
        ("host.md", 1, "pinhold.host().stats().requested_bytes == batch.nbytes"),
        ("host.md", 2, "host.stats().held_bytes == 0"),
        pytest.param("sharing.md", 0, "weight.cpu().equal(model.weight)", marks=KERNELS),
        pytest.param(
            "sharing.md",
            1,
            "Path('weight.bin').read_bytes() == weight.cpu().numpy().tobytes()",
            marks=KERNELS,
        ),
    ],
)
def test_an_example_runs_as_a_program(page, number, check, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert output_of(sys.executable, "-c", f"{example(page, number)}print({check})").endswith(
        "True"
    )


@pytest.mark.kernels
@on_ranks(3)
def test_the_examples_give_the_right_results(rank, size, folder):
    gloo(rank, size, folder)
    assert values(run_example("symmetric.md", 0)["total"]) == {0 + 1 + 2}
    assert values(run_example("dispatch.md", 0)["x"].grad) == {2}


@pytest.mark.kernels
@on_ranks(2)
def test_the_example_of_torchs_backend_gives_the_right_result(rank, size, folder):
    gloo(rank, size, folder)
    assert values(run_example("symmetric.md", 1)["tensor"]) == {2}


@pytest.mark.kernels
@on_ranks(2)
def test_the_example_of_a_hold_gives_the_right_result(rank, size, folder):
    pinhold.torch.install(device=True)
    nccl(rank, size, folder / "nccl")
    assert values(run_example("collectives.md", 0)["whole"]) == {1}


@on_ranks(1)
def test_the_examples_that_need_no_gpu_run(folder):
    os.chdir(folder)
    assert run_example("estimate.md", 0)["estimate"].peak_node == "relu"
    run_example("snapshots.md", 0)
    assert b"<module>" in (folder / "snapshot.pickle").read_bytes()
