"""Decoding with one CUDA graph, which reads each token from pinned memory and writes the next."""

from collections.abc import Callable

import torch
from programs import language_model, run
from transformers import StaticCache

BATCH, LONGEST = 8, 256
model = language_model().requires_grad_(False)


def start() -> Callable[[int], object]:
    cache, slots = StaticCache(model.config, LONGEST), torch.arange(LONGEST, device="cuda")
    tokens, position = torch.arange(BATCH).view(-1, 1).pin_memory(), torch.zeros(1, 1).long()
    position = position.pin_memory()

    def decode() -> torch.Tensor:
        at = position.cuda(non_blocking=True)
        mask = torch.where(slots <= at, 0, -torch.inf).to(model.dtype).expand(BATCH, 1, 1, -1)
        inputs = tokens.cuda(non_blocking=True)
        output = model(inputs, attention_mask=mask, position_ids=at, past_key_values=cache)
        chosen: torch.Tensor = output.logits.argmax(-1)
        return chosen.to("cpu", non_blocking=True)

    decode()
    cache.reset()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        chosen = decode()

    def step(number: int) -> object:
        position.fill_(number)
        graph.replay()
        torch.cuda.synchronize()
        return tokens.copy_(chosen).flatten().tolist()

    return step


run(start, steps=200)
