"""A model that the caller already holds."""

import copy
import pickle

import peft
import pytest
import torch
import transformers

import tailrace
from tailrace import InputError, ModelError
from tailrace.engine.models.checkpoint import Checkpoint
from tests.capture.questions import questions
from tests.engine.test_checkpoints import IDS, assert_same_model
from tests.models import load_eager, make_tokenizer, relative_error, save_adapter


def load(model, **options):
    return tailrace.load(model, tokenizer=make_tokenizer(), **options)


def state_of(model):
    modules = [
        (
            path,
            type(m),
            m.training,
            len(m._forward_hooks),
            len(m._forward_pre_hooks),
            sorted(vars(m)),
        )
        for path, m in model.named_modules()
    ]
    weights = [(x.data_ptr(), x.requires_grad, x.grad, x.sum().item()) for x in model.parameters()]
    return modules, weights, model.config.to_dict(), model.config._attn_implementation


def assert_same_scores(model, theirs):
    with torch.no_grad():
        expected = theirs(input_ids=torch.tensor([IDS])).logits[0, -1].log_softmax(0)[:20]
    assert relative_error(model.score(IDS, [[token] for token in range(20)]), expected) < 1e-4


@pytest.mark.parametrize(
    ("kind", "executor"),
    [("qwen2", "tree"), ("qwen2", "plain"), ("gpt2", "tree"), ("mixtral", "tree"), ("rwkv", None)],
)
def test_it_is_run_and_left_as_it_was(checkpoint, tmp_path, kind, executor):
    folder = checkpoint(kind, rescale_every=1) if kind == "rwkv" else checkpoint(kind)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder).train()
    before = state_of(theirs)
    with load(theirs, executor=executor) as model:
        assert_same_scores(model, load_eager(folder))
        tailrace.capture(model, questions(3), tmp_path)
        ours, saved = (
            each.generate("A", max_new_tokens=3) for each in (model, tailrace.load(folder))
        )
        assert ours == saved
    assert state_of(theirs) == before


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_oss"])
def test_no_weight_is_copied(checkpoint, kind):
    theirs = load_eager(checkpoint(kind), torch.bfloat16)
    model = load(theirs)
    weights = model.schedule.stage.weights
    ours = [x for block in weights.blocks.values() for x in block.state_dict().values()]
    assert model.dtype == torch.bfloat16
    assert {x.data_ptr() for x in (*ours, weights.head.unembed)} <= {
        x.data_ptr() for x in theirs.parameters()
    }


def test_a_write_through_data_is_followed_or_refused(checkpoint):
    theirs = load_eager(checkpoint())
    model = load(theirs)
    assert_same_scores(model, theirs)
    theirs.model.layers[1].mlp.down_proj.weight.data.zero_()
    assert_same_scores(model, theirs)
    theirs.model.norm.weight.data *= 2
    with pytest.raises(ModelError, match="has changed"):
        model.logits([IDS])


@pytest.mark.gpu
def test_a_model_on_a_gpu_stays_there(checkpoint, tmp_path):
    theirs = load_eager(checkpoint()).to("cuda:0")
    model = load(theirs)
    assert_same_scores(model, load_eager(checkpoint()))
    assert model.schedule.stage.weights.head.unembed.data_ptr() == theirs.lm_head.weight.data_ptr()
    assert model.checkpoint.fingerprints == load(load_eager(checkpoint())).checkpoint.fingerprints


