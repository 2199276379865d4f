"""Writes a snapshot with each kind of memory, to the file named. Needs a GPU or the stand-in."""

import sys
import tempfile

import pinhold.torch
import torch
from pinhold import symm

MIB = 2**20


def on_device(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")


pinhold.torch.install(device=True)
host = pinhold.host()
before_the_history = host.allocate(2 * MIB), on_device(3)
pinhold.record_history()

both = on_device(20), on_device(30)
del both
with torch.cuda.use_mem_pool(pool := pinhold.torch.mem_pool("kv")):
    kept = on_device(16)
torch.cuda.empty_cache()
host.allocate(5 * MIB)
with tempfile.TemporaryDirectory() as store, symm.init(rank=0, world_size=1, store=store) as world:
    shared = world.allocate(1000)
    pinhold.dump_snapshot(sys.argv[1])
