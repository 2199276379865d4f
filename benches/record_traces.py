"""Records a workload's requests to torch's allocator, as a trace that replays with no GPU."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import traces
from device_workloads import WORKLOADS


class Recorder:
    """Reads torch's history at each call that the history does not show."""

    def __init__(self) -> None:
        self.writer = traces.Writer()
        self._restart()

    def mark(self, line: str) -> None:
        self.writer.add_history(torch.cuda.memory._snapshot()["device_traces"][0])
        self.writer.lines.append(line)
        self._restart()

    def marking(self, owner: object, name: str, line: str) -> Any:
        original: Callable[..., object] = getattr(owner, name)

        def marked(*arguments: object, **options: object) -> object:
            self.mark(line)
            return original(*arguments, **options)

        return mock.patch.object(owner, name, marked)

    def _restart(self) -> None:
        torch.cuda.memory._record_memory_history(context=None, clear_history=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=traces.FOLDER)
    options = parser.parse_args()

    torch.cuda.init()  # type: ignore[no-untyped-call]
    recorder = Recorder()
    with (
        recorder.marking(torch.cuda, "empty_cache", "empty_cache"),
        recorder.marking(torch.cuda.CUDAGraph, "capture_begin", "begin_capture"),
        recorder.marking(torch.cuda.CUDAGraph, "capture_end", "end_capture"),
    ):
        for result in WORKLOADS[options.workload].start(options.seed):
            result.item()
            recorder.mark("step")
    traces.save(recorder.writer.lines, options.out / f"{options.workload}-{options.seed}.xz")


if __name__ == "__main__":
    main()
