"""An ordinary training loop that knows nothing of pinhold.

Run it with `python` and with `pinhold run`: the losses are the same.
"""

import argparse
import json
import statistics
import time
from itertools import pairwise

import torch
import torchvision
from torch.utils.data import DataLoader, Dataset


class Noise(Dataset[tuple[torch.Tensor, int]]):
    """Images that depend only on their index."""

    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        generator = torch.Generator().manual_seed(index)
        return torch.rand(3, 224, 224, generator=generator), index % 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=64)
    options = parser.parse_args()

    torch.manual_seed(0)
    torch.backends.cudnn.deterministic = True
    model = torchvision.models.resnet50().cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    data = Noise(options.steps * options.batch)
    loader = DataLoader(data, batch_size=options.batch, num_workers=6, pin_memory=True)

    losses, marks = [], []
    for images, labels in loader:
        images, labels = images.cuda(non_blocking=True), labels.cuda(non_blocking=True)
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        losses.append(loss.detach().to("cpu", non_blocking=True))
        if len(losses) % 10 == 0:
            torch.cuda.synchronize()
            marks.append(time.perf_counter())
    torch.cuda.synchronize()

    step_ms = [(end - start) * 100 for start, end in pairwise(marks)]
    result = {
        "step_ms": statistics.median(step_ms) if step_ms else None,
        "peak_pinned_bytes": torch.cuda.host_memory_stats()["allocated_bytes.peak"],
        "losses": [loss.item() for loss in losses],
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
