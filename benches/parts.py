"""The parts in which the docs' figures are measured."""

from typing import Literal, NamedTuple

from transcripts import TRANSCRIPTS

# A part on the stand-in is for the newest torch, and one on the processor needs no torch.
Machine = Literal["GPU", "stand-in", "processor"]


class Part(NamedTuple):
    command: str
    machine: Machine = "GPU"


def _pinned(arguments: str, machine: Machine = "GPU") -> Part:
    return Part(f"versus_torch.py --only {arguments}", machine)


def _device(arguments: str) -> Part:
    return Part(f"device_versus_torch.py --only {arguments}")


_TRACES = "device_traces.py --peers native expandable pinhold --seed 0"
PARTS = {
    "pinned-paths": _pinned("hot_paths behind_a_busy_stream stall weights"),
    "pinned-packing": _pinned("packing --seeds 10"),
    "pinned-copies": _pinned("bandwidth_and_fork --repeats 3"),
    "pinned-training": _pinned("training --rounds 3"),
    "pinned-graphs": _pinned("capture --repeats 5"),
    "pinned-counts": _pinned("counts --seeds 3 --without tuned", "stand-in"),
    "threads": Part("pinned_threads.py"),
    "pools": Part("pinned_pools.py"),
    "programs": Part("real_programs.py"),
    "deployments": Part("deployments.py"),
    "timeline": Part("device_timeline.py"),
    "device-training": _device("ragged resnet experts --runs 2"),
    "device-llama": _device("emptied evaluated buckets graphs --runs 2"),
    "device-loading": _device("offload cold --runs 2"),
    "device-streams": _device("fsdp side_streams --runs 2"),
    "device-generation": _device("generation"),
    "device-convnext": _device("convnext --runs 2"),
    "device-paths": _device("hot_paths regrow --runs 2"),
    "history": _device("history --peers native pinhold --runs 8"),
    "traces": Part(_TRACES, "stand-in"),
    "traces-in-a-pool": Part(f"{_TRACES} --mem-pool", "stand-in"),
    "traces-on-a-gpu": Part(_TRACES),
    "sending": Part("sending_versus_torch.py"),
    "sleep": Part("sleep_versus_saver.py"),
    "spill": Part("spill_curve.py"),
    "symmetric": Part("symm_versus_torch.py"),
    "estimator": Part("estimates.py"),
    "replay": Part("replay_scaling.py", "processor"),
    "rust": Part("rust_paths.py", "processor"),
} | {name: Part(f"transcripts.py {name}") for name in TRANSCRIPTS}
