"""Trains a small transformer on batches of varying size. It needs only torch, and no pinhold."""

import argparse
import random
from collections.abc import Iterator

import torch
from torch import nn

GIB = 2**30
STEPS, VOCABULARY, WIDTH = 24, 50_257, 768


def train(steps: int) -> Iterator[float]:
    """Yields each step's loss. A batch has 4 to 16 texts of 128 to 1,024 tokens."""
    torch.manual_seed(0)
    shapes = random.Random(0)
    with torch.device("cuda"):
        layers = [nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH) for _ in range(6)]
        model = nn.Sequential(
            nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY)
        ).bfloat16()
    # cuDNN would build a plan for each new shape.
    torch.backends.cuda.enable_cudnn_sdp(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for _ in range(steps):
        shape = shapes.randint(128, 1024), shapes.randint(4, 16)
        tokens = torch.randint(VOCABULARY, shape, device="cuda")
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.flatten())
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--gib", type=float, help="imitate a GPU of this size")
    options = parser.parse_args()
    if options.gib:
        _, total = torch.cuda.mem_get_info()
        torch.cuda.set_per_process_memory_fraction(options.gib * GIB / total)
    losses = list(train(options.steps))
    live, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    print(
        f"{len(losses)} steps, to a loss of {losses[-1]:.2f}. "
        f"At the peak {live / GIB:.2f} GiB was allocated, and {reserved / GIB:.2f} GiB reserved."
    )


if __name__ == "__main__":
    main()
