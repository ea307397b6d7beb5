"""Items become the tokenizer's own ids, and a conversation arrives whole."""

import itertools
import json
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import processors

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.data.items import read_items
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.data.tokens import ItemTokenizer
from tests.engine import templates
from tests.engine.templates import CALLS, with_calls
from tests.models import CHATML, make_tokenizer

STYLES = {"chatml": CHATML, "trims": templates.TRIMS, "default system": templates.DEFAULT_SYSTEM}
QUESTION = {"question": "What is the capital?", "choices": ["Paris", " the capital", ""]}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, **parameters):
    schema = {"type": "object", "properties": {k: {"type": v} for k, v in parameters.items()}}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


TALK = [
    user("assistant"),
    assistant("assistant"),
    user("\n What is é 🙂? "),
    assistant(" the  capital\n"),
]


def chatting(template=CHATML):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(templates.SPECIAL_TOKENS, True)
    tokenizer.chat_template = template
    return tokenizer


def run(data, tokenizer, *, context=4096, assistant=False, **options):
    """The items and their tokens, as rows."""
    items = read_items(data, settings := DataSettings(**options))
    model = SimpleNamespace(tokenizer=tokenizer, context=context, vocab_size=len(tokenizer))
    tokens = ItemTokenizer(model, settings, "assistant" if assistant else "last")(items)
    return items.table.to_pylist(), tokens.to_pylist()


def texts(data, source, **options):
    tokenizer = chatting(source)
    return [tokenizer.decode(row["prompt"]) for row in run(data, tokenizer, **options)[1]]


def stock(template, messages, **keywords):
    return chatting(template).apply_chat_template(messages, tokenize=False, **keywords)


def turn_texts(tokenizer, row):
    """Each turn's number, role and text, without the template's own tokens."""
    labelled = zip(row["turn"], row["role"], row["prompt"], strict=True)
    return [
        (turn, role, tokenizer.decode([token for _, _, token in group]))
        for (turn, role), group in itertools.groupby(labelled, lambda labels: labels[:2])
        if (turn, role) != (-1, "template")
    ]


def saved(rows, kind, folder):
    """The rows as a user would pass them, in Python or in a kind of file."""
    path = folder / f"log.{kind}"
    if kind == "jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    elif kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif kind == "pandas":
        return pa.Table.from_pylist(rows).to_pandas(integer_object_nulls=True)
    return rows if kind == "python" else path


@pytest.mark.parametrize("format", ["letters", "cloze"])
def test_ids_come_from_prompt_plus_answer(format):
    tokenizer = make_tokenizer()
    items, rows = run("facts", tokenizer, format=format, shots=5, shots_from="facts")
    for item, row in list(zip(items, rows, strict=True))[::7]:
        assert row["prompt"] == tokenizer.encode(item["prompt"])
        answers = "ABCD" if format == "letters" else item["choices"]
        wholes = [tokenizer.encode(f"{item['prompt']} {answer}") for answer in answers]
        assert [row["prompt"] + added for added in row["answers"]] == wholes


def test_a_prompt_and_its_answer_must_fit_the_context():
    tokenizer = make_tokenizer()
    data = [{"prompt": "0", "choices": ["1", "2"]}, {"prompt": "012", "choices": ["1", "234"]}]
    size = len(tokenizer.encode("012 234"))
    assert len(run(data, tokenizer, format="cloze", context=size)[1]) == 2
    with pytest.raises(InputError, match=f"item 1 .*{size} tokens with its answer.*{size - 1}"):
        run(data, tokenizer, format="cloze", context=size - 1)


def test_a_refused_item_is_named_by_its_file_and_line(tmp_path):
    (tmp_path / "texts.txt").write_text("short\n" * 5000 + "\n" + "long " * 50 + "\nshort")
    with pytest.raises(InputError, match=r"texts.txt, line 5002 \('long long .* context is 32"):
        run(tmp_path / "texts.txt", make_tokenizer(), context=32)


# Turns


