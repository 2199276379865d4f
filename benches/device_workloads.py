"""Models for whichever device allocator torch has. Each yields a loss after every step."""

import random
from collections.abc import Callable, Iterator
from typing import Any

import torch

Steps = Iterator[torch.Tensor]
VOCABULARY = 50257


def _gpt2() -> Any:
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("cuda"):
        return GPT2LMHeadModel(GPT2Config()).bfloat16()


def _trained(model: torch.nn.Module, losses: Steps) -> Steps:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for loss in losses:
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        optimizer.zero_grad()
        yield loss.detach()


def ragged(steps: int) -> Steps:
    """GPT-2 small in bf16 with AdamW, on batches of 4 to 16 texts of 128 to 1,024 tokens."""
    model, rng = _gpt2(), random.Random(0)
    shapes = [(rng.randint(4, 16), rng.randint(128, 1024)) for _ in range(steps)]
    batches = (torch.randint(VOCABULARY, shape, device="cuda") for shape in shapes)
    return _trained(model, (model(batch, labels=batch).loss for batch in batches))


@torch.no_grad()
def _continued(model: Any, tokens: torch.Tensor, steps: int) -> Steps:
    cache = None
    for _ in range(steps):
        output = model(tokens, past_key_values=cache, use_cache=True)
        cache, (best, tokens) = output.past_key_values, output.logits[:, -1:].max(dim=-1)
        del output
        yield best.float().mean()


def generation(steps: int) -> Steps:
    """GPT-2 small continues 32 prompts of 32 tokens, with a cache that grows at every token."""
    return _continued(_gpt2().eval(), torch.randint(VOCABULARY, (32, 32), device="cuda"), steps)


def resnet(steps: int) -> Steps:
    """ResNet-50 in bf16 with AdamW, on batches of 128 images."""
    from torchvision.models import resnet50

    with torch.device("cuda"):
        model = resnet50().bfloat16()
        images, labels = torch.randn(128, 3, 224, 224).bfloat16(), torch.randint(1000, (128,))
    loss = torch.nn.CrossEntropyLoss()
    return _trained(model, (loss(model(images).float(), labels) for _ in range(steps)))


# With their numbers of steps. Generation ends at the longest text that the model takes.
WORKLOADS: dict[str, tuple[Callable[[int], Steps], int]] = {
    "ragged": (ragged, 40),
    "generation": (generation, 992),
    "resnet": (resnet, 30),
}
