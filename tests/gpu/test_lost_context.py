"""After a device-side assert every CUDA call fails. Dropping memory and exiting must not."""

import sys

import pytest
from support import run

PROGRAM = """
import gc, sys, time, pinhold, pinhold.torch, torch
pinhold.torch.install(device=sys.argv[1] == "device", max_idle=sys.argv[2])
host, side, graph = pinhold.host(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
out = torch.zeros(2**20, device="cuda")
with torch.cuda.graph(graph):
    out.copy_(torch.ones(2**20, pin_memory=True), non_blocking=True)
sources = [torch.ones(n, pin_memory=True) for n in (9, 2**20)] + [torch.ones(2**20)]
buffers = [host.register(sources[-1]), host.allocate(99, shared=True)]
with torch.cuda.stream(side):
    copies = [source.cuda(non_blocking=True) for source in sources]
host.allocate("64MiB")
try:
    torch._assert_async(out.sum() < 0)
    torch.cuda.synchronize()
except RuntimeError as error:
    print("lost" if "assert" in str(error) else error)
del sources, buffers, copies, out
gc.collect()
host.stats(), pinhold.snapshot(), time.sleep(2.5 * (host.max_idle == 0))
try:
    host.allocate("1GiB")
except pinhold.DriverError:
    pass
print("ended")
"""


@pytest.mark.parametrize("arguments", [("host", "none"), ("device", "0")])
def test_a_program_drops_its_memory_and_ends(arguments):
    done = run(sys.executable, "-c", PROGRAM, *arguments)
    assert (done.returncode, done.stdout.split()) == (0, ["lost", "ended"]), done.stderr
    assert "panicked" not in done.stderr