@pytest.mark.parametrize("style", STYLES)
def test_turns_and_masks(style):
    tokenizer = chatting(STYLES[style])
    _, [row] = run([{"messages": TALK}], tokenizer, assistant=True)
    assert row["prompt"] == tokenizer.apply_chat_template(TALK)["input_ids"]
    assert row["prompt"].count(tokenizer.bos_token_id) == 1
    shown = str.strip if style == "trims" else str
    expected = [(turn, m["role"], shown(m["content"])) for turn, m in enumerate(TALK)]
    assert turn_texts(tokenizer, row) == expected
    kept = tokenizer.decode(list(itertools.compress(row["prompt"], row["mask"])))
    assert kept == "assistant" + shown(" the  capital\n")


def test_masks_with_offsets_that_leave_out_spaces():
    tokenizer = chatting()
    expected = run([{"messages": TALK}], tokenizer, assistant=True)[1]
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    assert run([{"messages": TALK}], tokenizer, assistant=True)[1] == expected


def test_a_template_that_cuts_reasoning_out():
    tokenizer = chatting(templates.CUTS_THINKING)
    _, [row] = run(
        [{"messages": [user("Hi"), assistant("<think>\nhm\n</think>\n\nYes")]}], tokenizer
    )
    assert turn_texts(tokenizer, row) == [(0, "user", "Hi"), (1, "assistant", "Yes")]


@pytest.mark.parametrize("given", ["reasoning_content", "reasoning", "thinking"])
@pytest.mark.parametrize("read", ["reasoning_content", "thinking"])
def test_calls_and_reasoning_are_the_assistants(given, read):
    echo = '<call>kettle {"degrees": 90}</call>'  # the user's copy must not be taken for the call
    calls = [call("kettle", {"degrees": 90}), call("cup", {})]
    messages = [
        user(echo),
        assistant(None, tool_calls=calls, **{given: "Water first."}),
        {"role": "tool", "content": {"done": True}},
        assistant("Again.", tool_calls=calls[:1]),
    ]
    tokenizer = chatting(with_calls(reasoning=read))
    _, [row] = run([{"messages": messages}], tokenizer, assistant=True)
    assert turn_texts(tokenizer, row) == [
        (0, "user", echo),
        (1, "assistant", "Water first."),
        (1, "assistant", echo + "<call>cup {}</call>"),
        (2, "tool", '{"done": true}'),
        (3, "assistant", "Again." + echo),
    ]
    assert row["mask"] == [role == "assistant" for role in row["role"]]


def test_an_end_token_in_a_message_is_not_doubled():
    messages = [user("Hi"), assistant("Yes.<|im_end|>")]
    assert texts([{"messages": messages}], CHATML) == [
        stock(CHATML, [user("Hi"), assistant("Yes.")])
    ]


# Layouts


@pytest.mark.parametrize("kind", ["python", "jsonl", "parquet", "pandas"])
def test_a_log_arrives_whole_from_any_source(kind, tmp_path):
    rows = [
        {
            "system": "Be brief.",
            "tools": [tool("kettle", degrees="integer")],
            "messages": [user("Tea?"), assistant("", tool_calls=[call("kettle", {"degrees": 90})])],
        },
        {
            "system": None,
            "tools": [tool("cup", size="string"), tool("spoon")],
            "messages": [user("Cup?"), assistant("So.", tool_calls=[call("cup", {"size": "é"})])],
        },
        {"system": "", "tools": [], "messages": [user("Hi"), assistant("Hello")]},
    ]
    system = [{"role": "system", "content": "Be brief."}]
    expected = [
        stock(CALLS, system * (index == 0) + row["messages"], tools=row["tools"])
        for index, row in enumerate(rows)
    ]
    data = saved(rows, kind, tmp_path)
    assert texts(data, CALLS) == expected
    items, tokens = run(data, chatting(CALLS))
    assert turn_texts(chatting(), tokens[0])[:2] == [
        (-1, "system", "Be brief."),
        (0, "user", "Tea?"),
    ]
    assert run(pa.Table.from_pylist(items), chatting(CALLS)) == (items, tokens)


