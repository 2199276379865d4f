"""Runs the commands that the README and the guides show, and gives each with its output."""

import argparse
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from results import ROOT
from tables import print_table


class Command(NamedTuple):
    line: str
    # What precedes the last line that starts so is left out, such as a traceback.
    shown_from: str = ""
    fails: bool = False
    # The shell lines around it, where it needs a program that is running.
    context: str = "{}"


OUT_OF_MEMORY = "torch.OutOfMemoryError"
EXPANDABLE = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
TUNED = "PYTORCH_ALLOC_CONF=pinned_use_cuda_host_register:True,pinned_num_register_threads:8"
DURING_A_JOB = """pinhold run --device ragged.py --steps 100000 &
trap "kill $!" EXIT
timeout 60 sh -c 'until pinhold top --once | grep -q GiB; do sleep 1; done'
sleep 3
{}"""
TRANSCRIPTS = {
    "make-run": [Command("make run", context="python ../benches/compare.py")],
    "fragmented": [
        Command("python ragged.py --gib 12", OUT_OF_MEMORY, fails=True),
        Command("pinhold run --device ragged.py --gib 12"),
        Command(f"{EXPANDABLE} python ragged.py --gib 12"),
    ],
    "would-it-fit": [Command("pinhold replay ragged.pickle.gz --capacity 12GiB")],
    "long-batch": [
        Command("pinhold run --device ragged.py --gib 10", OUT_OF_MEMORY, fails=True),
        Command("pinhold run --device --spill 4GiB ragged.py --gib 10"),
    ],
    "pin-weights": [
        Command("python pin_weights.py"),
        Command(f"{TUNED} python pin_weights.py"),
        Command("pinhold run pin_weights.py"),
    ],
    "turns": [Command("pinhold run --device update_weights.py", "turn 2")],
    "leak": [
        Command("PINHOLD_HISTORY=1 pinhold run --device leak.py", "pinhold: GPU 0", fails=True)
    ],
    "top": [Command("pinhold top --once", context=DURING_A_JOB)],
    "launchers": [
        Command("pinhold run --device --report -- torchrun --standalone ragged.py"),
        Command("pinhold run --device -- accelerate launch ragged.py", "24 steps"),
    ],
    "doctor": [Command("pinhold doctor")],
}


def write_commands(folder: Path) -> None:
    """Those that the docs name, for this interpreter. The GPU bundle installs none."""
    modules = {
        "python": "",
        "pinhold": "-m pinhold",
        "torchrun": "-m torch.distributed.run",
        "accelerate": "-m accelerate.commands.accelerate_cli",
    }
    for name, words in modules.items():
        (folder / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {words} "$@"\n')
        (folder / name).chmod(0o755)


def output_of(command: Command) -> str:
    with tempfile.TemporaryDirectory() as folder:
        write_commands(Path(folder))
        done = subprocess.run(
            ["bash", "-ec", command.context.format(command.line)],
            cwd=ROOT / "examples",
            env=os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=200,
        )
    starts = [it.start() for it in re.finditer(f"^{command.shown_from}", done.stdout, re.M)]
    if bool(done.returncode) != command.fails or not starts:
        raise SystemExit(f"{command.line} ended with {done.returncode}:\n{done.stdout}")
    start = starts[-1] if command.shown_from else 0
    text = "...\n" * bool(start) + done.stdout[start:].rstrip()
    # Where the files lie differs from one machine to the next.
    return re.sub(r"(?<![\w.:/])/(?:[\w.+-]+/)+", ".../", text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=TRANSCRIPTS)
    commands = TRANSCRIPTS[parser.parse_args().name]
    print_table(["Command", "Output"], ([it.line, output_of(it)] for it in commands))


if __name__ == "__main__":
    main()
