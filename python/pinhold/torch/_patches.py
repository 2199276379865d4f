"""Every attribute of torch's Python, and of multiprocessing, that pinhold replaces, and why.

Each patch is applied when its feature is first used, and calls what it replaces. Importing this
does not import torch.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from pinhold import _native
from pinhold._capture import ending_capture
from pinhold._errors import PinholdError
from pinhold._process import note_process
from pinhold.torch import _compat, _debug_mode, _pool_scopes, _uncaught
from pinhold.torch._receiving import Receiver
from pinhold.torch._sent_messages import sent_messages

_SMALL_SEGMENT = 2 << 20


@functools.cache
def patch_graphs() -> None:
    """torch calls its allocator only before a capture starts and after it has ended well.

    So the bridge alone cannot watch a graph that allocates nothing, or see a failure at once. Nor
    can it raise for a hazard, since torch has not finished the graph by then. It is not told of
    debug mode either, in which a graph is never destroyed. And other threads must keep off a
    capture's streams from just before its end.
    """
    import torch

    graph_type, context_type = torch.cuda.CUDAGraph, torch.cuda.graph
    begin, enable = graph_type.capture_begin, graph_type.enable_debug_mode
    leave = context_type.__exit__

    @functools.wraps(begin)
    def capture_begin(self: Any, *arguments: Any, **options: Any) -> None:
        begin(self, *arguments, **options)
        _native.after_capture_begins(torch.cuda.current_stream())

    def wrap_end(end: Callable[..., Any], is_last: bool) -> Callable[..., Any]:
        @functools.wraps(end)
        def capture_end(self: Any, *arguments: Any, **options: Any) -> Any:
            stream = torch.cuda.current_stream()
            with (
                # Until the last, a subclass may still wait for a thread that is in the capture.
                _native.EndingCapture(stream) if is_last else nullcontext(),
                ending_capture(stream),
                _debug_mode.leaving_holds_to_executable(self, stream),
            ):
                return end(self, *arguments, **options)

        return capture_end

    # This takes the hazards before `capture_end` can, and raises with the caller's stream restored.
    @functools.wraps(leave)
    def leave_graph(self: Any, *raised: object) -> Any:
        if any(part is not None for part in raised):
            # They would hide the body's own error.
            _native.before_capture_ends(torch.cuda.current_stream())
        with ending_capture(torch.cuda.current_stream()):
            return leave(self, *raised)

    @functools.wraps(enable)
    def enable_debug_mode(self: Any) -> None:
        enable(self)
        _debug_mode.detect()

    graph_type.capture_begin = capture_begin  # type: ignore[method-assign]
    for name in (ends := _compat.capture_ends()):
        setattr(graph_type, name, wrap_end(getattr(graph_type, name), name == ends[-1]))
    graph_type.enable_debug_mode = enable_debug_mode  # type: ignore[method-assign]
    context_type.__exit__ = leave_graph  # type: ignore[method-assign]
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        _debug_mode.detect()


@functools.cache
def patch_default_group() -> None:
    """No variable has a spawned process's rank, and `pinhold top` cannot wait for the GIL."""
    import torch

    if not torch.distributed.is_available():
        return
    from torch.distributed import distributed_c10d

    update = getattr(distributed_c10d, _compat.SET_DEFAULT_GROUP)

    @functools.wraps(update)
    def update_and_note(group: Any) -> None:
        update(group)
        note_process()

    setattr(distributed_c10d, _compat.SET_DEFAULT_GROUP, update_and_note)


@functools.cache
def patch_processes() -> None:
    """multiprocessing catches the error that ends a child, so Python does not keep it.

    A wrapper of the child's whole life would be one more frame in each of the history's stacks.
    """
    from multiprocessing import current_process, util

    log = util.info

    @functools.wraps(log)
    def log_and_watch(message: str, *arguments: object) -> None:
        if message == _compat.BEFORE_RUN:
            _uncaught.watch_run(current_process())
        log(message, *arguments)

    util.info = log_and_watch  # type: ignore[assignment]


