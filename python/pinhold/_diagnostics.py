"""What the variables turn on in every process that imports pinhold."""

import atexit
from contextlib import suppress

from pinhold import _native, _settings
from pinhold._report import print_report


def start_diagnostics() -> None:
    """A bad value is for `install()` and `pinhold run` to refuse: an import must not fail."""
    with suppress(ValueError):
        if _settings.report():
            atexit.register(print_report)
    with suppress(ValueError):
        if events := _settings.history():
            _native.keep_history(events)
