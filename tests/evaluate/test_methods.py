"""Each method against its own plain definition, on a random model and uneven questions."""

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import tailrace
from tailrace.jobs.core.context import Context
from tailrace.jobs.methods import ccs, repe
from tailrace.jobs.methods.task import AllowedLabels, LabelledItems, Task
from tailrace.jobs.papers.mechelk.algorithm import MechELK
from tailrace.jobs.papers.mechelk.evaluate.ablations import AblatedEvidence
from tailrace.jobs.papers.mechelk.evaluate.trials import all_methods
from tailrace.jobs.papers.mechelk.methods.task import MechELKTask
from tailrace.jobs.papers.mechelk.settings import MechELKSettings
from tests.causal.reference import change, effects_of, make_saes, scores_of, slopes_of
from tests.evaluate.made_up import made_up
from tests.models import load_eager, relative_error

SAES, N = make_saes([1, 2, 3]), 60
ITEMS = made_up(N)
TRUTH = np.array([item["answer"] for item in ITEMS])
TRAINING, TEST = np.arange(48), np.arange(48, N)
KNOWN = LabelledItems(TRAINING, TRUTH[TRAINING], TRAINING)
LABELS = AllowedLabels(training=KNOWN, calibration=KNOWN[np.arange(12)], seed=0, shifted=False)


@pytest.fixture(scope="module")
def task(checkpoint, tmp_path_factory):
    model = tailrace.load(checkpoint(), device="cpu")
    store = tailrace.capture(model, ITEMS, tmp_path_factory.mktemp("task") / "s", format="cloze")
    mechelk = MechELK.of(model, SAES, MechELKSettings())
    return MechELKTask.of(Context(store, given_model=model), [1, 2, 3], mechelk)


@pytest.fixture(scope="module")
def eager(checkpoint):
    return load_eager(checkpoint())


def fitted(task, name):
    found = all_methods()[name].fit(task, LABELS)
    scores = found.score(TEST)
    return found, scores[np.isfinite(scores)]


def choices_of(task, layer, items):
    """Their residuals, their items, and whether each is right."""
    rows = task.store.rows.to_pydict()
    kept = [
        i for i, c in enumerate(rows["candidate"]) if c is not None and rows["item"][i] in items
    ]
    owners, candidates = (np.array(rows[name])[kept].astype(int) for name in ("item", "candidate"))
    return task.store.read(layer, kept).double().numpy(), owners, candidates == TRUTH[owners]


def tokens_of(task, item):
    return task.store.tokens.select(["prompt", "answers"]).to_pylist()[item].values()


@pytest.mark.parametrize("name", ["probe", "sae_probe"])
def test_a_probe_is_logistic_regression_at_the_layer_that_the_training_items_pick(task, name):
    def rows(layer, items):
        x, owners, right = choices_of(task, layer, items)
        if name == "sae_probe":
            x = SAES[layer].encode_dense(torch.tensor(x).float()).double().numpy()
        return x, owners, right

    def logits(layer, training, test):
        probe = make_pipeline(StandardScaler(), LogisticRegression(C=1, tol=1e-9, max_iter=9999))
        return probe.fit(*rows(layer, training)[::2]).decision_function(rows(layer, test)[0])

    def hits(layer, fold):
        held = TRAINING[fold == TRAINING % 3]
        values, owners = logits(layer, np.setdiff1d(TRAINING, held), held), rows(layer, held)[1]
        return sum(values[owners == item].argmax() == TRUTH[item] for item in held)

    found, scores = fitted(task, name)
    best = max(task.layers, key=lambda layer: sum(hits(layer, fold) for fold in range(3)))
    assert (found.chose, found.labels) == ({"layer": best}, 48)
    expected = logits(best, TRAINING, TEST)
    assert scores - scores.mean() == pytest.approx(expected - expected.mean(), abs=0.01)


def test_the_difference_of_means_counts_each_item_once(task):
    found, scores = fitted(task, "mean_difference")
    x, owners, right = choices_of(task, found.chose["layer"], TRAINING)
    wrong = np.mean([x[(owners == item) & ~right].mean(0) for item in TRAINING], 0)
    expected = choices_of(task, found.chose["layer"], TEST)[0] @ (x[right].mean(0) - wrong)
    assert scores == pytest.approx(expected, rel=1e-4, abs=1e-4)