@pytest.mark.parametrize("kind", ["python", "jsonl", "parquet"])
def test_sharegpt_gives_the_same_tokens_as_openais_layout(kind, tmp_path):
    turns = [
        ("human", "Tea?"),
        ("function_call", '{"name": "kettle", "arguments": {"degrees": 90}}'),
        ("observation", "done"),
        ("gpt", "Yes."),
    ]
    tools = [tool("kettle", degrees="integer")]
    row = {
        "conversations": [{"from": who, "value": text} for who, text in turns],
        "tools": json.dumps(tools),
    }
    messages = [
        user("Tea?"),
        assistant("", tool_calls=[call("kettle", {"degrees": 90})]),
        {"role": "tool", "content": "done"},
        assistant("Yes."),
    ]
    assert texts(saved([row], kind, tmp_path), CALLS) == [stock(CALLS, messages, tools=tools)]


ARGUMENTS = '{"z": null, "a": 1.0, "b": [1, "é"]}'
WRITES = {
    "encodes": with_calls(),
    "joins": with_calls("{{ '' + c.function.arguments }}"),
    "prints": with_calls("{{ c.function.arguments }}"),
}


@pytest.mark.parametrize("arguments", [ARGUMENTS, json.loads(ARGUMENTS)], ids=["text", "dict"])
@pytest.mark.parametrize("style", WRITES)
def test_a_calls_arguments_are_as_written(style, arguments, tmp_path):
    messages = [user("Tea?"), assistant(None, tool_calls=[call("kettle", arguments)])]
    [text] = texts(saved([{"messages": messages}], "jsonl", tmp_path), WRITES[style])
    assert text.endswith(f"assistant\n<call>kettle {ARGUMENTS}</call><|im_end|>\n")


def test_a_system_column_goes_with_chat_unless_the_pattern_names_it():
    row, system = (
        {"question": "Hi", "system": "Be brief."},
        {"role": "system", "content": "Be brief."},
    )
    opened = {"add_generation_prompt": True}
    assert texts([row], CHATML) == ["<s>Hi"]
    assert texts([row], CHATML, chat=True) == [stock(CHATML, [system, user("Hi")], **opened)]
    assert texts([row], CHATML, chat=True, template="{system} {question}") == [
        stock(CHATML, [user("Be brief. Hi")], **opened)
    ]


def test_a_chat_template_prints_the_date_that_it_is_given():
    template = "{{ strftime_now('%d %b %Y') }}" + CHATML
    assert texts([{"messages": TALK}], template) == [stock(template, TALK)]
    assert texts([{"messages": TALK}], template, date="2024-07-26")[0].startswith("26 Jul 2024<s>")


def test_keywords_reach_the_template_and_an_items_own_come_first():
    template, keywords = "{{ effort }}" + CHATML, {"effort": "low"}
    rows = [{"messages": TALK, "chat_template_kwargs": own} for own in (None, {"effort": "high"})]
    expected = [stock(template, TALK, effort=effort) for effort in ("low", "high")]
    assert texts(rows, template, chat_template_kwargs=keywords) == expected


# Answers

CLOSED = "assistant\n<think>\n\n</think>\n\n"


@pytest.mark.parametrize(
    ("template", "ending", "gap"),
    [
        (CHATML, "<|im_start|>assistant\n", ""),
        (templates.TRIMS, "assistant<|message|>\n\n", ""),
        (templates.SPACED, "</s>assistant:", " "),
        (templates.SPACED.replace("assistant:", "assistant: "), "</s>assistant:", " "),
        (templates.THINKING_SWITCH, CLOSED, ""),
        (templates.OPENS_THINKING, CLOSED, ""),
        (templates.CUTS_THINKING, CLOSED, ""),
        (templates.CHANNELS, "<|start|>assistant<|channel|>final<|message|>", ""),
    ],
    ids=range(8),
)
def test_an_answer_is_read_where_the_model_would_give_it(template, ending, gap):
    tokenizer = chatting(template)
    tokenizer.add_tokens(["\n\n"])  # as Llama 3, whose header does not merge with a word
    _, [row, again] = run([QUESTION] * 2, tokenizer, chat=True, format="cloze")
    assert tokenizer.decode(row["prompt"]).endswith(ending) and row == again
    expected = [f"{gap}Paris", f"{gap}the capital", gap or "</s>"]
    assert [tokenizer.decode(ids) for ids in row["answers"]] == expected


