"""The exceptions. A bad argument is a plain ValueError or TypeError."""


class PinholdError(Exception):
    """The base of pinhold's errors."""


class OutOfMemoryError(PinholdError, MemoryError):
    """No memory was found, after reclaiming, releasing and waiting."""


class CaptureError(PinholdError):
    """The call cannot be made during a graph capture, or the capture failed or has a hazard."""


class NotInitializedError(PinholdError):
    """The call needs something that has not been set up, and pinhold sets up nothing implicitly."""


class StaleHandleError(PinholdError, ValueError):
    """The object is freed or closed, or belongs to the process that this one was forked from."""


class DriverError(PinholdError):
    """The GPU driver is missing or broken, or refused a call."""


class TeamError(PinholdError):
    """Another rank is absent or gone, or its call does not agree with this one's."""


# Tracebacks and pickles give their public names.
for _kind in (PinholdError, *PinholdError.__subclasses__()):
    _kind.__module__ = "pinhold"
