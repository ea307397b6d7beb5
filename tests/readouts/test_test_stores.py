"""Several test stores, filters on items, and where the threshold lies."""

import json

import numpy as np
import pytest
from scipy import stats

import tailrace
from tailrace import InputError
from tailrace.cli.main import main
from tailrace.jobs.core.splits import shuffle_within
from tailrace.jobs.probe.threshold import Threshold
from tests.readouts.planted import margins, plant

MEANS = {"method": "mean_difference"}


def made(path, seed, n=100, *, shift=0.0, sign=1, y=None, **columns):
    """Layer 1 is noise. At layer 2 the first dimension tells the classes apart."""
    rng = np.random.default_rng(seed)
    y = np.arange(n) % 2 if y is None else y
    noise, x = rng.normal(size=(2, n, 5))
    x[:, 0] += sign * (4 * y - 2) + shift
    return plant(path / f"s{seed}", {1: noise, 2: x}, label=y, **columns)


def shifted(result):
    return [note for note in result.notes if "threshold has shifted" in note]


def test_each_test_store_gets_its_own_rows(tmp_path):
    train = [made(tmp_path, 0), made(tmp_path, 1)]
    bare = plant(tmp_path / "bare", {1: np.eye(5), 2: np.eye(5)}, other=range(5))
    tests = [bare, made(tmp_path, 2), made(tmp_path, 3, 60, sign=-1)]
    result = tailrace.probe(train, test=tests, **MEANS)
    assert result.summary.column_names[:5] == ["test", "layer", "accuracy", "low", "high"]
    assert result.summary["accuracy"][:2].null_count == 2
    for test in tests[1:]:
        alone = tailrace.probe(train, test=test, **MEANS)
        for table in ("summary", "details"):
            both = getattr(result, table)
            own = both.filter(np.asarray(both["test"]) == test.path).drop_columns("test")
            assert own.to_pylist() == getattr(alone, table).to_pylist()
    assert any(note.startswith(f"{bare.path}: No item has") for note in result.notes)


def test_the_transfer_matrix_fits_each_store_alone_at_a_layer_of_its_own(tmp_path):
    plain, reverse, other = made(tmp_path, 0), made(tmp_path, 1, 60, sign=-1), made(tmp_path, 2)
    result = tailrace.probe([plain, reverse], test=[plain, other], center=True, **MEANS)
    cells = {(row["train"], row["test"]): row for row in result.transfer().summary.to_pylist()}
    for train, test in ((plain, other), (reverse, plain), (reverse, other), (plain, None)):
        alone = tailrace.probe(train, test=test, center=True, layers=2, **MEANS)
        assert (
            alone.summary.to_pylist()[0].items() <= cells[train.path, (test or train).path].items()
        )
    matrix, by_layer = (ax.images[0].get_array() for ax in result.plot().axes[:2])
    assert matrix.shape == (3, 2) and by_layer.shape == (2, 2)
    assert matrix[1, 1] == pytest.approx(cells[reverse.path, other.path]["accuracy"] - 0.5)


def test_the_matrix_cross_validates_all_the_training_stores_on_each_of_them(tmp_path):
    stores = [made(tmp_path, 0), made(tmp_path, 1, 60, shift=1.5)]
    matrix = tailrace.probe(stores, test=stores, layers=2, **MEANS).transfer()
    predicted = np.asarray(tailrace.probe(stores, layers=2, **MEANS).details["prediction"])[100:]
    assert matrix.summary["accuracy"][-1].as_py() == np.mean(predicted == np.arange(60) % 2)
    assert matrix.details["prediction"][-60:].to_pylist() == predicted.tolist()
    assert matrix.details["item"].to_pylist() == 3 * [*range(100), *range(60)]


