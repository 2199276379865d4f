"""Device tensors, and the ways in which programs use them on a second stream."""

import contextlib
import queue

import torch
from fuzz_pinned import PinnedOps
from fuzz_state import MIB, Slot


class DeviceOps(PinnedOps):
    def op_new(self):
        home, start = self.stream(), self.value()
        with self.on(home):
            slot = Slot(self.ramp(self.length(self.options.most_mib), start), start, home)
        self.keep(slot)

    def op_free(self):
        if slot := self.take(self.slots):
            self.check(slot)

    def op_check(self):
        if self.slots:
            self.check(self.rng.choice(self.slots))

    def op_lag(self):
        with torch.cuda.stream(self.stream()):
            self.slow()

    def op_grow(self):
        """A cache that is copied to grow."""
        if slot := self.take(self.slots):
            with self.on(slot.home):
                for _ in range(self.rng.randint(1, 6)):
                    length = len(slot.tensor)
                    more = self.ramp(length // 50 + 1, slot.start + length)
                    slot.tensor = torch.cat([slot.tensor, more])
            self.keep(slot)

    def use_elsewhere(self, slot, other):
        """Reads the tensor on another stream, and then writes it there."""
        other.wait_stream(slot.home)
        with self.on(other):
            self.slow()
            with contextlib.suppress(torch.OutOfMemoryError):
                self.expect(slot.tensor, slot.start)
            slot.tensor.fill_(-1)

    def op_recorded(self):
        if slot := self.take(self.slots):
            other, is_early = self.stream(slot.home), self.rng.random() < 0.5
            if is_early:
                self.record(slot.tensor, other)
            self.use_elsewhere(slot, other)
            if not is_early:
                self.record(slot.tensor[len(slot.tensor) // 2 :], other)

    def op_wait_then_free(self):
        if slot := self.take(self.slots):
            other = self.stream(slot.home)
            self.use_elsewhere(slot, other)
            slot.home.wait_stream(other)

    def op_free_then_wait(self):
        """The tensor's own stream waits only just before it next allocates."""
        if slot := self.take(self.slots):
            other = self.stream(slot.home)
            self.use_elsewhere(slot, other)
            self.owed[slot.home].append(other.record_event())

    def op_change_size_class(self):
        """It waits later still, since stock torch never serves one size class from the other."""
        if not (slot := self.take(self.slots)):
            return
        home, other, was_small = slot.home, self.stream(slot.home), slot.tensor.nbytes <= MIB
        self.use_elsewhere(slot, other)
        with self.on(home):
            self.owed[home].append(other.record_event())
            del slot
            sizes = [4 * MIB] * 2 if was_small else [MIB] * 12
            _hoard = [self.ramp(size // 8, -3) for size in sizes]

    def op_copy_on_reader(self):
        """A late wait for a stream that the allocator is never told of."""
        if len(self.copies) > 2:
            self.check(self.copies.pop(0))
        if slot := self.take(self.slots):
            with self.on(slot.home):
                copy = Slot(torch.empty_like(slot.tensor), slot.start, slot.home)
            self.reader.wait_stream(slot.home)
            with self.reader:
                self.slow()
                copy.tensor.copy_(slot.tensor)
            self.owed[slot.home].append(self.reader.record_event())
            self.copies.append(copy)

    def op_send(self):
        """To any thread. The list is so that the receiver's is the last reference."""
        if self.run.mail.qsize() > 6:
            return
        if self.rng.random() < 0.5:
            self.run.mail.put([self.new_pinned()])
        elif self.slots:
            box = [self.take(self.slots)]
            box[0].ready = box[0].home.record_event()
            self.run.mail.put(box)

    def op_receive(self):
        try:
            slot = self.run.mail.get_nowait().pop()
        except queue.Empty:
            return
        stream = self.stream()
        if slot.home is None:
            self.keep(self.upload(slot.tensor, slot.start, stream))
        else:
            stream.wait_event(slot.ready)
            self.record(slot.tensor, stream)
            self.check(Slot(slot.tensor, slot.start, stream))
