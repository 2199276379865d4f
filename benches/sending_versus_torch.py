"""Sending CUDA tensors to another process, beside torch's two ways. Needs 45 GiB."""

import argparse

from device_peers import started
from tables import Figures, print_table

NAMES = ["native", "expandable", "pinhold"]
USAGE = ["descriptors", "mappings", "resident MiB"]
TITLES = {
    "model": ["A model's 290 tensors, the first time (ms)", "The same again (ms)"],
    "buckets": [
        "A new bucket at each step (µs)",
        *(f"Growth of the sender's {kind}" for kind in [*USAGE, "reserved MiB"]),
        *(f"Growth of the receiver's {kind}" for kind in USAGE),
    ],
    "few_descriptors": ["40 GiB, with 1,024 descriptors allowed (ms)"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="of the model")
    parser.add_argument("--steps", type=int, default=10_000, help="each with a new bucket")
    options = parser.parse_args()

    figures = Figures()
    names = ["model"] * options.runs + ["buckets", "few_descriptors"]
    with started(NAMES, preload=False) as peers:
        for turn, name in enumerate(names):
            arguments = [options.steps] * (name == "buckets")
            for peer in peers[:: (-1) ** turn]:
                values = peer.ask("sending", name, *arguments)
                for title, value in zip(TITLES[name], values, strict=True):
                    figures.note(peer.name, title, value)
    print_table(["Measure", *NAMES], figures.rows(NAMES))


if __name__ == "__main__":
    main()
