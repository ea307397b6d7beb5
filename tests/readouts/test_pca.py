"""The picture of principal components, against scikit-learn's."""

import json

import numpy as np
import pytest
from sklearn.decomposition import PCA

import tailrace
from tailrace.cli.main import main
from tailrace.jobs.probe import components, vectors
from tests.readouts.planted import plant, residuals

Y = np.arange(60) % 2


def assert_equals_reference(result, x):
    count = len(result.summary)
    reference = PCA(count, svd_solver="full")
    expected = reference.fit_transform(x.astype(float))
    found = np.column_stack([result.details[f"pc{i + 1}"] for i in range(count)])
    np.testing.assert_allclose(
        found * np.sign((found * expected).sum(0)), expected, atol=1e-5 * expected.max()
    )
    shares = result.summary["variance_share"]
    np.testing.assert_allclose(shares, reference.explained_variance_ratio_, rtol=1e-5)


@pytest.mark.parametrize("held_bytes", [0, components.HELD_BYTES], ids=["streamed", "held"])
@pytest.mark.parametrize("width", [9, 100], ids=["tall", "wide"])
def test_the_components_are_exact(tmp_path, monkeypatch, width, held_bytes):
    monkeypatch.setattr(components, "HELD_BYTES", held_bytes)
    monkeypatch.setattr(vectors, "BLOCK_BYTES", 4 * width * 17)
    x = residuals(Y, width)
    x[30:] += 50
    stores = [plant(tmp_path / f"s{i}", {3: x[i : i + 30]}, label=Y[:30]) for i in (0, 30)]
    assert_equals_reference(tailrace.pca(stores, 3, components=3), x)
    assert_equals_reference(tailrace.pca(stores, 3, where="label=1"), x[1::2])
    halves = np.split(x.astype(float), 2)
    centred = np.vstack([half - half.mean(0) for half in halves])
    assert_equals_reference(tailrace.pca(stores, 3, center=True), centred)


def test_an_item_of_many_tokens_is_their_mean_without_the_first(tmp_path):
    x, rows = residuals(Y, 9), {"item": np.arange(60) // 3, "position": np.arange(60) % 3}
    store = plant(tmp_path, {3: x}, rows=rows, label=Y[:20])
    assert_equals_reference(
        tailrace.pca(store, 3), x.astype(float).reshape(20, 3, 9)[:, 1:].mean(1)
    )
    assert_equals_reference(tailrace.pca(store, 3, pool="last"), x[2::3])


def test_the_picture_colours_by_class_or_by_number(tmp_path, capsys):
    names = [None, *np.array(["$x$", "_y"])[Y[1:]]]
    columns = {"kind": names, "size": np.arange(60) / 7, "label": Y}
    store = plant(tmp_path / "store", {0: np.ones((60, 9)), 3: residuals(Y, 9)}, **columns)
    result = tailrace.pca(store, 3, color="Kind")
    (ax,) = result.plot().axes
    assert [len(marks.get_offsets()) for marks in ax.collections] == [1, 29, 30]
    assert ax.get_legend().get_texts()[1].get_text() == r"kind = \$x\$"
    assert f"{result.summary['variance_share'][0].as_py():.1%}" in ax.get_xlabel()
    assert tailrace.pca(store, 3, color="size").plot().axes[1].get_ylabel() == "size"
    assert main(["pca", store.path, "3", "--plot", f"{tmp_path}/a.svg", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["summary"] == result.summary.to_pylist()
    assert (tmp_path / "a.svg").exists()
    for options, message in (({"layer": 0}, "same vector"), ({"components": 10}, "give 8 comp")):
        with pytest.raises(tailrace.InputError, match=message):
            tailrace.pca(store, **{"layer": 3} | options)
