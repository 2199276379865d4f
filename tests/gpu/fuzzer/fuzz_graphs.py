"""Graphs, which are dropped while a replay or a read of their outputs is in flight."""

import contextlib
import dataclasses

import torch
from fuzz_state import CYCLES_PER_MS, Slot, State

MOST_GRAPHS = 4


@dataclasses.dataclass(eq=False)
class Captured:
    graph: object
    # Graphs that share a pool are replayed on one stream, which is their source's.
    source: Slot
    pinned: list
    # Pairs of a tensor and its ramp's start, or None if that is the source's plus `shift`.
    outputs: list = dataclasses.field(default_factory=list)
    shift: int = 0


class GraphOps(State):
    def op_capture(self):
        if len(self.graphs) >= MOST_GRAPHS:
            self.op_destroy()
        rng = self.rng
        sharing = rng.choice(self.graphs) if self.graphs and rng.random() < 0.5 else None
        home = sharing.source.home if sharing else self.stream()
        eager = [stream for stream in self.streams if stream != torch.cuda.default_stream()]
        origin = rng.choice(eager) if rng.random() < 0.5 else self.capture_stream
        with self.on(home):
            source = Slot(self.ramp(self.length(self.options.most_mib / 4), 0), 0, home)
        start = self.value()
        older = Slot(self.pinned_ramp(self.length(4), start), start)
        made = Captured(torch.cuda.CUDAGraph(), source, [older.tensor])
        with self.run.gate.shared(), self.on(origin):
            with self.run.graph_lock:
                pool = sharing and sharing.graph.pool()
                made.graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                self.graph_body(made, origin, older)
            except torch.OutOfMemoryError:
                made.outputs.clear()
            with self.run.graph_lock:
                made.graph.capture_end()
                if not made.outputs:
                    made.graph = None
                    return
        if self.options.bold:
            made.pinned.clear()
        self.graphs.append(made)

    def graph_body(self, made, origin, older):
        self.slow()
        x = made.source.tensor + 0
        for _ in range(self.rng.randint(0, 5)):
            roll = self.rng.random()
            if roll < 0.4:
                self.ramp(self.length(self.options.most_mib / 4), -5)
            elif roll < 0.7:
                self.fork_stream.wait_stream(origin)
                try:
                    with torch.cuda.stream(self.fork_stream):
                        self.slow()
                        x.record_stream(self.fork_stream)
                        x = x + 1
                    made.shift += 1
                    self.ramp(len(x), -7)
                finally:
                    origin.wait_stream(self.fork_stream)
                x.record_stream(origin)
            elif roll < 0.85:
                made.outputs.append((older.tensor.to("cuda", non_blocking=True), older.start))
            else:
                start = self.value()
                made.pinned.append(self.pinned_ramp(self.length(4), start))
                made.outputs.append((made.pinned[-1].to("cuda", non_blocking=True), start))
                if self.options.bold:
                    made.pinned.pop()
            x = x + 1
            made.shift += 1
        made.outputs.append((x, None))

    def replay(self, made, reads_late=False):
        start, source = self.value(), made.source
        with self.on(source.home):
            torch.arange(start, start + len(source.tensor), out=source.tensor)
            self.slow()
            made.graph.replay()
            if reads_late:
                source.home.synchronize()
                torch.cuda._sleep(30 * CYCLES_PER_MS)
            self.slow()
            for tensor, its_start in made.outputs:
                self.expect(tensor, start + made.shift if its_start is None else its_start)

    def op_replay(self):
        if self.graphs:
            self.replay(self.rng.choice(self.graphs))

    def op_destroy(self):
        if made := self.take(self.graphs):
            self.kept += made.pinned
            with contextlib.suppress(torch.OutOfMemoryError):
                self.replay(made, reads_late=self.rng.random() < 0.3)
            with self.run.graph_lock:
                made.graph = None
