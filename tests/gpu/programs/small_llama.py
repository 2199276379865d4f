"""What these programs share. They know nothing of pinhold."""

import hashlib
import json
import os

import torch
from transformers import LlamaConfig, LlamaForCausalLM

VOCABULARY = 8000


def model():
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=512,
        intermediate_size=1408,
        num_hidden_layers=3,
        num_attention_heads=8,
        attn_implementation="eager",
    )
    return LlamaForCausalLM(config)


def texts(count, seed=0):
    """Of 32 to 512 tokens, and of so few different ones that there is something to learn."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(32, 513, [count], generator=generator).tolist()
    return [torch.randint(1, 200, [length], generator=generator) for length in lengths]


def batch(texts):
    tokens = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens == 0, -100)}


def digest(tensors):
    return hashlib.sha256(
        b"".join(it.detach().cpu().numpy().tobytes() for it in tensors)
    ).hexdigest()


def report(**results):
    print(json.dumps({"allocator": torch.cuda.get_allocator_backend(), "results": results}))
