"""The end of a graph capture."""

from collections.abc import Iterator
from contextlib import contextmanager

from pinhold import _native
from pinhold._errors import CaptureError

_MOST_NAMED = 10


@contextmanager
def ending_capture(stream: object) -> Iterator[None]:
    """Goes around the call that ends `stream`'s capture, and then raises for its hazards.

    It finds any only under PINHOLD_CHECK=hazards. torch's and simulated captures need no help.
    """
    hazards = _native.before_capture_ends(stream)
    try:
        yield
    except BaseException:
        _native.after_capture_fails()
        raise
    if hazards:
        more = [f"and {len(hazards) - _MOST_NAMED} more"] if len(hazards) > _MOST_NAMED else []
        raise CaptureError(
            "pinned memory was written after a captured copy from it and before the capture ended, "
            "so a replay would not copy what eager code would have:\n"
            + "".join(f"  {line}\n" for line in hazards[:_MOST_NAMED] + more)
            + "Give each copy a buffer, or a part of one, of its own"
        )
