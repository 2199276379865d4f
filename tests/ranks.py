"""Tests whose body runs in several real processes, on the GPU where there is one."""

import faulthandler
import importlib
import inspect
import multiprocessing
import os
import resource
import signal
import sys
import time
from multiprocessing.connection import wait
from pathlib import Path

import pytest
from pinhold import symm
from support import eventually

# Ranks are forks of a process that has imported these, and has not started CUDA.
multiprocessing.set_forkserver_preload(["pytest", "torch", "torch.distributed._symmetric_memory"])
_folder = None


def on_ranks(*sizes, killed=(), variables=None):
    """Runs the body on each number of ranks. It may take `world`, `rank`, `size` and `folder`.

    The ranks in `killed` must `die()`. `variables` names a fixture with the ranks' environment.
    """

    def decorate(body):
        @pytest.mark.parametrize("size", sizes)
        def test(size, tmp_path, request, monkeypatch):
            environment = request.getfixturevalue(variables) if variables else {}
            for name, value in environment.items():
                monkeypatch.setenv(name, str(value))
            context = multiprocessing.get_context("spawn" if environment else "forkserver")
            name = (body.__module__, body.__name__)
            ranks = [
                context.Process(target=_run, args=(*name, rank, size, tmp_path))
                for rank in range(size)
            ]
            expected = [-signal.SIGKILL if rank in killed else 0 for rank in range(size)]
            codes = _finish(ranks, expected)
            logs = [(tmp_path / f"log{rank}").read_text() for rank in range(size)]
            assert codes == expected, "\n".join(f"rank {r}:\n{log}" for r, log in enumerate(logs))

        test.body = body
        return test

    return decorate


def _finish(ranks, expected):
    deadline = time.monotonic() + 100
    try:
        for rank in ranks:
            rank.start()
        while (running := [r for r in ranks if r.exitcode is None]) and time.monotonic() < deadline:
            wait([rank.sentinel for rank in running], timeout=0.1)
            if any(r.exitcode not in (None, code) for r, code in zip(ranks, expected, strict=True)):
                deadline = min(deadline, time.monotonic() + 2)
        return [rank.exitcode for rank in ranks]
    finally:
        for rank in ranks:
            if rank.is_alive():
                # It writes where it was stuck.
                os.kill(rank.pid, signal.SIGABRT)
                rank.join(10)
                rank.kill()


def _run(module, name, rank, size, folder):
    global _folder
    _folder = folder
    os.dup2(os.open(folder / f"log{rank}", os.O_WRONLY | os.O_CREAT), 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(sys.__stderr__)
    # A shell's background job inherits an ignored SIGINT, and some tests send one.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ["PINHOLD_TEAM_TIMEOUT"] = "40"
    body = getattr(importlib.import_module(module), name).body
    offered = {"rank": rank, "size": size, "folder": folder}
    wanted = inspect.signature(body).parameters
    if "world" in wanted:
        offered["world"] = symm.init(rank=rank, world_size=size, store=folder / "store")
    body(**{name: offered[name] for name in wanted})


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def tell(news):
    """With `hear`, this orders ranks with no help from pinhold."""
    Path(_folder, news).touch()


def has_heard(news):
    return Path(_folder, news).exists()


def hear(*news):
    assert eventually(lambda: all(map(has_heard, news)), seconds=60), f"never heard {news}"


def gloo(rank, size, folder):
    """Starts torch.distributed, and returns the group of all ranks."""
    import torch.distributed as dist

    dist.init_process_group("gloo", f"file://{folder}/gloo", rank=rank, world_size=size)
    return dist.group.WORLD


def nccl(rank, size, file):
    """The same on NCCL."""
    import torch
    import torch.distributed as dist

    os.environ.update(own_host(rank))
    gpu = torch.device("cuda:0")
    dist.init_process_group("nccl", f"file://{file}", rank=rank, world_size=size, device_id=gpu)
    return dist.group.WORLD


def own_host(rank):
    """NCCL lets ranks share a GPU only if these variables make it take them for separate hosts."""
    return {"NCCL_HOSTID": f"host{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def fill(view, value):
    """Sets every element, and waits until that is done."""
    view[...] = value
    if getattr(view, "is_cuda", False):
        sys.modules["torch"].cuda.current_stream().synchronize()
    return view


def shared(team, world, size, value):
    """Bytes of `value` that every member can read by now, and their handle."""
    array = fill(world.empty(size, "u1"), value)
    return array, team.rendezvous(array)


def values(view):
    return set(view.reshape(-1).tolist())


def address(view):
    return view.data_ptr() if hasattr(view, "data_ptr") else view.ctypes.data
