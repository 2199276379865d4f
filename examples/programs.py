"""What the three example programs share. None of them knows of pinhold."""

import itertools
import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

VOCABULARY = 32_000


def language_model() -> Any:
    """1.1 billion random weights on the GPU, in the shapes of TinyLlama."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=22,
        num_attention_heads=32,
        num_key_value_heads=4,
    )
    with torch.device("cuda"):
        # The fused kernels of attention have a backward pass that is not repeatable.
        options = {"dtype": torch.bfloat16, "attn_implementation": "eager"}
        return AutoModelForCausalLM.from_config(config, **options)


def run(start: Callable[[], Callable[[int], object]], steps: int) -> None:
    """Takes the steps that `start` returns, and prints their results and figures as JSON."""
    torch.cuda.synchronize()
    marks, results = [time.perf_counter()], []
    step = start()
    for number in range(steps):
        results.append(step(number))
        torch.cuda.synchronize()
        marks.append(time.perf_counter())
    figures = {
        "start_s": marks[1] - marks[0],
        "total_s": marks[-1] - marks[0],
        "step_ms": 1000 * statistics.median(b - a for a, b in itertools.pairwise(marks[1:])),
        "peak_pinned_bytes": torch.cuda.host_memory_stats()["allocated_bytes.peak"],
    }
    print(json.dumps(figures | {"results": results}))
