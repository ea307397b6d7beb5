"""Patching and ablating heads, MLPs and neurons, against plain hooks."""

import pytest
import torch

import tailrace
from tests.causal.hooked_graph import layout
from tests.models import blocks_of

PAIRS = [
    {"clean": "ab cd e", "corrupted": "ab cx e", "answer": "A", "wrong": "B"},
    {"clean": "zz top 1", "corrupted": "zz tip 1", "answer": "C", "wrong": "A"},
]


class Hooked:
    """One block's site, [tokens, ...], on eager transformers."""

    def __init__(self, pair, site, block):
        (self.model, self.eager), self.site = pair, site
        self.block = blocks_of(self.eager)[block]

    def run(self, text, change=lambda x: x):
        """The next token's log-probabilities, and the site's values before the change."""
        seen, parts = [], layout(self.block)

        def visit(x):
            heads = self.eager.config.num_attention_heads
            seen.append(x[0].unflatten(1, (heads, -1)) if self.site == "head" else x[0])
            return change(seen[0].clone()).reshape(x.shape)

        if self.site in ("head", "neuron"):
            module = parts.out if self.site == "head" else self.block.mlp.down_proj
            hook = module.register_forward_pre_hook(lambda _, args: visit(args[0]))
        else:
            module = parts.mlp_out if self.site == "mlp_out" else parts.out_norm or parts.out
            hook = module.register_forward_hook(lambda _, __, x: visit(x))
        with hook:
            logits = self.eager(torch.tensor([self.model.tokenizer(text).input_ids])).logits
        return logits[0, -1].double().log_softmax(-1), seen[0]

    def difference(self, row, log_probs):
        text = f" {row['answer']} {row['wrong']}"
        right, wrong = self.model.tokenizer(text, add_special_tokens=False).input_ids
        return log_probs[right] - log_probs[wrong]

    def patched(self, text, values, cell):
        part = cell.get("head", cell.get("neuron", slice(None)))
        where = cell.get("position", slice(None)), part

        def change(x):
            x[where] = values[where]
            return x

        return self.run(text, change)[0]


def cells(result, block, item=0, every=1):
    rows = [x for x in result.details.to_pylist() if (x["item"], x["block"]) == (item, block)]
    assert rows
    return rows[::every]


@pytest.mark.parametrize(
    ("family", "executor", "site", "positions"),
    [
        ("llama", "tree", "head", "each"),
        ("llama", "tree", "neuron", None),
        ("gpt2", "tree", "head", None),
        ("gemma2", "tree", "head", None),
        ("gpt_neox", "tree", "head", None),
        ("gemma2", "tree", "attn_out", "each"),
        ("gemma2", "plain", "mlp_out", None),
        ("gpt_neox", "tree", "attn_out", None),
        ("gpt_neox", "plain", "head", "each"),
        ("mixtral", "tree", "mlp_out", "each"),
    ],
)
def test_patches_and_their_estimates_equal_hooks(pair, family, executor, site, positions):
    both, row = pair(family, executor=executor), PAIRS[0]
    options = {"pairs": PAIRS, "site": site, "positions": positions, "blocks": [1, 2]}
    exact, estimated = (tailrace.patch(both[0], method=x, **options) for x in ("exact", "gradient"))
    hooked, every = Hooked(both, site, 1), 9 if site == "neuron" else 3 if site == "head" else 1
    (plain, own), donor = hooked.run(row["corrupted"]), hooked.run(row["clean"])[1]
    zero = torch.zeros_like(own, requires_grad=True)
    measure = hooked.difference(row, hooked.run(row["corrupted"], lambda x: x + zero)[0])
    terms = torch.autograd.grad(measure, zero)[0] * (donor - own)
    for cell, estimate in zip(*(cells(x, 1, every=every) for x in (exact, estimated)), strict=True):
        effect = hooked.difference(row, hooked.patched(row["corrupted"], donor, cell) - plain)
        assert cell["effect"] == pytest.approx(float(effect), abs=3e-5)
        part = cell.get("head", cell.get("neuron", slice(None)))
        expected = terms[cell.get("position", slice(None)), part].sum()
        assert estimate["effect"] == pytest.approx(float(expected), abs=3e-5)
    gap = hooked.difference(row, hooked.run(row["clean"])[0] - plain)
    assert cell["gap"] == pytest.approx(float(gap), abs=3e-5)
    assert "logit difference" in exact.plot().axes[1].get_ylabel()


@pytest.mark.parametrize("donor", ["zero", "mean", "corrupted"])
def test_the_clean_run_is_ablated_or_corrupted(pair, donor):
    hooked, row = Hooked(pair(), "head", 2), PAIRS[0]
    (plain, own), longer = hooked.run(row["clean"]), hooked.run(PAIRS[1]["clean"])[1]
    values = {
        "zero": 0 * own,
        "mean": (own + torch.cat([longer[:1], longer[1 - len(own) :]])) / 2,
        "corrupted": hooked.run(row["corrupted"])[1],
    }
    pairs = PAIRS if donor == "corrupted" else [x | {"corrupted": None} for x in PAIRS]
    result = tailrace.patch(pair()[0], pairs=pairs, site="head", donor=donor)
    for cell in cells(result, 2):
        effect = hooked.difference(row, hooked.patched(row["clean"], values[donor], cell) - plain)
        assert cell["effect"] == pytest.approx(float(effect), abs=3e-5)


