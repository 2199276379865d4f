"""Symmetric memory: ownership and rendezvous."""

import gc
import os
import random
from pathlib import Path

import numpy as np
import pinhold
import pytest
import torch
from pinhold import NotInitializedError, StaleHandleError, TeamError, symm
from ranks import address, fill, hear, on_ranks, shared, tell, values
from support import KIB, MIB, eventually, in_a_fork, proc_bytes


def is_settled(world):
    return eventually(lambda: world.stats().held_bytes == 0)


def scribble(world, size):
    """Overwrites every free block of `size`."""
    return [
        fill(world.empty(size, "u1"), 0xEE) for _ in range(world.stats().reserved_bytes // size)
    ]


@on_ranks(1, 2, 8)
def test_members_read_and_write_each_others_buffers(world):
    array, handle = shared(world, world, 5000, world.rank + 1)
    assert [values(handle.peer(r)) for r in range(world.size)] == [{r + 1} for r in world.ranks]
    world.barrier()
    fill(handle.peer((world.rank + 1) % world.size), 100 + world.rank)
    world.barrier()
    assert values(array) == {100 + (world.rank - 1) % world.size}
    assert [gpu[:4] for gpu in world.gpus] == ["GPU-"] * world.size


@on_ranks(2)
def test_a_peer_view_has_the_form_that_was_given(world):
    other = 1 - world.rank
    tensor = world.empty((4, 6), torch.bfloat16)
    fill(tensor, torch.arange(24).view(4, 6) + 100 * world.rank)
    part = world.rendezvous(tensor[1:, ::2].T).peer(other)
    assert (part.dtype, part.device) == (torch.bfloat16, tensor.device)
    assert part.tolist() == (torch.arange(24).view(4, 6) + 100 * other)[1:, ::2].T.tolist()

    array = fill(world.empty((2, 3), np.int16), world.rank - 5)
    assert world.rendezvous(array[1]).peer(other).tolist() == [other - 5] * 3

    with world.allocate("1KiB") as buffer:
        fill(torch.from_dlpack(buffer), world.rank + 1)
        peer = world.rendezvous(buffer).peer(other)
    assert isinstance(peer, symm.Buffer)
    assert (peer.nbytes, values(torch.from_dlpack(peer))) == (KIB, {other + 1})

    for nothing in (world.allocate(0), world.empty((0, 3), torch.int8), world.empty(0)):
        assert len(world.rendezvous(nothing).peer(other)) == 0
    scalar = fill(world.empty((), torch.int32), world.rank)
    assert world.rendezvous(scalar).peer(other).tolist() == other


@on_ranks(2)
def test_a_handle_keeps_nothing_alive(world):
    assert symm.num_active_allocations() == 0
    buffer = world.allocate(KIB)
    handle, start = world.rendezvous(buffer), buffer.ptr
    assert symm.num_active_allocations() == 1
    del buffer
    assert (symm.num_active_allocations(), is_settled(world)) == (0, True)
    successor = world.allocate(KIB)
    assert successor.ptr == start
    assert world.rendezvous(successor) is not handle
    for rank in world.ranks:
        with pytest.raises(StaleHandleError, match="has been freed"):
            handle.peer(rank)
    successor.free()
    with pytest.raises(StaleHandleError):
        world.rendezvous(successor)


@on_ranks(3)
def test_bytes_are_reused_only_once_every_member_has_let_go(world):
    array, handle = shared(world, world, MIB, world.rank + 1)
    view = handle.peer(0) if world.rank == 1 else None
    if world.rank != 2:
        del array
    for step in ("view", "buffer"):
        world.barrier()
        if world.rank == 0:
            assert eventually(lambda: world.stats().peer_held_bytes == MIB)
            (pool,) = [pool for pool in pinhold.snapshot() if pool["kind"] == "symmetric"]
            assert pool["bytes_by_hold"]["peer"] == MIB
            scribble(world, MIB)
            world.trim()
        world.barrier()
        if step == "view" and world.rank == 1:
            assert values(view) == {1}
            del view
        if step == "buffer" and world.rank == 2:
            assert values(handle.peer(0)) == {1}
            del array
    assert is_settled(world)


@on_ranks(2)
def test_a_view_alone_holds_every_side(world):
    array, handle = shared(world, world, MIB, world.rank + 1)
    view = handle.peer(0) if world.rank == 1 else None
    del array
    world.barrier()
    assert eventually(lambda: world.stats().peer_held_bytes == MIB)
    scribble(world, MIB)
    world.barrier()
    assert view is None or values(view) == {1}


@on_ranks(2)
def test_a_view_outlives_its_owners_process_and_its_world(world):
    array, handle = shared(world, world, MIB, world.rank + 1)
    if world.rank == 0:
        view = handle.peer(1)
        with pytest.raises(TeamError, match="rank 1"):
            world.barrier()
        world.trim()
        world.close()
        del array
        gc.collect()
        assert values(view) == {2}


@on_ranks(4)
def test_rendezvous_is_right_when_ranks_free_in_different_orders(world):
    common, own = random.Random(0), random.Random(world.rank + 1)
    live, private = [], []
    for turn in range(120):
        private.append(world.allocate(own.randrange(64 * KIB)))
        size = common.choice([1, 300, 4 * KIB, 100 * KIB, 3 * MIB])
        live.append((turn, *shared(world, world, size, (turn + world.rank) % 256)))
        for kept in (live, private):
            while len(kept) > own.randrange(1, 12):
                kept.pop(own.randrange(len(kept)))
        made, _, handle = own.choice(live)
        for rank in world.ranks:
            view = handle.peer(rank)
            assert values(view[:: 1 + len(view) // 50]) == {(made + rank) % 256}


@on_ranks(3)
def test_sizes_that_differ_are_listed_and_the_team_goes_on(world):
    odd = world.allocate(1000 + (world.rank == 1))
    for _ in range(2):
        with pytest.raises(TeamError, match=r"0 has 1000 .* 1 has 1001 .* 2 has 1000 bytes"):
            world.rendezvous(odd)
    del odd
    assert is_settled(world)
    _, handle = shared(world, world, 8, world.rank)
    assert values(handle.peer(2)) == {2}


@on_ranks(2)
def test_a_repeat_is_local_and_a_new_rendezvous_has_a_deadline(world):
    array, handle = shared(world, world, 64, world.rank)
    lonely = fill(world.empty(64, "u1"), 10 + world.rank)
    if world.rank == 0:
        assert world.rendezvous(array) is handle
        assert len(world.rendezvous(array[8:]).peer(1)) == 56
        with pytest.raises(TeamError, match=r"rendezvous timed out .* rank 1"):
            world.rendezvous(lonely, timeout=0.1)
        tell("gave up")
    hear("gave up")
    assert values(world.rendezvous(lonely).peer(1 - world.rank)) == {11 - world.rank}


@on_ranks(2)
def test_a_new_allocation_at_an_old_address_is_not_paired(world):
    first = world.allocate(KIB)
    start = first.ptr
    world.rendezvous(first)
    first.free()
    assert is_settled(world)
    second = world.allocate(KIB)
    assert second.ptr == start
    if world.rank == 0:
        with pytest.raises(TeamError, match="timed out"):
            world.rendezvous(second, timeout=0.1)
        tell("done")
    hear("done")


@on_ranks(2)
def test_ten_thousand_cycles_leave_everything_flat(world):
    def cycles(count):
        for _ in range(count):
            buffer = world.allocate(64 * KIB)
            world.rendezvous(buffer).peer(1 - world.rank)
        del buffer
        world.barrier()
        assert is_settled(world)
        mappings = len(Path("/proc/self/maps").read_text().splitlines())
        resident = proc_bytes("/proc/self/status", "VmRSS")
        return len(os.listdir("/proc/self/fd")), mappings, resident, world.stats().reserved_bytes

    before, after = cycles(1000), cycles(10_000)
    # A rank that is a scheduler's time slice behind can make the other add a segment or two.
    for early, late, slack in zip(before, after, (4, 8, 4 * MIB, 16 * MIB), strict=True):
        assert late <= early + slack, (before, after)
    assert symm.num_active_allocations() == 0


@on_ranks(2)
def test_small_buffers_share_a_segment_and_trim_returns_it(world):
    buffers = [world.allocate(KIB) for _ in range(1000)]
    for buffer in buffers:
        world.rendezvous(buffer)
    stats = world.stats()
    assert (stats.requested_bytes, stats.driver_allocations) == (1000 * KIB, 1)
    del buffers, buffer
    assert is_settled(world)
    assert (world.trim(), world.stats().reserved_bytes) == (stats.reserved_bytes, 0)
    array, handle = shared(world, world, KIB, world.rank)
    assert (values(handle.peer(1)), address(handle.peer(world.rank))) == ({1}, address(array))


@on_ranks(2)
def test_bad_arguments_are_refused_and_nothing_is_lost(world):
    array, handle = shared(world, world, 64, world.rank)
    for call, kind, cause in [
        (lambda: world.allocate(-1), ValueError, "negative"),
        (lambda: world.allocate(2**63), pinhold.OutOfMemoryError, "symmetric memory"),
        (lambda: world.empty((2**40, 2**40)), pinhold.OutOfMemoryError, "requested"),
        (lambda: world.empty(3, object), TypeError, "Python objects"),
        (lambda: world.rendezvous(np.zeros(8)), ValueError, "not a live symmetric allocation"),
        (lambda: world.rendezvous(b"text"), TypeError, "builtins.bytes"),
        (lambda: world.record_stream(np.zeros(8), 0), ValueError, "not in live symmetric"),
        (lambda: handle.peer(2), ValueError, "from 0 to 1"),
        (lambda: handle.peer(-1), ValueError, "from 0 to 1"),
        (lambda: handle.peer(0.0), TypeError, "must be an int"),
        (lambda: world.barrier(timeout=0), ValueError, "above 0"),
        (lambda: world.barrier(timeout=float("inf")), ValueError, "at most"),
        (lambda: world.barrier(timeout="1"), TypeError, "seconds"),
        (lambda: world.barrier(channel=2**16), ValueError, "channel"),
        (lambda: world.barrier(array), TypeError, "stream must be"),
        (lambda: world.put_signal(world.rank), ValueError, "own rank"),
        (lambda: world.team([0, 0, 1]), ValueError, "each rank once"),
        (lambda: world.team([1 - world.rank]), ValueError, "only its members"),
        (lambda: world.team([0, 1, 2]), ValueError, "from 0 to 1"),
        (lambda: world.team([]), ValueError, "only its members"),
        (lambda: world.team(None), TypeError, "process group"),
    ]:
        with pytest.raises(kind, match=cause):
            call()
    world.barrier()
    assert values(handle.peer(1)) == {1}


@on_ranks(2)
def test_nothing_works_before_init_or_after_close(rank, size, folder):
    for _ in range(2):
        with pytest.raises(NotInitializedError, match=r"symm\.init"):
            symm.num_active_allocations()
        with symm.init(rank=rank, world_size=size, store=folder) as world:
            team = world.team([0, 1])
            array, handle = shared(team, world, 64, rank)
            view = handle.peer(1)
        world.close()
        for call, *arguments in [
            (world.allocate, 8),
            (world.empty, 8),
            (world.team, [0, 1]),
            (world.barrier,),
            (world.stats,),
            (team.rendezvous, array),
            (team.put_signal, 1 - rank),
            (team.combine, array, None),
            (handle.peer, 0),
        ]:
            with pytest.raises(NotInitializedError, match="closed"):
                call(*arguments)
        assert (values(array), values(view)) == ({rank}, {1})


@on_ranks(2)
def test_closed_worlds_leave_no_thread_descriptor_or_pool(rank, size, folder):
    def use_a_world():
        with symm.init(rank=rank, world_size=size, store=folder) as world:
            shared(world.team([0, 1]), world, KIB, 0)
        assert eventually(lambda: all(pool.kind != "symmetric" for pool in pinhold.pools()))

    def count():
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    use_a_world()
    before = count()
    for _ in range(5):
        use_a_world()
    assert eventually(lambda: all(now <= then for now, then in zip(count(), before, strict=True)))


@on_ranks(2)
def test_a_forked_child_is_refused_and_lets_go_of_nothing(world):
    kept = [world.allocate(KIB)]
    handle = world.rendezvous(kept[0])

    def child():
        for call, *arguments in [(world.allocate, 8), (world.barrier,), (handle.peer, 0)]:
            with pytest.raises(StaleHandleError, match="parent process"):
                call(*arguments)
        kept.clear()
        world.close()

    if world.rank == 0:
        in_a_fork(child)
    else:
        kept.clear()
    world.barrier()
    assert world.rank == 0 or eventually(lambda: world.stats().peer_held_bytes == KIB)
    world.barrier()
