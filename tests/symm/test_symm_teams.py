"""Teams, barriers and signals on the host, and ranks that fail."""

import os
import signal
import threading
import time

import pytest
from pinhold import NotInitializedError, TeamError, symm
from ranks import die, fill, has_heard, hear, on_ranks, shared, tell, values
from support import KIB, eventually


@on_ranks(2, 5)
def test_no_member_passes_a_barrier_early(world):
    array, handle = shared(world, world, 8, 0)
    views = [handle.peer(rank) for rank in world.ranks]
    for turn in range(1, 100):
        world.barrier()
        fill(array, turn)
        world.barrier()
        assert [values(view) for view in views] == [{turn}] * world.size


@on_ranks(3)
def test_signals_order_a_ring_and_are_never_merged(world):
    after, before = (world.rank + 1) % 3, (world.rank - 1) % 3
    array, handle = shared(world, world, 8, 0)
    for turn in range(1, 50):
        fill(handle.peer(after), turn)
        world.put_signal(after)
        world.wait_signal(before)
        assert values(array) == {turn}
        world.put_signal(before, channel=1)
        world.wait_signal(after, channel=1)
    world.barrier()
    world.put_signal(after)
    with pytest.raises(TeamError, match=f"put_signal timed out .* rank {after}"):
        world.put_signal(after, timeout=0.05)
    world.barrier()
    world.wait_signal(before)
    with pytest.raises(TeamError, match=f"wait_signal timed out .* rank {before}"):
        world.wait_signal(before, timeout=0.05)
    world.barrier()


@on_ranks(6)
def test_a_team_works_while_others_are_stopped_busy_or_gone(world, folder):
    if world.rank == 0:
        return
    if world.rank == 1:
        (folder / "pid").write_text(str(os.getpid()))
        tell("stopping")
        os.kill(os.getpid(), signal.SIGSTOP)
        return
    hear("stopping")
    team = world.team([2, 4] if world.rank % 2 == 0 else [5, 3])
    assert team.ranks[team.rank] == world.rank
    for turn in range(3 if world.rank % 2 else 40):
        _, handle = shared(team, world, KIB, turn + world.rank)
        assert [values(handle.peer(r)) for r in (0, 1)] == [{turn + r} for r in team.ranks]
        team.barrier()
    tell(f"done {world.rank}")
    if world.rank == 2:
        hear("done 3", "done 4", "done 5")
        os.kill(int((folder / "pid").read_text()), signal.SIGCONT)


@on_ranks(3)
def test_overlapping_teams_share_a_buffer_and_no_signal(world):
    array = fill(world.empty(64, "u1"), world.rank)
    teams = [world.team(ranks) for ranks in ([0, 1], [1, 2], [0, 1, 2]) if world.rank in ranks]
    assert world.team(teams[0].ranks) is teams[0]
    for team in [*teams, world]:
        handle = team.rendezvous(array)
        assert [values(handle.peer(r)) for r in range(team.size)] == [{r} for r in team.ranks]
    if world.rank == 0:
        teams[0].put_signal(1)
    world.barrier()
    if world.rank == 1:
        for team, channel in [(world, 0), (teams[2], 0), (teams[0], 1)]:
            with pytest.raises(TeamError, match="timed out"):
                team.wait_signal(0, channel=channel, timeout=0.05)
        teams[0].wait_signal(0)
    world.barrier()


@on_ranks(2)
def test_an_absent_rank_is_named_and_may_still_come(world):
    for present in (0, 1):
        if world.rank == present:
            for call, *arguments in [(world.barrier,), (world.team, [0, 1])]:
                with pytest.raises(
                    TeamError, match=rf"after 100ms, waiting for rank {1 - present}"
                ):
                    call(*arguments, timeout=0.1)
            tell(f"gave up {present}")
        hear(f"gave up {present}")
    world.barrier()
    world.team([0, 1]).barrier()


@on_ranks(3, killed=[1])
def test_survivors_name_a_killed_rank_and_form_a_new_team(world):
    array, handle = shared(world, world, KIB, world.rank + 1)
    view = handle.peer(1)
    world.barrier()
    if world.rank == 1:
        # A forked worker keeps its parent's sockets open.
        if os.fork() == 0:
            eventually(lambda: has_heard("done"))
            os._exit(0)
        die()
    for call, *arguments in [
        (world.barrier,),
        (world.wait_signal, 1),
        (world.rendezvous, world.allocate(8)),
    ]:
        with pytest.raises(TeamError, match="rank 1 exited"):
            call(*arguments)
    with pytest.raises(TeamError, match="rank 1 exited"):
        world.team([1, world.rank])
    assert values(view) == {2}
    team = world.team([0, 2])
    assert values(team.rendezvous(array).peer(1)) == {3}
    del array, view, arguments
    assert eventually(lambda: world.stats().held_bytes == 0)
    team.barrier()
    tell("done")


@on_ranks(2)
def test_a_signal_outlives_its_sender(world):
    if world.rank == 1:
        return world.put_signal(0)
    with pytest.raises(TeamError, match="rank 1"):
        world.barrier()
    world.wait_signal(1)


@on_ranks(2)
def test_a_closed_team_is_left_and_can_be_formed_again(world):
    for _ in range(20):
        team = world.team([0, 1])
        _, handle = shared(team, world, 8, world.rank)
        assert values(handle.peer(1)) == {1}
        if world.rank == 1:
            with pytest.raises(TeamError, match="rank 0 left the team"):
                team.barrier()
        else:
            team.close()
    world.barrier()


@on_ranks(2)
def test_ctrl_c_interrupts_every_wait_and_the_team_goes_on(world, folder):
    buffer = world.allocate(8)
    for call, *arguments in [
        (world.barrier,),
        (world.wait_signal, 1),
        (world.rendezvous, buffer),
        (world.team, [0, 1]),
        (lambda: symm.init(rank=0, world_size=2, store=folder),),
    ] * (world.rank == 0):
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            call(*arguments)
    tell(f"ready {world.rank}")
    hear("ready 0")
    assert world.team([0, 1]).rendezvous(buffer).peer(1).nbytes == 8
    world.barrier()


@on_ranks(2)
def test_threads_use_channels_at_once_and_close_wakes_them(world):
    counts, errors = [0] * 4, []

    def run(channel):
        for _ in range(50):
            world.barrier(channel=channel)
            counts[channel] += 1
        if world.rank == 0:
            with pytest.raises(NotInitializedError) as caught:
                world.wait_signal(1, channel=channel)
            errors.append(caught.value)

    threads = [threading.Thread(target=run, args=(channel,)) for channel in range(4)]
    for thread in threads:
        thread.start()
    assert eventually(lambda: counts == [50] * 4)
    time.sleep(0.05)
    if world.rank == 0:
        world.close()
        assert eventually(lambda: len(errors) == 4)
        tell("closed")
    hear("closed")
