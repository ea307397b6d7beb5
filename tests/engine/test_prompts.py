"""Every entry point gives the model the ids of its tokenizer.json, with nothing doubled."""

import itertools
import json
import shutil

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from tokenizers.processors import TemplateProcessing
from tokenizers.trainers import BpeTrainer

import tailrace
from tailrace import InputError, ModelError
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.prompts import PromptEncoder
from tests.engine.reference import score
from tests.models import (
    CHATML,
    eager_pass,
    load_eager,
    make_tokenizer,
    relative_error,
    save_adapter,
)

TOKENIZER = make_tokenizer()
QUESTION = [{"role": "user", "content": "What is"}]


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint(), tmp_path / "model")


def change(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


def merging(style):
    """BPE that merges whatever its style of splitting lets it, across spaces and lines too."""
    core = Tokenizer(models.BPE())
    if style == "gpt2":
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    elif style == "llama3":
        words = r"[^\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+\n*|\s*\n+|\s+(?!\S)|\s+"
        core.pre_tokenizer = pre_tokenizers.Split(Regex(words), "isolated")
    else:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        core.normalizer = normalizers.Sequence(steps)
    texts = map("".join, itertools.product("a1: \n", repeat=4))
    special = ["<s>", "</s>"]
    core.train_from_iterator(
        texts, BpeTrainer(vocab_size=40, special_tokens=special, show_progress=False)
    )
    core.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return core


def save_tokenizer(core, folder, **config):
    core.save(str(folder / "tokenizer.json"))
    change(folder / "tokenizer_config.json", **config)


@pytest.mark.parametrize("form", ["typed out", "messages", "dict", "chat"])
@torch.no_grad()
def test_every_entry_point_reads_the_same_tokens(checkpoint, tmp_path, form):
    text = TOKENIZER.apply_chat_template(QUESTION, tokenize=False, add_generation_prompt=True)
    ids = TOKENIZER.encode(text, add_special_tokens=False)
    prompt, chat = {
        "typed out": (text, False),
        "messages": (QUESTION, True),
        "dict": ({"conversations": [{"from": "human", "value": "What is"}]}, True),
        "chat": ("What is", True),
    }[form]
    model, eager = tailrace.load(checkpoint()), load_eager(checkpoint())
    assert model.encode(prompt, chat=chat)[0].tolist() == ids
    expected = eager_pass(eager, ids)[0][1:, -1:]
    assert relative_error(model.residuals([prompt], chat=chat), expected) < 1e-4
    item = {"messages": QUESTION} if form in ("messages", "dict") else prompt
    store = tailrace.capture(model, [item], tmp_path / "store", layers=1, chat=chat)
    assert store.tokens["prompt"].to_pylist() == [ids]
    whole = ids + TOKENIZER.encode("Yes", add_special_tokens=False)
    wanted = score(eager_pass(eager, whole)[1], whole, len(ids))
    torch.testing.assert_close(model.score(prompt, ["Yes"], chat=chat)[0], wanted)
    written = model.generate(prompt, max_new_tokens=3, chat=chat)
    assert [written] == model.generate([ids], max_new_tokens=3)


@pytest.mark.parametrize("named", ["LlamaTokenizerFast", "GPT2Tokenizer", "Qwen2Tokenizer"])
def test_ids_are_those_of_tokenizer_json_whatever_class_is_named(folder, named):
    core = Tokenizer(models.BPE())
    steps = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    text = "Pick one.\n\n1. tea\n\n22. milk"
    core.train_from_iterator([text, "\n\n"], BpeTrainer(show_progress=False))
    save_tokenizer(core, folder, tokenizer_class=named, add_bos_token=True)
    assert tailrace.load(folder).encode(text)[0].tolist() == core.encode(text).ids


def test_special_tokens_that_only_the_config_names_are_known(folder):
    (folder / "tokenizer_config.json").write_text("{}")
    tokenizer = Checkpoint(folder).tokenizer
    assert (tokenizer.bos_token, tokenizer.eos_token) == ("<s>", "</s>")


def test_a_damaged_tokenizer_is_named(folder):
    (folder / "tokenizer.json").write_text('{"model": 1}')
    with pytest.raises(ModelError, match=r"tokenizer of .* cannot be read"):
        tailrace.capture(folder, ["text"], folder.parent / "store", chat=True)


def test_a_text_ends_on_its_own_last_token(folder, tmp_path):
    core = make_tokenizer().backend_tokenizer
    core.post_processor = TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    save_tokenizer(core, folder)
    model, plain = tailrace.load(folder), TOKENIZER.encode("What is")
    encoded = model.encode(["What is", "<s>What is", "What is</s>"])
    assert [ids.tolist() for ids in encoded] == [plain, plain, [*plain, 1]]
    store = tailrace.capture(model, [{"prompt": "What is", "choices": ["a", "b"]}], tmp_path / "s")
    [row] = store.tokens.to_pylist()
    assert row["prompt"] + row["answers"][1] == TOKENIZER.encode("What is B")


def test_truncation_and_padding_that_were_left_set_change_nothing(checkpoint):
    model = tailrace.load(checkpoint())
    model.tokenizer.backend_tokenizer.enable_truncation(4)
    model.tokenizer.backend_tokenizer.enable_padding(length=64)
    assert model.encode("0123456789")[0].tolist() == TOKENIZER.encode("0123456789")


@pytest.mark.parametrize("saved", ["tokenizer", "template", "config", "tokenizer alone"])
def test_an_adapter_brings_its_own_template(checkpoint, tmp_path, saved):
    adapter, template = tmp_path / "adapter", "{{ messages[0].content }} reply:"
    save_adapter(checkpoint(), adapter)
    if saved.startswith("tokenizer"):
        own = make_tokenizer()
        own.chat_template = template if saved == "tokenizer" else None
        own.save_pretrained(adapter)
    elif saved == "template":
        (adapter / "chat_template.jinja").write_text(template)
    else:
        (adapter / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    [ids] = tailrace.load(checkpoint(), adapter=adapter).encode("What is", chat=True)
    expected = TOKENIZER.apply_chat_template(
        QUESTION,
        chat_template=CHATML if saved == "tokenizer alone" else template,
        add_generation_prompt=True,
    )
    assert ids.tolist() == expected["input_ids"]


@pytest.fixture(scope="module", params=["gpt2", "llama3", "llama2"])
def merged(request, checkpoint, tmp_path_factory):
    folder = shutil.copytree(checkpoint(), tmp_path_factory.mktemp("merging") / "model")
    save_tokenizer(core := merging(request.param), folder)
    return core, PromptEncoder(Checkpoint(folder))


piece = st.text("a1: \n", min_size=1, max_size=6)


@given(piece, piece)
def test_an_answer_is_what_it_adds_to_its_prompt_or_is_refused(merged, prompt, answer):
    core, encoder = merged
    before, whole = core.encode(prompt).ids, core.encode(prompt + answer)
    try:
        [encoded] = encoder.encode_choices([prompt], [[answer]], as_typed=True)
    except ModelError:
        doubled = prompt.endswith(" ") and answer.startswith(" ")
        assert doubled or whole.ids[: len(before)] != before
    else:
        assert encoded.sequences()[0].tolist() == whole.ids
        assert whole.offsets[len(encoded.ids)][0] == len(prompt)


@pytest.mark.parametrize("chat", [False, True])
def test_line_breaks_before_an_answer_are_split_as_they_are_before_a_word(folder, chat):
    core = make_tokenizer(["\n\n"]).backend_tokenizer
    save_tokenizer(core, folder)
    (folder / "chat_template.jinja").write_text("<s>{{ messages[0].content }}")
    checkpoint, whole = Checkpoint(folder), core.encode("What is\n\nA").ids
    assert core.encode("What is\n\n").ids != whole[:-1]
    encoder = PromptEncoder(checkpoint, chat=chat)
    asked, donor = encoder.encode_choices(["What is\n\n"] * 2, [["A", ""], []])
    assert (asked.ids, asked.answers, donor.ids) == (whole[:-1], [whole[-1:], [1]], whole[:-1])
    assert not chat or len(asked.roles) == len(asked.turns) == len(asked.ids)


def test_a_space_that_the_tokenizer_supplies_is_not_doubled(folder):
    core = merging("llama2")
    core.model = models.BPE({"<s>": 0, "</s>": 1, "▁": 2, "a": 3, "▁a": 4, "\n": 5}, [("▁", "a")])
    save_tokenizer(core, folder)
    encoder = PromptEncoder(Checkpoint(folder))
    assert core.encode("a</s> a").tokens[-2:] == ["▁", "▁a"]
    encoded = encoder.encode_choices(["a</s>", "a"], [["a", " a"]] * 2)
    assert [each.answers for each in encoded] == [[[4], [4]]] * 2
    assert [encoder.continuation(text) for text in (" a", "a", "\n")] == [[4], [3], [5]]


@pytest.mark.parametrize(
    ("prompt", "choice", "whole"),
    [
        ("What is", "the", "What is the"),
        ("What is", " the", "What is the"),
        ("What is\n", "the", "What is\nthe"),
        ("What is", "\nthe", "What is\nthe"),
    ],
)
def test_a_choice_follows_one_space(checkpoint, tmp_path, prompt, choice, whole):
    item = {"prompt": prompt, "choices": [choice, "x"]}
    store = tailrace.capture(checkpoint(), [item], tmp_path, format="cloze", layers=1)
    [row] = store.tokens.to_pylist()
    assert row["prompt"] + row["answers"][0] == TOKENIZER.encode(whole)


def test_a_trailing_space_is_refused_only_before_an_answer(checkpoint, tmp_path):
    model = tailrace.load(checkpoint())
    with pytest.raises(InputError, match=r"item 1 .*ends in a space"):
        data = [{"prompt": prompt, "choices": ["x", "y"]} for prompt in ("It is", "It is ")]
        tailrace.capture(model, data, tmp_path / "refused", format="cloze")
    for answer in (" x", "the"):
        with pytest.raises(ModelError, match="End the prompt without"):
            model.score("It is ", [answer])
    assert model.score("1 + 1 = ", ["2"]).isfinite().all()  # a digit never takes the space
    store = tailrace.capture(model, ["It is "], tmp_path / "text", layers=1)
    assert store.tokens["prompt"].to_pylist() == [TOKENIZER.encode("It is ")]


def test_a_checkpoint_with_no_tokenizer_json_uses_its_own_class(folder):
    TOKENIZER.backend_tokenizer.model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    expected = transformers.AutoTokenizer.from_pretrained(folder).encode("What is")
    assert tailrace.load(folder).encode("What is")[0].tolist() == expected
