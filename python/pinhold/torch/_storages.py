"""Running a graph on fake tensors, to see which storages each node makes and uses.

A node's recorded value would be quicker to read, but some tracers do not keep its aliasing.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves, tree_map

_COLLECTIVES = ("_c10d_functional", "_c10d_functional_autograd", "c10d_functional")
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
    with torch.no_grad(), _quiet(), tracer.mode:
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
def _quiet() -> Iterator[None]:
    """Fake tensors log each failure, though a recorded value may stand in."""
    log = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _key(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _number(value: Any) -> Any:
    """A symbol's value when it was traced."""
    if not isinstance(value, _SYMBOLS):
        return value
    if (hint := value.node.hint) is None:
        raise ValueError(f"the size {value} depends on the data")
    return hint


class _Watch(TorchDispatchMode):
    """Sees the operators inside one node."""

    supports_higher_order_operators = True

    def __init__(self, known: dict[int, Storage], peaks: dict[torch.device, int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._known, self._peaks = known, peaks
        self._alive: dict[StorageWeakRef, tuple[torch.device, int]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self._alive = {ref: size for ref, size in self._alive.items() if not ref.expired()}  # type: ignore[no-untyped-call]
        for tensor in _tensors(result):
            if _key(tensor) not in self._known:
                storage = tensor.untyped_storage()
                self._alive[StorageWeakRef(storage)] = (tensor.device, storage.nbytes())  # type: ignore[no-untyped-call]
        for device in {device for device, _ in self._alive.values()}:
            now = sum(size for where, size in self._alive.values() if where == device)
            self._peaks[device] = max(self._peaks.get(device, 0), now)
        return result


class _Tracer(fx.Interpreter):
    """It keeps every value, so no storage's number is ever reused."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self.storages: dict[int, Storage] = {}
        self._stand_ins: dict[int, tuple[torch.Tensor, torch.UntypedStorage]] = {}

    def trace(self, example_inputs: Sequence[Any] | None) -> list[Effect]:
        placeholders = self.graph.find_nodes(op="placeholder")
        given = {} if example_inputs is None else self._bind(placeholders, example_inputs)
        self._has_new_inputs = example_inputs is not None
        effects = []
        for node in self.graph.nodes:
            namespace, _, name = str(node.target).partition(".")
            effect = Effect(node.name)
            if node.op == "call_function" and namespace in _COLLECTIVES:
                effect.is_wait = name.startswith("wait_tensor")
                effect.is_collective = not effect.is_wait and not name.startswith("_wrap")
            try:
                self.env[node] = self._value(node, effect, given)
            except Exception as error:
                raise ValueError(f"cannot estimate the node {node.name}: {error}") from error
            inputs = [self.env[each] for each in node.all_input_nodes]
            # Taking one result from several keeps no other alive.
            is_a_pick = getattr(node.target, "__name__", "") == "getitem" and not _is_tensor(inputs)
            effect.used = set() if is_a_pick else set(map(_key, _tensors(inputs)))
            effect.results = set(map(_key, _tensors(self.env[node])))
            effect.used |= effect.results if is_a_pick else set()
            effect.made = self._enter(self.env[node], node.name, is_input=False)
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
        state = self._state_of(node)
        try:
            with _Watch(self.storages, effect.inner_peaks):
                if node.op == "call_module":
                    module = self.fetch_attr(str(node.target))
                    return torch.func.functional_call(module, state, arguments, options)
                return getattr(self, node.op)(node.target, arguments, options)
        except Exception:
            if recorded is _UNKNOWN or self._has_new_inputs:
                raise
        for each in node.all_input_nodes:
            self._pair(each.meta.get("val"), self.env[each])
        effect.inner_peaks.clear()
        return tree_map(self._stand_in_or_unknown, recorded)

    def _state_of(self, node: fx.Node) -> dict[str, torch.Tensor]:
        """Stand-ins, since a fake operator with only real arguments may really write them."""
        if node.op != "call_module":
            return {}
        module = self.fetch_attr(str(node.target))
        named = [*module.named_parameters(), *module.named_buffers()]
        return {name: self._input(tensor, f"{node.target}.{name}") for name, tensor in named}

    def _input(self, value: Any, name: str) -> Any:
        if not isinstance(value, torch.nn.Module):
            value = tree_map(self._stand_in, value)
            self._enter(value, name, is_input=True)
        return value

    def _enter(self, value: Any, node: str, *, is_input: bool) -> list[int]:
        new = []
        for tensor in _tensors(value):
            if (key := _key(tensor)) not in self.storages:
                nbytes = tensor.untyped_storage().nbytes()
                self.storages[key] = Storage(node, nbytes, tensor.device, is_input)
                new.append(key)
        return new

    def _pair(self, recorded: Any, value: Any) -> None:
        """Lets a recorded view of a recorded input be a view of this one."""
        for old, new in zip(_tensors(recorded), _tensors(value), strict=False):
            self._stand_ins.setdefault(_key(old), (old, new.untyped_storage()))

    def _stand_in_or_unknown(self, value: Any) -> Any:
        is_unknown = isinstance(value, _SYMBOLS) and value.node.hint is None
        return _UNKNOWN if is_unknown else self._stand_in(value)

    def _stand_in(self, value: Any) -> Any:
        """A fake tensor of this mode with fixed sizes. Those of one storage share one."""
        if not isinstance(value, torch.Tensor):
            return _number(value)
        if value.layout != torch.strided or value.is_nested or is_traceable_wrapper_subclass(value):
            raise ValueError("only plain, dense tensors are counted.")
        if (key := _key(value)) not in self._stand_ins:
            nbytes = _number(value.untyped_storage().nbytes())
            whole = torch.empty(nbytes, dtype=torch.uint8, device=value.device)
            self._stand_ins[key] = (value, whole.untyped_storage())
        shape, strides = ([_number(n) for n in part] for part in (value.shape, value.stride()))
        fake = torch.empty(0, dtype=value.dtype, device=value.device)
        return fake.set_(self._stand_ins[key][1], _number(value.storage_offset()), shape, strides)


def _is_tensor(inputs: list[Any]) -> bool:
    return bool(inputs) and isinstance(inputs[0], torch.Tensor)
