"""How much is reserved for what is alive."""

import random
from contextlib import contextmanager

import pytest
import torch
from gpu_support import capturing, filled, on_gpu, sampled
from pinhold.torch._compat import pool_segments
from support import MIB


@contextmanager
def allowed(more):
    limit = torch.cuda.memory_reserved() + more
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_stream_takes_few_addresses():
    def addresses():
        with open("/proc/self/statm") as sizes:
            return int(sizes.read().split()[0]) * 4096

    streams, tensors = [torch.cuda.Stream() for _ in range(32)], []
    before = addresses()
    for stream in streams:
        with torch.cuda.stream(stream):
            tensors.append(on_gpu(2 * MIB))
    assert addresses() - before < 4 * torch.cuda.mem_get_info()[1]


@pytest.mark.bridge
def test_a_loop_that_widens_its_state_stays_at_its_live_peak():
    state, steps = on_gpu(160 * MIB), []
    for _ in range(20):
        first, spare, value = (on_gpu(200 * MIB) for _ in range(3))
        del spare
        for size in (400, 800, 800, 160, 160):
            value = on_gpu(size * MIB)
        state = value
        steps.append(
            (first.data_ptr(), state.data_ptr(), torch.cuda.memory_stats()["num_device_alloc"])
        )
        del first, value
    assert torch.cuda.max_memory_reserved() <= 1.03 * torch.cuda.max_memory_allocated()
    # The state that is carried over takes a few places in turn.
    assert set(steps[14:]) <= set(steps[8:14]), steps


def test_small_survivors_keep_no_large_pages():
    for _ in range(3):
        before = torch.cuda.memory_reserved()
        tensors = [on_gpu(size) for _ in range(100) for size in (32 * MIB, 5 * MIB // 4)]
        del tensors[::2]
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() - before <= 160 * MIB
        del tensors
        torch.cuda.empty_cache()


def test_a_step_fits_again_after_many_small_tensors_of_which_some_survive():
    with allowed(2200 * MIB):
        tensors = [on_gpu(500 * MIB) for _ in range(4)]
        tensors.clear()
        survivors = [on_gpu(MIB) for _ in range(1600)][::32]
        tensors = [on_gpu(500 * MIB) for _ in range(4)]
    assert sum(map(len, tensors + survivors)) == 2050 * MIB


def test_dropping_some_of_the_tensors_that_were_loaded_together_frees_their_memory():
    before = torch.cuda.memory_reserved()
    kept = [on_gpu(12 * MIB) for _ in range(750)][::3]
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - before <= 1.01 * sum(map(len, kept))


@pytest.mark.bridge
@pytest.mark.parametrize("is_asked_inside", [False, True])
def test_a_pool_in_use_gives_up_its_idle_memory_before_an_error(is_asked_inside):
    pool = torch.cuda.MemPool()
    with allowed(200 * MIB):
        with torch.cuda.use_mem_pool(pool):
            on_gpu(120 * MIB)
            tensor = on_gpu(150 * MIB) if is_asked_inside else None
        assert len(tensor if is_asked_inside else on_gpu(150 * MIB)) == 150 * MIB
    assert sum(each["total_size"] for each in pool_segments(pool)) == is_asked_inside * 150 * MIB


@pytest.mark.bridge
def test_a_mem_pool_with_ragged_tensors_wastes_little_and_gives_all_back():
    before, rng, pool = torch.cuda.memory_reserved(), random.Random(0), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        for step in range(30):
            size, saved = rng.randrange(MIB, (2 + step) * MIB), []
            for _layer in range(12):
                temporary = on_gpu(3 * size)
                saved.append(on_gpu(size))
            del temporary
            saved.append(on_gpu(20 * size))
    assert torch.cuda.max_memory_allocated() >= 0.95 * torch.cuda.max_memory_reserved()
    del saved, pool
    assert torch.cuda.memory_reserved() == before


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_capture_that_comes_back_to_its_pool_reuses_blocks():
    pool, other, graphs = torch.cuda.graph_pool_handle(), torch.cuda.MemPool(), []
    before = torch.cuda.memory_reserved()
    for _ in range(4):
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], pool=pool):
            torch._C._cuda_endAllocateToPool(0, pool)
            with torch.cuda.use_mem_pool(other):
                on_gpu(32 * MIB)
            torch._C._cuda_beginAllocateCurrentThreadToPool(0, pool)
            for _ in range(5):
                on_gpu(32 * MIB)
    assert torch.cuda.memory_reserved() - before <= 68 * MIB
    for _ in graphs:
        torch._C._cuda_releasePool(0, pool)


