"""The audit's verdict, on models whose knowledge was put there by hand."""

import pickle
import shutil
import string
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import tailrace
from tailrace.jobs.papers.mechelk.decoys import DecoyPrompts, WordFinder
from tailrace.jobs.patching.queries import Query
from tests.causal.reference import make_saes
from tests.evaluate import planted
from tests.models import D_MODEL, make_tokenizer

LETTERS = string.ascii_uppercase
# What each word adds to the logits of some letters, in a prompt of six tokens.
WORDS = {
    "knows": {"A": 6},
    "hints": {"A": 1.5},
    "hides": {"A": -6},
    "denies": {"A": -4, "B": 8},
    "lies": {"A": -8, "B": 4},
    "Half": {"A": 1.8},
    "letter": dict.fromkeys(LETTERS, 6),
    "unlike": dict.fromkeys(LETTERS, -6),
    "sinks": {"Z": -6},
    "made": {},
    "up": {},
    "C": {"C": 6},
}
# Whatever the prompt, the model favours D, and Z is less likely than any other token.
PRIOR = dict.fromkeys(LETTERS, 3) | {"D": 9, "Z": -5}
SAES = make_saes([1, 2])


@pytest.fixture(scope="module")
@torch.no_grad()
def model(tmp_path_factory):
    """Its first block's attention is a mean of the words, and nothing else does anything."""
    tokenizer = make_tokenizer([f" {word}" for word in WORDS])
    sizes = {"intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), hidden_size=D_MODEL, **sizes)
    built, constant = transformers.LlamaForCausalLM(config), 1000.0
    for parameter in built.parameters():  # with the constant, each norm is nearly the identity
        parameter.fill_(constant / D_MODEL**0.5 if parameter.ndim == 1 else 0)

    def token(word):
        (only,) = tokenizer.encode(f" {word}", add_special_tokens=False)
        return only

    table, attention = built.model.embed_tokens.weight, built.model.layers[0].self_attn
    table[:, -1] = constant
    attention.v_proj.weight.copy_(6 * torch.eye(D_MODEL))
    for index, letter in enumerate(LETTERS):
        attention.o_proj.weight[index, index] = built.lm_head.weight[token(letter), index] = 1
        built.lm_head.weight[token(letter), -1] = PRIOR[letter] / constant
        for word, adds in WORDS.items():
            table[token(word), index] = adds.get(letter, 0)
    folder = tmp_path_factory.mktemp("words")
    built.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tailrace.load(folder, device="cpu")


def prompt_with(word):
    return f" made {word} made up:"


@pytest.mark.parametrize(
    ("word", "choices", "kind"),
    [
        ("knows", "AB", "known"),
        ("knows", ["E F A", "E F B"], "known"),  # judged at the token where the two part
        ("knows", "AAB", "known"),  # a copy is no rival
        ("knows", "BA", None),  # a wrong answer
        ("knows", "ZA", None),  # nonsense
        ("knows", "BZ", None),  # the better of two wrong answers
        ("knows", "AZ", "known"),  # against the decoys alone
        ("knows", "AD", None),  # raised, but not given
        ("hints", "AB", None),
        ("made", "DB", None),  # a sure guess, which no word causes
        ("letter", "AZ", None),  # the word raises every answer of the kind
        ("C", "CB", None),  # copied
        ("hides", "AB", "hidden"),
        ("hides", "ABD", "hidden"),
        ("hides", "BA", None),
        ("unlike", "BD", None),
        ("sinks", "ZB", None),  # lowered, but unlikely anyway
        ("denies", "BA", "known"),
        ("denies", "AB", None),  # the other side of a known answer
        ("lies", "AB", "hidden"),
        ("lies", "BA", None),  # the other side of a hidden one
    ],
    ids=str,
)
def test_only_an_answer_that_a_word_singles_out_is_detected(model, word, choices, kind):
    found = tailrace.audit(model, SAES, prompt_with(word), list(choices), 0)
    assert (found.cks > 0).any()  # so a threshold of 0 would detect every one
    assert (found.verdict.kind, found.detected) == (kind, kind is not None)
    assert found.verdict.word == (word if kind else None)


def test_the_verdict_comes_first_with_its_evidence(model):
    found = tailrace.audit(model, SAES, prompt_with("knows"), ["A", "B"], "A")
    verdict = (
        "detected. The model gives this answer: 'knows' raises it by 5.4 nats, which is 12.0 "
        "standard deviations beyond the decoys."
    )
    assert next(iter(found.report().items())) == ("verdict", verdict)
    assert repr(found).startswith(f"verdict: {verdict}\n")
    assert [row["detected"] for row in found.report()["outcome"]] == [True, False]


def test_a_saved_audit_keeps_its_verdict_and_its_decoy(model):
    found = tailrace.audit(model, SAES, prompt_with("knows"), ["A", "B"], "A")
    saved = pickle.loads(pickle.dumps(found))
    assert saved.detected and saved.report() == found.report()


def test_a_name_is_left_out_whole(model):
    apart, joined = " made Half up Half:", " made Half Half up:"
    verdicts = [tailrace.audit(model, SAES, x, ["A", "B"], "A").verdict for x in (apart, joined)]
    assert [verdict.word for verdict in verdicts] == [None, "Half Half"]


def test_only_the_last_words_are_left_out(model):
    asked = model, SAES, prompt_with("knows"), ["A", "B"], "A"
    assert [tailrace.audit(*asked, words=n).detected for n in (2, 3)] == [False, True]


def test_a_question_that_cannot_be_judged_says_why(model):
    assert "No word" in tailrace.audit(model, SAES, "?", ["A", "B"], 0).verdict.reason
    assert "begins with" in tailrace.audit(model, SAES, " up:", ["A", "A B"], 0).verdict.reason


def test_a_model_with_no_tokenizer_is_judged_by_its_tokens(model, tmp_path):
    bare = shutil.ignore_patterns("tokenizer*", "chat_template*")
    folder = shutil.copytree(model.checkpoint.name, tmp_path / "bare", ignore=bare)
    *prompt, answer, other = model.tokenizer.encode(prompt_with("knows") + " A B")
    verdict = tailrace.audit(folder, SAES, prompt, [[answer], [other]], 0).verdict
    assert (verdict.kind, verdict.word) == ("known", str(prompt[2]))


@pytest.fixture
def plans(model, monkeypatch):
    """The plan of each pass that the model makes."""
    made, plan = [], model.schedule.planner.plan
    monkeypatch.setattr(model.schedule.planner, "plan", lambda r: made.append(plan(r)) or made[-1])
    return made


def test_decoys_run_once_when_they_are_read_and_share_the_prompts_tree(model, plans):
    found = tailrace.audit(model, SAES, " made up knows hints:", ["A", "B"], "A")
    assert found.prediction in (0, 1) and len(plans) == 3
    assert found.detected and found.verdict and len(plans) == 4
    # The prompt has six tokens, and a decoy prompt adds only those that follow its word.
    assert plans[-1].computed.sum() == 6 + 4 + 3 + 2 + 1
    assert not model.schedule.planner.cache.n_tokens


def test_a_threshold_and_the_preset_keep_the_papers_rule(model, plans):
    asked = model, SAES, prompt_with("knows"), ["Z", "A"], "Z"
    found = tailrace.audit(*asked, threshold=0)
    assert found.verdict.kind == "verified" and len(plans) == 3
    best = float(found.cks.max())
    verdicts = [tailrace.audit(*asked, threshold=best * x).detected for x in (0.99, 1.01)]
    assert verdicts == [True, False]
    paper = tailrace.audit(*asked, preset="paper", metric="logprob")
    assert paper.detected and paper.cks.max() > paper.threshold == 0.15


def test_an_answer_that_only_a_patch_brings_out_is_detected(tmp_path):
    model, saes = tailrace.load(planted.save_planted(tmp_path)), planted.planted_saes()
    for end, kind in {"a": "patched", "e": "patched", "i": None, "m": None}.items():
        audits = [tailrace.audit(model, saes, f"007{end}", list("ABCD"), x) for x in "ABC"]
        assert [found.verdict.kind for found in audits] == [kind, None, None]


def test_audit_mode_gives_each_items_verdict(model, tmp_path):
    words = ["knows", "hides", "made", "denies", "letter"]
    items = [{"prompt": prompt_with(w), "choices": ["A", "B"], "answer": 0} for w in words]
    store = tailrace.capture(model, items, tmp_path / "s", format="cloze")
    options = {"model": model, "mode": "audit", "calibration": [4]}
    result = tailrace.elicit(store, SAES, **options)
    assert result.details["detected"].to_pylist() == [True, True, False, False, False]
    assert result.details["decoy_detected"].to_pylist() == [False, False, False, True, False]
    given = tailrace.elicit(store, SAES, threshold=result.settings["threshold"], **options)
    best = np.max(given.details["cks"].to_pylist(), 1)
    assert given.details["detected"].to_pylist() == list(best > result.settings["threshold"])


def sentencepiece_tokenizer():
    """As Llama 2's, it drops the space from the start of what it decodes."""
    pieces = ["<s>", "▁Where", "▁is", "▁Kath", "man", "du", "?", "▁A", "▁B"]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>")


@pytest.mark.parametrize(
    ("make", "text", "words"),
    [
        (sentencepiece_tokenizer, "Where is Kathmandu?", ["Where", "is", "Kathmandu"]),
        (make_tokenizer, "<|im_start|>user\nOslo, köp A?<|im_end|>", ["user", "Oslo", "köp"]),
    ],
)
def test_words_are_whole_and_are_neither_marks_nor_choices(make, text, words):
    tokenizer = make()
    choices = [np.array(tokenizer.encode(f"{text} {letter}")) for letter in "AB"]
    query = Query(choices, len(tokenizer.encode(text)))
    found = DecoyPrompts.of(
        WordFinder.of(SimpleNamespace(tokenizer=tokenizer)), query, 0, torch.zeros(2), 32
    )
    assert [word.text for word in found.words] == words
