"""Finding the other ranks through torch.distributed, imported only once a group is given."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from pinhold import _native
from pinhold._errors import TeamError
from pinhold._views import is_torch


class TorchStore:
    """A torch store, as the place where each rank publishes how to reach it."""

    def __init__(self, store: Any) -> None:
        if not is_torch(store, "distributed.Store"):
            kind = type(store).__name__
            raise TypeError(f"store must be a directory or a torch.distributed store, not {kind}")
        self._store = store

    def set(self, rank: int, info: str) -> None:
        with _using_store():
            self._store.set(f"pinhold/rank-info/{rank}", info)

    def get(self, rank: int) -> str | None:
        key = f"pinhold/rank-info/{rank}"
        with _using_store():
            info = self._store.get(key) if self._store.check([key]) else None
        return None if info is None else str(info, errors="replace")


def describe(group: Any) -> tuple[int, list[int], Any]:
    """This rank in the group, each one's global rank, and the group's store."""
    if not is_torch(group, "distributed.ProcessGroup"):
        raise TypeError(
            f"expected a torch.distributed process group that this rank is in, not {group!r:.80}"
        )
    import torch.distributed as dist

    try:
        return group.rank(), dist.get_process_group_ranks(group), group.get_group_store()
    except KeyError:
        raise ValueError("the process group has been destroyed, or is not from new_group") from None


def ranks_within(group: Any, global_ranks: list[int]) -> tuple[int, ...]:
    """The group's members, as ranks in the world that has `global_ranks`."""
    _, members, _ = describe(group)
    if outsiders := sorted(set(members) - set(global_ranks)):
        raise TeamError(
            f"the group has the global ranks {outsiders}, which are not in this world, or not on "
            "this node: a team is a part of one world"
        )
    ranks = [global_ranks.index(member) for member in members]
    if ranks != sorted(ranks):
        raise ValueError(f"the group's ranks {members} must be in the same order as the world's")
    return tuple(ranks)


def split_by_node(group: Any, timeout: float) -> tuple[list[int], list[int], int, Any]:
    """The global ranks on this node, those with this local rank on each node, the local rank, and
    a store for the node."""
    rank, members, store = describe(group)
    from torch.distributed import PrefixStore  # type: ignore[attr-defined]

    keys = [f"pinhold/node/{other}" for other in range(len(members))]
    with _using_store():
        store.set(keys[rank], _native.node())
        _await(store, keys, members, timeout)
        names = store.multi_get(keys)
    nodes: dict[bytes, list[int]] = {}
    for member, name in zip(members, names, strict=True):
        nodes.setdefault(name, []).append(member)
    local_ranks = nodes[names[rank]]
    local_rank = local_ranks.index(members[rank])
    cross_ranks = [node[local_rank] for node in nodes.values() if local_rank < len(node)]
    node_store = PrefixStore(f"pinhold/node-of-{local_ranks[0]}", store)
    return local_ranks, cross_ranks, local_rank, node_store


def connect(group: Any, ranks: list[int], backend: str, timeout: float) -> Any:
    """A new group of these global ranks, which alone take part in making it."""
    import torch.distributed as dist

    library = "nccl" if backend == "cuda" else dist.get_backend(group)
    with _using_store():
        return dist.new_group(
            ranks, timedelta(seconds=timeout), library, use_local_synchronization=True
        )


def _await(store: Any, keys: list[str], members: list[int], timeout: float) -> None:
    """The store's own wait cannot be interrupted, and does not say who is missing."""
    started = time.monotonic()
    while not store.check(keys):
        if (waited := time.monotonic() - started) >= timeout:
            absent = [m for m, key in zip(members, keys, strict=True) if not store.check([key])]
            raise TeamError(f"init_per_node timed out after {timeout}s, waiting for ranks {absent}")
        time.sleep(min(waited / 8, 0.25))


@contextmanager
def _using_store() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise TeamError(f"torch.distributed failed while the ranks met: {error}") from error
