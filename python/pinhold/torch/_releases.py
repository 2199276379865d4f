"""The releases of torch that pinhold supports. It imports nothing of pinhold's."""

import re

# Each is tested, and the wheel has its bridges.
RELEASES = (
    "2.8.0",
    "2.9.0",
    "2.9.1",
    "2.10.0",
    "2.11.0",
    "2.12.0",
    "2.12.1",
    "2.13.0",
    "2.14.0",
    "2.14.1",
    "2.15.0",
    "2.16.0",
)
# Earlier ones have host-only mode alone.
FIRST_WITH_DEVICE = "2.11.0"


def series(version: str) -> tuple[int, ...]:
    """(2, 11) for '2.11.0+cu130'."""
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])


def is_too_old(version: str) -> bool:
    return series(version) < series(RELEASES[0])


def is_untested(version: str) -> bool:
    return series(version) > series(RELEASES[-1])


def is_host_only(version: str) -> bool:
    return series(version) < series(FIRST_WITH_DEVICE)


def caveat(version: str) -> str | None:
    if is_untested(version):
        return (
            f"torch {version} is newer than {RELEASES[-1]}, the last release that this pinhold "
            "was tested with. If something goes wrong, upgrade pinhold"
        )
    if is_host_only(version):
        return (
            f"torch {version} has host-only mode alone: pinhold's device and symmetric memory need "
            f"{FIRST_WITH_DEVICE} or later"
        )
    return None
