"""What only real streams, graphs and kernels can show."""

import gc

import numpy as np
import pinhold.torch
import pytest
import torch
from experts import Case, check_round_trip, placed
from gpu_support import stall
from pinhold import CaptureError, TeamError, symm
from ranks import die, fill, hear, on_ranks, shared, tell, values
from support import MIB, eventually

pytestmark = pytest.mark.kernels
current = torch.cuda.current_stream


def load_kernels():
    """Loading a kernel can wait for the others."""
    torch.cuda._sleep(1)
    fill(torch.empty(MIB, dtype=torch.uint8, device="cuda"), 1).clone()
    torch.cuda.synchronize()


@on_ranks(2, 4)
def test_stream_barriers_and_signals_order_kernels_in_many_replays(world):
    after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    mine = fill(world.empty(MIB, torch.int32), 0)
    handle = world.rendezvous(mine)
    wrong = torch.zeros((), dtype=torch.int64, device="cuda")

    def step():
        torch.cuda._sleep(20_000 * world.rank)
        mine.add_(1)
        world.barrier(current())
        wrong.add_((handle.peer(before) != mine).sum())
        world.put_signal(before, current())
        world.wait_signal(after, current())

    for _ in range(20):
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    for _ in range(300):
        graph.replay()
    assert (wrong.item(), values(mine)) == (0, {320})
    world.check()


@on_ranks(3)
def test_a_waiting_stream_holds_up_no_other_team(world):
    load_kernels()
    teams = {r: world.team([0, r]) for r in (1, 2) if world.rank in (0, r)}
    for _ in range(17):
        world.team([world.rank]).close()
        torch.cuda.synchronize()
        world.stats()
    if world.rank == 2:
        hear("done")
    if world.rank != 1:
        teams[2].barrier(waiting := torch.cuda.Stream())
    if world.rank != 2:
        with torch.cuda.stream(torch.cuda.Stream()):
            for turn in range(20):
                # These frees and new segments must not queue anything behind the waiting stream.
                _, handle = shared(teams[1], world, (1 + turn) * MIB, turn + world.rank)
                teams[1].barrier(current())
                assert values(handle.peer(1)[:64]) == {turn + 1}
        for _ in range(3000):
            teams[1].rendezvous(world.allocate(1024))
            world.stats()
        # Nor may the control blocks of closed teams be unpinned now.
        world.team([world.rank])
        if world.rank == 0:
            assert not waiting.query()
            tell("done")
    torch.cuda.synchronize()
    for team in teams.values():
        team.check()


@on_ranks(2)
def test_a_peers_queued_kernels_hold_my_bytes_on_any_stream(world):
    import cupy

    load_kernels()
    foreign = cupy.cuda.Stream(non_blocking=True)
    for stream in (
        current(),
        torch.cuda.Stream(priority=-2),
        torch.cuda.ExternalStream(foreign.ptr),
    ):
        array, handle = shared(world, world, MIB, world.rank + 1)
        view, seen = handle.peer(0), torch.empty_like(array)
        with torch.cuda.stream(stream):
            if world.rank == 1:
                stall()
                stall()
            seen.copy_(view)
        if stream.cuda_stream == foreign.ptr:
            world.record_stream(view, stream)
        del array, view
        # A fence that missed the stream would pass now, and the second call would find that out.
        world.stats()
        if stream != current():
            current().synchronize()
        world.stats()
        world.barrier()
        if world.rank == 0:
            torch.cuda.synchronize()
            assert world.stats().peer_held_bytes == MIB
            assert all(fill(other, 0xEE)[0] for other in [world.empty(MIB, "u1") for _ in range(8)])
        torch.cuda.synchronize()
        assert values(seen) == {1}
        assert eventually(lambda: world.stats().held_bytes == 0)
        world.barrier()


