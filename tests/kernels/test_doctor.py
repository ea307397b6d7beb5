"""`doctor`, and faults planted in each kernel: they are caught, and no number changes."""

import json
import socket
import sys

import pytest
import torch

import tailrace
from tailrace.kernels import checks, encoder, encoder_blocked, gate, options, options_cuda, rotary
from tailrace.kernels.head import Head
from tests import models
from tests.gpus import GPUS

IDS = list(range(5, 25))
KERNELS = {"RMS norm", "rotary embedding", "SwiGLU gate", "top-k encoder", "JumpReLU encoder"}


@pytest.fixture(autouse=True)
def no_verdicts():
    checks.forget()
    yield
    checks.forget()


def main(arguments):
    return pytest.importorskip("tailrace.cli.main").main(arguments)


def by_name(report):
    return {row["what"]: row for row in report["results"]}


@pytest.mark.parametrize("device", ["cpu", *GPUS])
def test_doctor_checks_and_times_a_device_with_no_network(device, tmp_path, capsys, monkeypatch):
    for package in ("pyarrow", "liger_kernel"):
        pytest.importorskip(package)
    monkeypatch.setattr(socket, "socket", None)
    arguments = ["--device", device, "--d-model", "64", "--folder", str(tmp_path)]
    assert main(["doctor", "--json", *arguments]) == 0
    report = json.loads(printed := capsys.readouterr().out)
    rows = by_name(report)
    passed = {name for name, row in rows.items() if row["check"] == "passed"}
    assert passed >= {*KERNELS, "engine against transformers"}, report["notes"]
    timed = {name for name, row in rows.items() if row["rate"]}
    assert timed >= {*KERNELS, "matrix multiply", "memory read", "disk write", "small capture"}
    if device != "cpu":
        assert passed >= {"tree attention", "fused option projection", "CUDA graph"}
        assert "copy to pinned memory" in timed
    assert len({row["device"] for row in rows.values()}) == 1
    assert report["ok"] and not report["notes"]
    assert not list(tmp_path.iterdir()) and str(tmp_path) not in printed


def test_doctor_reports_a_wrong_kernel_and_a_step_that_breaks_and_goes_on(monkeypatch, capsys):
    def no_disk(*arguments):
        raise OSError("the disk is gone")

    monkeypatch.setattr(encoder_blocked, "top_k", lambda x, e, v, i: (v.fill_(1), i.fill_(0)))
    monkeypatch.setattr("tailrace.jobs.doctor.examination.disk_rates", no_disk)
    assert main(["doctor", "--device", "cpu", "--d-model", "64"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert [line.split("  ")[0] for line in lines if " failed" in line] == ["disk", "top-k encoder"]
    assert "disk on cpu: it raised OSError: the disk is gone." in lines
    assert any(line.startswith("small capture") for line in lines)


@pytest.mark.gpu
def test_without_liger_doctor_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "liger_kernel.ops.rope", None)
    report = tailrace.doctor(device="cuda", d_model=64)
    checks.forget()
    assert report["ok"] and by_name(report)["rotary embedding"]["check"] == "skipped"
    assert "liger_kernel is not installed" in report["notes"][0]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"d_model": 100}, "multiple of 64"), ({"folder": "s3://bucket"}, "no folder")],
)
def test_doctor_refuses_what_it_cannot_use(keywords, message):
    with pytest.raises(tailrace.InputError, match=message):
        tailrace.doctor(**keywords)


def raises(real, *arguments, **keywords):
    raise RuntimeError("PTX JIT compilation failed")


def turns_backwards(real, query, key, cos, sin):
    return real(query, key, cos, -sin)


def misses_the_keys(real, query, key, cos, sin):
    return real(query, key, cos, sin)[0], key


def swaps_the_halves(real, both):
    return real(torch.cat(both.chunk(2, -1)[::-1], -1))


def has_half_the_gradient(real, both):
    return real((both + both.detach()) / 2)


def ignores_eps(real, x, shape, weight, eps):
    return real(x, shape, weight, 0.0)


def said_once(caplog):
    """The one message. The fault was planted, so no later test may find its verdict."""
    checks.forget()
    (record,) = caplog.records
    return record.message


