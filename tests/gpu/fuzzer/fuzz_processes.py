"""Tensors that go to another process and come from it, and that process's death."""

import multiprocessing

import torch
from fuzz_state import Slot, State, ramp_sum

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch"])
MOST_KEPT = 3


def partner(pipe, allocator):
    """Sums each tensor just before it drops it, on a side stream that nothing waits for."""
    if allocator != "stock":
        import pinhold.torch

        pinhold.torch.install(device=allocator == "device")
    kept, side = [], torch.cuda.Stream()
    while True:
        match pipe.recv():
            case None:
                return
            case "keep", tensor, start:
                kept.append((tensor, start))
                del tensor
                pipe.send(None)
            case "drop", index:
                tensor, start = kept.pop(index)
                side.wait_stream(torch.cuda.current_stream())
                with side:
                    torch.cuda._sleep(1_000_000)
                    total = tensor.sum()
                # Stock torch waits only as it closes the last tensor of a segment.
                if allocator != "device":
                    side.synchronize()
                wanted = ramp_sum(len(tensor), start)
                del tensor
                with side:
                    pipe.send(total.item() == wanted)
            case "make", length, start:
                torch.cuda.empty_cache()
                pipe.send(torch.arange(start, start + length, device="cuda"))


class ProcessOps(State):
    pipe = None

    def ask(self, *message):
        if self.pipe is None:
            self.pipe, theirs = CONTEXT.Pipe()
            arguments = theirs, self.options.allocator
            self.process = CONTEXT.Process(target=partner, args=arguments, daemon=True)
            self.process.start()
            self.kept_there = 0
        # torch makes calls here that a capture on another thread bars.
        with self.run.gate.alone():
            self.pipe.send(message)
            return self.pipe.recv()

    def op_export(self):
        if slot := self.take(self.slots):
            with self.on(slot.home):
                self.slow()
                self.ask("keep", slot.tensor, slot.start)
            self.kept_there += 1
            del slot
            self.drop_there(MOST_KEPT)

    def drop_there(self, most_left):
        while self.pipe and self.kept_there > most_left:
            if not self.ask("drop", self.rng.randrange(self.kept_there)):
                self.run.fail("wrong data in a receiver", self.index, self.step)
            self.kept_there -= 1
            self.counts["receiver checks"] += 1

    def end_partner(self):
        self.drop_there(0)
        if self.pipe:
            self.pipe.send(None)
            self.process.join()

    def op_import(self, after_opening=lambda: None):
        home, start = self.stream(), self.value()
        with self.on(home):
            slot = Slot(self.ask("make", self.length(self.options.most_mib), start), start, home)
            after_opening()
            try:
                self.check(slot)
            finally:
                with self.run.gate.alone():
                    del slot

    def op_kill_partner(self):
        """It dies as a sender and a receiver. Stock torch would lose its blocks for good."""

        def kill():
            self.process.kill()
            self.process.join()
            self.pipe = None
            self.counts["deaths"] += 1

        if self.options.allocator == "device":
            self.op_import(kill)
