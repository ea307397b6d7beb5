"""Option projection against float64: the CPU path, the CUDA source on the CPU, and on a GPU."""

import shutil
import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tailrace.kernels import options_cuda
from tailrace.kernels.head import Head
from tailrace.kernels.options import blocked, fused, project_options, reference
from tests.kernels import warps

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
# dtype, norm, d_model, options, whether they differ by row, rows of the table
CASES = [
    (BF16, "rms", 4096, 4, False, 4),
    (BF16, "layer", 264, 26, False, 40),
    (BF16, "layer", 48, 5, True, 9),
    (F16, "layer", 1000, 4, False, 7),
    (F16, "rms", 577, 2, True, 500),
    (F16, "rms", 8, 26, True, 40),
    (F32, "rms", 576, 8, False, 8),
    (F32, "layer", 17, 13, False, 13),
    (F32, "layer", 132, 3, True, 40),
]


def make(dtype, norm, d_model, n_options, own, n_table, rows=17):
    torch.manual_seed(rows)
    head = Head(
        norm=norm,
        eps=1e-2,
        norm_weight=1 + torch.randn(d_model) / 2,
        norm_bias=torch.randn(d_model) if norm == "layer" else None,
        tokens=torch.arange(n_table),
        unembed=(torch.randn(n_table, d_model) / d_model**0.5).to(dtype),
        softcap=3.0 if n_options % 2 else None,
    )
    x = torch.randn(rows, d_model) * torch.logspace(-1, 2, rows)[:, None]
    x[0, 0] = 19_000  # as first tokens have
    x[1::5] += 30 * x[1::5, :8].abs().mean(1, keepdim=True)
    x[2::7] = 0
    options = torch.randint(-1, n_table, (rows, n_options) if own else (n_options,))
    return x.to(dtype), head, None if n_table == n_options else options


def exact(x, head, options):
    x = x.double()
    x = x - x.mean(1, keepdim=True) if head.norm == "layer" else x
    x = x / (x.square().mean(1, keepdim=True) + head.eps).sqrt() * head.norm_weight
    logits = (x if head.norm_bias is None else x + head.norm_bias) @ head.unembed.double().T
    logits = torch.tanh(logits / head.softcap) * head.softcap if head.softcap else logits
    logits = torch.cat([logits, torch.full((len(x), 1), -torch.inf)], 1)
    return logits[:, :-1] if options is None else logits[torch.arange(len(x))[:, None], options]


def assert_exact(logits, *inputs):
    # Logits are about 1, and float32 sums of up to 4,096 terms are good to some 64 × 2**-23.
    assert logits.dtype == F32
    torch.testing.assert_close(logits.double().cpu(), exact(*inputs), atol=1e-5, rtol=1e-5)


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def path(request, monkeypatch):
    """A device, and `project_options` by a named route, so that no other can step in for it."""
    monkeypatch.setattr("tailrace.kernels.options.BLOCK_ELEMENTS", 5000)
    if request.param == "emulated":
        if not shutil.which("g++"):
            pytest.skip("needs g++")
        monkeypatch.setattr(options_cuda, "run", warps.run)

    def route(x, head, options, logits):
        (blocked if request.param == "cpu" else fused)(x, head, options, logits.fill_(99))

    return "cuda" if request.param == "cuda" else "cpu", partial(project_options, route=route)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_logits_equal_float64(path, case):
    device, project = path
    for rows in (1, 17, 129):
        x, head, options = make(*case, rows)
        assert_exact(project(x.to(device), head.to(device), options), x, head, options)


def test_views_that_are_strided_or_misaligned(path):
    device, project = path
    x, head, options = make(BF16, "layer", 48, 5, True, 9)
    fenced = torch.full((19, 64), torch.nan, dtype=BF16, device=device)
    for start in (8, 3):
        view = fenced.fill_(torch.nan)[1:-1, start : start + 48].copy_(x)
        assert_exact(project(view, head.to(device), options), x, head, options)
    turned = x.to(device).T.contiguous().T, head.to(device), options.int().T.contiguous().T
    assert_exact(project(*turned), x, head, options)
    assert project(x[:0].to(device), head.to(device), options[:0]).shape == (0, 5)


def test_a_row_that_is_not_finite_gives_nan_and_spoils_no_other(path):
    device, project = path
    x, head, options = make(*CASES[6])
    x[4, 100] = torch.nan
    logits = project(x.to(device), head.to(device), options)
    assert logits.isnan().all(1).tolist() == logits.isnan().any(1).tolist()
    assert logits.isnan().any(1).nonzero().tolist() == [[4]]


def test_the_reference_is_exact_and_carries_gradients():
    x, head, options = make(*CASES[-1])
    torch.testing.assert_close(reference(x.double(), head, options), exact(x, head, options))
    assert project_options(x.requires_grad_(), head, options).requires_grad
    whole = replace(head, softcap=None)
    assert_exact(project_options(x.detach(), whole), x.detach(), whole, None)


def test_wrong_shapes_are_refused():
    x, head, options = make(*CASES[2])
    with pytest.raises(ValueError, match=r"expected \[rows, 48\]"):
        project_options(x[:, 1:], head, options)
    with pytest.raises(ValueError, match="options must be"):
        project_options(x[1:], head, options)


@pytest.mark.parametrize("arch", [80, 90])
def test_the_cuda_kernel_compiles_without_spills(arch, monkeypatch):
    nvrtc = pytest.importorskip("cupy_backends.cuda.libs.nvrtc")
    from tests.kernels.compiling import assert_no_spills

    sources = []
    monkeypatch.setattr(options_cuda, "run", lambda source, *_: sources.append(source))
    hardest = [(BF16, "layer", 4096, k, own, 40) for k, own in [(4, 0), (8, 0), (26, 0), (26, 1)]]
    for case in CASES + hardest:
        fused(*make(*case), torch.empty(17, case[3]))
    for source in sources:
        program = nvrtc.createProgram(source, "options.cu", [], [])
        nvrtc.compileProgram(program, [f"-arch=sm_{arch}", "-std=c++17", "-ftz=true"])
        # CuPy takes the last byte off, as it would a string's.
        assert_no_spills(nvrtc.getCUBIN(program) + b"\0", source[:120])
        nvrtc.destroyProgram(program)


@pytest.mark.parametrize("version", [13, 14])
def test_the_launch_is_on_torchs_stream_with_either_cupy(version, monkeypatch):
    events = []

    @contextmanager
    def entered(name):
        events.append(name)
        yield

    cuda = SimpleNamespace(Device=lambda index: entered(f"device {index}"), Stream=object)
    if version == 14:
        cuda.Stream = SimpleNamespace(from_external=lambda s: entered(f"stream {s.cuda_stream}"))
    else:
        cuda.ExternalStream = lambda pointer, device_id: entered(f"stream {pointer}")
    cupy = SimpleNamespace(cuda=cuda, RawKernel=lambda *_: lambda *_: events.append("launch"))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=77))
    options_cuda.run(f"// CuPy {version}", 1, [], torch.device("cuda", 1))
    assert events == ["device 1", "stream 77", "launch"]


@pytest.mark.gpu
@pytest.mark.real_gpu("an input of four gigabytes")
def test_more_than_2_to_the_31_elements_on_a_side_stream():
    _, head, _ = make(*CASES[0])
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.randn((1 << 19) + 3, 4096, device="cuda", dtype=BF16)
        logits, last = project_options(x, head.to("cuda"), route=fused)[-9:].cpu(), x[-9:].cpu()
    assert_exact(logits, last, head, None)
