"""Replays traces on each device allocator: on a GPU, or with none on the tests' stand-in."""

import argparse
from collections.abc import Callable
from pathlib import Path

import traces
from device_peers import PEERS, Peer, started
from tables import print_table


def rows_of(
    peers: list[Peer], path: Path, scale: float, cap: float | None, in_mem_pool: bool
) -> list[list[float | str]]:
    def replay(limit: int | None) -> list[dict[str, float] | None]:
        return [peer.ask("trace", str(path), scale, limit, in_mem_pool) for peer in peers]

    figures = replay(None)
    live = min(each["live"] for each in figures if each)
    if cap:
        figures = replay(int(cap * live))
    name = path.stem if scale == 1 else f"{path.stem} times {scale}"
    measures: list[tuple[str, str, Callable[[float], float]]] = [
        (f"{name}: live peak over peak reserved (%)", "reserved", lambda bytes: 100 * live / bytes),
        (f"{name}: driver calls, simulated (ms)", "simulated", lambda seconds: 1e3 * seconds),
        (f"{name}: 99th percentile of an allocation (µs)", "percentile", float),
    ]
    return [
        [title, *(form(each[key]) if each else "fails" for each in figures)]
        for title, key, form in measures
        if key == "reserved" or any(each and each.get(key) for each in figures)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="traces, or snapshots of torch's")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--scales", nargs="+", type=float, default=[1], help="of every size")
    parser.add_argument("--cap", type=float, help="on memory, as a multiple of the live peak")
    parser.add_argument("--mem-pool", action="store_true", help="allocate in a torch.cuda.MemPool")
    parser.add_argument("--seed", default="*", help="of the traces that are taken with no file")
    options = parser.parse_args()

    files = options.files or sorted(traces.FOLDER.glob(f"*-{options.seed}.xz"))
    with started(options.peers, preload=False) as peers:
        cases = [(path, scale) for path in files for scale in options.scales]
        rows = [
            row for case in cases for row in rows_of(peers, *case, options.cap, options.mem_pool)
        ]
    print_table(["Measure", *options.peers], rows)


if __name__ == "__main__":
    main()
