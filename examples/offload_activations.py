"""Training on batches of changing length, with the saved activations in pinned memory."""

from collections.abc import Callable

import torch
from programs import VOCABULARY, language_model, run

model = language_model()


def start() -> Callable[[int], object]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(_: int) -> object:
        length = int(torch.randint(128, 513, ()))
        tokens = torch.randint(VOCABULARY, (2, length), pin_memory=True).cuda(non_blocking=True)
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


run(start, steps=20)
