"""Memory after each step of GPT-2 on ragged batches, for the README's picture."""

from device_peers import started
from tables import print_table

PEERS = ["native", "expandable", "pinhold"]

if __name__ == "__main__":
    with started(PEERS, preload=True) as peers:
        runs = [peer.ask("timeline", "ragged", 2) for peer in peers]
    print_table(
        ["Step", "live", *PEERS],
        (
            [number, min(it["live"] for it in steps), *(it["reserved"] for it in steps)]
            for number, steps in enumerate(zip(*runs, strict=True), start=1)
        ),
    )
