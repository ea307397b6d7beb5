"""Rows out of real vLLM engines, against eager transformers on each sequence alone."""

import asyncio
import contextlib
import itertools
import os
from dataclasses import replace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from tailrace.engine.decode.generation import Continuation, Decoding
from tailrace.engine.errors import ModelError
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.parallel.chunks import SequenceChunk
from tailrace.engine.request import Request
from tailrace.engine.vllm.replica import ISOLATION, Launch, VllmReplica
from tests.models import CONTEXT, FAMILIES, eager_pass, load_eager, relative_error
from tests.vllm.making import (
    CRAMPED,
    OTHERS,
    assert_equal_to_eager,
    needs_vllm,
    requests,
    save_fp8,
    sequences,
)

pytestmark = needs_vllm


@contextlib.contextmanager
def started(folder, dtype=torch.float32):
    launch = Launch(
        checkpoint=Checkpoint(folder),
        dtype=dtype,
        device_type="cuda" if torch.cuda.is_available() else "cpu",
        vllm_options=CRAMPED,
    )
    try:
        with contextlib.closing(VllmReplica(launch)) as replica:
            asyncio.run(replica.check_head())
            yield replica
    finally:  # outside tests, a process has one engine in its life
        from vllm.distributed import cleanup_dist_env_and_memory

        cleanup_dist_env_and_memory()


def run_together(replica, some):
    async def gather():
        return await asyncio.gather(*(replica.run(replica.launch.plan(one)) for one in some))

    return asyncio.run(gather())


def check(replica, reference, seed=0):
    some, eager = requests(seed), load_eager(reference)
    for request, output in zip(some, run_together(replica, some), strict=True):
        assert_equal_to_eager(eager, request, output)


def watch_batches(replica):
    """A list that gets (prompt, first position, rows) for every chunk that vLLM computes."""
    runner, chunks = replica.engine.model_executor.driver_worker.model_runner, []
    prepare = runner.prepare_inputs

    def watched(*arguments):
        batch = prepare(*arguments)
        places = batch.num_computed_tokens_np.tolist(), batch.num_scheduled_tokens.tolist()
        chunks.extend(zip(batch.req_ids, *places, strict=True))
        return batch

    runner.prepare_inputs = watched
    return chunks


def same_as(folder, reference):
    with started(folder) as replica:
        check(replica, reference)


@pytest.mark.parametrize("family", [*FAMILIES, "ministral", *OTHERS])
def test_every_family(apart, small, family):
    apart(same_as, small(family), small(family))


def test_a_quantised_checkpoint(apart, small, tmp_path):
    apart(same_as, *save_fp8(small("qwen3"), tmp_path))


def writes_as_transformers_does(folder):
    eager, prompts = load_eager(folder), [sequences()[2], sequences()[6]]
    decoding = Decoding(max_new_tokens=3, sites=[2], end_tokens=())
    with started(folder) as replica:

        def complete(continuations, **changes):
            chunk = SequenceChunk(continuations, replace(decoding, **changes), 7)
            return asyncio.run(replica.complete(chunk))

        greedy = complete([Continuation(prompt=ids) for ids in prompts])
        for index, (prompt, written) in enumerate(zip(prompts, greedy, strict=True), 7):
            layers, logits = eager_pass(eager, [*prompt, *written.ids])
            best = logits[len(prompt) - 1 : -1].log_softmax(-1).max(-1)
            assert (written.index, written.ids.tolist()) == (index, best.indices.tolist())
            torch.testing.assert_close(written.log_probs, best.values, rtol=1e-4, atol=1e-4)
            assert relative_error(written.activations[2], layers[2, len(prompt) :]) < 1e-4
        (short,) = complete([Continuation(prompt=prompts[1])], end_tokens=greedy[1].ids[:1])
        assert (len(short.ids), short.stop_reason) == (1, "end_token")
        seeded = [Continuation(prompt=prompts[1], seed=seed) for seed in (1, 2, 1)]
        one, other, again = (x.ids.tolist() for x in complete(seeded, temperature=1, sites=()))
        assert one == again != other


def test_generation(apart, small):
    apart(writes_as_transformers_does, small("llama"))