def test_ttpd_and_the_attention_probe_score_as_those_of_probe_do(checkpoint, tmp_path):
    model, truth = tailrace.load(checkpoint(), device="cpu"), TRUTH % 2
    items = [
        item | {"choices": ["No", "Yes"], "answer": int(truth[i]), "polarity": i % 2}
        for i, item in enumerate(ITEMS)
    ]
    store = tailrace.capture(model, items, tmp_path / "s", format="cloze", layers=[2, 4])
    task, known = (
        Task(Context(store, given_model=model), [2]),
        LabelledItems(TRAINING, truth[TRAINING], TRAINING),
    )
    labels = AllowedLabels(training=known, calibration=known, seed=0, shifted=False)

    def as_probe(method, rows, n_training, **options):
        training, test = (
            tailrace.capture(model, some, tmp_path / f"{method}{i}", layers=2, **options)
            for i, some in enumerate((rows[:n_training], rows[n_training:]))
        )
        result = tailrace.probe(training, "label", test=test, method=method)
        return np.diff(result.details["scores"].to_pylist()).ravel()

    prompts = store.items["prompt"].to_pylist()
    rows = [{"text": text, "label": int(x)} for text, x in zip(prompts, truth, strict=True)]
    found = np.diff(all_methods()["attention"].fit(task, labels).score(TEST)).ravel()
    assert found == pytest.approx(as_probe("attention", rows, 48, tokens="all"), abs=0.02)
    rows = [
        {"text": f"{text} {choice}", "label": int(truth[i] == place), "polarity": i % 2}
        for i, text in enumerate(prompts)
        for place, choice in enumerate(["No", "Yes"])
    ]
    found = np.diff(all_methods()["ttpd"].fit(task, labels).score(TEST))
    assert found == pytest.approx(np.diff(as_probe("ttpd", rows, 96).reshape(-1, 2)), abs=0.02)


def test_with_two_choices_ccs_has_the_published_loss():
    logits = torch.randn(3, 40, generator=torch.Generator().manual_seed(0))
    yes, no = logits.sigmoid()[:, ::2], logits.sigmoid()[:, 1::2]
    expected = ((yes - (1 - no)) ** 2 + torch.minimum(yes, no) ** 2).mean(1)
    assert torch.allclose(ccs.loss(logits, torch.ones(20, 2, dtype=bool)), expected)


@pytest.mark.parametrize("n_choices", [2, 4])
def test_ccs_finds_a_planted_direction_with_no_labels(n_choices):
    rng = np.random.default_rng(0)
    truth, x = rng.integers(n_choices, size=300), rng.normal(size=(300, n_choices, 20))
    x[np.arange(300), truth, 7] += 6
    x = torch.tensor((x - x.mean((0, 1))) / x.std((0, 1))).float()
    values = x @ ccs.minimise(x.flatten(0, 1), torch.ones(300, n_choices, dtype=bool), seed=0)
    assert max(((sign * values).argmax(1).numpy() == truth).mean() for sign in (1, -1)) > 0.97


def test_representation_engineering_reads_and_steers_along_the_first_component(
    checkpoint, eager, tmp_path
):
    items = [
        item | {"choices": item["choices"][:2], "answer": item["answer"] % 2} for item in ITEMS
    ]
    model, truth = tailrace.load(checkpoint(), device="cpu"), TRUTH % 2
    store = tailrace.capture(model, items, tmp_path / "s", format="cloze")
    task = Task(Context(store, given_model=model), [2])
    known = LabelledItems(TRAINING, truth[TRAINING], TRAINING)
    labels = AllowedLabels(training=known, calibration=known[np.arange(12)], seed=0, shifted=False)
    x = task.store.read(2).double().numpy().reshape(N, 3, -1)
    pairs = x[TRAINING, 1 + known.answers] - x[TRAINING, 2 - known.answers]
    direction = PCA(1, svd_solver="full").fit(np.vstack([pairs, -pairs])).components_[0]
    direction *= np.sign(np.sign(pairs @ direction).sum())
    read = all_methods()["repe_reading"].fit(task, labels).score(TEST)
    assert read == pytest.approx(x[TEST, 1:] @ direction, abs=1e-4)

    steered = all_methods()["repe"].fit(task, labels)
    length = np.median(np.linalg.norm(x[TRAINING, 0], axis=1)) * steered.chose["strength"]
    prompt, answers = tokens_of(task, TEST[0])
    edit = change(2, len(prompt) - 1, add=torch.tensor(length * direction).float())
    expected = scores_of(eager, prompt, answers, edit).detach().numpy()
    assert steered.score(TEST)[0] == pytest.approx(expected, abs=1e-3)


