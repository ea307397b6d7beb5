import pytest
import torch

import tailrace


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [{"k": 8}, {"l1": 0.01}])
def test_a_gpu_trains_and_encodes_as_the_cpu_does(request, tmp_path, kind):
    for name in ("pyarrow", "scipy", "google_crc32c", "numcodecs"):
        pytest.importorskip(name)
    store, figures = request.getfixturevalue("every_token"), {}
    for device in ("cpu", "cuda"):
        options = {"latents": 96, "epochs": 4, "device": device, "splice": False, **kind}
        trained = tailrace.train_sae(store, tmp_path / device, **options)
        out = tmp_path / f"features-{device}"
        encoded = tailrace.encode_sae(store, tmp_path / "cpu", device=device, out=out)
        figures[device] = torch.tensor(
            [result.summary["unexplained_variance"].to_pylist() for result in (trained, encoded)]
        )
    # A GPU trains with bfloat16 products, and so takes another path to a like result.
    torch.testing.assert_close(figures["cuda"][0], figures["cpu"][0], rtol=0.15, atol=0)
    torch.testing.assert_close(figures["cuda"][1], figures["cpu"][1], rtol=1e-4, atol=0)
