"""Sparse encoding against float64: the CPU path, Triton in its interpreter, and on a GPU."""

import importlib
import random
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from tailrace.kernels import encoder_blocked, encoder_reference
from tailrace.kernels.encoder import Encoder, encode, reference, start_encoding, top_k
from tests.pretend_gpu.counts import counting

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def make(rows, d_model, n_latents, k=None, dtypes=(F32, F32), gain=True, shift=0.0):
    torch.manual_seed(rows + n_latents)
    encoder = Encoder(
        weight=(torch.randn(n_latents, d_model) / d_model**0.5).to(dtypes[1]),
        bias=torch.randn(n_latents) / 4 + shift,
        gain=torch.rand(n_latents) + 0.5 if gain else None,
        threshold=None if k else 2 * torch.rand(n_latents),
        k=k,
    )
    return torch.randn(rows, d_model).to(dtypes[0]), encoder


def assert_exact(code, x, encoder):
    """Every kept value is right, and the selection is, except within rounding of its edge."""
    values = x.double() @ encoder.weight.double().T
    values = values * (1 if encoder.gain is None else encoder.gain) + encoder.bias
    # A float32 step is 2**-21 at the largest values, and tensor cores drop one each 16 terms.
    tolerance = max(32, x.shape[1] / 16) * 2**-21
    rows, latents = code.indices()
    assert code.shape == values.shape and code.dtype == F32 and (code.values() > 0).all()
    assert ((rows * values.shape[1] + latents).diff() > 0).all()
    torch.testing.assert_close(
        code.values().double(), values[rows, latents], atol=tolerance, rtol=1e-6
    )
    kept = code.to_dense() > 0
    if encoder.k:
        edge = values.topk(encoder.k).values[:, -1:].relu()
        assert (kept.sum(1) <= encoder.k).all()
        assert (kept.sum(1) == encoder.k)[edge[:, 0] > tolerance].all()
    else:
        edge = encoder.threshold
    assert ((kept == (values > edge)) | ((values - edge).abs() < tolerance)).all()


