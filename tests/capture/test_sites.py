"""Sites, chosen tokens and edits that differ by item, against plain hooks."""

import pyarrow as pa
import pytest
import torch

import tailrace
from tailrace import Edit, InputError, ModelError, StoreError
from tailrace.cli.main import main
from tailrace.jobs.capture.kinds import GeneratedRows
from tailrace.jobs.capture.stored import extend
from tailrace.jobs.core.store import Store
from tests.capture.questions import questions
from tests.engine.reference import hooked_pass
from tests.gpus import GPUS
from tests.models import D_MODEL, DEPTH, load_eager, make_tokenizer, relative_error

TOKENIZER = make_tokenizer()
CITIES = [
    {"text": "Lima is in Peru.", "city": "Lima"},
    {"text": "Is Bogotá big?", "city": "Bogotá"},
    {"text": "Nigeria borders Niger", "city": "Niger"},
]
VECTOR = torch.linspace(-1, 1, D_MODEL)


@torch.no_grad()
def by_hooks(eager, ids):
    """Block 1's z, flattened, and its MLP's output."""
    seen, block = {}, eager.model.layers[1]
    hooks = [
        block.self_attn.o_proj.register_forward_pre_hook(lambda _, x: seen.update(z=x[0][0])),
        block.mlp.register_forward_hook(lambda _, __, y: seen.update(mlp=y[0])),
    ]
    eager(torch.tensor([ids]))
    for hook in hooks:
        hook.remove()
    return seen


def assert_sites_are_right(store, eager):
    passes = [by_hooks(eager, ids) for ids in store.tokens["prompt"].to_pylist()]
    for name, site in {"z": "blocks.1.attn.hook_z", "mlp": "blocks.1.hook_mlp_out"}.items():
        expected = [passes[row["item"]][name][row["position"]] for row in store.rows.to_pylist()]
        assert relative_error(store.read(site).flatten(1), torch.stack(expected)) < 1e-4


@pytest.mark.parametrize("kind", ["tree", "plain", "in memory"])
def test_sites_are_stored_appended_and_added_later(checkpoint, tmp_path, kind):
    eager = load_eager(checkpoint())
    if kind == "in memory":
        model = tailrace.load(load_eager(checkpoint()), tokenizer=TOKENIZER)
    else:
        model = tailrace.load(checkpoint(), executor=kind)
    tailrace.capture(model, CITIES[:2], tmp_path, sites=["blocks.*.attn.hook_z"], tokens="all")
    store = tailrace.capture(model, CITIES[2:], tmp_path, tokens="all", append=True)
    assert store.sites == [f"blocks.{block}.attn.hook_z" for block in range(DEPTH)]
    sites = "blocks.1.hook_mlp_out,blocks.1.hook_resid_post"
    store = tailrace.capture(model, CITIES[:2], tmp_path, sites=sites, tokens="all")
    assert store.layers == [2] and store.read("blocks.1.attn.hook_z").ndim == 3
    assert_sites_are_right(store, eager)


@pytest.mark.parametrize("device", GPUS)
def test_a_gpu_stores_sites_of_packed_contexts(checkpoint, tmp_path, device):
    cpu, gpu = (
        tailrace.capture(
            checkpoint(), CITIES, tmp_path / str(n), sites="blocks.1.attn.hook_z", pack=16, **where
        ).read("blocks.1.attn.hook_z")
        for n, where in enumerate([{"device": "cpu"}, {"device": device, "dtype": "float32"}])
    )
    assert relative_error(gpu.flatten(1), cpu.flatten(1)) < 1e-5


def test_a_site_that_the_model_lacks_is_refused_with_those_that_it_has(model, tmp_path):
    with pytest.raises(ModelError, match="hook_z"):
        tailrace.capture(model, CITIES, tmp_path / "s", sites=["blocks.1.attn.hook_y"])
    assert not (tmp_path / "s").exists()


@pytest.mark.parametrize("chat", [False, True])
def test_a_columns_tokens_are_kept(checkpoint, model, tmp_path, chat):
    options = {"sites": ["blocks.1.attn.hook_z", "blocks.1.hook_mlp_out"], "chat": chat}
    span = tailrace.capture(model, CITIES, tmp_path / "span", tokens="span:City", **options)
    last = tailrace.capture(model, CITIES, tmp_path / "last", tokens="last:city", **options)
    mean = tailrace.capture(
        model, CITIES, tmp_path / "mean", tokens="span:city", pool="mean", **options
    )
    rows, values = span.rows.to_pylist(), span.read("blocks.1.hook_mlp_out")
    for number, item in enumerate(CITIES):
        own = [row for row in rows if row["item"] == number]
        assert TOKENIZER.decode([row["token"] for row in own]).strip() == item["city"]
        assert last.rows.to_pylist()[number] == own[-1]
        expected = values[[row in own for row in rows]].mean(0)
        assert relative_error(mean.read("blocks.1.hook_mlp_out")[number], expected) < 1e-5
    ids = span.tokens["prompt"][2].as_py()
    assert TOKENIZER.decode(ids[: rows[-1]["position"] + 1]).endswith("borders Niger")
    assert_sites_are_right(span, load_eager(checkpoint()))


