"""FSDP2 in mixed precision, for torchrun. Its ranks share one GPU."""

import os

import small_llama
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

rank = int(os.environ["RANK"])
# NCCL lets ranks share a GPU only if it takes them for separate hosts.
os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
os.environ["LOCAL_RANK"] = "0"
dist.init_process_group("nccl", device_id=torch.device("cuda:0"))

model = small_llama.model().cuda()
for module in [*model.model.layers, model]:
    fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-3), []
for step in range(10):
    batch = small_llama.batch(small_llama.texts(4, seed=2 * step + rank))
    loss = model(**{key: it.pin_memory().cuda(non_blocking=True) for key, it in batch.items()}).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.detach())

losses = torch.stack(losses).tolist()
weights = small_llama.digest([it.full_tensor() for it in model.parameters()])
dist.destroy_process_group()
assert losses[-1] < losses[0]
if rank == 0:
    small_llama.report(losses=losses, weights=weights)
