"""The PINHOLD_* variables. One that is empty counts as unset."""

import os
from pathlib import Path

from pinhold._sizes import parse_limit, parse_size

BACKEND = "PINHOLD_BACKEND"
DEVICE = "PINHOLD_DEVICE"
HOST_LIMIT = "PINHOLD_HOST_LIMIT"
HOST_RESERVE = "PINHOLD_HOST_RESERVE"
HUGE_PAGES = "PINHOLD_HUGE_PAGES"
REPORT = "PINHOLD_REPORT"
CACHE_DIR = "PINHOLD_CACHE_DIR"
CHECK = "PINHOLD_CHECK"
HISTORY = "PINHOLD_HISTORY"
TEAM_TIMEOUT = "PINHOLD_TEAM_TIMEOUT"

BACKENDS = ("auto", "cuda", "cpu")
USUAL_HISTORY = 100_000
LONGEST_HISTORY = 10_000_000
# A stream's wait keeps its timeout in 31 bits of milliseconds.
_LONGEST_TIMEOUT = 2_000_000


def check_backend(backend: str, name: str) -> str:
    if (tidy := backend.strip().lower()) not in BACKENDS:
        raise ValueError(f"{name} is {backend!r}, but must be one of {', '.join(BACKENDS)}")
    return tidy


def backend() -> str:
    return check_backend(_read(BACKEND) or "auto", BACKEND)


def device() -> bool:
    return _switch(DEVICE, default=False)


def host_limit() -> int | None:
    return parse_limit(_read(HOST_LIMIT) or None, HOST_LIMIT)


def host_reserve() -> int:
    return parse_size(_read(HOST_RESERVE) or 0, HOST_RESERVE)


def huge_pages() -> bool:
    return _switch(HUGE_PAGES, default=True)


def report() -> bool:
    return _switch(REPORT, default=False)


def check_hazards() -> bool:
    checks = set(_read(CHECK).lower().replace(",", " ").split())
    if checks - {"hazards", "none", "0"}:
        raise ValueError(f"{CHECK} is {_read(CHECK)!r}, but must be hazards or none")
    return "hazards" in checks


def history() -> int:
    """How many events to keep."""
    if (text := _read(HISTORY).replace("_", "")).isdecimal() and 1 < int(text) <= LONGEST_HISTORY:
        return int(text)
    try:
        return USUAL_HISTORY * _switch(HISTORY, default=False)
    except ValueError:
        raise ValueError(
            f"{HISTORY} is {_read(HISTORY)!r}, but must be 1, 0, or a number of events up to "
            f"{LONGEST_HISTORY}"
        ) from None


def check_timeout(seconds: float, name: str) -> float:
    if not 0 < seconds <= _LONGEST_TIMEOUT:
        raise ValueError(
            f"{name} is {seconds}, but must be above 0 and at most {_LONGEST_TIMEOUT} seconds"
        )
    return seconds


def team_timeout() -> float:
    text = _read(TEAM_TIMEOUT) or "600"
    try:
        seconds = float(text.lower().removesuffix("s"))
    except ValueError:
        raise ValueError(f"{TEAM_TIMEOUT} is {text!r}, but must be a number of seconds") from None
    return check_timeout(seconds, TEAM_TIMEOUT)


def cache_dir() -> Path:
    if chosen := _read(CACHE_DIR):
        return Path(os.path.expanduser(chosen)).absolute()
    return Path(_read("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "pinhold").absolute()


def _read(name: str) -> str:
    return os.environ.get(name, "").strip()


def _switch(name: str, *, default: bool) -> bool:
    match _read(name).lower():
        case "":
            return default
        case "1" | "true" | "yes" | "on":
            return True
        case "0" | "false" | "no" | "off":
            return False
        case other:
            raise ValueError(f"{name} is {other!r}, but must be 1 or 0")
