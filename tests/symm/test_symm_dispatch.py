"""Dispatch and combine. With no GPU, some also run the kernels in Triton's interpreter."""

import os
import signal

import numpy as np
import pytest
import torch
from experts import check_round_trip, placed
from pinhold import OutOfMemoryError, TeamError, symm
from pinhold.symm import _exchange
from ranks import die, fill, on_ranks, values
from support import MIB, eventually


@on_ranks(1, 3, 8)
def test_rows_go_to_their_experts_and_back(world):
    for seed in range(24 if world.size == 3 else 4):
        check_round_trip(world, world, seed, tensors=seed % 3 == 0)
    assert symm.num_active_allocations() == 0


@on_ranks(4)
def test_two_teams_run_different_numbers_of_rounds_at_once(world):
    team = world.team([0, 2] if world.rank % 2 == 0 else [1, 3])
    for seed in range(5 if world.rank % 2 else 20):
        check_round_trip(world, team, seed + 100 * (world.rank % 2), tensors=False)
    check_round_trip(world, world, 4, tensors=False)
    team.close()
    world.barrier()
    assert eventually(lambda: world.stats().held_bytes == 0)


def check_faults(world):
    x = placed(world, np.ones((4, 2), "f4"))
    with pytest.raises(TeamError, match=r"needs 6 rows on rank 1, .* capacity there is 5"):
        world.dispatch(x, [1, 3], capacity=5)
    with pytest.raises(TeamError, match="needs 8 rows on rank 1"):
        world.dispatch(x, [1, 3], capacity=7, align=4)
    out, route = world.dispatch(x, [4, 0], capacity=7 - world.rank, check=False)
    assert not any(array.any() for array in (out, route.counts, route.offsets))
    assert world.combine(out + 1, route).tolist() == [[0, 0]] * 4
    for _ in range(2):
        with pytest.raises(TeamError, match="needs 8 rows on rank 0"):
            route.check()
    for bad in ([5, -1], [1, 2], [3, 2], [2**63 - 1, 2**63 - 1]):
        kind, cause = [(TeamError, "splits of rank 1"), (ValueError, "the 4 rows")][world.rank]
        with pytest.raises(kind, match=cause):
            world.dispatch(x, bad if world.rank else [2, 2], capacity=100)
    check_round_trip(world, world, 8, tensors=True)


@on_ranks(2)
def test_too_small_a_capacity_and_bad_splits_fail_everywhere(world):
    check_faults(world)


@on_ranks(3)
def test_the_kernels_agree_with_the_reference_in_the_interpreter(rank, size, folder):
    os.environ["TRITON_INTERPRET"] = "1"
    from pinhold.torch._device_transport import DeviceTransport

    _exchange.make_transport = DeviceTransport
    world = symm.init(rank=rank, world_size=size, store=folder, backend="cpu")
    for seed in range(12):
        check_round_trip(world, world, seed, tensors=True)
    assert isinstance(world._exchange.transport, DeviceTransport)
    if rank < 2:
        check_faults(symm.init(rank=rank, world_size=2, store=folder / "two", backend="cpu"))


@on_ranks(2)
def test_each_is_the_others_backward(world):
    me = world.rank
    splits = placed(world, [[[1, 0], [2, 3]], [[0, 2], [1, 1]]][me])
    x = placed(world, np.arange(3.0 * splits.sum().item()).reshape(-1, 3) + 50 * me)
    x.requires_grad_()
    out, route = world.dispatch(x, splits, capacity=10, align=2)
    weights = placed(world, [2.0 + 2 * me, 3.0 + 2 * me]).requires_grad_()
    rows = weights.repeat_interleave(route.offsets.diff())
    y = world.combine(out * torch.nn.functional.pad(rows, (0, 10 - len(rows)))[:, None], route)
    scale = placed(world, [2.0, 3.0, 4.0, 5.0]).repeat_interleave(splits.view(-1))[:, None]
    assert torch.equal(y, x * scale)

    gradient, of_weights = torch.autograd.grad((y**2).sum(), [x, weights], create_graph=True)
    assert torch.equal(gradient, 2 * x * scale**2)
    by_expert = [(out[a:b] ** 2).sum() for a, b in route.offsets.unfold(0, 2, 1).tolist()]
    assert torch.equal(of_weights, 2 * weights * torch.stack(by_expert))
    gradient.sum().backward()
    assert torch.equal(x.grad, (2 * scale**2).expand_as(x))


@on_ranks(2)
def test_combine_takes_other_shapes_and_earlier_routes(world):
    x = placed(world, np.arange(12).reshape(3, 4) + 100 * world.rank).T
    first, early = world.dispatch(x, [1, 3], capacity=6)
    second, late = world.dispatch(x.bfloat16(), [[2, 0, 1], [0, 0, 1]], capacity=600)
    assert torch.equal(world.combine(first.repeat(1, 5000), early), x.repeat(1, 5000))
    assert torch.equal(world.combine(second[:, 1] > 5, late), x[:, 1] > 5)
    assert world.combine(first[:, :0], early).shape == (4, 0)


