"""Running a graph on fake tensors, to see which storages each node makes and uses.

A node's recorded value would be quicker to read, but some tracers do not keep its aliasing.
"""

import copy
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from pinhold.torch import _compat
from pinhold.torch._compat import FakeTensorMode, is_collective, is_wait, storage_key, tree_map
from pinhold.torch._temporaries import PeakTracker, tensors_in

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_UNKNOWN = object()


class Storage(NamedTuple):
    node: str
    nbytes: int
    device: torch.device
    is_input: bool


@dataclass
class Effect:
    """What one node does with storages, which are named by numbers."""

    node: str
    is_collective: bool = False
    is_wait: bool = False
    used: set[int] = field(default_factory=set)
    results: set[int] = field(default_factory=set)
    made: list[int] = field(default_factory=list)
    inner_peaks: dict[torch.device, int] = field(default_factory=dict)
    """The most that its own operators had alive at once."""

    def temporary_bytes(self, made: int) -> int:
        return max(sum(self.inner_peaks.values()) - made, 0)


def trace_storages(
    graph_module: Any, example_inputs: Sequence[Any] | None, device: Any
) -> tuple[dict[int, Storage], list[Effect]]:
    """Storages on other devices than the chosen have 0 bytes."""
    if isinstance(graph_module, torch.export.ExportedProgram):
        graph_module = (
            graph_module.graph_module if example_inputs is None else graph_module.module()
        )
    if not isinstance(graph_module, fx.GraphModule):
        raise TypeError(
            f"expected an FX GraphModule or an ExportedProgram, not {type(graph_module).__name__}: "
            "trace it with torch.export.export or make_fx"
        )
    tracer = _Tracer(graph_module)
    with torch.no_grad(), _restoring_state(), tracer.mode:
        effects = tracer.trace(example_inputs)

    found = {storage.device for storage in tracer.storages.values()}
    counted = {each for each in found if each.type != "cpu"} or found
    if device is not None:
        wanted = torch.device(device)
        counted = {d for d in found if d.type == wanted.type and wanted.index in (None, d.index)}
        if not counted:
            raise ValueError(
                f"the graph has nothing on {wanted}, only on {sorted(map(str, found))}"
            )
    for effect in effects:
        effect.inner_peaks = {d: peak for d, peak in effect.inner_peaks.items() if d in counted}
    storages = tracer.storages.items()
    return {k: s if s.device in counted else s._replace(nbytes=0) for k, s in storages}, effects


@contextmanager
def _restoring_state() -> Iterator[None]:
    """Fake tensors log each failure, and a graph that fails may not leave its autocast."""
    log = logging.getLogger(FakeTensorMode.__module__)
    was_disabled, log.disabled = log.disabled, True
    casts = {
        k: (torch.is_autocast_enabled(k), torch.get_autocast_dtype(k)) for k in ("cpu", "cuda")
    }
    depth = torch.autocast_increment_nesting()
    try:
        yield
    finally:
        log.disabled = was_disabled
        while torch.autocast_decrement_nesting() >= depth:
            pass
        for kind, (is_enabled, dtype) in casts.items():
            torch.set_autocast_enabled(kind, is_enabled)
            torch.set_autocast_dtype(kind, dtype)
        torch.clear_autocast_cache()


def _number(value: Any) -> Any:
    """A symbol's value when it was traced."""
    if not isinstance(value, _SYMBOLS):
        return value
    if (hint := value.node.hint) is None:
        raise ValueError(f"the size {value} depends on the data")
    return hint


