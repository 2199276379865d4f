"""What the variables turn on in every process that imports pinhold."""

import atexit
from contextlib import suppress

from pinhold import _native, _settings


def start_diagnostics() -> None:
    """A bad value is for `install()` and `pinhold run` to refuse: an import must not fail."""
    with suppress(ValueError):
        if _settings.report():
            atexit.register(_print_report)
    with suppress(ValueError):
        if events := _settings.history():
            _native.keep_history(events)


def _print_report() -> None:
    # Not at the top, where it would slow the start of every process.
    from pinhold._report import print_report

    print_report()
