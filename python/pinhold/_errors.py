"""The exceptions. A bad argument is a plain ValueError or TypeError."""


class PinholdError(Exception):
    """The base of pinhold's errors."""

    __module__ = "pinhold"


class OutOfMemoryError(PinholdError, MemoryError):
    """No memory was found, after reclaiming, releasing and waiting."""

    __module__ = "pinhold"


class CaptureError(PinholdError):
    """The call cannot be made during a graph capture, or the capture failed or has a hazard."""

    __module__ = "pinhold"


class NotInitializedError(PinholdError):
    """The call needs something that has not been set up, and pinhold sets up nothing implicitly."""

    __module__ = "pinhold"


class StaleHandleError(PinholdError, ValueError):
    """The object is freed or closed, or belongs to the process that this one was forked from."""

    __module__ = "pinhold"


class DriverError(PinholdError):
    """The GPU driver is missing or broken, or refused a call."""

    __module__ = "pinhold"


class TeamError(PinholdError):
    """Another rank is absent or gone, or its call does not agree with this one's."""

    __module__ = "pinhold"