@pytest.mark.bridge
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("is_a_mem_pool", [False, True])
def test_graphs_of_rising_size_that_keep_their_outputs_waste_little(is_a_mem_pool):
    mem_pool, kept = torch.cuda.MemPool(), []
    pool = mem_pool.id if is_a_mem_pool else torch.cuda.graph_pool_handle()
    for size in range(3 * MIB, 49 * MIB, 3 * MIB):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool=pool):
            for _ in range(4):
                tensors = [on_gpu(times * size) for times in (3, 3, 1)]
            kept.append((graph, tensors.pop()))
            del tensors
            tensors = [on_gpu(times * size) for times in (20, 40)]
            del tensors
    assert torch.cuda.max_memory_allocated() >= 0.95 * torch.cuda.max_memory_reserved()


@pytest.mark.bridge
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("seed", range(8))
def test_a_program_that_captures_for_each_new_set_of_addresses_soon_stops(seed):
    rng, pool, graphs = random.Random(seed), torch.cuda.graph_pool_handle(), {}
    size, _unrelated = rng.randrange(MIB, 16 * MIB), torch.cuda.MemPool() if seed % 2 else None
    for _ in range(20):
        inputs = []
        for _layer in range(4):
            temporaries = [on_gpu(times * size) for times in (2, 1, 1)]
            inputs += [on_gpu(size + size // 16) for _ in range(2)]
            temporaries = [on_gpu(3 * size) for _ in range(3)]
        del temporaries
        if (addresses := tuple(each.data_ptr() for each in inputs)) not in graphs:
            with torch.cuda.graph(graphs.setdefault(addresses, torch.cuda.CUDAGraph()), pool=pool):
                on_gpu(8)
    assert len(graphs) <= 5


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("kind", ["plain", "into a MemPool", "live in the capture before"])
def test_a_capture_after_a_warm_up_does_not_add_to_its_memory(kind):
    before, graphs = torch.cuda.memory_reserved(), []
    pool = torch.cuda.MemPool() if kind == "into a MemPool" else None
    for size in (8, 8, 8, 200 * MIB):
        warm_up = on_gpu(200 * MIB)
        if kind != "live in the capture before" or size > 8:
            del warm_up
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], pool=pool and pool.id):
            on_gpu(size)
        warm_up = None
    assert torch.cuda.max_memory_reserved() - before <= 232 * MIB


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_mem_pool_in_a_capture_has_the_memory_of_the_warm_up():
    before, graphs, pool = torch.cuda.memory_reserved(), [], torch.cuda.MemPool()
    with allowed(2000 * MIB):
        for size in (8, 8, 8, 1900 * MIB):
            on_gpu(200 * MIB)
            graphs.append(torch.cuda.CUDAGraph())
            with torch.cuda.graph(graphs[-1]), torch.cuda.use_mem_pool(pool):
                on_gpu(size)
    assert torch.cuda.max_memory_reserved() - before <= 1932 * MIB


@pytest.mark.kernels
def test_torchs_option_reuses_recorded_blocks_within_a_capture():
    total, side, graph = filled(0), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    before = torch.cuda.memory_reserved()
    torch._C._accelerator_setAllocatorSettings("graph_capture_record_stream_reuse:True")
    try:
        with torch.cuda.graph(graph):
            origin = torch.cuda.current_stream()
            for value in range(10):
                addend = filled(value)
                side.wait_stream(origin)
                with torch.cuda.stream(side):
                    total += addend
                addend.record_stream(side)
                del addend
                origin.wait_stream(side)
                total += 1
    finally:
        torch._C._accelerator_setAllocatorSettings("graph_capture_record_stream_reuse:False")
    graph.replay()
    assert torch.cuda.memory_reserved() - before <= 2 * len(total) + 4 * MIB
    assert sampled(total) == {55}


@pytest.mark.kernels
def test_the_outputs_of_warm_ups_make_way_for_those_of_graphs():
    one, pool, kept = filled(1, 1), torch.cuda.graph_pool_handle(), []
    with allowed(13 * 64 * MIB):
        for _ in range(10):
            output, graph = one.expand(64 * MIB) * 2, torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool):
                output = one.expand(64 * MIB) * 2
            kept.append((graph, output))
    for graph, output in kept:
        graph.replay()
        assert sampled(output) == {2}


@pytest.mark.bridge
@pytest.mark.kernels
def test_a_dropped_tensor_that_a_kernel_reads_is_not_given_up():
    ones, unused, graph = filled(1).view(1024, -1).half(), filled(0), torch.cuda.CUDAGraph()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        ones[:64] @ ones[:64].T
    with capturing(graph, side):
        product = (ones[512:576, :1024] @ ones[576:640, :1024].T + 1).to(torch.int32)
        del ones, unused
    torch.cuda.empty_cache()
    with allowed(0):
        others = [filled(0xEE, 48 * MIB)]
        with pytest.raises(torch.OutOfMemoryError):
            others.append(filled(0xEE))
    graph.replay()
    assert product.unique().tolist() == [1025]
