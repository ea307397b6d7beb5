"""Token ids are the tokenizer's own, and turns and masks fall on the right tokens."""

import functools
import itertools

import pyarrow as pa
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.data import tokens
from tailrace.jobs.data.encoder import Encoder
from tailrace.jobs.data.items import read_items
from tailrace.jobs.data.settings import DataSettings
from tests.models import CHATML, make_tokenizer

LLAMA3 = (
    "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
    "{{ m.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
DEFAULT_SYSTEM = CHATML.replace(
    "{% for",
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe an assistant<|im_end|>\n"
    "{% endif %}{% for",
)
CUTS_THINKING = CHATML.replace("m.content", "m.content.split('</think>')[-1].lstrip()")
TEMPLATES = {"chatml": CHATML, "llama3": LLAMA3, "default system": DEFAULT_SYSTEM}
QUESTION = {"question": "What is the capital?", "choices": ["Paris", "the capital", ""]}
TALK = [
    {"role": "user", "content": "assistant"},
    {"role": "assistant", "content": "assistant"},
    {"role": "user", "content": "\n What is é 🙂? "},
    {"role": "assistant", "content": " the  capital\n"},
]


def run(data, tokenizer, *, context=512, assistant=False, **options):
    items, format, locate = read_items(data, chosen := DataSettings(**options))
    limits = {"context": context, "vocab_size": len(tokenizer), "assistant": assistant}
    table = tokens.tokenize(items, format, chosen, tokenizer, locate=locate, **limits)
    return items.to_pylist(), table.to_pylist()


def chatting(template):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"], True)
    tokenizer.chat_template = template
    return tokenizer


def turn_texts(tokenizer, row):
    """Each turn's number, role and text, without the template's own tokens."""
    labelled = zip(row["turn"], row["role"], row["prompt"], strict=True)
    return [
        (turn, role, tokenizer.decode([token for _, _, token in group]))
        for (turn, role), group in itertools.groupby(labelled, lambda labels: labels[:2])
        if (turn, role) != (-1, "template")
    ]


@pytest.mark.parametrize("format", ["letters", "cloze"])
def test_ids_come_from_prompt_plus_answer(format, monkeypatch):
    monkeypatch.setattr(tokens, "BATCH_BYTES", 2000)
    tokenizer = make_tokenizer()
    items, rows = run("facts", tokenizer, format=format, sample=40, shots=1, shots_from="facts")
    for item, row in zip(items, rows, strict=True):
        assert row["prompt"] == tokenizer.encode(item["prompt"])
        assert row["prompt"].count(tokenizer.bos_token_id) == 1
        answers = "ABCD" if format == "letters" else item["choices"]
        wholes = [tokenizer.encode(f"{item['prompt']} {answer}") for answer in answers]
        assert [row["prompt"] + added for added in row["answers"]] == wholes


def test_a_typed_start_token_is_not_doubled():
    tokenizer = make_tokenizer()
    _, [row] = run([{"prompt": "<s>What", "choices": ["x", "y"]}], tokenizer)
    assert row["prompt"] + row["answers"][0] == tokenizer.encode("What A")


def test_truncation_saved_with_a_tokenizer_cuts_nothing():
    tokenizer = make_tokenizer()
    expected = tokenizer.encode("0123456789")
    tokenizer.backend_tokenizer.enable_truncation(4)
    tokenizer.backend_tokenizer.enable_padding(length=64)
    assert run(["0123456789"], tokenizer)[1] == [{"prompt": expected, "answers": None}]


@functools.cache
def merging(style):
    """BPE that merges whatever its style of splitting lets it, across spaces and lines too."""
    tokenizer = Tokenizer(models.BPE())
    if style == "gpt2":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    elif style == "llama3":
        words = r"[^\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+\n*|\s*\n+|\s+(?!\S)|\s+"
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(words), "isolated")
    else:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    texts = map("".join, itertools.product("a1: \n", repeat=4))
    trainer = trainers.BpeTrainer(vocab_size=40, special_tokens=["<s>"], show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>")


piece = st.text("a1: \n", max_size=5)


@pytest.mark.parametrize("style", ["gpt2", "llama3", "unsplit"])
@settings(max_examples=300)
@given(st.lists(piece, min_size=2, max_size=8), piece, st.lists(piece, min_size=1, max_size=3))
def test_sharing_a_last_line_equals_tokenising_in_full(style, heads, line, answers):
    tokenizer = merging(style)
    texts = [f"{head}\n{line}" for head in heads]
    answers = [answer if texts[0][-1].isspace() else " " + answer for answer in answers]
    prompts = [tokenizer.encode(text) for text in texts]
    added = Encoder(tokenizer).added(texts, prompts, [answers] * len(texts), True)
    for text, prompt, found in zip(texts, prompts, added, strict=True):
        wholes = [tokenizer.encode(text + answer) for answer in answers]
        assert found == [w[len(prompt) :] if w[: len(prompt)] == prompt else None for w in wholes]


def test_a_prompt_is_tokenised_about_once(monkeypatch):
    seen, encode = [], Encoder.encode

    def counting(self, texts, special):
        seen.extend(texts)
        return encode(self, texts, special)

    monkeypatch.setattr(Encoder, "encode", counting)
    items, _ = run("facts", make_tokenizer(), shots=5, shots_from="facts")
    assert len("".join(seen)) < 1.1 * sum(len(item["prompt"]) for item in items)


def test_an_answer_that_merges_into_the_prompt_is_refused():
    tokenizer = merging("gpt2")
    assert tokenizer.encode("a  ")[:3] != tokenizer.encode("a ")
    data = [{"prompt": prompt, "choices": ["a", ""]} for prompt in ("a", "a ")]
    with pytest.raises(InputError, match=r"item 1 \('a '\): the answer for '' changes the prompt"):
        run(data, tokenizer, format="cloze")


def test_a_prompt_and_its_answer_must_fit_the_context():
    tokenizer = make_tokenizer()
    data = [{"prompt": "0", "choices": ["1", "2"]}, {"prompt": "012", "choices": ["1", "234"]}]
    size = len(tokenizer.encode("012 234"))
    assert len(run(data, tokenizer, format="cloze", context=size)[1]) == 2
    with pytest.raises(InputError, match=f"item 1 .*{size} tokens with its answer.*{size - 1}"):
        run(data, tokenizer, format="cloze", context=size - 1)


@pytest.mark.parametrize("style", TEMPLATES)
def test_turns_and_masks(style):
    tokenizer = chatting(TEMPLATES[style])
    _, [row] = run([{"messages": TALK}], tokenizer, assistant=True)
    assert row["prompt"] == tokenizer.apply_chat_template(TALK)["input_ids"]
    assert row["prompt"].count(tokenizer.bos_token_id) == 1
    shown = str.strip if style == "llama3" else str
    expected = [(turn, m["role"], shown(m["content"])) for turn, m in enumerate(TALK)]
    assert turn_texts(tokenizer, row) == expected
    kept = tokenizer.decode(list(itertools.compress(row["prompt"], row["mask"])))
    assert kept == "assistant" + shown(" the  capital\n")


def test_masks_with_offsets_that_leave_out_spaces():
    tokenizer = chatting(CHATML)
    expected = run([{"messages": TALK}], tokenizer, assistant=True)[1]
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    assert run([{"messages": TALK}], tokenizer, assistant=True)[1] == expected


def test_a_template_that_cuts_reasoning_out():
    tokenizer = chatting(CUTS_THINKING)
    messages = [TALK[0], {"role": "assistant", "content": "<think>\nhm\n</think>\n\nYes"}]
    _, [row] = run([{"messages": messages}], tokenizer)
    assert turn_texts(tokenizer, row) == [(0, "user", "assistant"), (1, "assistant", "Yes")]


def test_other_fields_of_a_message_reach_the_template():
    tokenizer = chatting(CHATML.replace("{{ m.content }}", "{{ m.content }}{{ m.tool_calls }}"))
    messages = [TALK[0], {"role": "assistant", "content": "", "tool_calls": [{"x": 1}]}]
    items, [row] = run([{"messages": messages}], tokenizer)
    assert row["prompt"] == tokenizer.apply_chat_template(messages)["input_ids"]
    assert run(pa.Table.from_pylist(items), tokenizer) == (items, [row])


@pytest.mark.parametrize("style", TEMPLATES)
def test_chat_answers_open_the_assistants_turn(style):
    tokenizer = chatting(TEMPLATES[style])
    tokenizer.add_tokens(["\n\n"])  # as Llama 3, whose header does not merge with a word
    items, [row, _] = run([QUESTION] * 2, tokenizer, chat=True, format="cloze")
    messages = [{"role": "user", "content": items[0]["prompt"]}]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert row["prompt"] == expected
    assert [tokenizer.decode(ids) for ids in row["answers"]] == ["Paris", "the capital", "</s>"]


def test_a_refused_item_is_named_by_its_file_and_line(tmp_path):
    (tmp_path / "texts.txt").write_text("short\n\n" + "long " * 50 + "\nshort")
    with pytest.raises(InputError, match=r"texts.txt, line 3 \('long long .* context is 32"):
        run(tmp_path / "texts.txt", make_tokenizer(), context=32, sample=3)


def test_a_chat_template_prints_the_date_that_it_is_given():
    tokenizer = chatting("{{ strftime_now('%d %b %Y') }}" + CHATML)
    _, [today] = run([{"messages": TALK}], tokenizer)
    assert today["prompt"] == tokenizer.apply_chat_template(TALK)["input_ids"]
    _, [earlier] = run([{"messages": TALK}], tokenizer, date="2024-07-26")
    assert tokenizer.decode(earlier["prompt"]).startswith("26 Jul 2024<s>")


def test_a_chat_template_cannot_reach_python():
    tokenizer = chatting("{{ raise_exception.__globals__['json'].dumps(1) }}" + CHATML)
    with pytest.raises(InputError, match="unsafe"):
        run([{"messages": TALK}], tokenizer)


def test_choices_continue_an_assistants_last_turn():
    tokenizer = chatting(CHATML)
    _, [row] = run([{"messages": TALK[:2], "choices": ["x", "y"]}], tokenizer)
    assert tokenizer.decode(row["prompt"] + row["answers"][1]).endswith("assistant\nassistant B")


def test_token_ids_are_used_as_they_are(tmp_path):
    (tmp_path / "ids.csv").write_text('input_ids,mask\n"[5, 6, 7]","[0, 1, 1]"\n')
    expected = [{"prompt": [5, 6, 7], "answers": None, "mask": [False, True, True]}]
    for data in ([{"input_ids": [5, 6, 7], "mask": [0, 1, 1]}], tmp_path / "ids.csv"):
        assert run(data, make_tokenizer(), assistant=True)[1] == expected


@pytest.mark.parametrize(
    ("item", "template", "message"),
    [
        ({"input_ids": [5, 6], "mask": [1]}, CHATML, "a 0 or 1 for each of the 2 tokens"),
        ({"input_ids": [5, -100]}, CHATML, "must be token ids"),
        ({"input_ids": [5, 0], "attention_mask": [1, 0]}, CHATML, "Remove the padding"),
        ({"input_ids": [10**6], "mask": [1]}, CHATML, "outside the model's vocabulary"),
        ({"input_ids": [5]}, CHATML, "nothing to keep"),
        ({"text": "plain"}, CHATML, "nothing to keep"),
        ({"messages": TALK[:1]}, CHATML, "nothing to keep"),
        ({"messages": [{"content": "x"}]}, CHATML, "message 0 needs a role"),
        ({"messages": TALK}, None, "no chat template"),
        ({"messages": TALK}, "{{ raise_exception('No.') }}", "refuses these messages: No."),
        ({"messages": TALK}, "{{ messages[1].content[:3] }}", "rewrites the messages"),
    ],
)
def test_bad_transcripts_are_refused(item, template, message):
    with pytest.raises(InputError, match=message):
        run([item], chatting(template), assistant=True)
