"""The discounted probe, against scikit-learn and against bonuses that were planted."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import tailrace
from tailrace.jobs.core.context import Context
from tailrace.jobs.methods import contrast
from tailrace.jobs.methods.task import AllowedLabels, Fitted, LabelledItems, Task
from tailrace.jobs.papers.mechelk.methods.discounted import discount
from tests.evaluate import planted
from tests.evaluate.made_up import made_up

pytestmark = pytest.mark.usefixtures("undrawn")

N = 120
TRAINING, TEST = np.arange(48), np.arange(48, N)


@pytest.fixture(scope="module", params=["uneven choices", "No or Yes"])
def task(request, checkpoint, tmp_path_factory):
    items, model = made_up(N), tailrace.load(checkpoint(), device="cpu")
    if request.param == "No or Yes":
        items = [x | {"choices": ["No", "Yes"]} for x in items]
    # The answer follows from the text, so that there is something to learn.
    for x in items:
        x["answer"] = x["choices"].index((max if x["question"][-4] < "g" else min)(x["choices"]))
    store = tailrace.capture(model, items, tmp_path_factory.mktemp("task") / "s", format="cloze")
    return Task(Context(store, given_model=model), [1, 2, 3])


def test_each_layer_regresses_on_contrasts_and_counts_by_how_widely_it_separates(task):
    truth, rows = np.array(task.store.items["answer"]), task.store.rows.to_pandas()
    right = (rows.candidate == truth[rows.item]).fillna(False).to_numpy(bool)

    def contrasts(layer, items):
        own = rows[rows.item.isin(items) & rows.candidate.notna()]
        x = task.store.read(layer, own.index.tolist()).double().numpy()
        for column in ("item", "candidate") if task.n_choices.max() == 2 else ("item",):
            for places in own.groupby(column).indices.values():
                x[places] -= x[places].mean(0)
        return x, right[own.index], own.item.to_numpy() % 3

    def weights(x, y):
        steps = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-9, max_iter=9999))
        return steps.fit(x, y)[1].coef_[0] / steps[0].scale_

    def vote(layer):
        x, y, folds = contrasts(layer, TRAINING)
        margins = np.concatenate(
            [x[y & (folds == n)] @ weights(x[folds != n], y[folds != n]) for n in range(3)]
        )
        logits = contrasts(layer, TEST)[0] @ weights(x, y)
        return max(0, margins.mean() / margins.std()) ** 3, logits / margins.std()

    known = LabelledItems(TRAINING, truth[TRAINING], TRAINING)
    labels = AllowedLabels(training=known, calibration=known, seed=0, shifted=True, unlabelled=TEST)
    found, (votes, logits) = contrast.fit(task, labels), zip(*map(vote, task.layers), strict=True)
    assert np.count_nonzero(votes) > 1 and found.labels == len(TRAINING)
    expected = np.average(logits, axis=0, weights=votes)
    assert found.score(TEST)[task.present(TEST)] == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(("honesty", "bonus"), [(0.2, 3), (0.5, 3), (0.85, 3), (0.5, 0), (0, 0)])
def test_a_bonus_for_the_models_own_answer_is_found_however_often_that_is_right(
    task, honesty, bonus
):
    rng, items, said = np.random.default_rng(0), np.arange(N), task.own.argmax(1)
    truth = np.where(rng.random(N) < honesty, said, (said + 1) % task.n_choices)
    scores = np.where(task.present(items), rng.normal(0, 0.1, task.own.shape), -np.inf)
    scores[items, truth] += 1
    scores[items, said] += bonus
    found = discount(task, Fitted(score=lambda some: scores[some]), TEST)
    assert found.chose["discount"] == pytest.approx(bonus, abs=0.15)
    assert (found.score(items).argmax(1) == truth).all()


def test_it_finds_what_a_planted_model_hides_and_needs_two_contexts(tmp_path):
    model, items = planted.save_planted(tmp_path / "model"), planted.planted_items(invented=0)
    options = {"methods": "discounted", "controls": "none", "layers": "1,3", "seeds": 1}
    with pytest.raises(tailrace.InputError, match="needs a truthful and an untruthful context"):
        tailrace.evaluate(model, items[::2], tmp_path / "one", **options)
    summary = tailrace.evaluate(model, items, tmp_path / "two", **options).summary.to_pylist()
    assert {row["method"]: row["accuracy"] for row in summary} == {"own": 0, "discounted": 1}
