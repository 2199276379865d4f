"""Runs out of memory: it keeps each evaluation's loss, and so all that autograd has saved."""

import torch
from torch import nn

model = nn.Sequential(nn.Linear(4096, 16384), nn.GELU(), nn.Linear(16384, 4096)).cuda()


def evaluate() -> torch.Tensor:
    return torch.mean(model(torch.randn(8192, 4096, device="cuda")) ** 2)


losses = []
while True:
    losses.append(evaluate())