@pytest.fixture(
    params=["reference", "cpu", "interpreted", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def run(request, monkeypatch):
    """`encode` by each route. The route is named, so that the reference cannot step in for it."""
    monkeypatch.setattr(encoder_blocked, "BLOCK_ROWS", 50)
    monkeypatch.setattr(encoder_blocked, "BLOCK_ELEMENTS", 1)
    monkeypatch.setattr(encoder_reference, "DENSE_ELEMENTS", 5000)
    device = "cuda" if request.param == "cuda" else "cpu"
    route = {"reference": encoder_reference, "cpu": encoder_blocked}.get(request.param)
    route = route or triton_route()
    context = nullcontext()
    if request.param == "interpreted":
        from tests.kernels.compiling import interpreting

        context = interpreting()
    with context:
        yield lambda x, encoder: encode(x.to(device), encoder.to(device), route).cpu()


def triton_route():
    pytest.importorskip("triton")
    return importlib.import_module("tailrace.kernels.encoder_triton")


@pytest.mark.parametrize("k", [None, 1, 33])
@pytest.mark.parametrize(
    ("rows", "d_model", "n_latents", "dtypes"),
    [
        (1, 300, 1001, (BF16, BF16)),
        (4, 128, 33, (F16, F16)),
        (17, 17, 129, (F32, BF16)),
        (33, 64, 257, (BF16, F32)),
        (3, 70, 512, (F32, F32)),
    ],
)
def test_codes_equal_float64(run, rows, d_model, n_latents, dtypes, k):
    x, encoder = make(rows, d_model, n_latents, k, dtypes, gain=rows != 33)
    x[5:-2] *= 0.1  # with the shift, rows with few active latents, or none
    encoder = replace(encoder, bias=encoder.bias - 0.7)
    assert_exact(run(x, encoder), x, encoder)


@pytest.mark.parametrize("k", [None, 3])
def test_the_large_tile_across_its_edges(run, k):
    x, encoder = make(129, 80, 777, k, (BF16, BF16))
    assert_exact(run(x, encoder), x, encoder)


@pytest.mark.parametrize("rows", [2, 34])
@pytest.mark.parametrize("winners", [slice(256, 320), slice(258, 512, 8), slice(-50, None)])
def test_every_winner_in_one_tile_or_one_group(run, rows, winners):
    x, encoder = make(rows, 32, 700, 30 if rows == 2 else 5, (F16, F16))
    encoder.bias[winners] += 20
    code = run(x, encoder)
    assert_exact(code, x, encoder)
    assert code.to_dense()[:, winners].count_nonzero() == rows * encoder.k


@pytest.mark.parametrize("k", [40, 300])
def test_ties_give_k_different_latents(run, k):
    x, encoder = make(1, 16, 600, k)
    encoder = replace(encoder, bias=torch.arange(600) % 3.0)
    assert_exact(run(0 * x, encoder), 0 * x, encoder)


def test_values_one_float32_step_apart_are_told_apart(run):
    x, encoder = make(1, 16, 900, 20, (BF16, BF16))
    encoder = replace(encoder, bias=1 + torch.randperm(900) * 2.0**-23)
    expected = encoder.bias.topk(20).indices.sort().values
    assert torch.equal(run(0 * x, encoder).indices()[1], expected)


@pytest.mark.parametrize(("shift", "count"), [(50, 3 * 300), (-50, 0)])
def test_every_active_latent_is_kept_however_many(run, shift, count):
    x, encoder = make(3, 20, 300, shift=shift)
    code = run(x, encoder)
    assert_exact(code, x, encoder)
    assert len(code.values()) == count


@pytest.mark.parametrize("k", [None, 2])
def test_rows_are_taken_in_chunks_and_may_be_strided_or_none(run, k, monkeypatch):
    monkeypatch.setattr(triton_route(), "CHUNK_ELEMENTS", 3 * 4096)
    x, encoder = make(14, 24, 90, k)
    assert_exact(run(x[::2], encoder), x[::2], encoder)
    assert run(x[:0], encoder).shape == (0, 90)


@pytest.mark.parametrize("seed", range(24))
def test_the_cpu_path_and_the_reference_at_any_size(seed, monkeypatch):
    monkeypatch.setattr(encoder_blocked, "BLOCK_ELEMENTS", 1 << 16)
    draw = random.Random(seed)
    rows, n_latents = draw.choice([1, 17, 129, 513]), int(2 ** draw.uniform(0, 12))
    k = min(draw.choice([0, 1, 8, 200]), n_latents) or None
    x, encoder = make(rows, 9, n_latents, k, shift=draw.uniform(-3, 1))
    assert_exact(encode(x, encoder, encoder_blocked), x, encoder)
    assert_exact(reference(x[:9], encoder).to_sparse(), x[:9], encoder)


def test_group_maxima(monkeypatch):
    monkeypatch.setattr(encoder_blocked, "BLOCK_ELEMENTS", 1)
    x, encoder = make(17, 9, 700, 7, shift=-2.5)
    encoder = replace(encoder, grouped=True)
    groups = (x @ encoder.weight.T * encoder.gain + encoder.bias).view(17, 7, 100).relu()
    expected = (groups * (groups == groups.amax(2, keepdim=True))).flatten(1)
    torch.testing.assert_close(encode(x, encoder).to_dense(), expected)
    torch.testing.assert_close(reference(x, encoder), expected)


def test_programs_cover_every_tile_once():
    encoder_triton = triton_route()
    from tests.kernels.compiling import interpreting

    # More than one band of 16 row tiles, the last one short.
    x, encoder = make(18 * 128 + 1, 16, 65, shift=-2)
    with interpreting():
        active = encoder_triton.above_threshold(x, encoder)()
    assert torch.equal(active.places, reference(x, encoder).flatten().nonzero()[:, 0])


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize(
    ("rows", "d_model", "n_latents", "k", "dtypes"),
    [
        (128, 4096, 512, 192, (BF16, BF16)),
        (128, 2304, 512, 512, (F32, F32)),
        (128, 577, 520, 32, (F16, F16)),
        (4, 1616, 512, 32, (F16, F16)),
    ],
)
def test_kernels_compile_without_spills(arch, rows, d_model, n_latents, k, dtypes):
    encoder_triton = triton_route()
    from tests.kernels.compiling import compiling

    x, encoder = make(rows, d_model, n_latents, None, dtypes)
    with compiling(arch) as kernels:
        encoder_triton.top_k(x, encoder, torch.empty(rows, k), torch.empty(rows, k).long())
        encoder_triton.above_threshold(x, encoder)
    assert [kernel.name for kernel in kernels] == ["_shortlist", "_mend", "_above"]
    tensor_cores = "wgmma" if arch == 90 and rows > 32 else "mma.sync"
    assert all(tensor_cores in kernel.asm["ptx"] for kernel in kernels[::2])


@pytest.mark.gpu
@pytest.mark.real_gpu("inputs of several gigabytes")
@pytest.mark.parametrize("k", [None, 192])
@pytest.mark.parametrize(
    ("rows", "d_model", "n_latents"),
    [(300, 2304, 1 << 20), (4, 4096, 65_536), (2_200_000, 1024, 2048)],
)
def test_sizes_whose_offsets_pass_32_bits(rows, d_model, n_latents, k):
    torch.manual_seed(0)
    x, weight = (torch.randn(n, d_model, device="cuda", dtype=BF16) for n in (rows, n_latents))
    bias = torch.zeros(n_latents, device="cuda")
    encoder = Encoder(
        weight=weight.mul_(d_model**-0.5), bias=bias, threshold=None if k else bias + 3, k=k
    )
    last = torch.arange(rows - 4, rows, device="cuda")
    code = encode(x, encoder, triton_route())
    assert_exact(code.index_select(0, last).coalesce(), x[last], encoder)


@pytest.mark.gpu
def test_top_k_never_waits_for_the_gpu():
    x, encoder = make(4, 256, 4096, 32, (BF16, BF16))
    x, encoder = x.cuda(), encoder.to("cuda")
    top_k(x, encoder)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        values, latents = top_k(x, encoder)
    x.normal_()
    graph.replay()
    code = values.new_zeros(4, 4096).scatter_add(1, latents, values)
    assert_exact(code.to_sparse(), x, encoder)


@pytest.mark.gpu
@pytest.mark.pretend
@pytest.mark.parametrize("k", [None, 32])
def test_batches_are_started_without_a_wait_and_finished_with_one(k):
    x, encoder = make(70, 16, 300, k, shift=-1.5)  # some rows have fewer than k
    batches, on_gpu = x.cuda().split(35), encoder.to("cuda")
    encode(batches[0], on_gpu)
    with counting() as starting:
        started = [start_encoding(batch, on_gpu) for batch in batches]
    with counting() as finishing:
        codes = [finish() for finish in started]
    assert not starting.of("wait") and not starting.of("pageable copy"), starting
    assert len(finishing.of("wait")) <= len(batches), finishing
    for code, rows in zip(codes, x.split(35), strict=True):
        assert_exact(code.cpu(), rows, encoder)


@pytest.mark.gpu
@pytest.mark.pretend
def test_an_encoder_that_outgrew_its_list_is_not_run_twice_again():
    x, encoder = make(3, 20, 300, shift=50)
    x, encoder, route = x.cuda(), encoder.to("cuda"), triton_route()
    for launches in (2, 1):
        with counting() as counts:
            encode(x, encoder, route)
        assert len(counts.of("launch", what="_above")) == launches
