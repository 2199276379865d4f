"""CUDA tensors in other processes, and when their memory comes back."""

import ctypes
import os
import pickle
import resource
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pinhold.torch
import pytest
import torch
from gpu_support import held_up, on_gpu, pinned, uploaded, values
from greenlet import getcurrent, greenlet
from processes import Process, RemoteError, active_after_collecting, is_mapped
from support import MIB, PINHOLD, eventually, needs_device_mode, on_standin, output_of, under

# For the code that the processes run.
__all__ = [
    "active_after_collecting",
    "held_up",
    "is_mapped",
    "pinned",
    "resource",
    "uploaded",
    "values",
]
pytestmark = needs_device_mode
PROGRAM = """
import torch

def receive(argument, queue, pipe):
    tensors = [argument, queue.get(), pipe.recv()]
    for tensor in tensors:
        tensor.copy_(tensor.cpu() + 1)
    torch.cuda.synchronize()
    pipe.send(torch.full((3,), 9).cuda())
    pipe.recv()

if __name__ == "__main__":
    context = torch.multiprocessing.get_context("spawn")
    tensors = [torch.full((size,), 1).cuda() for size in (3, 1 << 20, 9 << 20)]
    queue, (ours, theirs) = context.Queue(), context.Pipe()
    child = context.Process(target=receive, args=(tensors[0], queue, theirs))
    child.start()
    queue.put(tensors[1])
    ours.send(tensors[2])
    tensors.append(ours.recv())
    print([tensor.cpu().unique().item() for tensor in tensors])
    del tensors
    ours.send(None)
    child.join()
    assert child.exitcode == 0
"""


