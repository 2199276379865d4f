"""Worlds: the ranks that have met, and the memory that each allocates."""

import os
from collections.abc import Iterable
from typing import Any, SupportsIndex

from pinhold import _adapters, _native, _settings
from pinhold._errors import NotInitializedError
from pinhold._host import choose_backend
from pinhold._sizes import Size, parse_size, whole
from pinhold._stats import Stats
from pinhold._views import Shape, is_torch, record_view
from pinhold.symm import _arrays
from pinhold.symm._exchange import Exchange
from pinhold.symm._team import Team, Timeout, seconds
from pinhold.symm._torch_use import patch_torch_if_imported
from pinhold.testing import SimulatedGpu

_MOST_RANKS = 2**31 - 1

_open_worlds: set["World"] = set()
os.register_at_fork(after_in_child=_open_worlds.clear)


class World(Team):
    """The ranks that met in `init`. It is also the team of them all."""

    def __init__(
        self,
        endpoint: _native.Endpoint,
        store: object,
        rank: int,
        size: int,
        timeout: float,
        global_ranks: list[int] | None,
    ) -> None:
        patch_torch_if_imported(endpoint)
        self._rank_table, native = endpoint.assemble(store, rank, size, timeout)
        super().__init__(Exchange(native, endpoint, tuple(range(size)), rank, timeout))
        self._global_ranks = global_ranks or list(range(size))
        self._teams: dict[tuple[int, ...], Team] = {}
        _open_worlds.add(self)

    @property
    def backend(self) -> str:
        """'cuda' or 'cpu'."""
        return self._endpoint.backend

    @property
    def device(self) -> int:
        """The GPU that has this rank's memory."""
        return self._endpoint.device

    def team(self, members: Iterable[SupportsIndex] | Any, *, timeout: Timeout = None) -> Team:
        """The team of some ranks, or of a process group. Only its members call this.

        The first call is collective. Later ones give the same team, until a member closes it or
        it fails. `timeout` becomes a new team's own.
        """
        endpoint, limit = self._endpoint, seconds(timeout, self._timeout)
        if isinstance(members, Iterable):
            ranks = tuple(sorted(whole(rank, "a rank", 0, self.size - 1) for rank in members))
        else:
            ranks = _adapters.ranks_within(members, self._global_ranks)
        if team := self._teams.get(ranks):
            if not team._native.is_unusable():
                return team
            team.close()
        native = self._rank_table.team(ranks, limit)
        exchange = Exchange(native, endpoint, ranks, ranks.index(self.rank), limit)
        team = self._teams[ranks] = Team(exchange)
        return team

    def allocate(self, nbytes: Size) -> _native.SymmetricBuffer:
        """A buffer with arbitrary contents. This is local."""
        patch_torch_if_imported(self._endpoint)
        return self._endpoint.allocate(parse_size(nbytes, "nbytes"))

    def empty(self, shape: Shape, dtype: Any = float) -> Any:
        """`allocate`, as a C-ordered torch tensor that is freed with its last view.

        On the cpu backend a numpy dtype gives a numpy array.
        """
        return _arrays.empty(self._endpoint, shape, dtype)

    def record_stream(self, view: object, stream: object) -> None:
        """`Buffer.record_stream`, for any view of this rank's or a peer's symmetric memory.

        torch's own streams and the default stream need none.
        """
        record_view(self._endpoint, view, stream, "live symmetric memory")

    def stats(self) -> Stats:
        """The stats of this process's symmetric memory on the device."""
        return Stats(**self._endpoint.stats())

    def trim(self) -> int:
        """Gives idle segments back to the driver, and returns the bytes."""
        return self._endpoint.trim()

    def close(self) -> None:
        """Closes all of its teams too. Buffers and peer views stay valid until they are dropped."""
        for team in list(self._teams.values()):
            team.close()
        super().close()
        # It keeps the endpoint, and so the memory.
        self.__dict__.pop("_rank_table", None)
        _open_worlds.discard(self)


def init(
    process_group: Any = None,
    *,
    rank: SupportsIndex | None = None,
    world_size: SupportsIndex | None = None,
    store: Any = None,
    timeout: Timeout = None,
    backend: str | SimulatedGpu | None = None,
    device: SupportsIndex | None = None,
) -> World:
    """Meets the other ranks of a node, and starts this rank's GPU.

    Give a torch.distributed group, or else `rank`, `world_size` and a `store`, which is a
    directory or a torch.distributed store. `device` defaults to the current one, `backend` to
    PINHOLD_BACKEND, and `timeout` to PINHOLD_TEAM_TIMEOUT.
    """
    limit, global_ranks = seconds(timeout, _settings.team_timeout()), None
    if process_group is not None and rank is None and world_size is None and store is None:
        rank, global_ranks, store = _adapters.describe(process_group)
        world_size = len(global_ranks)
    elif process_group is not None or rank is None or world_size is None or store is None:
        raise TypeError("init needs either a process group, or all of rank, world_size and store")
    size = whole(world_size, "world_size", 1, _MOST_RANKS)
    own = whole(rank, "rank", 0, size - 1)
    shared = (
        _directory(store) if isinstance(store, str | os.PathLike) else _adapters.TorchStore(store)
    )
    return World(_open_endpoint(backend, device), shared, own, size, limit, global_ranks)


def init_per_node(
    process_group: Any,
    *,
    timeout: Timeout = None,
    backend: str | SimulatedGpu | None = None,
    device: SupportsIndex | None = None,
) -> tuple[World, Any]:
    """`init` for a group that may span nodes. All of its ranks call this.

    Returns the world of this node's ranks, and a new process group of the ranks that have this
    one's place on each node. On GPUs that group uses NCCL.
    """
    limit = seconds(timeout, _settings.team_timeout())
    local_ranks, cross_ranks, rank, store = _adapters.split_by_node(process_group, limit)
    endpoint = _open_endpoint(backend, device)
    world = World(endpoint, _adapters.TorchStore(store), rank, len(local_ranks), limit, local_ranks)
    try:
        return world, _adapters.connect(process_group, cross_ranks, endpoint.backend, limit)
    except BaseException:
        world.close()
        raise


def num_active_allocations() -> int:
    """How many symmetric allocations have an owner in this process, torch's included."""
    if not _open_worlds and not _adapters.status().symmetric:
        raise NotInitializedError("no world is open: call pinhold.symm.init first")
    return _native.active_allocations()


def _directory(store: str | os.PathLike[str]) -> str:
    if not (path := os.fsdecode(store)) or "://" in path:
        raise ValueError(f"store is {path!r}, but must be a directory or a torch.distributed store")
    return os.path.expanduser(path)


def _open_endpoint(backend: str | SimulatedGpu | None, device: Any) -> _native.Endpoint:
    if is_torch(device, "device") and device.type == "cuda":
        device = device.index
    ordinal = None if device is None else whole(device, "device", 0, 2**16)
    return _native.Endpoint(choose_backend(backend), ordinal)
