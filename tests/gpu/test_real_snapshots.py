"""Snapshots that torch and pinhold really write, against torch's own counters."""

import json
import sys

import pytest
from support import PINHOLD, output_of

PROGRAM = """
import json, sys, pinhold, pinhold.torch, torch

path, entries = sys.argv[1], int(sys.argv[2])
is_ours = pinhold.torch.status().device
model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(4))).cuda()
side, graph, x = torch.cuda.Stream(), torch.cuda.CUDAGraph(), torch.ones(512, 2048, device="cuda")
if is_ours:
    pinhold.record_history(entries)
else:
    torch.cuda.memory._record_memory_history(max_entries=entries, stacks="python")
with torch.cuda.stream(side):
    model(x)
with torch.no_grad(), torch.cuda.graph(graph, stream=side):
    y = model(x)
for rows in [1000, 3000] * 20 + [9000]:
    batch = torch.ones(rows, 2048, device="cuda")
    batch.record_stream(side)
    model(batch).sum().backward()
pinhold.dump_snapshot(path) if is_ours else torch.cuda.memory._dump_snapshot(path)
stats = torch.cuda.memory_stats()
print(json.dumps([stats[f"{name}_bytes.all.peak"] for name in ("active", "requested", "reserved")]))
"""


@pytest.mark.parametrize(
    ("launcher", "settings", "entries"),
    [
        ((), "", 10**6),
        ((), "expandable_segments:True", 300),
        ((*PINHOLD, "run", "--device", "--"), "", 10**6),
    ],
)
def test_a_replay_finds_the_peaks_that_were_counted(launcher, settings, entries, tmp_path):
    command = (*launcher, sys.executable, "-c", PROGRAM, tmp_path / "file", entries)
    active, requested, reserved = json.loads(output_of(*command, PYTORCH_ALLOC_CONF=settings))
    found = json.loads(output_of(*PINHOLD, "replay", tmp_path / "file", "--json", "--device", 0))
    print(found)
    assert requested <= found["peak_live_bytes"] <= active
    assert found["recorded_reserved_bytes"] == reserved
    assert found["peak_live_bytes"] <= found["peak_reserved_bytes"] <= 1.05 * reserved