@on_ranks(1)
def test_frees_make_no_streams_and_wait_for_those_made_later(world):
    load_kernels()
    array, seen = fill(world.empty(MIB, "u1"), 1), torch.empty(MIB, dtype=torch.uint8).cuda()
    with pytest.raises(ZeroDivisionError):
        _ = [world.allocate(MIB), 1 / 0]
    assert symm.num_active_allocations() == 1
    assert torch.Stream(stream_id=3, device_index=0, device_type=1).native_handle == 0
    with torch.cuda.stream(torch.cuda.Stream()):
        stall()
        stall()
        seen.copy_(array)
    del array
    assert world.trim() == 0
    assert world.stats().stream_held_bytes >= MIB
    torch.cuda.synchronize()
    assert values(seen) == {1}


@on_ranks(2)
def test_a_graph_holds_the_peer_view_that_it_captured(world):
    array, handle = shared(world, world, MIB, world.rank + 1)
    graph = torch.cuda.CUDAGraph()
    if world.rank == 1:
        with torch.cuda.graph(graph):
            seen = handle.peer(0).clone()
            del array
    else:
        del array
    world.barrier()
    stats = world.stats()
    assert [stats.peer_held_bytes, stats.graph_held_bytes][world.rank] == MIB
    others = [fill(world.empty(MIB, "u1"), 0xEE) for _ in range(8)]
    world.trim()
    world.barrier()
    if world.rank == 1:
        graph.replay()
        assert values(seen) == {1}
    del graph, others
    assert eventually(lambda: world.stats().held_bytes == 0)
    world.barrier()


@on_ranks(1)
def test_other_libraries_borrow_a_buffer_and_keep_it(world):
    import cupy

    buffer = world.allocate(100)
    with pytest.raises(BufferError, match="on GPU 0"):
        memoryview(buffer)
    with pytest.raises(BufferError, match="only be exported"):
        buffer.__dlpack__(copy=True)
    buffer.__dlpack__()
    array, tensor = cupy.from_dlpack(buffer), fill(torch.from_dlpack(buffer), 7)
    buffer.free()
    del tensor
    assert (symm.num_active_allocations(), values(array)) == (1, {7})
    del array
    assert symm.num_active_allocations() == 0
    assert world.gpus == (f"GPU-{torch.cuda.get_device_properties(0).uuid}",)


@on_ranks(3, killed=[2])
def test_survivors_of_a_kill_keep_their_context(world):
    array, handle = shared(world, world, MIB, world.rank + 1)
    view = handle.peer(2)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        world.barrier(current(), timeout=1000)
        seen = view.clone()
    if world.rank == 2:
        hear("queued 0", "queued 1")
        die()
    for _ in range(3):
        graph.replay()
        world.barrier(current(), timeout=1000)
    tell(f"queued {world.rank}")
    torch.cuda.synchronize()
    with pytest.raises(TeamError, match="rank 2 exited"):
        world.barrier(current())
    graph.replay()
    assert values(seen) == values(view) == {3}
    team = world.team([0, 1])
    assert values(team.rendezvous(array).peer(1)) == {2}
    check_round_trip(world, team, 4, tensors=True)


@on_ranks(2)
def test_a_stream_is_released_at_its_deadline(world):
    if world.rank == 0:
        world.barrier(current(), timeout=0.3)
        torch.cuda.synchronize()
        tell("released")
    hear("released")
    with pytest.raises(TeamError, match="rank 1 did not arrive"):
        world.check()
    # Once rank 1 has closed the team, the message says that it has left.
    tell(f"checked {world.rank}")
    hear("checked 0")
    world.close()
    gc.collect()
    assert values(torch.ones(4, device="cuda")) == {1}


