import numpy as np
import pytest
import torch

import tailrace
from tests.gpus import GPUS
from tests.models import D_MODEL
from tests.pretend_gpu.counts import counting

for name in ("pyarrow", "scipy"):
    pytest.importorskip(name)


def random_sae(layer, **kind):
    W = torch.randn(130, D_MODEL, generator=torch.manual_seed(layer)) / D_MODEL**0.5
    biases = {"b_enc": -torch.ones(130), "b_dec": torch.zeros(D_MODEL)}
    return tailrace.SAE(W_enc=W.T, W_dec=W, layer=layer, **biases, **kind)


@pytest.mark.parametrize(("device", "kind"), [("cuda", {"k": 8}), ("cuda:1", {"l1": 0.01})])
@pytest.mark.gpu
def test_a_gpu_trains_as_the_cpu_does(checkpoint, documents, tmp_path, device, kind):
    fvus = []
    for where in ("cpu", device):
        options = {"latents": 96, "epochs": 4, "layers": 2, "device": where, **kind}
        trained = tailrace.train_sae(checkpoint(), tmp_path / where, corpus=documents, **options)
        fvus += trained.summary["unexplained_variance"].to_pylist()
    # A GPU trains with bfloat16 products, and so takes another path to a like result.
    assert fvus[1] == pytest.approx(fvus[0], rel=0.15)


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_gpu_encodes_as_the_cpu_does(every_token, tmp_path, monkeypatch, device, dtype):
    monkeypatch.setattr("tailrace.jobs.sae.features.MOST_ROWS_PER_UNIT", 512)
    saes, summaries, codes = {1: random_sae(1, k=8), 3: random_sae(3)}, [], []
    for where in ("cpu", device):
        out = tmp_path / where
        with counting() as counts:
            result = tailrace.encode_sae(every_token, saes, device=where, dtype=dtype, out=out)
        summaries.append(result.summary.to_pylist())
        codes.append([tailrace.features(every_token, i, out=out).read().toarray() for i in saes])
    np.testing.assert_allclose(*codes, atol=1e-4)
    for on_cpu, on_gpu in zip(*summaries, strict=True):
        assert on_gpu == pytest.approx(on_cpu, rel=1e-4 if dtype == "float32" else 2**-8)
    assert len(counts.of(device=torch.device(device).index or 0)) == len(counts), counts


@pytest.mark.gpu
def test_those_that_a_gpu_cannot_hold_wait_in_memory_and_not_on_disk(every_token, tmp_path):
    tailrace.train_sae(every_token, tmp_path, latents=16, epochs=1, splice=False, device="cpu")
    saes = tailrace.open_saes(tmp_path).to("cuda")
    saes.cache_bytes = 1
    first = [saes[layer].W_dec.cpu() for layer in saes]
    for file in tmp_path.glob("*/*.safetensors"):
        file.unlink()
    assert all(saes[layer].W_dec.is_cuda for layer in saes)
    assert all(map(torch.equal, first, (saes[layer].W_dec.cpu() for layer in saes)))
