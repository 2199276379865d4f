"""`pinhold.hold`, on simulated streams and on gloo."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor

import pinhold
import pytest
import torch
import torch.distributed as dist
from ranks import gloo, hear, on_ranks, tell
from support import KIB, eventually, filled, in_a_fork, run

SIZE = 4 * KIB


def unrecorded_upload(stream, out, array):
    stream._native.copy(out._native, array.ctypes.data, len(array), True)


def scribble(host):
    return [filled(host, SIZE, 0xEE) for _ in range(8)]


@pytest.mark.parametrize("ending", ["stream", "host", "drop"])
def test_a_dropped_buffer_is_held_until_its_work_is_done(gpu, simulated, ending):
    main, side, out = gpu.stream(), gpu.stream(), gpu.buffer(SIZE)
    with (pool := simulated.create_pool("sends")).use():
        array = filled(simulated, SIZE, 7)
        unrecorded_upload(side, out, array)
        work = pinhold.hold(array[8:], array[:0], until=side)
        assert (pool.stats().in_flight_bytes, pool.stats().held_bytes) == (SIZE, 0)
        del array
        (row,) = [row for row in pinhold.snapshot() if row["id"] == pool.id]
        assert row["bytes_by_hold"]["collective"] == simulated.stats().collective_held_bytes == SIZE
        scribble(simulated)
        if ending != "drop":
            work.wait(main if ending == "stream" else None)
        del work
        stats = simulated.stats()
        assert (stats.in_flight_bytes, stats.held_bytes) == (0, SIZE * (ending != "host"))
        scribble(simulated)
    (side if ending == "drop" else main).synchronize()
    assert (set(out.read()), simulated.stats().held_bytes) == ({7}, 0)


def test_finished_work_still_holds_until_its_wait_and_holds_add_up(gpu, simulated):
    side, buffer = gpu.stream(), simulated.allocate(SIZE)
    works = [pinhold.hold(buffer, until=side) for _ in range(2)]
    for work in works:
        assert not buffer.is_idle()
        with pytest.raises(pinhold.PinholdError, match=r"Call wait\(\) on its work"):
            buffer.wait()
        in_a_fork(works.clear)
        assert simulated.stats().in_flight_bytes == SIZE
        work.wait()
        work.wait()
    assert buffer.is_idle()


def test_bad_arguments_hold_nothing(gpu, simulated):
    side, buffer = gpu.stream(), simulated.allocate(SIZE)
    for other, until, kind, cause in [
        (bytearray(8), side, ValueError, "not in a live allocation"),
        (3, side, TypeError, "not int"),
        (buffer, None, TypeError, "async_op=True"),
        (buffer, "stream", TypeError, "stream must be"),
    ]:
        with pytest.raises(kind, match=cause):
            pinhold.hold(buffer, other, until=until)
        assert eventually(lambda: simulated.stats().in_flight_bytes == 0)
    work = pinhold.hold(buffer, until=side)
    with pytest.raises(pinhold.DriverError, match="simulated GPU"):
        work.wait(pinhold.testing.SimulatedGpu().stream())
    assert simulated.stats().in_flight_bytes == SIZE


@on_ranks(2)
def test_a_torch_work_holds_until_its_wait_or_its_end(rank, size, folder):
    gloo(rank, size, folder)
    host = pinhold.host()
    for number, (call, is_waited_for) in enumerate(
        [
            (lambda t: dist.all_reduce(t, async_op=True), True),
            (lambda t: dist.all_reduce(t, async_op=True), False),
            (lambda t: dist.isend(t, 0) if rank else dist.irecv(t, 1), False),
        ]
    ):
        if rank == 1:
            hear(f"checked {number}")
        buffer = host.allocate(SIZE)
        # This view keeps nothing alive, as a storage that is resized to nothing does not.
        tensor = torch.frombuffer(
            (ctypes.c_char * SIZE).from_address(buffer.ptr), dtype=torch.uint8
        )
        work = pinhold.hold(tensor.fill_(rank + 1), torch.ones(3), until=call(tensor))
        buffer.free()
        if not is_waited_for:
            del work
        if rank == 0:
            assert host.stats().collective_held_bytes == SIZE
            tell(f"checked {number}")
        if is_waited_for:
            work.wait()
        assert eventually(lambda: host.stats().held_bytes == 0)
        assert set(tensor.tolist()) == {[3, 3, 2][number]}
    dist.barrier()


@on_ranks(2)
def test_a_send_is_waited_for_only_once(rank, size, folder):
    gloo(rank, size, folder)
    host = pinhold.host()
    tensor = torch.from_numpy(filled(host, SIZE, rank))
    for waits in (["held", "held"], ["raw", "held"], ["drop", "raw"], ["raw", "drop"]):
        works = {"raw": dist.isend(tensor, 0) if rank else dist.irecv(tensor, 1)}
        works["held"] = pinhold.hold(tensor, until=works["raw"])
        for name in waits:
            works.pop("held") if name == "drop" else works[name].wait()
        assert eventually(lambda: host.stats().in_flight_bytes == 0)
    assert set(tensor.tolist()) == {1}


@on_ranks(1)
def test_memory_that_cannot_be_held_through_a_resize_says_so(rank, size, folder):
    gloo(rank, size, folder)
    tensor, done = torch.ones(8), dist.barrier(async_op=True)
    work = pinhold.hold(tensor, until=done)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(pinhold.PinholdError, match="resized while the work was using it"):
        work.wait()


LEAVING = """
import sys, time, pinhold, torch, torch.distributed as dist
rank = int(sys.argv[1])
dist.init_process_group("gloo", f"file://{sys.argv[2]}/store", rank=rank, world_size=2)
time.sleep(rank)
tensor = torch.from_numpy(pinhold.host().empty(8, "f4"))
pinhold.hold(tensor, until=dist.all_reduce(tensor, async_op=True))
"""


def test_a_process_may_exit_with_dropped_work_under_way(tmp_path):
    with ThreadPoolExecutor(2) as ranks:
        done = ranks.map(lambda rank: run(sys.executable, "-c", LEAVING, rank, tmp_path), (0, 1))
        assert [(each.returncode, each.stderr) for each in done] == [(0, "")] * 2
