"""Traces: a program's requests to the device allocator, as lines of text in an xz file.

| Line | Means |
|---|---|
| `allocate SIZE STREAM` | Streams are numbered from 0, as they appear. |
| `free AGE` | The block from that many allocations ago can be reused. The newest is 1. |
| `step` | The program has waited for the GPU, at the end of a step. |
| `empty_cache` | |
| `begin_capture`, `end_capture` | The requests between them go to the one graph pool. |
"""

import lzma
import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).with_name("traces")
Entry = dict[str, Any]


class Writer:
    """Turns the entries of torch's history into lines."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._count = 0
        self._numbers: dict[int, int] = {}
        self._streams: dict[int, int] = {}

    def add_history(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if entry["action"] == "alloc":
                stream = self._streams.setdefault(entry["stream"], len(self._streams))
                self.lines.append(f"allocate {entry['size']} {stream}")
                self._numbers[entry["addr"]] = self._count
                self._count += 1
            elif entry["action"] == "free_completed":
                self.lines.append(f"free {self._count - self._numbers.pop(entry['addr'])}")


def save(lines: list[str], path: Path) -> None:
    path.write_bytes(lzma.compress("\n".join(lines).encode(), preset=9 | lzma.PRESET_EXTREME))


def load(path: Path) -> list[str]:
    """Reads a trace, or the first device of a trusted snapshot of torch's."""
    if path.suffix == ".xz":
        return lzma.decompress(path.read_bytes()).decode().splitlines()
    snapshot, writer = pickle.loads(path.read_bytes()), Writer()
    history = snapshot["device_traces"][0]
    writer.add_history([*_older_blocks(history, snapshot["segments"]), *history])
    return writer.lines


def _older_blocks(history: list[Entry], segments: list[Entry]) -> list[Entry]:
    """Allocations for the blocks that were alive before the history began."""
    firsts = {e["addr"]: e for e in reversed(history) if e["action"] in ("alloc", "free_completed")}
    older = {address: entry for address, entry in firsts.items() if entry["action"] != "alloc"}
    for segment in segments:
        for block in segment["blocks"]:
            if block["state"] != "inactive" and block["address"] not in firsts:
                older[block["address"]] = {
                    "size": block["requested_size"],
                    "stream": segment["stream"],
                }
    return [older[address] | {"action": "alloc", "addr": address} for address in sorted(older)]
