"""Sending CUDA tensors to another process, beside torch's two ways. Needs 45 GiB."""

import argparse

from device_peers import started
from tables import Figures, print_table

NAMES = ["native", "expandable", "pinhold"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="of the model")
    parser.add_argument("--steps", type=int, default=10_000, help="each with a new bucket")
    options = parser.parse_args()

    figures = Figures()
    commands = [["model"]] * options.runs + [["buckets", options.steps], ["few_descriptors"]]
    with started(NAMES, preload=False) as peers:
        for turn, command in enumerate(commands):
            for peer in peers[:: (-1) ** turn]:
                for title, value in peer.ask("sending", *command).items():
                    figures.note(peer.name, title, value)
    print_table(["Measure", *NAMES], figures.rows(NAMES))


if __name__ == "__main__":
    main()
