"""The stream-ordered forms, on simulated streams that wait for real processes."""

import os
import select

import numpy as np
import pytest
from pinhold import TeamError, hold, symm
from pinhold.testing import SimulatedGpu
from ranks import die, hear, on_ranks, shared, tell, values
from support import MIB, eventually


def simulate(rank, size, folder):
    gpu = SimulatedGpu()
    return gpu, gpu.stream(), symm.init(rank=rank, world_size=size, store=folder, backend=gpu)


@on_ranks(2, 4)
def test_a_captured_barrier_and_signal_replay_many_times(rank, size, folder):
    gpu, stream, world = simulate(rank, size, folder)
    after, before = (rank + 1) % size, (rank - 1) % size
    array, handle = shared(world, world, 64, 0)
    seen = [gpu.buffer(64), gpu.buffer(64)]
    with stream.capture() as graph:
        world.barrier(stream)
        stream.copy(seen[0], handle.peer(after))
        world.put_signal(after, stream)
        world.wait_signal(before, stream)
        stream.copy(seen[1], handle.peer(before))
        world.barrier(stream)
    for turn in range(60):
        array[:] = turn + rank
        graph.replay()
        assert [set(out.read()) for out in seen] == [{turn + after}, {turn + before}]
    world.check()


@on_ranks(2)
def test_a_host_and_a_stream_can_signal_each_other(rank, size, folder):
    _, stream, world = simulate(rank, size, folder)
    own = stream if rank else None
    for _ in range(3):
        world.put_signal(1 - rank, own)
        world.wait_signal(1 - rank, own)
    stream.synchronize()
    world.barrier()
    with pytest.raises(TeamError, match="timed out"):
        world.wait_signal(1 - rank, timeout=0.05)
    world.barrier()


@on_ranks(2)
def test_a_peers_queued_work_and_graph_hold_my_bytes(rank, size, folder):
    gpu, stream, world = simulate(rank, size, folder)
    for is_captured in (False, True):
        array, handle = shared(world, world, MIB, rank + 1)
        out, graph = gpu.buffer(MIB), None
        if rank == 1 and is_captured:
            with stream.capture() as graph:
                stream.copy(out, handle.peer(0))
        elif rank == 1:
            stream.copy(out, handle.peer(0))
        del array
        world.barrier()
        stats = world.stats()
        held = [stats.peer_held_bytes, stats.stream_held_bytes, stats.graph_held_bytes]
        assert held.index(MIB) == rank * (1 + is_captured)
        others = [world.empty(MIB, "u1") for _ in range(8)]
        for other in others:
            other[:] = 0xEE
        del others, other
        world.barrier()
        if rank == 1:
            graph.replay() if graph else stream.synchronize()
            assert set(out.read()) == {1}
        # Rank 1 makes no call meanwhile.
        del graph
        if rank == 0:
            assert eventually(lambda: world.stats().held_bytes == 0)
            tell(f"freed {is_captured}")
        hear(f"freed {is_captured}")


@on_ranks(3, killed=[2])
def test_the_watchdog_releases_streams_that_wait_for_the_dead(rank, size, folder):
    _, stream, world = simulate(rank, size, folder)
    if rank == 2:
        if os.fork() == 0:
            hear("done")
            os._exit(0)
        hear("queued 0", "queued 1")
        die()
    for _ in range(3):
        world.barrier(stream, timeout=1000)
    tell(f"queued {rank}")
    stream.synchronize()
    for call in (world.check, world.barrier, lambda: world.barrier(stream)):
        with pytest.raises(TeamError, match="rank 2 exited"):
            call()
    team = world.team([0, 1])
    _, handle = shared(team, world, 8, rank)
    team.barrier(stream)
    stream.synchronize()
    assert values(handle.peer(1)) == {1}
    team.barrier()
    tell("done")


@on_ranks(2)
def test_a_streams_deadline_fails_the_team_and_names_the_absent(rank, size, folder):
    _, stream, world = simulate(rank, size, folder)
    for attempt, wait in enumerate(
        [lambda t: t.barrier(stream), lambda t: t.wait_signal(1, stream)]
    ):
        team = world.team([0, 1], timeout=1)
        if rank == 0:
            wait(team)
            stream.synchronize()
            tell(f"released {attempt}")
        hear(f"released {attempt}")
        with pytest.raises(TeamError, match="rank 1 did not arrive"):
            team.dispatch(np.zeros((2, 1)), [1, 1], capacity=2)
        world.barrier()


@on_ranks(2, killed=[1])
def test_a_failure_names_a_death_that_the_watchdog_has_yet_to_see(rank, size, folder):
    _, stream, world = simulate(rank, size, folder)
    if rank == 1:
        (folder / "pid").write_text(str(os.getpid()))
        tell("written")
        hear("failed")
        die()
    hear("written")
    other = os.pidfd_open(int((folder / "pid").read_text()))
    world.barrier(stream, timeout=0.1)
    stream.synchronize()
    tell("failed")
    select.select([other], [], [])
    with pytest.raises(TeamError, match="rank 1 exited"):
        world.check()


@on_ranks(2)
def test_a_deadline_counts_from_when_the_stream_gets_there(rank, size, folder):
    _, stream, world = simulate(rank, size, folder)
    for _ in range(500):
        world.barrier(stream, timeout=1)
    with pytest.raises(TeamError, match="timed out"):
        world.wait_signal(1 - rank, timeout=1.2)
    world.barrier()
    stream.synchronize()
    world.check()


@on_ranks(1)
def test_a_graph_holds_a_buffer_that_was_held_in_its_capture(rank, size, folder):
    _, stream, world = simulate(rank, size, folder)
    buffer = world.allocate(MIB)
    graph = stream._native.begin_capture()
    hold(buffer, until=stream)
    graph.end_capture()
    address = buffer.ptr
    buffer.free()
    stream.synchronize()
    assert world.stats().graph_held_bytes == MIB
    assert world.allocate(MIB).ptr != address
