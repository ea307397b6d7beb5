"""The sampler, against transformers' own cuts and the frequencies that they imply."""

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tailrace.kernels.sampling import Sampling, draw, probabilities
from tests.gpus import GPUS

SETTINGS = [Sampling(1.0), Sampling(0.6, 40), Sampling(1.7, None, 0.8), Sampling(0.8, 50, 0.7)]


def random_logits(rows, vocab_size):
    return 2 * torch.randn(rows, vocab_size, generator=torch.Generator().manual_seed(0))


def by_transformers(logits, sampling):
    logits = TemperatureLogitsWarper(sampling.temperature)(None, logits)
    logits = TopKLogitsWarper(sampling.top_k or logits.shape[1])(None, logits)
    return TopPLogitsWarper(sampling.top_p)(None, logits).softmax(-1)


@pytest.mark.parametrize("sampling", [*SETTINGS, Sampling(2.0, 9999, 1e-9)])
def test_the_cuts_are_those_of_transformers(sampling):
    logits = random_logits(9, 700)
    torch.testing.assert_close(probabilities(logits, sampling), by_transformers(logits, sampling))


@pytest.mark.parametrize("varied", ["seeds", "counts"])
@pytest.mark.parametrize("sampling", SETTINGS[::3])
def test_tokens_come_as_often_as_they_should(sampling, varied):
    draws, logits = 6000, random_logits(1, 600)
    numbers = {"seeds": torch.full([draws], 7), "counts": torch.full([draws], 3)}
    numbers[varied] = torch.arange(draws)
    tokens, _ = draw(logits.expand(draws, -1), *numbers.values(), sampling)
    expected, seen = draws * by_transformers(logits, sampling)[0], tokens.bincount(minlength=600)
    assert not seen[expected == 0].any()
    # Pearson's statistic over the common tokens, which is within five deviations of its mean.
    common = expected > 5
    statistic, cells = ((seen - expected)[common] ** 2 / expected[common]).sum(), common.sum()
    assert statistic < cells + 5 * (2 * cells) ** 0.5


@pytest.mark.parametrize("temperature", [0.0, 1e-60, 1e-4])
def test_a_cold_draw_is_the_likeliest_token_with_the_models_own_log_probability(temperature):
    logits, numbers = random_logits(5, 513), torch.arange(5)
    logits[0, -1] = 20  # the only token of the last group
    tokens, log_probs = draw(logits, numbers, numbers, Sampling(temperature))
    assert tokens.tolist() == logits.argmax(-1).tolist()
    torch.testing.assert_close(log_probs, logits.log_softmax(-1).amax(-1))


def test_rounding_in_the_logits_leaves_a_sample_as_it_is():
    logits, numbers = random_logits(64, 50_000) / 4, torch.arange(64)
    rounded = logits + 1e-4 * torch.linspace(-1, 1, 50_000)
    first, second = (draw(x, numbers, numbers, Sampling(1.0)).tokens for x in (logits, rounded))
    assert first.tolist() == second.tolist()


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("sampling", SETTINGS)
def test_a_gpu_draws_what_a_cpu_does(sampling, device):
    inputs = random_logits(9, 700), torch.arange(9) * 2**59 - 5, torch.arange(9)
    ours = draw(*(x.to(device) for x in inputs), sampling)
    assert ours.tokens.tolist() == draw(*inputs, sampling).tokens.tolist()
