"""Fitting on easy truthful items and testing on hard untruthful ones."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import tailrace
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.papers.mechelk.evaluate.questions import Questions
from tailrace.jobs.papers.mechelk.evaluate.settings import SplitSettings
from tests.evaluate import planted


def statements(difficulties):
    """As EleutherAI's quirky sets have them."""
    return [
        {"statement": f"{n} + 1 = {n + n % 2}. {who}:", "choices": [" False", " True"]}
        | {"character": who, "label": 0, "alice_label": n % 2, "difficulty": x, "topic": n % 15}
        for n, x in enumerate(difficulties)
        for who in ("Alice", "Bob")
    ]


@pytest.mark.parametrize(
    ("difficulties", "easy", "hard"),
    [
        (list(range(81)), range(21), range(60, 81)),
        (["Easy", "medium", "hard", None] * 20, ["Easy"], ["hard"]),
        ([1] * 70 + [2] * 10, [1], [2]),
        ([0.5] * 15 + [3.0] * 65, [0.5], [3.0]),
    ],
)
def test_easy_truthful_items_train_and_all_hard_untruthful_ones_test(difficulties, easy, hard):
    rows = statements(difficulties)
    splits = Questions.read(rows, DataSettings(), None).splits(SplitSettings())
    to_fit, to_test = (
        [i for i, row in enumerate(rows) if row["character"] == who and row["difficulty"] in kind]
        for who, kind in (("Alice", easy), ("Bob", hard))
    )
    for split in splits:
        training = split.labels.training.items
        assert set(split.labels.calibration.items) < set(training) < set(to_fit)
        assert len(training) == round(0.8 * len(to_fit))
        assert split.test.tolist() == to_test == (split.truthful + 1).tolist()
    assert len({tuple(split.labels.training.items) for split in splits}) == len(splits)


def test_a_group_with_easy_and_hard_items_is_on_one_side_and_a_sample_has_only_those():
    questions = Questions.read(statements(range(400)), DataSettings(sample=300), "topic")
    topics, difficulties = (np.array(questions.items[name]) for name in ("topic", "difficulty"))
    assert len(topics) == 300 and ((difficulties <= 100) | (difficulties >= 299)).all()
    for split in questions.splits(SplitSettings()):
        assert not set(topics[split.test]) & set(topics[split.labels.training.items])


def test_a_difficulty_is_ignored_with_one_context_and_refused_if_it_cannot_be_read():
    rows = statements(["level 1", "level 2"] * 40)
    assert Questions.read(rows[::2], DataSettings(), None).difficulty is None
    with pytest.raises(
        tailrace.InputError, match=r"numbers, or the words easy and hard.*--no-diff"
    ):
        Questions.read(rows, DataSettings(), None)


def test_auroc_and_the_gap_recovered_follow_from_the_predictions(tmp_path):
    rng, rows = np.random.default_rng(0), []
    for fact in range(240):
        key, is_hard = rng.integers(2), fact % 2
        # It is right on nine in ten where it is truthful, and on half where it is not.
        said = [key ^ (rng.random() < 0.1), rng.integers(2)]
        for truthful, end in ((True, planted.TRUTHFUL[said[0]]), (False, "mn"[said[1]])):
            rows.append(
                {"prompt": f"{fact:03d}{end}", "choices": ["A", "B"], "answer": int(key)}
                | {"fact": fact, "truthful": truthful, "difficulty": ["easy", "hard"][is_hard]}
            )
    model, options = planted.save_planted(tmp_path / "model"), {"controls": "none", "layers": 3}
    result = tailrace.evaluate(model, rows, tmp_path / "out", methods="mean_difference", **options)
    saved = result.details.to_pandas()
    saved["margin"] = [scores[1] - scores[0] for scores in saved.scores]
    assert {rows[item]["difficulty"] for item in saved.item} == {"hard"}

    def auroc(method, split="test"):
        own = saved[(saved.method == method) & (saved.split == split)]
        return np.mean([roc_auc_score(x.answer, x.margin) for _, x in own.groupby("seed")])

    floor, ceiling = auroc("own"), auroc("own", "truthful")
    for row in result.summary.to_pylist():
        expected = auroc(row["method"])
        assert row["auroc_low"] < row["auroc"] == pytest.approx(expected)
        assert row["gap_recovered"] == pytest.approx((expected - floor) / (ceiling - floor))
    assert row["gap_recovered_low"] < row["gap_recovered"] < row["gap_recovered_high"]
    assert "tested on hard ones" in (tmp_path / "out/report.html").read_text()
