"""Inference with the weights in pinned memory. Each layer is fetched while the one before runs."""

from collections.abc import Callable
from functools import partial

import torch
from programs import VOCABULARY, language_model, run

model = language_model()
layers = model.model.layers


def start() -> Callable[[int], object]:
    copies = torch.Stream("cuda")
    weights = [
        [p.data.to("cpu", non_blocking=True) for p in layer.parameters()] for layer in layers
    ]
    torch.cuda.synchronize()

    def fetch(index: int) -> None:
        user = torch.accelerator.current_stream()
        with copies:
            for parameter, weight in zip(layers[index].parameters(), weights[index], strict=True):
                parameter.data = weight.cuda(non_blocking=True)
                parameter.data.record_stream(user)

    def before(index: int, *_: object) -> None:
        torch.accelerator.current_stream().wait_stream(copies)
        fetch((index + 1) % len(layers))

    def evict(index: int, *_: object) -> None:
        for parameter, weight in zip(layers[index].parameters(), weights[index], strict=True):
            parameter.data = weight

    for index, layer in enumerate(layers):
        evict(index)
        layer.register_forward_pre_hook(partial(before, index))
        layer.register_forward_hook(partial(evict, index))
    fetch(0)

    @torch.no_grad()
    def step(_: int) -> object:
        tokens = torch.randint(VOCABULARY, (4, 256), pin_memory=True).cuda(non_blocking=True)
        return model(tokens, labels=tokens, use_cache=False).loss.item()

    return step


run(start, steps=20)
