"""Short runs of `fuzzer/`."""

import sys

import pytest
from support import ROOT, run

TIGHT = "--threads 1 --most-mib 24 --live-mib 40"


def fuzz(words):
    done = run(sys.executable, ROOT / "tests/gpu/fuzzer", "--seconds", 10, *words.split())
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize(
    "words",
    [
        f"stock --seed 1 {TIGHT}",
        "stock --seed 2 --reader green --debug-graphs",
        f"device --seed 11 {TIGHT} --skip exhaust,pool_new",
        f"device --seed 3 {TIGHT} --reader external",
        "device --seed 2 --reader green --debug-graphs",
        "device --seed 4 --threads 4 --bold",
        f"stock --seed 6 {TIGHT} --partners",
        "device --seed 7 --threads 2 --partners",
        "device --seed 8 --sleep --partners --threads 2",
        "device --seed 12 --spill 1GiB --device-mib 700",
        "device --seed 13 --spill 1GiB --device-mib 500 --sleep --partners --threads 2",
        "host --seed 9 --sleep --threads 2",
        "host --seed 5 --reader green --debug-graphs",
    ],
)
def test_a_program_that_is_correct_on_stock_torch_reads_the_right_bytes(words):
    status, said = fuzz(words)
    assert (status, said.startswith("ok ")) == (0, True), said


@pytest.mark.parametrize("allocator", ["stock", "device"])
def test_a_program_that_records_no_stream_does_not(allocator):
    # On a busy GPU, few reads are late enough.
    status, said = fuzz(f"{allocator} --seed 1 {TIGHT} --sabotage --seconds 40")
    assert (status, "wrong device data" in said) == (1, True), said