def test_positions_are_kept_and_an_answer_keeps_its_last_token(model, tmp_path):
    arguments, options = (model, questions(5)), {"layers": [DEPTH], "format": "cloze"}
    everything = tailrace.capture(*arguments, tmp_path / "all", tokens="all", **options)
    store = tailrace.capture(*arguments, tmp_path / "some", tokens=[-2, 0], **options)
    rows, expected = everything.rows.to_pylist(), []
    for index, row in enumerate(rows):
        ahead = [x for x in rows[index:] if all(x[k] == row[k] for k in ("item", "candidate"))]
        in_prompt = row["candidate"] is None
        if (row["position"] == 0 or len(ahead) == 2) if in_prompt else len(ahead) == 1:
            expected.append(index)
    assert store.rows.to_pylist() == [rows[index] for index in expected]
    assert relative_error(store.read(DEPTH), everything.read(DEPTH, expected)) < 1e-5


def test_letters_are_scored_where_the_last_token_is_not_kept(model, tmp_path):
    usual = tailrace.capture(model, questions(3), tmp_path / "last").scores()["scores"]
    store = tailrace.capture(model, questions(3), tmp_path / "s", tokens=-2)
    for ours, theirs in zip(store.scores()["scores"].to_pylist(), usual.to_pylist(), strict=True):
        ours, theirs = (torch.tensor(x).log_softmax(0) for x in (ours, theirs))
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("item", "tokens", "cause"),
    [
        ({"text": "Lima, Lima", "city": "Lima"}, "last:city", "item 3 .*2 times"),
        ({"text": "Quito", "city": "Lima"}, "span:city", "item 3 .*is not in the prompt"),
        ({"text": "Quito"}, "span:city", "item 3 .*empty"),
        ({"input_ids": [3, 4], "city": "3"}, "last:city", "item 3 .*token ids"),
        ({"text": "a"}, [-3], "item 3 .*none at position -3"),
        ({"text": "a"}, "last:town", "no column 'town'"),
        ({"text": "a"}, "first", "use last, all"),
        ({"text": "a"}, [], "use last, all"),
    ],
)
def test_tokens_that_cannot_be_found_are_refused_by_item(model, tmp_path, item, tokens, cause):
    with pytest.raises(InputError, match=cause):
        tailrace.capture(model, [*CITIES, item], tmp_path / "s", tokens=tokens)
    assert not (tmp_path / "s").exists()


def test_edits_at_each_items_own_positions(checkpoint, model, tmp_path):
    rows = tailrace.capture(model, CITIES, tmp_path / "span", layers=0, tokens="span:city").rows
    own = [[x["position"] for x in rows.to_pylist() if x["item"] == n] for n in range(len(CITIES))]
    eager, expected = load_eager(checkpoint()), []
    for ids, positions in zip(model.encode([x["text"] for x in CITIES]), own, strict=True):
        edit = Edit(layer=1, positions=positions, add=VECTOR)
        expected.append(hooked_pass(eager, ids.tolist(), [edit])[0][3][-1].detach())
    for name, positions in {"column": "span:city", "lists": own}.items():
        edits, path = [Edit(layer=1, positions=positions, add=VECTOR)], tmp_path / name
        tailrace.capture(model, CITIES, path, layers=3, edits=edits)
        (path / "activations.zarr/resid/3/c.0.0").unlink()
        assert main(["verify", str(path), "--repair"]) == 0
        assert relative_error(tailrace.open(path).read(3), torch.stack(expected)) < 1e-4
    with pytest.raises(StoreError, match="edits"):
        edits = [Edit(layer=1, positions=[[1], [1], [2]], add=VECTOR)]
        tailrace.capture(model, CITIES, tmp_path / "lists", layers=3, edits=edits)
    with pytest.raises(ModelError, match="3 items, but there are 2"):
        tailrace.capture(model, CITIES[:2], tmp_path / "few", edits=edits)


def test_a_function_is_part_of_the_identity(model, tmp_path):
    def capture(limit, layer):
        edits = [Edit(layer=1, fn=lambda x: x.clamp(max=limit))]
        return tailrace.capture(model, CITIES, tmp_path, layers=layer, edits=edits)

    capture(0.5, 2)
    assert capture(0.5, 1).read(1).max() == 0.5
    with pytest.raises(StoreError, match="edits"):
        capture(0.25, 1)


def test_sites_are_added_to_generated_tokens_under_each_items_edits(checkpoint, model, tmp_path):
    edit = Edit(layer=1, positions="generated", add=VECTOR)
    usual = tailrace.capture(model, questions(1), tmp_path / "usual", layers=0, edits=[edit])
    ids = pa.list_(pa.int32())
    columns = {
        "prompt": pa.array([[0, 5, 6], [0, 7], [0, 5, 6]], ids),
        "answers": pa.nulls(3, pa.list_(ids)),
        "completion": pa.array([[8, 9], [], [8, 9]], ids),
        "edits": pa.array([[], [], [0]], ids),
    }
    rows = GeneratedRows(pa.table(columns))
    store = Store.create(
        tmp_path / "s",
        items=pa.table({"prompt": ["a", "b", "a"]}),
        tokens=pa.table(columns),
        rows=rows.record_batches(),
        n_rows=rows.n_rows,
        d_model=D_MODEL,
        dtype="float32",
        shard_rows=64,
        head=None,
        provenance=usual.provenance,
        identity=usual.identity | {"tokens": "generated", "format": "text"},
    )
    extend(store, model, [3])
    assert store.rows["position"].to_pylist() == [3, 4, 3, 4]
    eager, steered = load_eager(checkpoint()), [Edit(layer=1, positions=[3, 4], add=VECTOR)]
    expected = [hooked_pass(eager, [0, 5, 6, 8, 9], edits)[0][3][3:] for edits in ([], steered)]
    assert relative_error(store.read(3), torch.cat(expected).detach()) < 1e-4
