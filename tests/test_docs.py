"""The examples on symmetric memory, collectives, the estimator and snapshots."""

import os
import re

import pinhold.torch
import pytest
from ranks import gloo, nccl, on_ranks, values
from support import ROOT


def run_example(page, number):
    names = {}
    exec(
        re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)[number], names
    )
    return names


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
