"""What the package adds to PyTorch, and what it refuses."""

import ctypes
import functools
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import stand_in
import torch
from child import in_child
from scenarios import MIB, block, filled, holds
from torch import cuda

import device_buddy


def alone(test):
    @functools.wraps(test)
    def run():
        def checked():
            test()
            assert stand_in.take_violations() == []

        in_child(checked)

    return run


@alone
def test_budgets_nest_and_labels_name_the_holders():
    device_buddy.use_for_cuda()
    with device_buddy.budget("tenant", 10 * MIB), device_buddy.budget("cache", 64 * MIB):
        with device_buddy.label("keys"):
            keys = block(6)
        with pytest.raises(torch.OutOfMemoryError, match=r'(?s)budget "tenant".*keys'):
            block(6)
        del keys
        kept = block(6)
    assert block(20).nbytes + kept.nbytes == 26 * MIB
    with pytest.raises(ValueError, match="-1 bytes"):
        device_buddy.budget("none", -1)


@alone
def test_a_budget_that_is_entered_again_counts_its_earlier_tensors():
    device_buddy.use_for_cuda()
    cache, kept = device_buddy.budget("cache", 10 * MIB), []

    @device_buddy.label("keys")
    def add():
        with cache:
            kept.append(block(6))

    with ThreadPoolExecutor() as workers:
        workers.submit(add).result()
    with pytest.raises(torch.OutOfMemoryError, match=r'(?s)budget "cache".*keys'):
        add()
    with device_buddy.budget("tenant", MIB), pytest.raises(RuntimeError, match="not made within"):
        add()
    kept.clear()
    add()


@alone
def test_small_results_of_many_graphs_share_their_pages():
    device_buddy.use_for_cuda()
    source, pool, graphs = block(1), torch.cuda.graph_pool_handle(), []
    for _ in range(40):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool):
            graphs.append((graph, source[:1000].clone()))
    assert torch.cuda.memory_reserved() <= 10 * MIB


@alone
def test_checked_mode_finds_an_overrun():
    device_buddy.use_for_cuda(check=True)
    tensor = torch.empty(1000, dtype=torch.uint8, device="cuda")
    device_buddy.check()
    end = ctypes.c_uint64(tensor.data_ptr() + 1000)
    assert ctypes.CDLL("libcuda.so").cuMemsetD8Async(end, 1, ctypes.c_size_t(1), None) == 0
    with pytest.raises(RuntimeError, match="past"):
        device_buddy.check()


@alone
def test_tensors_and_graphs_last_through_sleep():
    device_buddy.use_for_cuda()
    source, graph = filled(7, 8), cuda.CUDAGraph()
    with cuda.graph(graph):
        copy = source.clone()
    device_buddy.sleep()
    assert stand_in.used_memory() == 0
    with pytest.raises(RuntimeError, match="asleep"):
        block(1)
    device_buddy.wake()
    graph.replay()
    assert holds(copy, 7)
    device_buddy.sleep(keep_contents=False)
    device_buddy.wake()
    assert holds(source, 0)


@alone
def test_a_call_after_the_first_tensor_says_what_to_do():
    tensor = filled(3)
    with pytest.raises(RuntimeError, match="before the first CUDA tensor"):
        device_buddy.use_for_cuda()
    assert holds(tensor, 3)


@alone
def test_a_missing_compiler_is_named():
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(XDG_CACHE_HOME=cache, CXX="no-such-compiler")
        with pytest.raises(RuntimeError, match="finds no no-such-compiler.*Install"):
            device_buddy.use_for_cuda()


@alone
def test_sharing_between_processes_is_refused():
    device_buddy.use_for_cuda()
    tensor = filled(3)
    with pytest.raises(NotImplementedError, match="between processes"):
        tensor.untyped_storage()._share_cuda_()
    assert holds(tensor, 3)


@alone
def test_cpu_tensors_from_before_and_after_the_call_live_together():
    before = torch.ones(1000)
    device_buddy.use_for_cpu()
    with device_buddy.budget("small", MIB):
        after = before + 1
        with pytest.raises(torch.OutOfMemoryError, match="small"):
            torch.empty(MIB)
    before.resize_(100_000)
    device_buddy.trim_cpu()
    assert (before[:1000] + after).sum() == 3000


@alone
def test_a_mem_pool_within_a_capture_is_refused():
    device_buddy.use_for_cuda()
    source, pool, graph = filled(1), cuda.MemPool(), cuda.CUDAGraph()
    with cuda.graph(graph):
        copy = source.clone()
        with pytest.raises(NotImplementedError, match="within a capture"), cuda.use_mem_pool(pool):
            pass
    graph.replay()
    assert holds(copy, 1)


@alone
def test_a_history_that_would_be_lost_is_named():
    cuda.memory._record_memory_history()
    with pytest.raises(RuntimeError, match="history"):
        device_buddy.use_for_cuda()


@alone
def test_scopes_that_end_out_of_order_are_refused():
    first, second = device_buddy.label("first"), device_buddy.label("second")
    first.__enter__()
    second.__enter__()
    with pytest.raises(RuntimeError, match="await"):
        first.__exit__(None, None, None)