@pytest.mark.parametrize(
    ("settings", "executor"),
    [
        ({}, "tree"),
        ({"modules_to_save": ["lm_head", "norm"]}, "tree"),
        ({"use_dora": True}, "plain"),
        ({"target_modules": ["q_proj", "lm_head"]}, "plain"),
    ],
    ids=str,
)
def test_a_peft_model(checkpoint, tmp_path, settings, executor):
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 2, "target_modules": "all-linear", **settings})
    tuned = peft.get_peft_model(load_eager(checkpoint()), config)
    for weight in (x for x in tuned.parameters() if x.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    model = load(tuned)
    with tuned.disable_adapter():
        base = load(tuned)
    assert model.executor == executor
    assert_same_scores(model, tuned)
    assert_same_scores(base, load_eager(checkpoint()))
    tailrace.capture(model, questions(2), tmp_path)
    with pytest.raises((InputError, tailrace.StoreError), match="adapter"):
        tailrace.capture(base, questions(2), tmp_path)


@pytest.mark.parametrize("executor", ["tree", "plain"])
def test_an_adapter_from_a_folder(checkpoint, tmp_path, executor):
    expected = save_adapter(checkpoint(), tmp_path)
    for source in (load_eager(checkpoint()), checkpoint()):
        assert_same_model(tailrace.load(source, adapter=tmp_path, executor=executor), expected)


def hook_it(model):
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, y: 2 * y)


def rescale_it(model):
    model.model.layers[1].self_attn.scaling *= 3


def prune_it(model):
    del model.model.layers[1]


def swap_a_module(model):
    model.model.layers[1].mlp.act_fn = torch.nn.ReLU()


@pytest.mark.parametrize("change", [hook_it, rescale_it, prune_it, swap_a_module])
def test_a_model_that_its_config_does_not_build_runs_as_it_is(checkpoint, change):
    theirs = load_eager(checkpoint())
    plain = load(theirs).checkpoint.fingerprints
    change(theirs)
    model = load(theirs)
    assert model.executor == "plain" and model.checkpoint.fingerprints != plain
    assert model.checkpoint.depth == len(theirs.model.layers)
    assert_same_scores(model, theirs)


def test_a_store_is_tied_to_the_contents(checkpoint, tmp_path):
    theirs = load_eager(checkpoint())
    store = tailrace.capture(load(theirs), questions(3), tmp_path, layers=[1])
    other = copy.deepcopy(theirs)
    tailrace.lens(store, tokens=[" A", " B"], model=load(other))
    with pytest.raises(ModelError, match=r"model=tailrace\.load"):
        tailrace.lens(store, tokens=[" A", " C"])
    other.model.layers[2].mlp.up_proj.weight[17, 5] += 1e-3
    with pytest.raises(InputError, match="weights"):
        tailrace.lens(store, tokens=[" A", " D"], model=load(other))


def test_a_model_that_has_changed_is_refused(checkpoint, tmp_path):
    theirs = load_eager(checkpoint())
    model = load(theirs)
    tailrace.capture(model, questions(2), tmp_path / "a")
    theirs.lm_head.weight.data[3, 5] += 1
    with pytest.raises(ModelError, match="has changed"):
        tailrace.capture(model, questions(2), tmp_path / "b")
    model = load(theirs)
    theirs.model.norm.weight.mul_(2)
    with pytest.raises(ModelError, match="has changed"):
        model.score(IDS, [[3]])


def test_the_tokenizer_of_its_origin_is_the_default(checkpoint):
    ours = tailrace.load(load_eager(checkpoint())).encode("What is")[0]
    assert ours.tolist() == Checkpoint(checkpoint()).tokenizer("What is").input_ids


def test_what_cannot_be_done_with_it_says_why(checkpoint):
    theirs = load_eager(checkpoint())
    with pytest.raises(ModelError, match="save_pretrained"):
        pickle.dumps(load(theirs).checkpoint)
    for other in (theirs.model, torch.nn.Linear(2, 2)):
        with pytest.raises(ModelError, match="not a causal language model"):
            load(other)
    with pytest.raises(InputError, match="in memory"):
        load(checkpoint())
    with pytest.raises(ModelError, match="AutoTokenizer"):
        tailrace.load(theirs, tokenizer="gpt2")
    theirs.name_or_path = ""
    with pytest.raises(ModelError, match="tokenizer="):
        tailrace.load(theirs).encode("What is")
    with pytest.raises(ModelError, match="meta device"):
        load(theirs.to("meta"))
