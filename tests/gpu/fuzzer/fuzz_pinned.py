"""Pinned tensors, which are dropped while their copies are in flight."""

import threading
import traceback

import torch
from fuzz_state import MIB, Slot, State, bytes_of, ramp_sum


class PinnedOps(State):
    def new_pinned(self):
        length, start = self.length(self.options.most_host_mib), self.value()
        return Slot(self.pinned_ramp(length, start), start)

    def upload(self, pinned, start, home):
        skipped = self.rng.choice([0, self.rng.randrange(len(pinned))])
        with self.on(home):
            self.slow()
            return Slot(pinned[skipped:].to("cuda", non_blocking=True), start + skipped, home)

    def keep_on_host(self, slot):
        self.host_slots.append(slot)
        while bytes_of(self.host_slots) > self.options.live_mib * MIB // 2:
            self.op_host_free()

    def op_upload(self):
        source, count = self.new_pinned(), self.rng.choice([1, 1, 2, 3])
        slots = [self.upload(source.tensor, source.start, self.stream()) for _ in range(count)]
        del source
        for slot in slots:
            self.keep(slot)

    def op_tiny_uploads(self):
        home, start = self.stream(), self.value()
        length, parts = self.rng.randint(1, 4000), self.rng.randint(2, 70)
        with self.on(home):
            tensor = torch.empty(length * parts, dtype=torch.int64, device="cuda")
            self.slow()
            for at in range(0, len(tensor), length):
                part = tensor[at : at + length]
                part.copy_(self.pinned_ramp(length, start + at), non_blocking=True)
        self.keep(Slot(tensor, start, home))

    def op_repeated_uploads(self):
        """One size again and again, as a thread's cache keeps it."""
        home, length = self.stream(), self.length(self.options.most_host_mib)
        for _ in range(self.rng.randint(3, 6)):
            start = self.value()
            self.keep(self.upload(self.pinned_ramp(length, start), start, home))

    def op_wide_buffer(self):
        """It leaves an idle segment, from which later blocks get stitches."""
        if self.rng.random() < 0.1:
            torch.empty(self.rng.randint(65, 200) * MIB, dtype=torch.uint8, pin_memory=True)

    def op_brief_thread(self):
        """A thread that exits while its copies are in flight."""

        def body():
            try:
                self.op_tiny_uploads()
            except torch.OutOfMemoryError:
                pass
            except BaseException:
                self.run.fail("error", traceback.format_exc())

        thread = threading.Thread(target=body)
        thread.start()
        thread.join()

    def op_green_upload(self):
        """In a green context the default stream is another one. Only one thread has that stream."""
        if self.options.reader != "green" or self.index != 0:
            return
        home, source = self.streams[0], self.new_pinned()
        with self.on(home):
            self.reader_owner.set_context()
            try:
                slot = self.upload(source.tensor, source.start, home)
                length = len(source.tensor)
                del source
                self.pinned_ramp(length, -4)
            finally:
                self.reader_owner.pop_context()
        self.keep(slot)

    def op_download(self):
        if not self.slots:
            return
        slot = self.rng.choice(self.slots)
        with self.on(slot.home):
            self.slow()
            part = slot.tensor[: self.options.most_host_mib * MIB // 8]
            pinned = part.to("cpu", non_blocking=True)
        self.pinned_traffic += pinned.nbytes
        # Otherwise it is dropped with the write in flight.
        if self.rng.random() < 0.5:
            self.keep_on_host(Slot(pinned, slot.start, ready=slot.home.record_event()))

    def op_host_new(self):
        self.keep_on_host(self.new_pinned())

    def op_host_free(self):
        if not (slot := self.take(self.host_slots)):
            return
        if slot.ready is not None:
            if not slot.ready.query() and self.rng.random() < 0.9:
                return
            slot.ready.synchronize()
        self.counts["host checks"] += 1
        if int(slot.tensor.numpy().sum()) != ramp_sum(len(slot.tensor), slot.start):
            self.run.fail("wrong pinned data", self.index, self.step, slot.tensor.nbytes)