class _Tracer(fx.Interpreter):
    """It keeps every value, so no storage's key is ever reused."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self.storages: dict[int, Storage] = {}
        self._has_new_inputs = False
        self._numbers: dict[int, int] = {}
        self._fakes: dict[int, tuple[torch.Tensor, torch.UntypedStorage]] = {}

    def trace(self, example_inputs: Sequence[Any] | None) -> list[Effect]:
        placeholders = self.graph.find_nodes(op="placeholder")
        given = {} if example_inputs is None else self._bind(placeholders, example_inputs)
        self._has_new_inputs = example_inputs is not None
        effects = []
        for node in self.graph.nodes:
            effect = Effect(node.name)
            if node.op == "call_function":
                effect.is_wait, effect.is_collective = (
                    is_wait(node.target),
                    is_collective(node.target),
                )
            try:
                self.env[node] = self._value(node, effect, given)
            except Exception as error:
                raise ValueError(f"cannot estimate the node {node.name}: {error}") from error
            inputs, value = [self.env[each] for each in node.all_input_nodes], self.env[node]
            # Taking one result from several keeps no other alive.
            if getattr(node.target, "__name__", "") == "getitem" and not _is_tensor(inputs):
                inputs = [value]
            effect.used = self._numbers_of(inputs)
            effect.made = self._enter([inputs, value], node.name, is_input=False)
            effect.results = self._numbers_of(value)
            effects.append(effect)
        if not effects or node.op != "output":
            raise ValueError("the graph has no output node")
        return effects

    def _bind(self, placeholders: list[fx.Node], inputs: Sequence[Any]) -> dict[fx.Node, Any]:
        if not isinstance(inputs, tuple | list):
            raise TypeError(f"example_inputs must be a tuple, not {type(inputs).__name__}")
        flat = self.graph.process_inputs(*inputs)  # type: ignore[no-untyped-call]
        needed = sum(not node.args for node in placeholders)
        if not needed <= len(flat) <= len(placeholders):
            raise ValueError(
                f"the graph has {len(placeholders)} inputs, but {len(flat)} were given"
            )
        return dict(zip(placeholders, flat, strict=False))

    def _value(self, node: fx.Node, effect: Effect, given: dict[fx.Node, Any]) -> Any:
        recorded = node.meta.get("val", node.meta.get("example_value", _UNKNOWN))
        if node.op == "placeholder":
            value = given.get(
                node, node.args[0] if node.args and recorded is _UNKNOWN else recorded
            )
            if value is _UNKNOWN and node.users:
                raise ValueError("its shape was not recorded. Pass example_inputs")
            return self._input(value, node.name)
        if node.op == "get_attr":
            return self._input(self.fetch_attr(str(node.target)), str(node.target))
        arguments, options = self.fetch_args_kwargs_from_env(node)
        if effect.is_wait or node.op == "output":
            return arguments[0] if arguments else next(iter(options.values()))
        target = self._copy_of(node) if node.op == "call_module" else node.target
        _check_subgraphs(arguments)
        may_fall_back = recorded is not _UNKNOWN and not self._has_new_inputs
        try:
            with PeakTracker(self._numbers, effect.inner_peaks) as tracker:
                if node.op == "call_method":
                    value = self.call_method(target, arguments, options)
                else:
                    value = tracker.call(target, arguments, options)
            # In a graph that was built by hand, a target may only stand for the real one.
            if not (may_fall_back and _differ(value, recorded)):
                return value
        except Exception:
            if not may_fall_back:
                raise
        for each in node.all_input_nodes:
            self._pair(each.meta.get("val"), self.env[each])
        effect.inner_peaks.clear()
        return tree_map(self._fake_or_unknown, recorded)

    def _copy_of(self, node: fx.Node) -> Any:
        """The node's module, with fakes for its tensors. Running one can change it."""
        module, fakes = self.fetch_attr(str(node.target)), {}
        for path, part in module.named_modules(prefix=str(node.target)):
            for name, value in _compat.attributes_of(part).items():
                if isinstance(value, torch.Tensor):
                    fakes[id(value)] = self._input(value, f"{path}.{name}")
        return copy.deepcopy(module, fakes)

    def _input(self, value: Any, name: str) -> Any:
        if not isinstance(value, torch.nn.Module):
            value = tree_map(self._fake, value)
            self._enter(value, name, is_input=True)
        return value

    def _enter(self, value: Any, node: str, *, is_input: bool) -> list[int]:
        """Numbers the storages that are new. One that has been resized is another."""
        new = []
        for tensor in tensors_in(value):
            key, nbytes = storage_key(tensor), tensor.untyped_storage().nbytes()
            if key not in self._numbers or self.storages[self._numbers[key]].nbytes != nbytes:
                self._numbers[key] = len(self.storages)
                self.storages[self._numbers[key]] = Storage(node, nbytes, tensor.device, is_input)
                new.append(self._numbers[key])
        return new

    def _numbers_of(self, value: Any) -> set[int]:
        keys = map(storage_key, tensors_in(value))
        return {self._numbers[key] for key in keys if key in self._numbers}

    def _pair(self, recorded: Any, value: Any) -> None:
        """Lets a recorded view of a recorded input be a view of this one."""
        for old, new in zip(tensors_in(recorded), tensors_in(value), strict=False):
            self._fakes.setdefault(storage_key(old), (old, new.untyped_storage()))

    def _fake_or_unknown(self, value: Any) -> Any:
        is_unknown = isinstance(value, _SYMBOLS) and value.node.hint is None
        return _UNKNOWN if is_unknown else self._fake(value)

    def _fake(self, value: Any) -> Any:
        """A fake tensor of this mode with fixed sizes. Those of one storage share one."""
        if not isinstance(value, torch.Tensor):
            return _number(value)
        if value.layout != torch.strided or value.is_nested or _compat.is_wrapper_subclass(value):
            raise ValueError("only plain, dense tensors are counted")
        if (key := storage_key(value)) not in self._fakes:
            nbytes = _number(value.untyped_storage().nbytes())
            whole = torch.empty(nbytes, dtype=torch.uint8, device=value.device)
            self._fakes[key] = (value, whole.untyped_storage())
        shape, strides = ([_number(n) for n in part] for part in (value.shape, value.stride()))
        fake = torch.empty(0, dtype=value.dtype, device=value.device)
        return fake.set_(self._fakes[key][1], _number(value.storage_offset()), shape, strides)


def _is_tensor(inputs: list[Any]) -> bool:
    return bool(inputs) and isinstance(inputs[0], torch.Tensor)


def _differ(value: Any, recorded: Any) -> bool:
    def forms(tree: Any) -> list[object]:
        return [(t.device.type, t.dtype, *map(_number, t.shape)) for t in tensors_in(tree)]

    return bool(tensors_in(recorded)) and forms(value) != forms(recorded)


def _check_subgraphs(arguments: Sequence[Any]) -> None:
    for argument in arguments:
        for part in argument.modules() if isinstance(argument, fx.GraphModule) else []:
            nodes: Any = part.graph.nodes if isinstance(part, fx.GraphModule) else []
            if any(is_collective(node.target) for node in nodes):
                raise ValueError(
                    "it has a collective in a subgraph. Flatten the graph, as an exported "
                    "program's run_decompositions({}) does"
                )
