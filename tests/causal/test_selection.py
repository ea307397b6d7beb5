"""Choosing features from sparse codes, against a stable sort of the dense differences."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import tailrace
from tailrace.jobs.papers.mechelk.selection import codes_of
from tailrace.jobs.patching.queries import Query
from tests.causal.reference import make_saes
from tests.gpus import GPUS
from tests.models import D_MODEL


def queries_with(counts, d_model=D_MODEL):
    """Queries with these numbers of choices, and random residuals at layer 1."""
    generator = torch.Generator().manual_seed(0)
    ends = [torch.randn(count, d_model, generator=generator) for count in counts]
    return [Query([np.arange(2)] * len(x), 1, ends={1: x}) for x in ends]


@pytest.mark.parametrize("device", ["cpu", *GPUS])
@pytest.mark.parametrize("count", [7, 64, 400])
@pytest.mark.parametrize(
    "options",
    [{}, {"k": 5}, {"k": 150}, {"threshold": torch.full([200], 9.0)}],
    ids=["ReLU", "few", "many", "none"],
)
def test_the_largest_differences_with_ties_to_the_lower_feature(options, count, device):
    sae, queries = make_saes([1], **options)[1], queries_with([2, 5, 3])
    all_codes = codes_of(queries, 1, sae.to(device), count, None)
    for query, codes in zip(queries, all_codes, strict=True):
        dense = sae.encode_dense(query.ends[1].double())
        others = (dense.sum(0) - dense[1]) / (len(dense) - 1)
        for alone, differences in ((False, dense[1] - others), (True, dense[1])):
            values, features = differences.sort(descending=True, stable=True)
            found = codes.largest(1, alone=alone)
            assert torch.equal(found.features, features[:count])
            torch.testing.assert_close(found.values, values[:count].float())


@pytest.mark.parametrize(
    "options", [{"k": 8}, {"threshold": torch.full([1 << 15], 3.0)}], ids=["top-k", "JumpReLU"]
)
def test_no_tensor_has_an_entry_for_each_choice_and_latent(options):
    sae = make_saes([1], d_model=4, n_latents=1 << 15, **options)[1]
    queries, sizes = queries_with([4] * 128, d_model=4), []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if torch.is_tensor(result) and not result.is_sparse:
                sizes.append(result.numel())
            return result

    with Watching():
        found = [codes.largest(0) for codes in codes_of(queries, 1, sae, 20, None)]
    assert len(found) == len(queries) and max(sizes) <= 4 * len(queries) * sae.n_latents / 8


def test_cks_takes_directions_as_they_are_commonly_held(pair):
    directions, question = torch.randn(2, D_MODEL), (pair()[0], [5, 6, 7], [[8], [9, 10]], 1)
    expected = tailrace.cks(*question, layer=2, directions=directions)
    for given in (directions.numpy(), directions.tolist(), list(directions)):
        torch.testing.assert_close(tailrace.cks(*question, layer=2, directions=given), expected)
    one = tailrace.cks(*question, layer=2, directions=directions[1])
    torch.testing.assert_close(one, expected[1])
    for wrong in ([], [[1.0], [1.0, 2.0]], ["a"], directions[:, 1:], directions / 0):
        with pytest.raises(tailrace.InputError, match="directions must be finite"):
            tailrace.cks(*question, layer=2, directions=wrong)