def patch_lazy_imports() -> Callable[[], None]:
    """torch's symbolizer imports `torch._inductor`, which on pinhold's own thread would race with
    the program's imports and forks. This thread imports nothing until the result is called.
    """
    import torch

    attributes, here = vars(torch), threading.local()
    load, here.is_refused = attributes["__getattr__"], True

    def load_or_refuse(name: str) -> Any:
        if hasattr(here, "is_refused"):
            raise AttributeError(name)
        return load(name)

    attributes["__getattr__"] = load_or_refuse
    return lambda: attributes.update(__getattr__=load)


@functools.cache
def patch_memory_stats() -> None:
    """torch's stats have no place for memory that has spilled."""
    module = _compat.extension()
    stats = getattr(module, _compat.MEMORY_STATS)

    def stats_with_spill(device: int) -> Any:
        figures = stats(device)
        current, peak, _ = _native.spilled(device)
        figures["spilled_bytes"] = {"current": current, "peak": peak}
        return figures

    setattr(module, _compat.MEMORY_STATS, stats_with_spill)


@functools.cache
def patch_graph_entry(device_bridge: ctypes.CDLL) -> None:
    """Nothing else tells the `empty_cache` that makes room for a capture from the program's own."""
    import torch

    set_entering, enter = device_bridge.pinhold_set_entering_graph, torch.cuda.graph.__enter__
    set_entering.argtypes = [ctypes.c_bool, ctypes.c_uint64, ctypes.c_uint64]
    set_entering.restype = None

    @functools.wraps(enter)
    def enter_graph(self: Any) -> None:
        match [getattr(pool, "id", pool) for pool in self.pool]:
            case [(int(first), int(second))]:
                set_entering(True, first, second)
            case _:
                set_entering(True, 0, 0)
        try:
            return enter(self)
        finally:
            set_entering(False, 0, 0)

    torch.cuda.graph.__enter__ = enter_graph  # type: ignore[method-assign]


@functools.cache
def patch_streams(device_bridge: ctypes.CDLL) -> None:
    """A fence must cover streams that torch has not made, and that may never allocate.

    The bridge lists torch's own streams itself. Nothing lists external ones, or green contexts.
    """
    import torch

    report = device_bridge.pinhold_include_stream
    report.argtypes, report.restype = [ctypes.c_int64, ctypes.c_int], None
    stream_type: Any = torch.cuda.Stream
    construct, report_once = stream_type.__new__, functools.lru_cache(report)

    @functools.wraps(construct)
    def new_stream(*arguments: Any, **options: Any) -> Any:
        stream = construct(*arguments, **options)
        # The ids of torch's own streams are 0 or odd.
        if (stream_id := stream.stream_id) and not stream_id & 1:
            report_once(stream_id, stream.device_index)
        return stream

    # Asking for the thread's context at each free would need no patch, but would put a driver call
    # on the cached path.
    def reporting(enter: Callable[[object], None]) -> Callable[[object], None]:
        @functools.wraps(enter)
        def set_context(context: object) -> None:
            enter(context)
            # The allocator asks for the context of the thread that reports.
            report(0, torch.cuda.current_device())

        return set_context

    stream_type.__new__ = staticmethod(new_stream)
    for kind in _compat.green_context_classes():
        kind.set_context = reporting(kind.set_context)


@functools.cache
def patch_receiving(device_bridge: ctypes.CDLL) -> None:
    """torch takes the sender's ordinal for the device, and loses a dead receiver's blocks."""
    import torch

    receiver = Receiver(device_bridge, getattr(torch.UntypedStorage, _compat.OPEN_SHARED_CUDA))
    setattr(torch.UntypedStorage, _compat.OPEN_SHARED_CUDA, staticmethod(receiver.open))