def plant(monkeypatch, owner, name, fault):
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: fault(real, *a, **k))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernel", "owner", "name", "fault"),
    [
        ("rotary embedding", rotary, "with_liger", raises),
        ("rotary embedding", rotary, "with_liger", turns_backwards),
        ("rotary embedding", rotary, "with_liger", misses_the_keys),
        ("SwiGLU gate", gate, "with_liger", swaps_the_halves),
        ("RMS norm", torch.nn.functional, "rms_norm", ignores_eps),
    ],
)
def test_a_faulty_block_kernel_changes_no_residual(
    kernel, owner, name, fault, checkpoint, monkeypatch, caplog
):
    pytest.importorskip("liger_kernel")
    plant(monkeypatch, owner, name, fault)
    expected, _ = models.eager_pass(models.load_eager(checkpoint()), IDS)
    with tailrace.load(checkpoint(), device="cuda") as model:
        for _ in range(2):
            assert models.relative_error(model.residuals([IDS])[:, 0], expected[1:, -1]) < 1e-4
    assert said_once(caplog).startswith(f"The {kernel} is not used on cuda:0")


@pytest.mark.gpu
def test_a_kernel_whose_gradient_alone_is_wrong_is_caught(monkeypatch, caplog):
    pytest.importorskip("liger_kernel")
    plant(monkeypatch, gate, "with_liger", has_half_the_gradient)
    x = torch.randn(3, 16).cuda().requires_grad_()
    gradients = (torch.autograd.grad(f(x).sum(), x)[0].cpu() for f in (gate.swiglu, gate.reference))
    torch.testing.assert_close(*gradients)
    assert "SwiGLU gate" in said_once(caplog)


def skips_the_last_row(real, x, weights, offsets, chosen, logits, **keywords):
    real(x[:-1], weights, offsets, chosen, logits.zero_()[:-1], **keywords)


@pytest.mark.gpu
@pytest.mark.parametrize("fault", [raises, skips_the_last_row])
def test_a_faulty_option_projection_changes_no_logit(fault, monkeypatch, caplog):
    plant(monkeypatch, options_cuda, "launch", fault)
    x, unembed = torch.randn(9, 24), torch.randn(4, 24)
    head = Head(
        norm="rms",
        eps=1e-5,
        norm_weight=torch.ones(24),
        norm_bias=None,
        tokens=torch.arange(4),
        unembed=unembed,
        softcap=None,
    )
    expected = x / (x.square().mean(1, True) + 1e-5).sqrt() @ unembed.T
    torch.testing.assert_close(options.project_options(x.cuda(), head.to("cuda")).cpu(), expected)
    assert "fused option projection" in said_once(caplog)


def rounds_as_tf32(real, x, *rest):
    return real(x.half().float(), *rest)


def loses_a_winner(real, x, weights, values, latents):
    real(x, weights, values, latents)
    values[-1, 0] = 0


def loses_the_last_latent(real, *arguments):
    active = real(*arguments)()
    return lambda: active._make(part[:-1] for part in active)


@pytest.mark.parametrize("device", ["cpu", GPUS[0]])
@pytest.mark.parametrize(
    ("k", "fault"),
    [(5, raises), (5, rounds_as_tf32), (5, loses_a_winner), (None, loses_the_last_latent)],
)
def test_a_faulty_encoder_changes_no_code(k, fault, device, monkeypatch, caplog):
    route = encoder_blocked
    if device != "cpu":
        from tailrace.kernels import encoder_triton as route
    plant(monkeypatch, route, "top_k" if k else "above_threshold", fault)
    torch.manual_seed(0)
    x, weight, zeros = torch.randn(40, 24), torch.randn(70, 24), torch.zeros(70)
    sae = encoder.Encoder(weight=weight, bias=zeros, k=k, threshold=None if k else zeros)
    expected = (x @ weight.T).relu()
    expected = expected * (expected >= expected.topk(k or 70).values[:, -1:])
    for _ in range(2):
        code = encoder.encode(x.to(device), sae.to(device))
        torch.testing.assert_close(code.cpu().to_dense(), expected)
    assert "encoder is not used" in said_once(caplog)


@pytest.mark.parametrize("device", ["cpu", GPUS[0]])
def test_the_users_tf32_and_autocast_change_no_number(checkpoint, device):
    with tailrace.load(checkpoint(), device=device) as model:
        expected, _ = models.eager_pass(models.load_eager(checkpoint()), IDS)
        torch.set_float32_matmul_precision("medium")
        try:
            with torch.autocast(torch.device(device).type, torch.bfloat16):
                residuals = model.residuals([IDS])[:, 0]
            assert torch.get_float32_matmul_precision() == "medium"
        finally:
            torch.set_float32_matmul_precision("highest")
    assert models.relative_error(residuals, expected[1:, -1]) < 1e-5
