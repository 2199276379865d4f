"""The native allocator that the whole process shares.

Every process that imports torch under `pinhold run` makes it, so this imports next to nothing.
"""

from pinhold import _native, _settings
from pinhold._oversubscription import warn_if_oversubscribed
from pinhold._sizes import warn_of_missing_units

_made: dict[None, _native.Allocator] = {}


def new_allocator(backend: str | _native.Gpu) -> _native.Allocator:
    return _native.Allocator(backend, _settings.huge_pages(), _settings.check_hazards())


def allocator_from_variables() -> _native.Allocator:
    allocator = new_allocator(_settings.backend())
    allocator.set_limit(_settings.host_limit())
    allocator.set_floor(_settings.host_reserve())
    allocator.set_max_idle(_settings.host_max_idle())
    return allocator


def process_allocator() -> _native.Allocator:
    if not _made:
        # Racing threads agree on one with no lock, which a fork could catch held.
        warn_if_oversubscribed(_made.setdefault(None, allocator_from_variables()).limit())
        warn_of_missing_units(_settings.host_sizes())
    return _made[None]


def process_allocator_if_made() -> _native.Allocator | None:
    return _made.get(None)
