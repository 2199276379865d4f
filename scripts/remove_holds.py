"""Takes each hold out of a copy of the source in turn, and fails unless a Rust test objects."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent


class Removal(NamedTuple):
    tests: str
    file: str
    old: str
    new: str


DEVICE = "core/src/device/ledger/mod.rs"
SYMM = "symm/src/block_table/table.rs"
SYMM_ENTRY = "symm/src/block_table/entry.rs"
HELD = "self.graph_holds | self.stream_holds | self.collective_holds"
REMOVALS = {
    "host, stream": Removal(
        "drivers", "core/src/host/ledger/blocks.rs", "self.stream_holds > 0", "false"
    ),
    "host, stream, in a cache": Removal(
        "drivers", "core/src/host/batch.rs", "mark.is_reached(driver)", "true"
    ),
    "host, graph": Removal(
        "drivers", "core/src/host/ledger/graphs.rs", "self.graphs.add(graph, id)", "false"
    ),
    "any memory, collective": Removal(
        "drivers",
        "core/src/holds/collective.rs",
        "Ok(self.held.len() > before)",
        "let found = self.held.len() > before; self.end(None).map(|()| found)",
    ),
    "host, peer": Removal("allocator", "core/src/host/loans.rs", "l.try_end(id)", "true"),
    "host, owner, in a cache": Removal(
        "drivers", "core/src/host/cache.rs", "block.tag.set(State::Unused);", ""
    ),
    "device, stream": Removal("drivers", DEVICE, " || !block.streams.is_empty()", ""),
    "device, graph": Removal("drivers", DEVICE, HELD, "self.stream_holds | self.collective_holds"),
    "device, graph, on its pool": Removal(
        "drivers",
        "core/src/device/ledger/holds.rs",
        "self.graphs.add(graph, Held::Pool(pool))",
        "false",
    ),
    "device, collective": Removal("drivers", DEVICE, HELD, "self.graph_holds | self.stream_holds"),
    "device, fence": Removal(
        "drivers", "core/src/holds/fences.rs", "fence.0 < self.passed", "true"
    ),
    "device, fence between lanes": Removal(
        "device",
        "core/src/device/ledger/reuse.rs",
        "to == from.key",
        "to.stream == from.key.stream",
    ),
    "device, fence on the client's streams": Removal(
        "device",
        "core/src/device/ledger/fencing.rs",
        "streams.extend(list.streams);",
        "streams.extend(list.streams.into_iter().take(0));",
    ),
    "device, fence with external streams": Removal(
        "device", "core/src/holds/fences.rs", " && !self.has_external_streams", ""
    ),
    "device, a short request's turn": Removal(
        "device", "core/src/device/shortage.rs", "ledger.is_short = true;", ""
    ),
    "any memory, stream of a green context": Removal(
        "allocator", "core/src/driver/host.rs", ".chain(current)", ""
    ),
    "device, registration": Removal(
        "device", "core/src/device/ledger/shares.rs", "self.registrations == 0 && ", ""
    ),
    "symmetric, stream": Removal("teams", SYMM, "if ids.is_empty()\n", "if true\n"),
    "symmetric, graph": Removal("teams", SYMM_ENTRY, "self.graphs + ", ""),
    "symmetric, collective": Removal("teams", SYMM_ENTRY, " + self.collectives", ""),
    "symmetric, peer": Removal("teams", SYMM, "peer.holds(*lease)", "false"),
}


def first_failure(copy: Path, tests: str) -> str | None:
    """Where a test first panics. The books are wrong by then, so the run may end in an abort."""
    command = ["cargo", "test", "--locked", "--package", "pinhold-suite", "--test", tests]
    command += ["--", "--nocapture"]
    variables = os.environ | {"CARGO_TARGET_DIR": str(ROOT / "target" / "removals")}
    done = subprocess.run(
        command, cwd=copy, env=variables, capture_output=True, text=True, check=False, timeout=900
    )
    if "\nrunning " not in done.stdout:
        raise SystemExit(done.stderr)
    places = re.findall(r"panicked at (rust/suite/\S+):", done.stderr)
    return places[0] if done.returncode and places else None


def is_noticed(copy: Path, name: str, removal: Removal) -> bool:
    file = copy / "rust" / removal.file
    source = file.read_text()
    file.write_text(source.replace(removal.old, removal.new))
    failed = first_failure(copy, removal.tests)
    file.write_text(source)
    print(f"{name}: {failed or 'NOT NOTICED'}", flush=True)
    return bool(failed)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        for part in ("rust", "benches"):
            # With their old times, cargo would keep the last run's build.
            shutil.copytree(ROOT / part, copy / part, copy_function=shutil.copy)
        for part in ("Cargo.toml", "Cargo.lock"):
            shutil.copy(ROOT / part, copy)
        for tests in {removal.tests for removal in REMOVALS.values()}:
            if failed := first_failure(copy, tests):
                raise SystemExit(f"a test fails with every hold in place: {failed}")
        if missed := [name for name, each in REMOVALS.items() if not is_noticed(copy, name, each)]:
            raise SystemExit(f"no test notices the loss of: {missed}")


if __name__ == "__main__":
    main()
