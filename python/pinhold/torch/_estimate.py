"""Predicting a graph's memory from the lifetimes of its storages."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

if TYPE_CHECKING:
    from pinhold.torch._storages import Effect

Policy = Literal["last_use", "until_wait", "side_stream"]
_POLICIES = get_args(Policy)


class LiveStorage(NamedTuple):
    """A part of the peak."""

    node: str
    """The node that made it, or the input, parameter or buffer that it is."""
    nbytes: int
    reason: str
    """'input', 'output', 'needed' by this node or a later one, held by a 'collective', a
    'temporary' inside the node, or freed and 'unordered' with the communication stream."""


class NodeMemory(NamedTuple):
    """The memory at one node."""

    node: str
    peak_bytes: int
    """While it runs."""
    live_bytes: int
    """After what it has made needless is freed."""


@dataclass(frozen=True, kw_only=True)
class MemoryEstimate:
    """The result of `estimate_memory`. Every figure includes `input_bytes`."""

    peak_bytes: int
    peak_node: str
    """The first node at which the peak is reached."""
    input_bytes: int
    """Inputs, parameters and buffers, which the caller keeps throughout."""
    peak_storages: tuple[LiveStorage, ...] = field(repr=False)
    """Largest first. They add up to the peak."""
    timeline: tuple[NodeMemory, ...] = field(repr=False)
    """One for each node, in order."""


def estimate_memory(
    graph_module: Any,
    collectives: Policy = "until_wait",
    *,
    example_inputs: Sequence[Any] | None = None,
    device: Any = None,
) -> MemoryEstimate:
    """Predicts the memory of an FX graph or an exported program, with fake tensors and no GPU.

    Under `collectives="until_wait"` a collective's tensors are freed no sooner than its wait, and
    under "last_use" as any others are. Under "side_stream", its outputs also cannot reuse what was
    freed since the previous collective was launched.

    `example_inputs` default to the shapes that were traced. Only `device` is counted, whose default
    is every device but the CPU, or the CPU if there is no other.
    """
    if collectives not in _POLICIES:
        raise ValueError(
            f"collectives is {collectives!r}, but must be one of {', '.join(_POLICIES)}"
        )
    from pinhold.torch._storages import trace_storages

    storages, effects = trace_storages(graph_module, example_inputs, device)
    inputs = {key for key, storage in storages.items() if storage.is_input}
    last_uses, ends = _lifetimes(effects, inputs, holds=collectives != "last_use")
    freed_at = defaultdict(list)
    for key, end in ends.items():
        freed_at[end].append(key)

    live = input_bytes = sum(storages[key].nbytes for key in inputs)
    timeline, unordered, extras = [], 0, []
    for at, effect in enumerate(effects):
        made = sum(storages[key].nbytes for key in effect.made)
        if collectives == "side_stream" and effect.is_collective:
            # Its launch is the event that orders those frees, and its outputs come before that.
            extra, unordered = LiveStorage(effect.node, unordered, "unordered"), 0
        else:
            extra = LiveStorage(effect.node, effect.temporary_bytes(made), "temporary")
            unordered = max(unordered - made, extra.nbytes)
        freed = sum(storages[key].nbytes for key in freed_at[at])
        unordered += freed
        timeline.append(NodeMemory(effect.node, live + made + extra.nbytes, live + made - freed))
        live += made - freed
        extras.append(extra)

    peak = max(range(len(effects)), key=lambda at: timeline[at].peak_bytes)
    parts = [extras[peak]]
    for key in [*inputs, *(key for effect in effects[: peak + 1] for key in effect.made)]:
        if key in inputs:
            reason = "input"
        elif key in effects[-1].used:
            reason = "output"
        else:
            reason = "needed" if last_uses[key] >= peak else "collective"
        if key in inputs or ends[key] >= peak:
            parts.append(LiveStorage(storages[key].node, storages[key].nbytes, reason))
    return MemoryEstimate(
        peak_bytes=timeline[peak].peak_bytes,
        peak_node=effects[peak].node,
        input_bytes=input_bytes,
        peak_storages=tuple(sorted((p for p in parts if p.nbytes), key=lambda p: (-p.nbytes, p))),
        timeline=tuple(timeline),
    )


def _lifetimes(
    effects: list["Effect"], inputs: set[int], *, holds: bool
) -> tuple[dict[int, int], dict[int, int]]:
    """The node at which each storage is last used, and that after which it is freed."""
    never = len(effects)
    last_uses = {key: at for at, e in enumerate(effects) for key in (*e.made, *e.used)}
    last_uses |= dict.fromkeys(effects[-1].used, never)
    waits, pending = {}, defaultdict(list)
    for at, effect in enumerate(effects):
        if effect.is_collective and holds:
            waits[at] = never
            for key in effect.results:
                pending[key].append(at)
        elif effect.is_wait:
            for collective in (c for key in effect.used for c in pending.pop(key, [])):
                waits[collective] = min(waits[collective], at)
    ends = dict(last_uses)
    for collective, wait in waits.items():
        for key in effects[collective].used | effects[collective].results:
            ends[key] = max(ends[key], wait)
    return last_uses, {key: end for key, end in ends.items() if key not in inputs}
