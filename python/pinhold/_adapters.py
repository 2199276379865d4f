"""What the layers below `pinhold.torch` take from it, once they have met an object of torch's.

Each name is imported on first use. This is the only way up through the layers.
"""

from pinhold._lazy import on_first_use

__getattr__, __dir__ = on_first_use(
    __name__,
    {
        "pinhold.torch._in_place": ["KeepAlive", "register_tensor"],
        "pinhold.torch._autograd": ["all_to_all"],
        "pinhold.torch._device_transport": ["DeviceTransport"],
        "pinhold.torch._groups": [
            "TorchStore",
            "connect",
            "describe",
            "ranks_within",
            "split_by_node",
        ],
        "pinhold.torch._patches": ["patch_graphs"],
        "pinhold.torch._status": ["status"],
        "pinhold.torch._tensors": ["tensor_over", "torch_type"],
        "pinhold.torch._work": ["TorchHolds"],
    },
)
