"""torch's three device allocators and pinhold, each in a process that takes measures when asked."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

# The words after `python`, the allocator's configuration, and the name that torch then gives it.
PEERS = {
    "native": ([], "", "native"),
    "expandable": ([], "expandable_segments:True", "native"),
    "cudaMallocAsync": ([], "backend:cudaMallocAsync", "cudaMallocAsync"),
    "pinhold": (["-m", "pinhold", "run", "--device", "--backend", "cuda"], "", "pinhold"),
}
VARIABLES = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "OMP_NUM_THREADS": "1",
    # So that no import starts CUDA before a fork.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}


class Peer:
    def __init__(self, name: str, preload: bool) -> None:
        words, configuration, backend = PEERS[name]
        script = str(Path(__file__).with_name("device_measures.py"))
        self.name = name
        self.process = subprocess.Popen(
            [sys.executable, *words, script, *["--preload"] * preload],
            env=os.environ | VARIABLES | {"PYTORCH_CUDA_ALLOC_CONF": configuration},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        if self.ask("backend") != backend:
            raise SystemExit(f"the process for {name} has another allocator")

    def ask(self, *command: object) -> Any:
        """Runs a function of device_measures.py in a new process. None if it ran out of memory."""
        assert self.process.stdin
        assert self.process.stdout
        print(json.dumps(command), file=self.process.stdin, flush=True)
        if not (answer := self.process.stdout.readline()):
            raise SystemExit(f"the process for {self.name} has ended in {command[0]}")
        return json.loads(answer)


@contextmanager
def started(names: Iterable[str], preload: bool) -> Iterator[list[Peer]]:
    """With `preload`, the libraries of the workloads are imported once and for all."""
    with ThreadPoolExecutor() as starters:
        peers = list(starters.map(lambda name: Peer(name, preload), names))
    try:
        yield peers
    finally:
        for peer in peers:
            peer.process.communicate()
