"""What a release offered and stored still works. These tests pass on that release too."""

import ctypes
import json
import sys
from pathlib import Path

import pinhold.torch
import pytest
from support import MIB, PINHOLD, isolated, output_of, run

HERE = Path(__file__).parent
RELEASES = ["63fae03"]
# Defaults that are written otherwise, and mean the same to a program of that release.
EQUAL_DEFAULTS = {
    # None reads PINHOLD_SYMMETRIC, which came later and is off unless set.
    "pinhold.torch.install": ("symmetric=None", "symmetric=False"),
}


def parameters(signature):
    """Those that can be given by position, and the rest."""
    words = [word for word in signature[1:-1].split(", ") if word]
    star = next((at for at, word in enumerate(words) if word.startswith("*")), len(words))
    return words[:star], set(words[star:]) - {"*"}


def still_serves(old, new):
    """Whether each use of the entry `old` means the same with `new`."""
    if new is None or not old.startswith("(") or not new.startswith("("):
        return old == new
    (old_ordered, old_rest), (new_ordered, new_rest) = parameters(old), parameters(new)
    added = set(new_ordered[len(old_ordered) :]) | new_rest
    return (
        new_ordered[: len(old_ordered)] == old_ordered
        and old_rest <= added
        and all("=" in word or word.startswith("*") for word in added - old_rest)
    )


def breaks(old, new):
    changed = {name for name in old if not still_serves(old[name], new.get(name))}
    required = {name for name in new.keys() - old.keys() if new[name].startswith("required")}
    return changed | {name for name in required if f"{name.rpartition(' ')[0]} -h" in old}


@pytest.mark.parametrize("release", RELEASES)
def test_names_signatures_and_options_are_kept(release):
    old = json.loads((HERE / f"{release}.json").read_text())
    new = json.loads(output_of(sys.executable, HERE / "surface.py"))
    for name, (today, released) in EQUAL_DEFAULTS.items():
        new[name] = new[name].replace(today, released)
    assert {name: (old.get(name), new.get(name)) for name in breaks(old, new)} == {}


@pytest.mark.parametrize(
    ("new", "is_break"),
    [
        ("(a, b=1, *, c=2)", False),
        ("(a, b=1, d=0, *, e=0, c=2, **more)", False),
        ("(a, b=1, c=2)", False),
        ("(renamed, b=1, *, c=2)", True),
        ("(a, d=0, b=1, *, c=2)", True),
        ("(a, *, b=1, c=2)", True),
        ("(a, b=5, *, c=2)", True),
        ("(a, b=1)", True),
        ("(a, b=1, *, c=2, d)", True),
        ("attribute", True),
        (None, True),
    ],
)
def test_a_signature_may_only_gain_defaults(new, is_break):
    assert bool(breaks({"f": "(a, b=1, *, c=2)"}, {"f": new} if new else {})) == is_break


def test_only_a_new_command_may_require_an_option():
    old = {"pinhold run -h": "flag"}
    new = old | dict.fromkeys(["pinhold run --out", "pinhold top --out"], "required value")
    assert breaks(old, new) == {"pinhold run --out"}


@pytest.mark.parametrize(
    ("variable", "use"),
    [
        ("PINHOLD_BACKEND", "pinhold.host()"),
        ("PINHOLD_CHECK", "pinhold.host()"),
        ("PINHOLD_DEVICE", "pinhold.torch.install()"),
        ("PINHOLD_HISTORY", "pinhold.torch.install()"),
        ("PINHOLD_HOST_LIMIT", "pinhold.host()"),
        ("PINHOLD_HOST_MAX_IDLE", "pinhold.host()"),
        ("PINHOLD_HOST_RESERVE", "pinhold.host()"),
        ("PINHOLD_HUGE_PAGES", "pinhold.host()"),
        ("PINHOLD_REPORT", "pinhold.torch.install()"),
        ("PINHOLD_TEAM_TIMEOUT", "pinhold.symm.init(rank=0, world_size=1, store=sys.argv[1])"),
    ],
)
def test_a_variable_is_still_read(variable, use, tmp_path):
    program = f"import sys, pinhold.symm, pinhold.torch; {use}"
    done = run(sys.executable, "-c", program, tmp_path, **{variable: "nonsense"})
    assert f"ValueError: {variable} is 'nonsense'" in done.stderr


@pytest.mark.parametrize("variable", ["PINHOLD_BRIDGE_DIR", "PINHOLD_CACHE_DIR", "PINHOLD_NODE"])
def test_a_variable_that_takes_any_text_keeps_its_name(variable):
    """The tests of the bridges' build and of `symm.init` show what these do."""
    package = Path(pinhold.__file__).parent
    files = [*package.glob("*.py"), Path(pinhold.torch.library_path())]
    assert any(variable.encode() in file.read_bytes() for file in files)


@isolated(PINHOLD_BACKEND="cpu")
def test_the_c_symbols_take_the_released_arguments():
    library = ctypes.CDLL(pinhold.torch.library_path())
    request = ctypes.c_ssize_t(MIB), ctypes.c_int(1), ctypes.c_void_p()
    library.pinhold_malloc.restype = ctypes.c_void_p

    address = library.pinhold_malloc(*request)
    assert [(pool.device, pool.stats.requested_bytes) for pool in pinhold.pools()] == [(1, MIB)]
    library.pinhold_free(ctypes.c_void_p(address), *request)
    assert [(pool.device, pool.stats.requested_bytes) for pool in pinhold.pools()] == [(1, 0)]


@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_snapshot_replays_to_the_same_live_peak(release):
    report = json.loads(output_of(*PINHOLD, "replay", HERE / f"{release}.pickle", "--json"))
    assert [(row["kind"], row["peak_live_bytes"]) for row in report["devices"]] == [
        ("device", (3 + 20 + 30) * MIB),
        ("host", (2 + 5) * MIB),
        ("symmetric", 1000),
    ]