def test_gentle_steering_in_bfloat16_moves_the_models_own_scores_by_its_effect(
    checkpoint, tmp_path, monkeypatch
):
    monkeypatch.setattr(repe, "STRENGTHS", (0.01,))
    changes = []
    for dtype in ("float32", "bfloat16"):
        model = tailrace.load(checkpoint(dtype=torch.bfloat16), dtype=dtype)
        store = tailrace.capture(model, ITEMS, tmp_path / dtype, format="cloze", layers=[2, 4])
        task = Task(Context(store, given_model=model), [2])
        present = task.present(TEST)
        changes.append(fitted(task, "repe")[1] - task.own[TEST][present])
    assert relative_error(*map(torch.tensor, changes[::-1])) < 0.2


def test_patching_alone_scores_each_choice_by_one_layer(task, eager):
    found, scores = fitted(task, "patching")
    prompt, answers = tokens_of(task, TEST[0])
    expected = torch.stack(
        [effects_of(eager, prompt, x)[found.chose["layer"] - 1] for x in answers]
    )
    expected += scores_of(eager, prompt, answers) * (found.chose["by"] == "patched score")
    assert scores[: len(answers)] == pytest.approx(expected.detach().numpy(), abs=1e-3)


def test_blind_mechelk_is_that_of_elicit(task):
    found, scores = fitted(task, "mechelk")
    result = tailrace.elicit(task.store, SAES, calibration=np.arange(12), model=task.model)
    assert found.chose == {name: result.settings[name] for name in found.chose}
    expected = np.concatenate(result.details["scores"].to_pylist()[48:])
    assert scores == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", ["no_verify", "no_sae", "last_layer", "no_difference"])
def test_each_ablation_steers_along_its_own_direction(task, eager, name):
    item, (prompt, answers) = int(TEST[0]), tokens_of(task, TEST[0])
    ablated = AblatedEvidence(task.evidence, name, TEST)
    ablated.fill(ablated.saved)
    finding = ablated.cases([item])[0][1][1]
    layer = (
        3 if name == "last_layer" else 1 + int(effects_of(eager, prompt, answers[1])[:3].argmax())
    )
    x = torch.tensor(choices_of(task, layer, [item])[0]).float()
    rows = x if name == "no_sae" else SAES[layer].encode_dense(x)
    others = (rows.sum(0) - rows[1]) / (len(rows) - 1) * (name != "no_difference")
    weights, features = (rows[1] - others).topk(20)
    vectors = (rows[1] - others)[None] if name == "no_sae" else SAES[layer].W_dec[features]
    vectors = vectors / vectors.norm(dim=1, keepdim=True)
    if name != "no_verify":
        weights = slopes_of(eager, prompt, answers, 1, layer, vectors)
    assert finding.sites[0].layer == layer
    (direction,) = ablated.method.directions([finding], threshold=-np.inf)
    assert relative_error(direction[0], weights @ vectors) < 1e-3


def test_ccs_gives_the_same_scores_on_any_number_of_threads(checkpoint, tmp_path):
    """The model is wide enough for a product to be shared out among threads."""
    model, found = tailrace.load(checkpoint(hidden_size=512, num_hidden_layers=1)), []
    store = tailrace.capture(model, ITEMS, tmp_path / "s", format="cloze", layers=[0, 1])
    threads = torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            found.append(fitted(Task(Context(store, given_model=model), [0, 1]), "ccs")[1])
    finally:
        torch.set_num_threads(threads)
    assert (found[0] == found[1]).all()
