"""`pinhold doctor`: runs the checks in order, and prints what they find."""

import json
from collections.abc import Callable, Iterator
from functools import partial

from pinhold import _checks, _machine, _native
from pinhold._checks import Finding
from pinhold._errors import PinholdError
from pinhold.torch import _bridges
from pinhold.torch._compat import find_torch

_BRIDGES = {"bridge": _bridges.HOST, "device": _bridges.DEVICE, "symmetric": _bridges.SYMMETRIC}


def main(*, as_json: bool = False) -> int:
    """Returns 1 if something cannot work. A machine with no GPU or no torch is only warned."""
    rows = []
    for topic, (level, text) in _findings():
        rows.append({"level": level, "topic": topic, "text": text})
        if not as_json:
            print(f"{level:8} {topic:11} {text}", flush=True)
    if as_json:
        print(json.dumps({"version": _native.VERSION, "findings": rows}, indent=2))
    return int(any(row["level"] == "error" for row in rows))


def _findings() -> Iterator[tuple[str, Finding]]:
    yield "settings", _run(_checks.settings)
    yield "driver", _run(_checks.driver)
    for topic, text in _machine.describe(_machine.read()):
        yield topic, Finding("ok", text)
    yield "pinning", _run(_checks.pinning)
    yield "sharing", _run(_checks.sharing, needed=False)
    yield "memory", _run(_checks.memory)
    yield "limits", _run(_checks.limits)
    yield "huge pages", _run(_checks.huge_pages, needed=False)
    # A bridge that is cached needs no compiler.
    yield "compiler", _run(_checks.compiler, needed=False)
    yield "torch", _run(_checks.torch, needed=False)
    try:
        sources = _bridges.bridges_for(find_torch())
    except PinholdError:
        return
    yield "nccl", _run(_checks.nccl, needed=False)
    for topic, source in _BRIDGES.items():
        if source in sources:
            yield topic, _run(partial(_checks.bridge, source), needed=source == _bridges.HOST)


def _run(check: Callable[[], Finding], *, needed: bool = True) -> Finding:
    try:
        return check()
    except (PinholdError, ValueError, OSError) as error:
        return Finding("error" if needed else "warning", str(error))