@functools.cache
def patch_messages(device_bridge: ctypes.CDLL) -> None:
    """The allocator is not told which counter a sent tensor's message has."""
    import torch

    share = getattr(torch.UntypedStorage, _compat.SHARE_CUDA)

    @functools.wraps(share)
    def share_and_note(storage: Any) -> Any:
        try:
            address = storage.data_ptr()
        except RuntimeError:
            # torch sends a storage that has a size but no block, as autograd's zero tensors do.
            return share(storage)
        with sent_messages.sending(address):
            _, handle, _, _, file, index, _, _ = message = share(storage)
            if handle and handle.startswith(_native.HANDLE_PREFIX):
                sent_messages.add(device_bridge, address, file, index)
        return message

    setattr(torch.UntypedStorage, _compat.SHARE_CUDA, share_and_note)


@functools.cache
def patch_sending() -> None:
    """torch's own allocator cannot send a tensor of `mem_pool`, and gives only CUDA's error."""
    import torch

    share = getattr(torch.UntypedStorage, _compat.SHARE_CUDA)

    @functools.wraps(share)
    def share_or_explain(storage: Any) -> Any:
        try:
            return share(storage)
        except RuntimeError as error:
            error.add_note(
                "A tensor of pinhold.torch.mem_pool can be sent only under pinhold run "
                "--device or install(device=True). Otherwise send a copy from outside the pool"
            )
            raise

    setattr(torch.UntypedStorage, _compat.SHARE_CUDA, share_or_explain)


@functools.cache
def patch_pool_entry() -> None:
    """torch's own allocator would hand out the free ranges of a `mem_pool` that sleeps."""
    import torch

    module = torch.cuda.memory
    graph_type: Any = torch.cuda.CUDAGraph
    enter, leave = getattr(module, _compat.ENTER_POOL), getattr(module, _compat.LEAVE_POOL)
    last_end = _compat.capture_ends()[-1]
    begin, end, enter_graph = (
        graph_type.capture_begin,
        getattr(graph_type, last_end),
        torch.cuda.graph.__enter__,
    )
    pools_of_captures: dict[int, Any] = {}

    def id_of(pool: Any) -> Any:
        return pool and tuple(getattr(pool, "id", pool))

    def enter_pool(device: int, pool: tuple[int, int]) -> None:
        with _pool_scopes.entering(pool):
            enter(device, pool)

    def leave_pool(device: int, pool: tuple[int, int]) -> None:
        leave(device, pool)
        _pool_scopes.leave(pool)

    @functools.wraps(begin)
    def capture_begin(self: Any, pool: Any = None, *arguments: Any, **options: Any) -> None:
        with _pool_scopes.entering(id_of(pool)):
            begin(self, pool, *arguments, **options)
        pools_of_captures[id(self)] = id_of(pool)

    @functools.wraps(end)
    def capture_end(self: Any, *arguments: Any, **options: Any) -> Any:
        try:
            return end(self, *arguments, **options)
        finally:
            _pool_scopes.leave(pools_of_captures.pop(id(self), None))

    # After an error in `capture_begin`, torch would leave the capture's stream current.
    @functools.wraps(enter_graph)
    def enter_if_awake(self: Any) -> None:
        for pool in self.pool:
            _pool_scopes.check_awake(id_of(pool))
        return enter_graph(self)

    setattr(module, _compat.ENTER_POOL, enter_pool)
    setattr(module, _compat.LEAVE_POOL, leave_pool)
    graph_type.capture_begin = capture_begin
    setattr(graph_type, last_end, capture_end)
    torch.cuda.graph.__enter__ = enter_if_awake  # type: ignore[method-assign]