def test_a_test_store_is_never_centred_on_one_class_that_a_filter_picked(tmp_path):
    fitted = tailrace.probe(made(tmp_path, 0), center=True, layers=2, **MEANS).probe()
    test = made(tmp_path, 1, level=np.arange(100) // 50, odd=np.arange(100) % 2)
    assert fitted.apply(test, where="level=1").summary["accuracy"][0].as_py() > 0.9
    for where in ("label=1", "odd=0"):
        with pytest.raises(InputError, match="the filter leaves one 'label'"):
            fitted.apply(test, where=where)


def test_the_matrix_tests_a_store_on_what_a_filter_left_of_it(tmp_path):
    store = made(tmp_path, 0, level=np.arange(100) // 70)
    result = tailrace.probe(store, where="level=0", test=[store], layers=2, **MEANS)
    assert result.summary["n"].to_pylist() == [30]
    assert result.transfer().summary.drop_columns("train") == result.summary


def test_the_control_on_a_test_store_shows_how_probes_of_shuffled_labels_vary(tmp_path):
    train, test = made(tmp_path, 0), made(tmp_path, 1)
    result = tailrace.probe(train, test=test, shuffled=True, layers=2, center=True, **MEANS)
    x, z = ((rows - rows.mean(0)).numpy() for rows in (train.read(2), test.read(2)))
    y, found = np.arange(100) % 2, []
    for seed in range(42, 62):
        wrong = shuffle_within(y, np.zeros(100), seed)
        found.append(np.mean((z @ (x[wrong == 1].mean(0) - x[wrong == 0].mean(0)) > 0) == y))
    reach = stats.t.ppf(0.975, 19) * np.std(found, ddof=1) * (21 / 20) ** 0.5
    expected = np.clip(np.mean(found) + np.array([0, -reach, reach]), 0, 1)
    (row,) = result.summary.to_pylist()
    assert [row[f"shuffled{end}"] for end in ("", "_low", "_high")] == pytest.approx(expected)
    assert row["accuracy"] > 0.9


def test_a_high_auroc_at_chance_accuracy_is_called_a_shifted_threshold(tmp_path):
    train, far = made(tmp_path, 0), made(tmp_path, 1, shift=9)
    result = tailrace.probe(train, test=far, **MEANS)
    (note,) = shifted(result)
    assert "at layer 2:" in note and "100% of the items are called 1" in note
    assert shifted(result.probe().apply(far))
    centred = tailrace.probe(train, test=far, center=True, **MEANS)
    assert centred.summary["accuracy"][1].as_py() > 0.9 and not shifted(centred)
    # With a rare class, a threshold that is well placed does no better than naming the other.
    rare = tailrace.probe(train, test=made(tmp_path, 2, 200, y=(np.arange(200) < 4) * 1), **MEANS)
    assert not shifted(rare)


def test_a_control_sets_the_threshold_and_the_probe_keeps_it(tmp_path):
    train, test = made(tmp_path, 0), made(tmp_path, 1, 400, shift=3)
    control = made(tmp_path, 2, 520, shift=3, y=(np.arange(520) >= 500) * 1)
    result = tailrace.probe(train, test=test, control=control, layers=2)
    plain = tailrace.probe(train).probe(2)
    negatives = np.sort(plain(control.read(2))[:500].numpy())
    threshold = negatives[-5]  # four above it, so five of the 501 gaps
    scores, (row,) = margins(result.details), result.summary.to_pylist()
    assert row["threshold"] == pytest.approx(threshold, abs=1e-4)
    flagged = scores > threshold
    assert result.details["prediction"].to_pylist() == flagged.tolist()
    assert (row["false_positives"], row["recall"]) == (flagged[::2].mean(), flagged[1::2].mean())
    assert row["auroc"] == plain.apply(test).summary["auroc"][0].as_py()
    low, high = stats.beta.interval(0.95, 5, 496)
    assert any(f"between {low:.2%} and {high:.0%}" in note for note in result.notes)

    for name, fitted in {"a": result.probe(), "b": plain.calibrate(control)}.items():
        fitted.save(tmp_path / name)
        saved = tailrace.load_probe(tmp_path / name)
        assert saved.threshold == row["threshold"] and saved.apply(test).summary == result.summary
    own = saved.apply(control).details.slice(0, 500)
    assert sum(own["prediction"].to_pylist()) == 4 and all(own["seen"].to_pylist())
    assert not shifted(result) and shifted(saved.apply(made(tmp_path, 3, shift=6)))


def test_thresholds_flag_the_share_that_was_asked_of_new_items():
    draws = np.random.default_rng(0).random((2000, 199))
    flagged = [1 - Threshold.of(each, np.arange(199), 0.01, "last").value for each in draws]
    assert np.mean(flagged) == pytest.approx(0.01, rel=0.05)


def test_controls_that_cannot_set_a_threshold_are_refused(tmp_path):
    train, few = made(tmp_path, 0), made(tmp_path, 1, 98, y=np.zeros(98, int))
    copies = made(tmp_path, 2, 300, y=np.zeros(300, int), fact=np.arange(300) % 30)
    fitted = tailrace.probe(train).probe()
    for control, count in ((few, 98), (copies, 30), (train, 0)):
        with pytest.raises(InputError, match=f"at least 99 control items .* there are {count}"):
            fitted.calibrate(control)
    with pytest.raises(InputError, match="at least 99"):
        tailrace.probe(train, control=few)
    assert fitted.calibrate(few, false_positives=0.05).threshold < 0
    with pytest.raises(InputError, match="not both"):
        tailrace.probe(train, control=few, center=True)


LEVEL, SUBJECT = np.arange(120) // 2 % 6, ["law", "law", "art", "art", None, "math"] * 20


@pytest.mark.parametrize(
    ("where", "chosen"),
    [
        ("Level<3", LEVEL < 3),
        (["level >= 1", "level!=4.0", "odd=False"], np.isin(LEVEL, [2])),
        (["subject=law", "subject=art"], np.arange(120) % 6 < 4),
        ("subject!=law", np.isin(np.arange(120) % 6, [2, 3, 5])),
        ({"level": np.array([1, 2]), "odd": True}, LEVEL == 1),
    ],
)
def test_a_filter_gives_what_a_store_of_those_items_gives(tmp_path, where, chosen):
    y = np.where(chosen, np.arange(120) % 2, 7)  # a class that only the other items have
    whole = made(tmp_path, 0, 120, y=y, level=LEVEL, subject=SUBJECT, odd=LEVEL % 2 == 1)
    part = plant(tmp_path / "part", {2: whole.read(2).numpy()[chosen]}, label=y[chosen])
    other, options = made(tmp_path, 1), {"layers": 2, "center": True, **MEANS}
    for found, expected in (
        (tailrace.probe(whole, where=where, **options), tailrace.probe(part, **options)),
        (
            tailrace.probe(other, test=whole, test_where=where, **options),
            tailrace.probe(other, test=part, **options),
        ),
    ):
        assert found.summary == expected.summary
        assert found.details["item"].to_pylist() == np.flatnonzero(chosen).tolist()
    tokens = found.probe().apply(whole, where=where, per_token=True).details
    np.testing.assert_allclose(tokens["score"], margins(expected.details), atol=1e-3)


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("subject", "not understood"),
        ("topic=law", "no column 'topic'"),
        ("subject!=Law", r"no item has 'Law'.*\['law', 'art', 'math'\]"),
        ("subject<3", "compares numbers"),
        (["level<1", "level>1"], "no item of"),
    ],
)
def test_slips_in_a_filter_are_explained(tmp_path, where, message):
    with pytest.raises(InputError, match=message):
        tailrace.probe(made(tmp_path, 0, 120, level=LEVEL, subject=SUBJECT), where=where)


def test_the_command_takes_them_all(tmp_path, capsys):
    a, b, c, d = (made(tmp_path, seed, 120, level=LEVEL).path for seed in range(4))
    control = made(tmp_path, 4, y=np.zeros(100, int)).path
    words = ["probe", a, b, "--method", "mean_difference", "--where", "level<5", "--json"]
    words += ["--control", control, "--transfer", "--save", f"{tmp_path}/probe"]
    expected = tailrace.probe([a, b], test=[c, d], where="level<5", control=control, **MEANS)
    for tests in (["--test", c, d], ["--test", c, "--test", d]):
        assert main(words + tests) == 0
        report = json.loads(capsys.readouterr().out)
        assert report["summary"] == expected.summary.to_pylist() and len(report["transfer"]) == 6
    assert tailrace.load_probe(tmp_path / "probe").threshold == report["saved_threshold"] != 0
