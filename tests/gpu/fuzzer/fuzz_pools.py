"""`MemPool`s that their tensors outlive, trims, shortage and figures."""

import contextlib
import itertools

import torch
from fuzz_state import MIB, Slot, State

MOST_POOLS = 2


class PoolOps(State):
    def op_pool_new(self):
        home, start = self.stream(), self.value()
        length = self.length(self.options.most_mib / 4)
        with self.run.gate.shared():
            if len(self.pools) < MOST_POOLS:
                self.pools.append(torch.cuda.MemPool())
            with self.on(home), torch.cuda.use_mem_pool(self.rng.choice(self.pools)):
                try:
                    slot = Slot(self.ramp(length, start), start, home)
                # Its traceback would keep the pool past the gate.
                except torch.OutOfMemoryError:
                    return
        self.keep(slot)

    def op_pool_drop(self):
        with self.outside_captures():
            self.take(self.pools)

    def op_empty_cache(self):
        with self.outside_captures():
            torch.cuda.empty_cache()

    def op_empty_host_cache(self):
        with self.outside_captures(of_device=False):
            torch._C._host_emptyCache()

    def op_exhaust(self):
        hoard = []
        with self.on(self.stream()):
            with contextlib.suppress(torch.OutOfMemoryError):
                while len(hoard) < 100:
                    length, start = self.rng.randint(32, 256) * MIB // 8 + 3, self.value()
                    hoard.append((self.ramp(length, start), start))
            while hoard:
                self.expect(*hoard.pop())

    def op_stats(self):
        torch.cuda.memory_stats()
        torch.cuda.host_memory_stats()
        segments = sorted((s["address"], s["total_size"]) for s in torch.cuda.memory_snapshot())
        if any(start + size > later for (start, size), (later, _) in itertools.pairwise(segments)):
            self.run.fail("segments overlap")