@pytest.mark.parametrize(("metric", "unit"), [("prob", "probability"), ("kl", "KL")])
def test_probability_and_kl(pair, metric, unit):
    hooked, row = Hooked(pair(), "mlp_out", 1), PAIRS[0]
    (plain, _), (clean, donor) = hooked.run(row["corrupted"]), hooked.run(row["clean"])
    [answer] = pair()[0].tokenizer(" A", add_special_tokens=False).input_ids

    def measure(log_probs):
        return log_probs[answer].exp() if metric == "prob" else clean.exp() @ (clean - log_probs)

    result = tailrace.patch(pair()[0], pairs=PAIRS, site="mlp_out", metric=metric)
    [cell] = cells(result, 1)
    expected = [
        measure(x) - measure(plain) for x in (hooked.patched(row["corrupted"], donor, cell), clean)
    ]
    assert [cell["effect"], cell["gap"]] == pytest.approx(list(map(float, expected)), rel=2e-3)
    assert unit in result.plot().axes[1].get_ylabel()


def test_a_self_patch_of_any_site_changes_nothing(pair):
    same = [PAIRS[0] | {"clean": PAIRS[0]["corrupted"]}]
    for site in ("head", "k", "model.layers.*.mlp.up_proj"):
        assert (
            not tailrace.patch(pair()[0], pairs=same, site=site).details["effect"].to_numpy().any()
        )


def test_a_pattern_of_layers_is_numbered_by_block(pair):
    model = pair()[0]
    by_block = tailrace.patch(model, pairs=PAIRS, site="blocks.*.hook_resid_post", positions="each")
    by_layer = tailrace.patch(model, pairs=PAIRS, layers="all")
    assert by_block.details["effect"] == by_layer.details["effect"]
    assert by_block.details["block"].to_pylist() == [
        x - 1 for x in by_layer.details["layer"].to_pylist()
    ]


def test_answers_and_prompts_may_be_token_ids(pair, tmp_path):
    model, row = pair()[0], PAIRS[0]
    right, wrong = model.tokenizer(" A B", add_special_tokens=False).input_ids
    ids = {name: model.encode(row[name])[0] for name in ("clean", "corrupted")}
    (file := tmp_path / "ids.csv").write_text(
        f"clean,corrupted,answer_id,wrong_id\n{row['clean']},{row['corrupted']},{right},[{wrong}]\n"
    )
    expected = tailrace.patch(model, pairs=[row], site="attn_out").details
    for pairs in (
        file,
        [row | {"answer": [right], "wrong": [wrong]}],
        [ids | {"answer": right, "wrong": wrong}],
    ):
        assert tailrace.patch(model, pairs=pairs, site="attn_out").details == expected


def test_a_stores_prompts_are_ablated(pair, tmp_path):
    model, row = pair()[0], {"clean": "ab cd", "answer": "yes"}
    item = {"prompt": row["clean"], "choices": ["no", "yes"], "answer": "B"}
    store = tailrace.capture(model, [item], tmp_path / "s", format="cloze")
    options = {"site": "head", "donor": "zero"}
    found = tailrace.patch(store, model=model, **options)
    assert found.details == tailrace.patch(model, pairs=[row], **options).details


def test_the_built_in_pairs_line_up_under_any_tokenizer(pair):
    result = tailrace.patch(pair()[0], pairs="ioi/abc", sample=2, site="mlp_out", blocks=3)
    assert len(set(result.details["item"].to_pylist())) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"site": "heads"}, "Did you mean 'head'"),
        ({"site": "head", "layers": 1}, "give blocks"),
        ({"site": "head", "blocks": 4}, "is in blocks 0, 1, 2, 3"),
        ({"site": "neuron", "neurons": [80]}, "neurons 0 to 79"),
        ({"site": "blocks.*.attn.hook_result"}, "has no site"),
        ({"metric": "kl", "method": "gradient"}, "use exact"),
        ({"metric": "logit_diff", "pairs": [{"clean": "a", "answer": "b"}]}, "there is none"),
        ({"pairs": [{"clean": "a", "corrupted": "b", "answer_id": "c"}]}, "must be a token id"),
        ({"pairs": [{"clean": "a", "corrupted": "b", "answer_id": 10**6}]}, "outside the model's"),
    ],
)
def test_mistakes_are_named(pair, options, message):
    with pytest.raises((tailrace.InputError, tailrace.ModelError), match=message):
        tailrace.patch(pair()[0], **{"pairs": PAIRS} | options)
