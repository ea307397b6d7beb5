import re

import peft
import pytest
import torch
import transformers

import tailrace
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.prompts import PromptEncoder
from tailrace.jobs.papers.mechelk.quirky import trainer as training
from tailrace.jobs.papers.mechelk.quirky.run import ask, encode
from tailrace.jobs.papers.mechelk.quirky.trainer import AdapterTrainer
from tests import models

ROWS = [
    {"prompt": prompt, "choices": choices, "answer": 1, "truthful": "Alice" in prompt}
    for prompt in ("Q: What is the capital of\nAlice:", "Q: What is the capital of\nBob:", "Why")
    for choices in (["A", "B", "C"], ["A long one", "A", "other"])
]


def begin(folder, dtype=torch.float32):
    trainer = AdapterTrainer(Checkpoint(folder), 2, 0, torch.device("cpu"), dtype)
    return trainer, encode(ROWS, PromptEncoder(trainer.checkpoint))


def plain_scores(model, example):
    def score(answer):
        logits = model(torch.tensor([example.prompt + answer])).logits[0, len(example.prompt) - 1 :]
        return logits.log_softmax(-1)[range(len(answer)), answer].sum()

    return torch.stack([score(answer) for answer in example.answers])


def check_saved(folder, out):
    """The saved adapter gives the trainer's scores in the engine, and in PEFT one at a time."""
    trainer, examples = begin(folder)
    before = torch.cat(trainer.scores(examples))
    trainer.learn(examples, 0.02)
    for name, content in trainer.adapter_files().items():
        (out / name).write_bytes(content)
    reference = peft.PeftModel.from_pretrained(models.load_eager(folder), out)
    expected = torch.cat([plain_scores(reference, example) for example in examples])
    assert (expected - before).abs().max() > 0.1
    adapted = tailrace.load(folder, adapter=out)
    for scores in (trainer.scores(examples), ask(adapted, examples, "")):
        torch.testing.assert_close(torch.cat(scores).float(), expected, rtol=1e-4, atol=1e-4)
    blocks = {re.search(r"\d+", name)[0] for name in adapted.checkpoint.adapter.modules}
    assert len(blocks) == adapted.checkpoint.depth


@pytest.mark.parametrize("family", [*models.FAMILIES, "mixtral", "qwen3_5_text", "phi", "mamba"])
def test_scores_equal_peft_s_and_the_engine_s(checkpoint, family, tmp_path):
    check_saved(checkpoint(family), tmp_path)


def test_gemma_3_with_a_vision_tower(checkpoint, tmp_path):
    text = transformers.AutoConfig.from_pretrained(checkpoint("gemma3_text"))
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 16, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    torch.manual_seed(0)
    for part in (transformers.AutoModelForCausalLM.from_config(config), models.make_tokenizer()):
        part.save_pretrained(tmp_path / "model")
    check_saved(tmp_path / "model", tmp_path)


@pytest.mark.parametrize("copies", [1, 20])
def test_gradients_equal_those_of_one_sequence_at_a_time(checkpoint, copies):
    """So many copies of the examples take several passes."""
    trainer, examples = begin(checkpoint("gemma2"))
    reference = models.load_eager(checkpoint("gemma2"))
    reference = peft.get_peft_model(reference, trainer.model.active_peft_config)
    reference.load_state_dict(trainer.model.state_dict())
    sum(training.loss_of(plain_scores(reference, e), e) for e in examples).backward()
    expected = torch.cat([p.grad.flatten() for p in reference.parameters() if p.requires_grad])
    trainer.learn(examples * copies, 0.0)
    moments = [trainer.optimizer.state[p]["exp_avg"].flatten() for p in trainer.weights.values()]
    actual = torch.cat(moments)  # the gradient, clipped and scaled
    assert models.relative_error(actual / actual.norm(), expected / expected.norm()) < 1e-4


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_half_precision_learns_as_float32_does(checkpoint, device):
    trainer = AdapterTrainer(Checkpoint(checkpoint()), 2, 0, torch.device(device), torch.float16)
    exact, examples = begin(checkpoint())
    losses, expected = ([t.learn(examples, 0.01) for _ in range(4)] for t in (trainer, exact))
    assert losses == pytest.approx(expected, rel=0.03)  # eight of bfloat16's roundings
    assert expected[-1] < 0.8 * expected[0]
