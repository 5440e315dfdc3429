"""What only a real GPU can show."""

import threading

import pytest
import torch

import rankgroup as rg

from ..internals import LIMITS, current, polled

pytestmark = [pytest.mark.ranks(4, launchers=["torchrun"]), pytest.mark.only_on("cuda")]

# Each call, and the most scratch memory that the manual allows it, in chunks.
CALLS = {
    "float32": (lambda x: rg.all_reduce_(x), 0),
    "broadcast_": (lambda x: rg.broadcast_(x), 0),
    "many tensors": (lambda x: rg.all_reduce_(x.chunk(64)), 1),
    "many in bfloat16": (lambda x: rg.all_reduce_(x.view(torch.bfloat16).chunk(64)), 2.5),
    "all_gather": (lambda x: rg.all_gather(x[: len(x) // 2], dim=0), 0),
    "all_gather of many": (lambda x: rg.all_gather(x[: len(x) // 2].chunk(64)), 3),
}


@pytest.mark.parametrize("name", CALLS)
def test_scratch_memory_is_bounded(name):
    call, chunks = CALLS[name]
    rg.all_reduce_(torch.ones(1))
    x = torch.zeros(3 * LIMITS.device_chunk // 4, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    result = call(x)
    torch.cuda.synchronize()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= chunks * LIMITS.device_chunk + 4096
    del result


@pytest.mark.parametrize("async_op", [False, True])
def test_a_call_returns_while_earlier_kernels_still_run(async_op):
    x = torch.ones(1000)
    for _ in range(2):  # the first use of a kernel loads it, which waits for the GPU
        torch.cuda.synchronize()
        torch.cuda._sleep(10**9)
        earlier = torch.cuda.current_stream().record_event()
        work = rg.all_reduce_(x, async_op=async_op)
        assert (work.wait() if async_op else work) is x
        has_waited = earlier.query()
    assert not has_waited
    assert x[0].item() == 16


def test_compute_overlaps_with_an_async_call():
    x, y = rg.all_reduce_(torch.ones(1000)), torch.ones(1000) + 1
    work = rg.all_reduce_(x, async_op=True) if rg.rank() else None
    assert (y + 1).sum().item() == 3000
    rg.send_recv(None, (rg.rank() + 1) % 4, (rg.rank() - 1) % 4)
    assert (work or rg.all_reduce_(x, async_op=True)).wait()[0].item() == 16


def test_the_monitor_does_not_disturb_the_capture_of_a_graph():
    x, graph = rg.all_reduce_(torch.ones(1000), async_op=True).wait(), torch.cuda.CUDAGraph()
    monitor = current.job().communicators._shared.launch_monitor
    with torch.cuda.graph(graph):
        x += 1
        assert polled(lambda: not monitor._watched)(30)
        rg.all_reduce_(x)
    graph.replay()
    graph.replay()
    assert x[0].item() == 84
    del graph


def test_another_thread_gets_its_results_on_this_ranks_gpu():
    results = []
    thread = threading.Thread(target=lambda: results.append(rg.broadcast(torch.ones(1, device=rg.device()))))
    thread.start()
    thread.join()
    assert results[0].device == rg.device()
