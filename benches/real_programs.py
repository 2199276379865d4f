"""The example programs on stock torch and under `pinhold run`. Needs a GPU and 40 GiB."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from measures import MIB, medians
from tables import print_table

EXAMPLES = Path(__file__).parent.parent / "examples"
PROGRAMS = ("offload_layers", "offload_activations", "decode_graph")
PINHOLD = [sys.executable, "-m", "pinhold", "run", "--backend", "cuda"]
PEERS = {"stock": [sys.executable], "pinhold": PINHOLD, "with --device": [*PINHOLD, "--device"]}
ROWS = {
    "peak_pinned_bytes": ("peak pinned (MiB)", 1 / MIB),
    "start_s": ("set-up and first step (s)", 1),
    "step_ms": ("median step (ms)", 1),
    "total_s": ("set-up and all steps (s)", 1),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PROGRAMS, default=PROGRAMS)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    rows: list[list[float | str]] = []
    for program in options.only:
        runs: dict[str, list[Any]] = {peer: [] for peer in PEERS}
        for peer in [*PEERS] * options.rounds:
            output = subprocess.check_output([*PEERS[peer], str(EXAMPLES / f"{program}.py")])
            runs[peer].append(json.loads(output))
        if len({json.dumps(run.pop("results")) for each in runs.values() for run in each}) > 1:
            raise SystemExit(f"the allocators' results differ in {program}")
        for key, (label, scale) in ROWS.items():
            figures = [medians(runs[peer])[key] * scale for peer in PEERS]
            rows.append([f"`{program}`: {label}", *figures])
    print_table(["Measure", *PEERS], rows)


if __name__ == "__main__":
    main()