@on_ranks(2)
def test_a_captured_round_trip_follows_fresh_splits_and_reports_overflow(world):
    me, rows, capacity = world.rank, 40, 60

    def case(seed, weights=(0.25,) * 4):
        rng = np.random.default_rng(seed)
        splits = rng.multinomial(rows, weights, 2).reshape(2, 2, 2)
        return Case(splits, list(rng.integers(1, 99, (2, rows, 16)).astype("f4")), 4)

    x = placed(world, case(0).tokens[me]).requires_grad_()
    splits = placed(world, case(0).splits[me])

    def step(capacity):
        out, route = world.dispatch(x, splits, capacity=capacity, align=4)
        y = world.combine(out * 2, route)
        return out.detach(), route, y.detach(), *torch.autograd.grad(y, x, x.detach())

    def replay(case):
        x.detach().copy_(placed(world, case.tokens[me]))
        splits.copy_(placed(world, case.splits[me]))
        graph.replay()

    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        step(56)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        # The larger capacity makes the staging area grow during the capture.
        world.dispatch(x, splits, capacity=50_000)
        out, route, y, gradient = step(capacity)
        with pytest.raises(CaptureError, match="after a replay"):
            route.check()
        with pytest.raises(CaptureError, match="splits must be a tensor"):
            world.dispatch(x, [10] * 4, capacity=capacity)
    route.check()
    for seed in range(1, 20):
        if seed == 10:
            # The graph must keep the area that it captured.
            world.dispatch(x, splits, capacity=500_000)
            world.trim()
        replay(fresh := case(seed))
        route.check()
        assert out.tolist() == fresh.expected(me, capacity)[0].tolist()
        assert y.tolist() == gradient.tolist() == (2 * x).tolist()

    for replays_after in (0, 1):
        replay(case(0, (0, 0, 1, 0)))
        assert values(out) == values(y) == {0}
        for _ in range(replays_after):
            replay(case(1))
        with pytest.raises(TeamError, match="needs 80 rows on rank 1"):
            route.check()
    route.check()


@on_ranks(2)
def test_calls_on_two_streams_take_turns_at_the_staging_area(world):
    rows, streams = 4096, [torch.cuda.Stream(), torch.cuda.Stream()]
    splits = placed(world, [rows // 2] * 2)
    xs = [torch.full((rows, 1024), turn + 1.0, device="cuda") for turn in range(12)]
    world.dispatch(xs[0], splits, capacity=rows)
    outs = []
    for turn, x in enumerate(xs):
        with torch.cuda.stream(streams[turn % 2]):
            torch.cuda._sleep(5_000_000 * ((turn + world.rank) % 2))
            outs.append(world.dispatch(x, splits, capacity=rows, check=False)[0])
    torch.cuda.synchronize()
    assert all(map(torch.equal, outs, xs))


def check_overlap(world):
    rows, me = 2048, world.rank
    splits = placed(world, [rows // 2] * 2)

    def step(value):
        x = torch.ones(rows, 1024, device="cuda") * value
        start, work = x.data_ptr(), world.dispatch_async(x, splits, capacity=rows, check=False)
        del x
        junk = torch.full((rows, 1024), -1.0, device="cuda")
        out, route = work.wait()
        later = [torch.full_like(junk, -1) for _ in range(3)]
        assert junk.data_ptr() != start
        assert start in [tensor.data_ptr() for tensor in later]
        return out[:: rows // 2, 0], world.combine_async(out, route).wait()

    value = torch.full((), me + 1.0, device="cuda")
    step(value)
    # Rank 0's side stream now waits in a barrier, while its main stream goes on.
    if me == 1:
        stall()
    firsts, back = step(value)
    assert (firsts.tolist(), values(back)) == ([1, 2], {me + 1})

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        firsts, back = step(value)
        # Dropped with no wait, and the capture can still end.
        world.dispatch_async(back, splits, capacity=rows)
    for turn in range(5):
        value.fill_(10 * turn + me)
        graph.replay()
        assert (firsts.tolist(), values(back)) == ([10 * turn, 10 * turn + 1], {10 * turn + me})


@on_ranks(2)
def test_asynchronous_calls_overlap_and_are_captured_on_torchs_allocator(world):
    check_overlap(world)


@on_ranks(2)
def test_asynchronous_calls_overlap_and_are_captured_on_ours(rank, size, folder):
    pinhold.torch.install(device=True)
    check_overlap(symm.init(rank=rank, world_size=size, store=folder))
