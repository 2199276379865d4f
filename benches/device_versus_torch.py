"""pinhold beside torch's three device allocators, each alone on the card. Needs 75 GiB."""

import argparse

from device_peers import PEERS, Peer, started
from device_workloads import WORKLOADS
from tables import Figures, print_table

CAP = 1.04
# The others cannot come near the cap.
CAPPED_PEERS = ("expandable", "pinhold")
HOT_ROWS = {
    "small": "Allocate and free 4 KiB (ns)",
    "large": "Allocate and free 4 MiB (ns)",
    "mixed": "The same for mixed sizes, 100 alive (ns)",
}
HISTORIES = {
    "no stacks": {"context": None},
    "Python stacks": {"stacks": "python"},
    "Python and C++ stacks": {"stacks": "all"},
}


def run_workload(
    peers: list[Peer], figures: Figures, name: str, seed: int, is_capped: bool
) -> None:
    workload = WORKLOADS[name]
    runs = {peer: peer.ask("workload", name, seed, None) for peer in peers}
    # The stats of cudaMallocAsync leave out the memory of graphs.
    counted = [peer for peer in peers if workload.is_eager or peer.name != "cudaMallocAsync"]
    # torch's native allocator counts a block's unsplit remainder as allocated.
    live = min(runs[peer]["live"] for peer in counted)
    for peer in counted:
        share = 100 * live / runs[peer]["reserved"]
        figures.note(peer.name, f"{name}: live peak over peak reserved (%)", share)
    for peer, run in runs.items():
        figures.note(peer.name, f"{name}: time (ms)", 1e3 * run["seconds"])
    results = [run["results"] for run in runs.values()]
    for peer in peers if is_capped and workload.is_eager else []:
        if peer.name in CAPPED_PEERS:
            run = peer.ask("workload", name, seed, int(CAP * live))
            figures.note(
                peer.name, f"{name}: time under the cap (ms)", run and 1e3 * run["seconds"]
            )
            results += [run["results"]] if run else []
    if workload.is_exact and any(other != results[0] for other in results):
        raise SystemExit(f"the allocators' results differ on {name}: {results}")


def run_once(peers: list[Peer], figures: Figures, name: str, options: argparse.Namespace) -> None:
    if name in WORKLOADS:
        run_workload(peers, figures, name, options.seed, not options.uncapped)
    for peer in peers if name == "hot_paths" else []:
        for key, value in peer.ask("hot_paths").items():
            figures.note(peer.name, HOT_ROWS[key], value)
    # cudaMallocAsync has no history.
    for peer in [it for it in peers if name == "history" and it.name != "cudaMallocAsync"]:
        for kind, settings in HISTORIES.items():
            times = peer.ask("history", settings)
            figures.note(peer.name, f"Allocate and free, with {kind} (ns)", times["pair"])
            figures.note(peer.name, f"A snapshot, with {kind} (ms)", 1e3 * times["snapshot"])
    for peer in peers if name == "regrow" else []:
        figures.note(peer.name, "Taking 75% of the card after 60% (ms)", 1e3 * peer.ask("regrow"))


def main() -> None:
    names = [*WORKLOADS, "hot_paths", "history", "regrow"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--uncapped", action="store_true", help="leave out the runs under a cap")
    parser.add_argument("--seed", type=int, default=2, help="the policy was tuned on 0 and 1")
    options = parser.parse_args()

    figures = Figures()
    with started(options.peers, preload=not WORKLOADS.keys().isdisjoint(options.only)) as peers:
        try:
            for name in options.only:
                for run in range(options.runs):
                    # In both orders, so that drift in the machine's speed falls on all.
                    run_once(peers[:: (-1) ** run], figures, name, options)
        finally:
            print_table(["Measure", *options.peers], figures.rows(options.peers))


if __name__ == "__main__":
    main()
