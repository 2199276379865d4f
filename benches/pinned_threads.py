"""Pinned blocks on several threads, beside torch and its tuned setting. Needs a GPU."""

import argparse
import json
from pathlib import Path

import torch
from measures import MIB, ON_A_STREAM_EACH, ON_ONE_STREAM, UNRECORDED, Figures, hot_loop
from tables import print_table
from versus_torch import run

PEERS = ["stock", "tuned", "pinhold"]
SIZES = {"4 KiB": 4096, "4 MiB": 4 * MIB}
# The recording, whether a second thread records and frees, and the number of sizes.
WAYS = {
    "not recorded": (UNRECORDED, False, 1),
    "one stream": (ON_ONE_STREAM, False, 1),
    "a stream each": (ON_A_STREAM_EACH, False, 1),
    "a stream each, 8 sizes": (ON_A_STREAM_EACH, False, 8),
    "in pairs": (ON_ONE_STREAM, True, 1),
    "in pairs, 8 sizes": (ON_ONE_STREAM, True, 8),
}
THREADS = (1, 2, 8, 16)
# Of all threads together. A block that is not recorded is too quick to time with so few.
ROUNDS, UNRECORDED_ROUNDS = 24_000, 96_000


def times(size: int, recording: int, in_pairs: bool, sizes: int) -> Figures:
    """By the number of threads."""
    rounds = UNRECORDED_ROUNDS if recording == UNRECORDED else ROUNDS
    return {
        str(threads): hot_loop(size, threads, rounds // threads, recording, in_pairs, sizes)
        for threads in THREADS
        if threads > 1 or not in_pairs
    }


def measure() -> dict[str, Figures]:
    torch.zeros(1, device="cuda")
    return {
        f"{name}, {way}": times(size, *how)
        for name, size in SIZES.items()
        for way, how in WAYS.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    if parser.parse_args().inside:
        print(json.dumps(measure()))
        return
    runs = [run(peer, Path(__file__), "--inside") for peer in PEERS]
    rows = (
        [title, threads, *(each[title][threads] for each in runs)]
        for title, figures in runs[0].items()
        for threads in figures
    )
    print_table(["Allocate and free (ns)", "Threads", *PEERS], rows)


if __name__ == "__main__":
    main()
