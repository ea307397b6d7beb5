"""The same loop on each stage of a pipeline, and on the turns of a streamed model."""

from concurrent.futures import ThreadPoolExecutor
from queue import Queue
from typing import NamedTuple

import pytest
import torch

import tailrace
from tailrace.engine.decode.generation import Decoding
from tailrace.engine.decode.on_tree import complete_on
from tailrace.engine.tree.stage import Stage
from tests.decode.reference import assert_completes, complete, sweep
from tests.models import DEPTH, load_eager

OPTIONS = {"sites": [0, 2, DEPTH], "end_tokens": range(0, 300, 9), "max_rows": 5}


class QueueLink(NamedTuple):
    rank: int
    queues: dict  # by sender and receiver

    def send(self, x, step):
        self.queues[self.rank, self.rank + step].put(x)

    def receive(self, rows, width, dtype, step):
        x = self.queues[self.rank + step, self.rank].get(timeout=60)
        assert (x.shape, x.dtype) == ((rows, width), dtype)
        return x


def test_three_stages_agree_on_every_step(checkpoint):
    model, asked = tailrace.load(checkpoint("qwen2"), device="cpu"), sweep()[8:]
    queues = {(one, other): Queue() for one in range(3) for other in range(3)}
    budget, decoding = model.schedule.budget, Decoding(max_new_tokens=9, temperature=0.7, **OPTIONS)

    def run(rank, layers):
        stage = Stage(model.checkpoint, layers, torch.device("cpu"), model.dtype)
        return list(complete_on(stage, budget, asked, decoding, link=QueueLink(rank, queues)))

    with ThreadPoolExecutor(3) as threads:
        parts = list(threads.map(run, range(3), [range(2), range(2, 4), range(4, DEPTH + 1)]))
    for whole, *shares in zip(model.complete(asked, decoding), *parts, strict=True):
        assert all(share.ids.tolist() == whole.ids.tolist() for share in shares)
        assert [list(share.activations) for share in shares] == [[0], [2], [DEPTH]]
        shares[0].activations |= shares[1].activations | shares[2].activations
    assert_completes(load_eager(checkpoint("qwen2")), asked, parts[0], greedy=False)
    assert all(queue.empty() for queue in queues.values())


@pytest.mark.gpu
def test_a_model_that_is_streamed_through_a_gpu(checkpoint):
    model = tailrace.load(checkpoint(), device="cuda", dtype="float32", memory="400KB")
    asked = sweep()[5:9]
    completions = complete(model, asked, max_new_tokens=4, **OPTIONS)
    assert model.schedule.budget.streaming
    assert_completes(load_eager(checkpoint()), asked, completions)