@on_ranks(2)
def test_members_that_disagree_are_told_and_go_on(world):
    me, x = world.rank, placed(world, np.ones((2, 4), "f4"))
    out, routes = zip(*(world.dispatch(x, [1, 1], capacity=2) for _ in range(2)), strict=True)
    for call, cause in [
        (lambda: world.dispatch(x[:, me:], [1, 1], capacity=2), "0 has 16, rank 1 has 12"),
        (lambda: world.dispatch([x, x.int()][me], [1, 1], capacity=2), "same dtype"),
        (lambda: world.dispatch(x, [1, 1] + [0, 0] * me, capacity=2), "number of experts"),
        (lambda: world.dispatch(x, [1, 1], capacity=2, align=1 + me), "alignment"),
        (lambda: world.combine(out[0], routes[me]), "same route"),
        (
            lambda: world.combine(x, routes[0]) if me else world.dispatch(x, [1, 1], capacity=2),
            "rank 0 is in dispatch, rank 1 is in combine",
        ),
        (
            lambda: world.combine(x, routes[0]) if me else world.rendezvous(world.allocate(8)),
            "another kind of call",
        ),
    ]:
        with pytest.raises(TeamError, match=cause):
            call()
    check_round_trip(world, world, 4, tensors=True)


@on_ranks(2)
def test_bad_arguments_are_refused_at_once(world):
    x = placed(world, np.ones((2, 4), "f4"))
    out, route = world.dispatch(x, [1, 1], capacity=2)
    alone = world.team([world.rank])
    for call, kind, cause in [
        (lambda: world.dispatch([1, 2], [1, 1], capacity=2), TypeError, "not list"),
        (lambda: world.dispatch(x[0, 0], [1, 1], capacity=2), ValueError, "scalar"),
        (lambda: world.dispatch(x.to("meta"), [1, 1], capacity=2), ValueError, "is on meta"),
        (lambda: world.dispatch(x.to_sparse(), [1, 1], capacity=2), TypeError, "dense"),
        (lambda: world.dispatch(x, [1, 1, 0], capacity=2), ValueError, r"shape \(3,\)"),
        (lambda: world.dispatch(x, [[1, 1]], capacity=2), ValueError, r"shape \(1, 2\)"),
        (lambda: world.dispatch(x, [], capacity=2), ValueError, "shape"),
        (lambda: world.dispatch(x, [1.0, 1.0], capacity=2), TypeError, "integers"),
        (lambda: world.dispatch(x, [0] * 5000, capacity=2), ValueError, "to 4096"),
        (lambda: world.dispatch(x, [1, 1], capacity=-1), ValueError, "capacity is -1"),
        (lambda: world.dispatch(x, [1, 1], capacity=2, align=0), ValueError, "align is 0"),
        (lambda: world.combine(out[1:], route), ValueError, "the route's capacity, 2"),
        (lambda: world.combine(out, None), TypeError, "route must be"),
        (lambda: alone.combine(out, route), ValueError, "another team's"),
    ] * (world.rank == 0):
        with pytest.raises(kind, match=cause):
            call()
    assert torch.equal(world.combine(out, route), x)


@on_ranks(2)
def test_a_member_that_lacks_memory_fails_the_call_and_not_the_team(world):
    x = placed(world, np.ones((2, 1024), "f4"))
    if world.rank == 1:
        real = world._exchange.endpoint

        class Full:
            def allocate_internal(self, size):
                return real.allocate_internal(2**62)

            def __getattr__(self, name):
                return getattr(real, name)

        world._exchange._open_endpoint = Full()
    kind, cause = [(TeamError, r"ranks \[1\] lack"), (OutOfMemoryError, "symmetric")][world.rank]
    with pytest.raises(kind, match=cause):
        world.dispatch(x, [1, 1], capacity=2)
    if world.rank == 1:
        world._exchange._open_endpoint = real
    check_round_trip(world, world, 4, tensors=True)


@on_ranks(3, killed=[1])
def test_survivors_dispatch_in_a_new_team(world):
    check_round_trip(world, world, 4, tensors=True)
    world.barrier()
    if world.rank == 1:
        die()
    with pytest.raises(TeamError, match="rank 1 exited"):
        check_round_trip(world, world, 4, tensors=True)
    check_round_trip(world, world.team([0, 2]), 8, tensors=True)


@on_ranks(2)
def test_a_call_that_is_broken_off_fails_the_team(world):
    x = placed(world, np.ones((2, 4), "f4"))
    for step in ("attach", "fill_plan"):
        team, kind, cause = world.team([0, 1]), TeamError, "broke off a collective on rank 1"
        if world.rank == 1:
            setattr(team._exchange.transport, step, lambda *_: signal.raise_signal(signal.SIGINT))
            kind, cause = KeyboardInterrupt, None
        with pytest.raises(kind, match=cause):
            team.dispatch(x, [1, 1], capacity=2)
        with pytest.raises(TeamError, match="has failed"):
            team.dispatch(x, [1, 1], capacity=2)
    check_round_trip(world, world.team([0, 1]), 4, tensors=True)


@on_ranks(2)
def test_asynchronous_calls_hold_their_input_until_the_wait(world):
    for is_waited_for in (True, False):
        x = fill(world.empty((256, 1024), torch.float32), world.rank + 1)
        work = world.dispatch_async(x, [128, 128], capacity=256)
        del x
        stats = world.stats()
        assert (stats.in_flight_bytes, stats.collective_held_bytes) == (MIB, MIB)
        if is_waited_for:
            out, route = work.wait()
            assert out[::128, 0].tolist() == [1, 2]
            assert values(world.combine_async(out, route).wait()) == {world.rank + 1}
        del work
        assert eventually(lambda: world.stats().held_bytes + world.stats().in_flight_bytes == 0)

    x = placed(world, np.ones((2, 3), "f4")).requires_grad_()
    out, route = world.dispatch_async(x, [1, 1], capacity=2).wait()
    world.combine_async(3 * out, route).wait().sum().backward()
    assert values(x.grad) == {3}
    work = world.dispatch_async(x, [2, 0], capacity=2)
    with pytest.raises(TeamError, match="needs 4 rows"):
        work.wait()