def under_preemption(folder):
    with started(folder) as replica:
        chunks, step, steps = watch_batches(replica), replica.engine.step, itertools.count()

        def step_and_preempt():
            outputs = step()
            if next(steps) % 4 == 0:
                replica.engine.reset_prefix_cache(reset_running_requests=True)
            return outputs

        replica.engine.step = step_and_preempt
        check(replica, folder)
    rows = [(name, start + i) for name, start, count in chunks for i in range(count)]
    assert len(set(rows)) < len(rows) - 50  # many rows were computed twice
    assert any(start % 32 for _, start, _ in chunks)  # and prompts were cut into chunks


def test_rows_that_are_computed_twice_count_once(apart, small):
    apart(under_preemption, small("qwen3"))


def scheduled_ahead(folder):
    os.environ.update(ISOLATION)
    from vllm.platforms import current_platform

    adjust = current_platform.check_and_update_config

    def keep_asynchronous(config):
        adjust(config)
        config.scheduler_config.async_scheduling = True

    with (
        mock.patch.object(
            type(current_platform), "check_and_update_config", staticmethod(keep_asynchronous)
        ),
        started(folder) as replica,
    ):
        core = replica.engine.engine_core.engine_core
        assert core.batch_queue is not None
        assert type(core.scheduler).__base__.__name__ == "AsyncScheduler"
        check(replica, folder)


def test_with_the_next_batch_scheduled_ahead_as_on_a_gpu(apart, small):
    apart(scheduled_ahead, small("qwen3"))


def with_the_prefix_cache(folder):
    with started(folder) as replica:
        chunks, eager, ids = watch_batches(replica), load_eager(folder), sequences()

        def rows_computed(**request):
            chunks.clear()
            request = Request(sites=[2], **request)
            assert_equal_to_eager(eager, request, *run_together(replica, [request]))
            return sum(count for *_, count in chunks)

        # 100 tokens, in blocks of 32
        assert rows_computed(sequences=[ids[0]] * 9, taps=[(i, -1) for i in range(9)]) == 100
        assert rows_computed(sequences=[ids[0]], taps=[(0, -1)]) == 4
        assert rows_computed(sequences=[ids[0]], taps=[(0, 63), (0, -1)]) == 68
        assert rows_computed(sequences=[ids[0]], taps=[(0, 64), (0, -1)]) == 36
        assert rows_computed(sequences=[ids[0]], taps=[(0, i) for i in range(100)]) == 100
        # Another ending, after the 70 tokens that it shares
        assert rows_computed(sequences=[ids[2]], scored=[(0, 70)], taps=[(0, -1)]) == 79 - 64

        # Were the limit on cached tokens ignored, the loss would be reported.
        scheduler = replica.engine.engine_core.engine_core.scheduler
        scheduler.add_request = super(type(scheduler), scheduler).add_request
        with pytest.raises(ModelError, match="never computed 96 of the wanted rows"):
            rows_computed(sequences=[ids[0]], taps=[(0, i) for i in range(100)])


def test_the_prefix_cache_supplies_all_that_it_may_and_no_wanted_row(apart, small):
    apart(with_the_prefix_cache, small("llama"))


def at_the_edges(folder):
    with started(folder, torch.bfloat16) as replica:
        ids = [7] * CONTEXT
        longest = Request(sequences=[ids[1:]], sites=[4], taps=[(0, -1)])
        output, nothing = run_together(replica, [longest, Request(sequences=[ids])])
        assert output.activations[4].dtype == torch.bfloat16 and not nothing.activations
        expected = eager_pass(load_eager(folder), ids[1:])[0][4, -1:]
        assert relative_error(output.activations[4], expected) < 0.05
        with pytest.raises(ModelError, match=f"has {CONTEXT} tokens, and vLLM takes {CONTEXT - 1}"):
            run_together(replica, [replace(longest, sequences=[ids])])

        # The head that Tailrace would store is now not the one that vLLM runs.
        weights = load_file(folder / "model.safetensors")
        weights["model.norm.weight"] = weights["model.norm.weight"] + 1
        (folder / "model.safetensors").unlink()
        save_file(weights, folder / "model.safetensors")
        replica.launch = replace(replica.launch, checkpoint=Checkpoint(folder))
        with pytest.raises(ModelError, match="do not give vLLM's logits"):
            asyncio.run(replica.check_head())


def test_bfloat16_the_longest_prompt_and_a_wrong_head(apart, small, tmp_path):
    apart(at_the_edges, save_fp8(small("qwen3"), tmp_path)[1])