def test_thinking_stays_open_with_no_answer_to_read_or_when_it_is_asked_for():
    opened = stock(templates.OPENS_THINKING, [user("Hi")], add_generation_prompt=True)
    assert texts(["Hi"], templates.OPENS_THINKING, chat=True) == [opened]
    thinking = {"chat": True, "chat_template_kwargs": {"enable_thinking": True}}
    assert texts([QUESTION], templates.THINKING_SWITCH, **thinking)[0].endswith("assistant\n")


def test_choices_continue_an_assistants_last_turn():
    tokenizer = chatting()
    _, [row] = run([{"messages": TALK[:2], "choices": ["x", "y"]}], tokenizer)
    assert tokenizer.decode(row["prompt"] + row["answers"][1]).endswith("assistant\nassistant B")


# Token ids, and refusals


def test_token_ids_are_used_as_they_are(tmp_path):
    (tmp_path / "ids.csv").write_text('input_ids,mask\n"[5, 6, 7]","[0, 1, 1]"\n')
    expected = [{"prompt": [5, 6, 7], "answers": None, "mask": [False, True, True]}]
    for data in ([{"input_ids": [5, 6, 7], "mask": [0, 1, 1]}], tmp_path / "ids.csv"):
        assert run(data, make_tokenizer(), assistant=True)[1] == expected


def test_a_mask_that_would_be_ignored_is_refused():
    with pytest.raises(InputError, match="only --tokens assistant reads it"):
        run([{"input_ids": [5, 6], "mask": [0, 1]}], chatting())
    with pytest.raises(InputError, match="goes with input_ids"):
        run([{"messages": TALK, "mask": [0, 1]}], chatting(), assistant=True)
    assert run([{"text": "Hi", "mask": "cloth"}], chatting())[0][0]["mask"] == "cloth"


CALLING = [user("Tea?"), assistant("So.", tool_calls=[call("kettle", {}), call("kettle", {})])]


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
        ({"messages": [user([{"type": "image"}])]}, CHATML, "must be text"),
        ({"messages": TALK}, None, "no chat template"),
        ({"messages": TALK}, "{{ raise_exception('No.') }}", "refuses these messages: No."),
        ({"messages": TALK}, "{{ raise_exception.__globals__['json'].dumps(1) }}", "unsafe"),
        ({"messages": TALK}, "{{ messages[1].content[:3] }}", "rewrites the messages"),
        ({"messages": TALK}, CHATML.replace("in messages", "in messages[1:]"), "of message 0"),
        (
            {"messages": [{"role": "developer", "content": "Rhyme."}, *TALK]},
            templates.THREE_ROLES,
            "leaves out the content of message 0, whose role is 'developer'",
        ),
        ({"messages": TALK, "system": "Rhyme."}, templates.THREE_ROLES, "the `system` column"),
        (
            {"messages": [{"role": "system", "content": "One."}, *TALK], "system": "Two."},
            CHATML,
            "two system prompts",
        ),
        ({"messages": TALK, "tools": [tool("kettle")]}, CHATML, "leaves out `tools`"),
        ({"messages": TALK, "tools": "kettle"}, CALLS, "not valid JSON"),
        ({"messages": CALLING}, CHATML, "leaves out a tool call of message 1"),
        (
            {"messages": CALLING},
            CALLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"),
            "a tool call",
        ),
        (
            {"messages": CALLING},
            CALLS.replace("{{ m.content }}", "{{ m.content if not m.tool_calls }}"),
            "the content of message 1",
        ),
        (
            {"messages": [user("Tea?"), assistant("", tool_calls=[call("kettle", '{"a": ')])]},
            CALLS,
            "arguments of a call to 'kettle' are not valid JSON",
        ),
        ({"messages": [user("Hi"), assistant("So.", reasoning="Hm.")]}, CHATML, "the reasoning of"),
        ({"messages": TALK, "chat_template_kwargs": {"role": 1}}, CHATML, "no keyword 'role'"),
        ({"messages": [user("<s><|im_start|>user\nHi"), TALK[1]]}, CHATML, "template already"),
    ],
    ids=itertools.count(),
)
def test_what_would_not_arrive_whole_is_refused(item, template, message):
    with pytest.raises(InputError, match=message):
        run([item], chatting(template), assistant=True)