@functools.cache
def patch_for_sleep() -> None:
    """No allocator hears of a replay, and torch's reports have no place for memory that sleeps."""
    import torch

    module, graph_type = _compat.extension(), _compat.graph_base_class()
    stats, snapshot = (
        getattr(module, _compat.MEMORY_STATS),
        getattr(module, _compat.MEMORY_SNAPSHOT),
    )
    replay, is_torchs = graph_type.replay, torch.cuda.get_allocator_backend() != "pinhold"

    def replay_if_awake(self: Any) -> Any:
        if _native.is_asleep(pool := self.pool()):
            raise PinholdError(
                f"the graph cannot be replayed, since its pool {pool} is asleep: call "
                "pinhold.torch.wake() first"
            )
        return replay(self)

    def stats_with_sleep(device: int) -> Any:
        figures = stats(device)
        asleep = [size for its, _, size in _native.sleeping_segments() if its == device]
        figures["sleeping_bytes"] = {"current": sum(asleep)}
        for size in asleep if is_torchs else ():
            for kind in ("all", "small_pool" if size == _SMALL_SEGMENT else "large_pool"):
                figures["reserved_bytes"][kind]["current"] -= size
        return figures

    def snapshot_with_sleep(*arguments: Any) -> Any:
        taken = snapshot(*arguments)
        asleep = {address: size for _, address, size in _native.sleeping_segments()}
        for segment in taken["segments"]:
            segment["sleeping_size"] = asleep.get(segment["address"], 0)
        return taken

    graph_type.replay = replay_if_awake
    setattr(module, _compat.MEMORY_STATS, stats_with_sleep)
    setattr(module, _compat.MEMORY_SNAPSHOT, snapshot_with_sleep)
    if _compat.nccl_registers_every_pool() and torch.distributed.is_available():
        _patch_new_groups()


def _patch_new_groups() -> None:
    """NCCL may refuse to register a segment that sleeps, and torch then aborts."""
    import torch
    from torch.distributed import distributed_c10d

    make = getattr(distributed_c10d, _compat.NEW_GROUP)

    @functools.wraps(make)
    def make_if_awake(*arguments: Any, **options: Any) -> Any:
        segments = () if arguments[3] == "gloo" else torch.cuda.memory_snapshot()  # type: ignore[no-untyped-call]
        if any(it["sleeping_size"] and not it["is_expandable"] for it in segments):
            raise PinholdError(
                "a NCCL group registers every MemPool as it starts, and one is asleep: call "
                "pinhold.torch.wake() first"
            )
        return make(*arguments, **options)

    setattr(distributed_c10d, _compat.NEW_GROUP, make_if_awake)


@functools.cache
def patch_storage_sharing(before_sharing: Callable[[Any, str], None]) -> None:
    """Sharing moves a storage, and if it is pinned in place the GPU goes on using the old pages."""
    import torch

    def checked(name: str, share: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(share)
        def check_and_share(storage: Any, *arguments: Any, **options: Any) -> Any:
            before_sharing(storage, name)
            return share(storage, *arguments, **options)

        return check_and_share

    for name in (_compat.SHARE_BY_FD, _compat.SHARE_BY_NAME):
        setattr(torch.UntypedStorage, name, checked(name, getattr(torch.UntypedStorage, name)))


@functools.cache
def patch_process_groups(end_registrations: Callable[..., None]) -> None:
    """torch would go on registering a pool's segments with a communicator that is gone."""
    from torch.distributed import ProcessGroup

    shut_down, abort = ProcessGroup.shutdown, ProcessGroup.abort

    @functools.wraps(shut_down)
    def deregister_and_shut_down(self: ProcessGroup) -> None:
        try:
            end_registrations(self, tell_nccl=True)
        finally:
            shut_down(self)

    # An abort must not wait, and makes torch forget the communicator.
    @functools.wraps(abort)
    def abort_and_forget(self: ProcessGroup) -> None:
        abort(self)
        end_registrations(self, tell_nccl=False)

    ProcessGroup.shutdown = deregister_and_shut_down  # type: ignore[method-assign]
    ProcessGroup.abort = abort_and_forget  # type: ignore[method-assign]


@functools.cache
def patch_symmetric_mem_pool(on_first_pool: Callable[[], None]) -> None:
    """The pool needs a trace tracker, which slows every request and so waits for the first pool."""
    module, handle_type = _compat.symmetric_memory()
    get_allocator, call_once = handle_type.get_mempool_allocator, functools.cache(on_first_pool)

    def get_mempool_allocator(*arguments: Any, **options: Any) -> Any:
        call_once()
        return get_allocator(*arguments, **options)

    handle_type.get_mempool_allocator = staticmethod(get_mempool_allocator)
    # `empty()` would enter the pool, though it takes its memory from the backend.
    setattr(module, _compat.USE_IMPLICIT_MEM_POOL, False)
