"""Limits that each rank could reach alone, but not all of a machine's ranks together."""

import warnings

from pinhold import _native, _settings

_has_warned = False


def oversubscription(limit: int | None) -> str | None:
    """What is wrong, if this machine's ranks cannot all reach `limit`."""
    ranks = _settings.ranks_on_this_machine()
    if limit is None or ranks < 2 or ranks * limit <= (total := _native.memory()[0]):
        return None
    each, there_is, share = map(_native.format_bytes, (limit, total, total // ranks))
    return (
        f"the limit of {each} is for each process, and LOCAL_WORLD_SIZE is {ranks}, so together "
        f"they may pin more than this machine's or container's {there_is}. Lower it below {share}"
    )


def warn_if_oversubscribed(limit: int | None) -> None:
    global _has_warned
    if not _has_warned and (problem := oversubscription(limit)):
        _has_warned = True
        warnings.warn(f"pinhold: {problem}", RuntimeWarning, stacklevel=3)
