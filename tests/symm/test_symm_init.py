"""How ranks meet, and what they leave behind."""

import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch.distributed as dist
from experts import placed
from pinhold import DriverError, TeamError, symm
from ranks import gloo, hear, on_ranks, own_host, shared, tell, values
from support import output_of


def everyones_rank(team, world, rank):
    _, handle = shared(team, world, 8, rank)
    return [values(handle.peer(member)).pop() for member in range(team.size)]


@on_ranks(4)
def test_groups_make_worlds_and_teams(rank, size, folder):
    everyone = gloo(rank, size, folder)
    odd, high = dist.new_group([1, 3]), dist.new_group([1, 2, 3])
    for _ in range(3):
        with symm.init(everyone, timeout=timedelta(seconds=30)) as world:
            assert everyones_rank(world, world, rank) == [0, 1, 2, 3]
    if rank == 0:
        with pytest.raises(TypeError, match="that this rank is in"):
            symm.init(high)
    else:
        world = symm.init(high)
        assert (world.rank, world.size) == (rank - 1, 3)
        with pytest.raises(TeamError, match=r"global ranks \[0\]"):
            world.team(everyone)
        if rank != 2:
            assert everyones_rank(world.team(odd), world, rank) == [1, 3]
    dist.barrier()


@on_ranks(2)
def test_two_worlds_share_their_buffers(world, folder):
    store = dist.FileStore(str(folder / "file"), 2)
    second = symm.init(rank=1 - world.rank, world_size=2, store=store)
    assert everyones_rank(second, world, world.rank) == [1, 0]
    world.barrier()


@on_ranks(3)
def test_a_group_that_spans_nodes_is_refused_and_can_be_split(rank, size, folder):
    os.environ["PINHOLD_NODE"] = "ab"[rank == 1]
    os.environ.update(own_host(rank))
    everyone = gloo(rank, size, folder)
    with pytest.raises(TeamError, match=r"spans nodes.*init_per_node"):
        symm.init(everyone)
    world, across = symm.init_per_node(everyone)
    assert everyones_rank(world, world, rank) == [[0, 2], [1], [0, 2]][rank]
    assert dist.get_process_group_ranks(across) == [[0, 1], [0, 1], [2]][rank]
    dist.all_reduce(total := placed(world, [rank + 1]), group=across)
    assert total.item() == 3
    dist.barrier()


@on_ranks(3)
def test_a_rank_may_give_up_and_try_again_while_another_waits(rank, size, folder):
    for impatient in (0, 1):
        if rank == impatient:
            with pytest.raises(TeamError, match="timed out"):
                symm.init(rank=rank, world_size=size, store=folder, timeout=1)
            tell(f"gave up {impatient}")
        elif rank == 2:
            hear(f"gave up {impatient}")
        with symm.init(rank=rank, world_size=size, store=folder) as world:
            assert everyones_rank(world, world, rank) == [0, 1, 2]


@on_ranks(2)
def test_ranks_that_do_not_match_are_told(rank, folder):
    # Starting the driver can take longer than the timeouts below.
    with symm.init(rank=0, world_size=1, store=folder / f"own {rank}"):
        tell(f"started {rank}")
    hear("started 0", "started 1")
    if rank == 0:
        with pytest.raises(TeamError, match=r"init timed out .* ranks 1, 2"):
            symm.init(rank=0, world_size=3, store=folder, timeout=0.1)
        tell("alone")
    hear("alone")
    store = dist.FileStore(str(folder / "file"), 2)
    if rank == 0:
        store.set("pinhold/rank-info/1", b"\xff nonsense")
        with pytest.raises(TeamError, match="rank 1's entry in the store is malformed"):
            symm.init(rank=0, world_size=2, store=store)
        tell("refused")
    hear("refused")
    # The first to see the difference leaves, so the other may only time out.
    with pytest.raises(TeamError) as caught:
        symm.init(rank=rank, world_size=2 + rank, store=folder, timeout=3)
    if "give every rank the same" in str(caught.value):
        tell("told")
    hear("told")


@pytest.mark.parametrize(
    ("arguments", "kind", "cause"),
    [
        ({"store": None}, TypeError, "either a process group, or all of"),
        ({"process_group": "world"}, TypeError, "either a process group"),
        ({"rank": 1}, ValueError, "rank is 1, but must be from 0 to 0"),
        ({"world_size": 0}, ValueError, "world_size is 0"),
        ({"world_size": 33}, TeamError, "a team can have 32"),
        ({"store": ""}, ValueError, "must be a directory"),
        ({"store": "tcp://host:1"}, ValueError, "must be a directory"),
        ({"store": __file__}, ValueError, "cannot be a directory"),
        ({"store": {}}, TypeError, "not dict"),
        ({"timeout": -1}, ValueError, "above 0"),
        ({"backend": "rocm"}, ValueError, "must be one of"),
        ({"device": 99}, DriverError, "99"),
    ],
)
def test_bad_arguments_of_init_are_named(arguments, kind, cause, tmp_path):
    with pytest.raises(kind, match=cause):
        symm.init(**{"rank": 0, "world_size": 1, "store": tmp_path} | arguments)


@pytest.mark.parametrize(("text", "cause"), [(" 0.05s ", "after 50ms"), ("soon", "TEAM_TIMEOUT")])
def test_the_variable_sets_the_timeout(text, cause, tmp_path, monkeypatch):
    monkeypatch.setenv("PINHOLD_TEAM_TIMEOUT", text)
    with pytest.raises((TeamError, ValueError), match=cause):
        symm.init(rank=0, world_size=2, store=tmp_path, backend="cpu")


RANK = """
import os, sys
from pinhold import symm
world = symm.init(rank=int(sys.argv[1]), world_size=2, store=sys.argv[2], timeout=60)
buffer = world.allocate(100)
view = world.rendezvous(buffer).peer(0)
assert "torch" not in sys.modules
world.barrier()
if world.rank:
    os.kill(os.getpid(), 9)
"""


def test_an_exit_or_a_kill_leaves_no_file(tmp_path):
    before = set(os.listdir("/dev/shm"))
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    commands = [[sys.executable, "-c", RANK, rank, tmp_path] for rank in "01"]
    ranks = [subprocess.Popen(c, env=environment, stderr=subprocess.PIPE) for c in commands]
    assert [rank.communicate(timeout=90)[1] for rank in ranks] == [b"", b""]
    assert [rank.returncode for rank in ranks] == [0, -9]
    assert not list(tmp_path.iterdir())
    assert not {name for name in set(os.listdir("/dev/shm")) - before if "pinhold" in name}


def test_importing_starts_nothing():
    code = "import os, sys, pinhold.symm; print('torch' in sys.modules, pinhold.pools())"
    assert output_of(sys.executable, "-c", code) == "False []"
    code = "import sys, pinhold; print('pinhold.torch' in sys.modules)"
    assert output_of(sys.executable, "-c", code) == "False"
