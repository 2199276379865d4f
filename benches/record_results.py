"""Measures some parts of the benchmarks, each in a few minutes, and keeps them in results.jsonl.

publish.py then draws the docs' tables and picture from that file.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import results
from parts import PARTS, Machine
from tables import AS_JSON


def hardware(machine: Machine) -> str:
    if machine == "stand-in":
        return "simulated"
    cores = f"{os.cpu_count()} cores"
    if machine == "processor":
        (name, *_) = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        return f"{name}, {cores}"
    query = ["nvidia-smi", "--id=0", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    name, driver = subprocess.check_output(query, text=True).strip().split(", ")
    return f"{name}, driver {driver}, {cores}"


def record(name: str) -> None:
    part = PARTS[name]
    torch = "" if part.machine == "processor" else version("torch")
    origin = results.commit(), hardware(part.machine), torch
    script, *arguments = part.command.split()
    command = [sys.executable, f"benches/{script}", *arguments]
    environment = os.environ | {AS_JSON: "1"}
    if part.machine == "stand-in":
        command = [sys.executable, "tests/standin", *command]
        # Newer expandable segments would ask NVML how to export pages, and the stand-in has none.
        environment |= {"STANDIN_GIB": "200", "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0"}
    printed = subprocess.check_output(command, cwd=results.ROOT, env=environment, text=True)
    table = json.loads(printed.splitlines()[-1])
    results.save(results.Run(name, *origin, **table))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, help="default: all that need a GPU")
    names = parser.parse_args().only or [name for name in PARTS if PARTS[name].machine == "GPU"]
    status = 0
    for name in names:
        start = time.monotonic()
        try:
            record(name)
            print(f"{name}: recorded in {time.monotonic() - start:.0f} s", flush=True)
        except subprocess.CalledProcessError as error:
            print(f"{name}: FAILED, and its last result stays. {error}", flush=True)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
