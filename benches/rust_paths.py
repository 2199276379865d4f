"""The nanoseconds that `cargo bench` gives, as a table. It needs no GPU."""

import re
import subprocess
from collections import defaultdict

from results import ROOT
from tables import print_table

ROWS = {
    "hit": "Host: allocate and free 4 KiB, from the cache",
    "miss": "Host: allocate and free 256 KiB",
    "record_and_reclaim": "Host: record and reclaim 4 KiB",
    "cross_thread_free": "Host: allocate on one thread, free on another",
    "lookup_among_1000": "Host: interior lookup, among 1,000 of the blocks",
    "lookup_among_all": "Host: interior lookup, among all of them",
    "device_hit": "Device: allocate and free the same size",
    "device_split_and_merge": "Device: allocate and free a new size",
    "device_record_and_reclaim": "Device: record and reclaim",
    "cached_rendezvous_among_1000": "Symmetric: a cached rendezvous",
    "mutex_round_trip": "For scale: lock and unlock a free mutex",
}
LIVE_BLOCKS = (1_000, 30_000, 1_000_000)


def main() -> None:
    command = ["cargo", "bench", "--locked", "--bench=hot_paths", "--", "--output-format=bencher"]
    printed = subprocess.check_output(command, text=True, cwd=ROOT)
    times: dict[str, dict[int, int]] = defaultdict(dict)
    for name, count, time in re.findall(
        r"test (\w+)/(\d+) \.\.\. .*?bench: +([\d,]+)", printed, re.S
    ):
        times[name][max(int(count), LIVE_BLOCKS[0])] = int(time.replace(",", ""))
    print_table(
        ["Nanoseconds, by live blocks", *(f"{count:,}" for count in LIVE_BLOCKS)],
        ([label, *(times[name].get(n, "") for n in LIVE_BLOCKS)] for name, label in ROWS.items()),
    )


if __name__ == "__main__":
    main()
