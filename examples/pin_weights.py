"""Pins the matrices of eight layers of Qwen2.5-7B, as a program that offloads them does."""

import time

import torch

GIB = 2**30
LAYER = [(rows, 3584) for rows in (3584, 512, 512, 3584, 18944, 18944, 18944)]

torch.zeros(1, device="cuda")
start = time.perf_counter()
weights = [torch.empty(shape, dtype=torch.bfloat16, pin_memory=True) for shape in LAYER * 8]
seconds, size = time.perf_counter() - start, sum(each.nbytes for each in weights)
pinned = torch.cuda.host_memory_stats()["allocated_bytes.current"]
print(f"{size / GIB:.2f} GiB of weights took {pinned / GIB:.2f} GiB and {seconds:.2f} s to pin.")
