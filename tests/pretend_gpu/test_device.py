"""The pretend device catches each planted fault, and passes the same code once it is mended."""

import numpy as np
import pytest
import torch

from tests.pretend_gpu.counts import counting

pytestmark = [pytest.mark.gpu, pytest.mark.pretend]


@pytest.fixture
def x():
    return torch.ones(4, 3, device="cuda")


@pytest.fixture
def machine():
    from tests.pretend_gpu.streams import machine

    return machine


def in_a_graph(work):
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        work()


def on_a_new_stream(work):
    with torch.cuda.stream(torch.cuda.Stream()):
        work()


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (lambda x: x + torch.ones(4, 3), "same device"),
        (lambda x: torch.cat([x, torch.ones(4, 3)]), "same device"),
        (lambda x: x.index_select(0, torch.arange(2)), "same device"),
        (lambda x: torch.ones(4)[torch.arange(2, device="cuda")], "same device"),
        (lambda x: x.numpy(), "can't convert"),
        (lambda x: np.asarray(x), "can't convert"),
        (lambda x: x.to("cuda:1"), "invalid device"),
        (lambda x: x.normal_(generator=torch.Generator()), "generator"),
        (lambda x: in_a_graph(lambda: x.sum().item()), "capturing"),
        (lambda x: in_a_graph(lambda: x[x > 0]), "capturing"),
        (lambda x: in_a_graph(lambda: torch.tensor([1.0], device="cuda")), "pinned"),
        (lambda x: on_a_new_stream(lambda: x + 1), "race"),
    ],
    ids=range(12),
)
def test_what_cuda_refuses_is_refused(fault, said, x):
    with pytest.raises((RuntimeError, TypeError), match=said):
        fault(x)


def test_values_and_gradients_are_the_hosts(x):
    weights = torch.randn(3, 3)
    on_device = weights.cuda().requires_grad_()
    (x @ on_device).tanh().sum().backward()
    (x.cpu() @ weights.requires_grad_()).tanh().sum().backward()
    assert on_device.grad.device == torch.device("cuda:0")
    assert torch.equal(on_device.grad.cpu(), weights.grad)
    assert torch.empty(2, device="cuda").isnan().all()


def test_a_graph_repeats_its_kernels_and_not_its_python(x):
    graph, step = torch.cuda.CUDAGraph(), 1
    with torch.cuda.graph(graph):
        x += step
        total = x.sum()
    assert x.sum() == 12
    step = 100
    graph.replay(), graph.replay()
    assert total == 36


@pytest.mark.parametrize("mended", [False, True])
def test_memory_that_another_stream_uses_must_be_lent_to_it(mended, x, machine):
    side, y = torch.cuda.Stream(), x + 1
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        y.sum()
    if mended:
        y.record_stream(side)
    del y
    assert mended or "freed" in machine.faults.pop()


def test_a_copy_to_the_host_arrives_only_after_a_wait(x):
    buffer = torch.zeros(4, 3, pin_memory=True)
    buffer.copy_(x, non_blocking=True)
    copied = torch.cuda.current_stream().record_event()
    assert buffer.isnan().all()
    copied.synchronize()
    assert (buffer == 1).all()


@pytest.mark.parametrize("mended", [False, True])
def test_a_pinned_buffer_is_not_reused_before_its_copy_is_done(mended, machine):
    buffer = torch.zeros(3).pin_memory()
    buffer.to("cuda", non_blocking=True)
    if mended:
        torch.cuda.synchronize()
    buffer += 1
    torch.cuda.synchronize()
    assert mended or "changed before" in machine.faults.pop()


def test_memory_runs_out(machine):
    machine.capacity = torch.cuda.memory_allocated() + 1000
    held = torch.zeros(200, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        held + 1
    del held
    assert torch.zeros(200, device="cuda").sum() == 0


def test_launches_waits_and_copies_are_counted(x):
    with counting() as counts:
        y = x.view(-1) * 2 + torch.ones(12).pin_memory().to("cuda", non_blocking=True)
        y.cpu()
    kinds = ("launch", "wait", "pinned copy", "pageable copy")
    assert [len(counts.of(kind)) for kind in kinds] == [4, 1, 1, 1], counts