def counting(size):
    """Bytes that show their place."""
    return torch.arange(size // 4, dtype=torch.int32).view(torch.uint8)


def stitched():
    first, middle, second, last = (on_gpu(32 * MIB) for _ in range(4))
    del first, second
    reserved, tensor = torch.cuda.memory_reserved(), on_gpu(64 * MIB)
    assert torch.cuda.memory_reserved() == reserved
    return tensor, middle, last


def of_kind(kind):
    """A tensor that does not start its page, and what must outlive it."""
    if kind == "stitched":
        return stitched()
    keeper = {
        "MemPool": torch.cuda.MemPool,
        "mem_pool": lambda: pinhold.torch.mem_pool("sent"),
        "graph": torch.cuda.CUDAGraph,
    }.get(kind, lambda: None)()
    enter = torch.cuda.graph if kind == "graph" else torch.cuda.use_mem_pool
    size = {"small": 4096, "large": 301 * MIB}.get(kind, 3 * MIB)
    with enter(keeper) if keeper else nullcontext():
        first, tensor = on_gpu(size), on_gpu(size)
    return tensor, first, keeper


def set_later(flag):
    """With no need of the GIL, which torch holds while it closes a tensor."""
    libc, (read, write) = ctypes.CDLL(None), os.pipe()
    arguments = read, ctypes.c_void_p(flag.data_ptr()), 1
    threading.Thread(target=libc.read, args=arguments).start()
    return subprocess.Popen(["sh", "-c", "sleep 1; echo"], stdout=write)


def test_an_unmodified_program_sends_by_arguments_queues_and_pipes(torch_gpus, tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    printed = output_of(*PINHOLD, "run", "--device", program, **torch_gpus)
    assert printed == output_of(PINHOLD[0], program, **torch_gpus) == "[2, 2, 2, 9]"


@under("stock", "device")
def test_a_zero_tensor_is_sent_though_it_has_no_block():
    sender, receiver = Process(), Process()
    sender("x = torch.empty(4, device='cuda', requires_grad=True)")
    message = sender("dumps(torch.autograd.grad(x.sgn(), x, torch.empty_like(x))[0])")
    assert receiver("loads(m).cpu().tolist()", m=message) == [0] * 4


@under("device")
def test_every_kind_of_block_is_shared_with_no_copy():
    sender, receiver = Process(), Process()
    for kind in ("stitched", "small", "medium", "large", "MemPool", "mem_pool", "graph"):
        sender("kept = of_kind(kind); x = kept[0]; _ = x.copy_(counting(len(x)))", kind=kind)
        receiver("x, view = loads(m)", m=sender("dumps([x, x[1000:1016]])"))
        assert receiver("x.cpu().equal(counting(len(x)))"), kind
        receiver("_ = view.copy_(pinned(16, 0xEE))")
        assert sender("values(x[1000:1016])") == receiver("values(x[1000:1016])") == {0xEE}
        assert receiver("torch.cuda.memory_reserved()") == 0


@under("device")
def test_a_handle_is_the_same_for_as_long_as_its_block_lives():
    tensor = on_gpu(8 * MIB)
    first, second = (tensor.untyped_storage()._share_cuda_() for _ in range(2))
    assert (len(first), first[:4]) == (8, second[:4])
    _, arguments = torch.multiprocessing.reductions.reduce_tensor(tensor)
    assert (len(arguments), arguments[7]) == (15, first[1])
    for counter in (first[4:6], second[4:6], arguments[11:13]):
        torch.UntypedStorage._release_ipc_counter_cuda(*counter)
    address = tensor.data_ptr()
    del tensor
    later = on_gpu(8 * MIB)
    assert later.data_ptr() == address
    assert later.untyped_storage()._share_cuda_()[1] != first[1]


@under("stock", "device")
def test_a_dropped_block_comes_back_at_a_miss_once_it_is_closed():
    sender, receiver = Process(), Process()
    message = sender("dumps(uploaded(1, 64 * MIB))")
    sender("others = [uploaded(0xEE, 64 * MIB)]")
    receiver("x = loads(m)", m=message)
    sender("others += [uploaded(0xEE, 64 * MIB)]; torch.cuda.empty_cache()")
    assert receiver("values(x)") == {1}
    receiver("del x")
    sender("others += [on_gpu(64 * MIB)]")
    assert sender("torch.cuda.memory_reserved()") == 3 * 64 * MIB


@under("device", cases=["closes", "is killed", "is killed after a fork"])
def test_one_message_holds_its_block_until_the_last_receiver(ends):
    sender, first, last = Process(), Process(), Process()
    message = sender("dumps(uploaded(1, 64 * MIB))")
    for receiver in (first, last):
        receiver("x = loads(m)", m=message)
    first("del x")
    assert sender("active_after_collecting()") == 64 * MIB
    sender("other = uploaded(0xEE, 64 * MIB); del other")
    assert last("values(x)") == {1}
    if ends == "is killed after a fork":
        last("os.fork() or (os.closerange(0, 3), __import__('time').sleep(30), os._exit(0))")
    last("del x") if ends == "closes" else last.kill()
    assert eventually(lambda: sender("active_after_collecting()") == 0)
    assert sender("torch.cuda.empty_cache() or torch.cuda.memory_reserved()") == 0


@under("device")
def test_a_block_that_torch_lets_go_early_has_a_peer_hold():
    sender, receiver = Process(), Process()
    message = sender("(m := uploaded(1, 64 * MIB).untyped_storage()._share_cuda_())")
    receiver("x = torch.UntypedStorage._new_shared_cuda(*m)", m=message)
    sender("torch.UntypedStorage._release_ipc_counter_cuda(*m[4:6]); torch.cuda.ipc_collect()")
    by_hold = sender("[p for p in pinhold.snapshot() if p['kind'] == 'device'][0]['bytes_by_hold']")
    assert (by_hold["peer"], sender("torch.cuda.memory_allocated()")) == (64 * MIB, 0)
    sender("other = uploaded(0xEE, 64 * MIB); torch.cuda.empty_cache()")
    assert receiver("values(on_gpu(0).set_(x))") == {1}
    receiver("del x")
    assert sender("active_after_collecting()") == 64 * MIB


@under("device")
def test_a_receiver_keeps_a_page_only_while_its_sender_or_a_tensor_does():
    sender, receiver = Process(), Process()
    sender("tensors = [uploaded(value, 64 * MIB) for value in range(3)]")
    receiver("tensors = loads(m)", m=sender("dumps(tensors)"))
    addresses = receiver("[tensor.data_ptr() for tensor in tensors]")

    def mapped():
        return receiver("list(map(is_mapped, addresses))", addresses=addresses)

    receiver("del tensors[:2]")
    assert mapped() == [True, True, True]
    sender("del tensors[0]; torch.cuda.empty_cache()")
    assert mapped() == [False, True, True]
    sender.kill()
    assert eventually(lambda: mapped() == [False, False, True])
    assert receiver("values(tensors[0])") == {2}
    receiver("del tensors")
    assert mapped() == [False, False, False]


@under("stock", "device")
def test_a_receiver_sees_what_the_senders_stream_had_yet_to_write():
    sender, receiver = Process(), Process()
    sender("x, ones = uploaded(0, MIB), pinned(MIB, 1); stream = torch.cuda.current_stream()")
    sender("gate = held_up(stream); _ = gate.__enter__(); _ = x.copy_(ones, non_blocking=True)")
    receiver("out = pinned(MIB, 0); _ = uploaded(0, 8)")
    receiver("x = loads(m); _ = out.copy_(x, non_blocking=True)", m=sender("dumps(x)"))
    sender("gate.__exit__(None, None, None)")
    assert receiver("values(out)") == {1}


@under("stock", "device")
def test_a_close_waits_for_the_receivers_other_streams():
    sender, receiver = Process(), Process()
    receiver("x = loads(m)", m=sender("dumps(uploaded(1, 64 * MIB))"))
    receiver("out, side = pinned(64 * MIB, 0), torch.cuda.Stream(); gate = held_up(side)")
    receiver("flag = gate.__enter__()\nwith side: out.copy_(x, non_blocking=True)")
    receiver("setter = set_later(flag)")
    receiver.start("del x")
    sender("[uploaded(0xEE, 64 * MIB) is None for _ in range(3)]")
    receiver.result()
    assert receiver("side.query(), values(out)") == (True, {1})


def in_another_threads_capture(call):
    graph, cell = torch.cuda.CUDAGraph(), uploaded(0, 8)
    with ThreadPoolExecutor(1) as thread, torch.cuda.graph(graph):
        cell.clone()
        result = thread.submit(call).result()
    graph.replay()
    return result


@under("device")
def test_an_open_spares_another_threads_capture():
    sender, receiver = Process(), Process()
    message = sender("dumps(uploaded(1, 64 * MIB))")
    assert receiver("values(in_another_threads_capture(lambda: loads(m)))", m=message) == {1}


@under("device")
def test_a_sender_drops_a_much_sent_tensor_as_its_receiver_ends():
    sender, receiver = Process(), Process()
    # More than one file of torch's counters.
    sender("x = on_gpu(MIB)")
    messages = sender("[dumps(x) for _ in range(10_100)]")
    assert receiver("sum(len(loads(m)) for m in messages)", messages=messages) == 10_100 * MIB
    receiver.kill()
    sender("del x")
    assert eventually(lambda: sender("active_after_collecting()") == 0)


# Python's own allocator may map an arena as the bounded list of sent messages fills.
@under("device", PYTHONMALLOC="malloc")
def test_descriptors_and_mappings_stay_flat_and_few_descriptors_are_enough():
    sender, receiver = Process(), Process()
    for each in (sender, receiver):
        each("torch.cuda.init(); _ = uploaded(0, 8); most = len(os.listdir('/proc/self/fd')) + 64")
        each("resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))")
    receiver("x = loads(m); del x", m=sender("dumps(on_gpu(8 << 30))"))
    counts = []
    for step in range(600):
        size = (step * 7919 % 500 + 1) * MIB
        receiver("x = loads(m); del x", m=sender("dumps(on_gpu(size))", size=size))
        if step in (99, 599):
            sender("torch.cuda.ipc_collect()")
            listed = "len(os.listdir('/proc/self/fd')), len(open('/proc/self/maps').readlines())"
            counts.append([*sender(listed), *receiver(listed)])
    assert all(late <= early for early, late in zip(*counts, strict=True)), counts
    assert sender("torch.cuda.max_memory_reserved()") <= (8 << 30) + 2 * MIB


@on_standin("device")
def test_devices_are_matched_by_uuid():
    sender, sees_both = Process(STANDIN_GPUS=1, STANDIN_FIRST_GPU=1), Process()
    sees_one = Process(STANDIN_GPUS=1, STANDIN_FIRST_GPU=1)
    sees_both("x = loads(m)", m=sender("dumps(uploaded(1, MIB))"))
    assert sees_both("x.device.index, values(x), values(x.to('cuda:0'))") == (1, {1}, {1})
    message = sees_both("dumps(pinned(MIB, 2).to('cuda:1'))")
    assert sees_one("(x := loads(m)).device.index, values(x)", m=message) == (0, {2})
    with pytest.raises(RemoteError, match=r"UUID (02){16}.*CUDA_VISIBLE_DEVICES"):
        Process(STANDIN_GPUS=1)("loads(m)", m=sees_both("dumps(pinned(MIB, 3).to('cuda:1'))"))
    sees_one("del x")
    assert sees_both("torch.cuda.ipc_collect() or torch.cuda.memory_allocated(1)") == 0


@on_standin("device")
def test_a_program_may_name_a_peer_of_the_senders_device():
    sender, receiver = Process(), Process()
    _, *message = sender("uploaded(1, MIB).untyped_storage()._share_cuda_()")
    receiver("x = torch.UntypedStorage._new_shared_cuda(1, *m)", m=message)
    assert receiver("x.device.index, values(on_gpu(0).to(1).set_(x))") == (1, {1})


def open_in_turns(messages):
    """Each in a greenlet that gives way where it would sleep, as under gevent."""
    tensors, time.sleep = {}, lambda _: getcurrent().parent.switch()
    lets = [greenlet(lambda m=m: tensors.update({m: pickle.loads(m)})) for m in messages]
    for each in lets:
        each.switch()
    for each in lets:
        while not each.dead:
            each.switch()
    return [tensors[message] for message in messages]


@under("stock", "device")
def test_two_greenlets_that_wait_for_a_sender_get_their_own_tensors():
    sender, receiver = Process(), Process()
    receiver("_ = uploaded(0, 8)")
    sender("sent = [uploaded(value, 4 * MIB) for value in (1, 2)]")
    sender("gate = held_up(torch.cuda.current_stream()); gate.__enter__()")
    receiver("tensors = open_in_turns(m)", m=sender("list(map(dumps, sent))"))
    sender("gate.__exit__(None, None, None)")
    assert receiver("list(map(values, tensors))") == [{1}, {2}]


@under("stock", "device")
def test_a_close_while_a_stream_waits_for_the_closing_thread():
    sender, receiver = Process(), Process()
    messages = sender("[dumps(uploaded(value, 1024)) for value in (1, 2)]")
    receiver(
        "first, second = map(loads, m); side, out = torch.cuda.Stream(), pinned(1024, 0)",
        m=messages,
    )
    receiver("gate = held_up(side); gate.__enter__()")
    receiver("with side: out.copy_(first, non_blocking=True)")
    receiver("del first")
    receiver("gate.__exit__(None, None, None)")
    assert receiver("values(out)") == {1}
    assert eventually(lambda: sender("active_after_collecting()") == 1024)