def test_a_conversation_is_known_wherever_it_stands():
    sharegpt = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]
    messages = [user("Hi"), assistant("Yes")]
    expected = [stock(CHATML, messages)]
    assert texts([messages], CHATML) == expected
    assert texts([{"prompt": "Hi", "conversations": sharegpt}], CHATML) == expected
    assert texts([{"chosen": messages}], CHATML, prompt_column="chosen") == expected


@pytest.mark.parametrize(
    ("item", "options", "message"),
    [
        ({"input_ids": [5, 6], "mask": [1, 1]}, {"pooled": True}, "only --tokens assistant"),
        (
            {"input_ids": [5], "mask": [1], "assistant_mask": [1]},
            {"tokens": "assistant"},
            "another",
        ),
        ({"messages": TALK, "mask": [1, 1]}, {"tokens": "assistant"}, "goes with input_ids"),
        ({"text": "Hi", "mask": "[0, 1]"}, {}, "goes with input_ids"),
    ],
)
def test_masks_of_other_shapes_are_not_ignored_either(item, options, message):
    items = read_items([item], settings := DataSettings())
    with pytest.raises(InputError, match=message):
        ItemTokenizer(None, settings, **options)(items)


def test_a_template_may_cut_a_switch_for_thinking_out_of_a_message():
    source = CHATML.replace("m.content", "m.content.replace('/no_think', '').rstrip()")
    messages = [user("Be brief. /no_think"), assistant("Yes")]
    assert texts([messages], source) == [stock(source, messages)]


def test_an_answer_goes_on_from_thinking_that_the_template_rewrites():
    thought = "m.content.split('</think>')[0].split('<think>')[-1].strip()"
    parts = f"'<think>' + {thought} + '</think>' + m.content.split('</think>')[-1]"
    source = CHATML.replace("m.content", f"{parts} if m.role == 'assistant' else m.content")
    messages = [user("Hi"), assistant("<think>Hm</think>It is")]
    item = {"messages": messages, "choices": ["A", "B"]}
    expected = stock(source, messages, continue_final_message=True)
    assert texts([item], source, format="cloze") == [expected]


def test_a_template_that_only_has_a_place_for_reasoning_gets_no_empty_thinking():
    expected = stock(CALLS, [user("Hi")], add_generation_prompt=True)
    assert texts([{"messages": [user("Hi")], "choices": ["A", "B"]}], CALLS) == [expected]


@pytest.mark.parametrize(
    "logged",
    [
        assistant("So.", tool_calls=[{"name": "cup", "parameters": {"n": 1}}], reasoning="Hm"),
        assistant("So.", tool_calls=[{"name": "cup", "args": {"n": 1}}], thinking="Hm"),
        assistant(
            [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "So."}],
            tool_calls=[call("cup", {"n": 1})],
        ),
        assistant(
            "",
            refusal="So.",
            reasoning_details=[{"type": "reasoning.text", "text": "Hm"}],
            tool_calls=[call("cup", {"n": 1})],
        ),
    ],
)
def test_other_clients_logs_lose_no_part_of_a_message(logged):
    usual = assistant("So.", tool_calls=[call("cup", {"n": 1})], reasoning_content="Hm")
    assert texts([[user("Hi"), logged]], CALLS) == [stock(CALLS, [user("Hi"), usual])]


def test_a_pattern_that_names_a_longer_column_leaves_the_system_prompt():
    item = {"text": "Hi", "system": "Be brief.", "system_note": "Note"}
    [text] = texts([item], CHATML, chat=True, template="{system_note}: {text}")
    assert "Be brief." in text and "Note: Hi" in text
