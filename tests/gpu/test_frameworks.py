"""Whole programs give the same bits under `pinhold run --device` as on stock torch."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import PINHOLD, ROOT, output_of

TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("program", "launcher"), [("trainer", ""), ("fsdp2", TORCHRUN), ("compiled_generation", "")]
)
def test_an_unmodified_program_has_stock_torchs_results(program, launcher):
    def printed(*prefix):
        command = [sys.executable, *launcher.split(), ROOT / f"tests/gpu/programs/{program}.py"]
        output = output_of(*prefix, *command, timeout=280, HF_HUB_OFFLINE=1, OMP_NUM_THREADS=2)
        return json.loads(output.splitlines()[-1])

    with ThreadPoolExecutor() as both:
        stock, ours = both.submit(printed), both.submit(printed, *PINHOLD, "run", "--device", "--")
    assert stock.result()["allocator"] == "native"
    assert ours.result() == stock.result() | {"allocator": "pinhold"}
