from functools import partial

import numpy as np
import pytest

import tailrace
from tailrace.engine.parallel import cluster
from tests.capture.questions import questions


@pytest.fixture
def private_ray():
    yield
    cluster.disconnect()


def test_workers_give_the_same_results_as_this_process(
    checkpoint, tmp_path, monkeypatch, private_ray
):
    items = questions(40)
    tailrace.capture(checkpoint(), items[:15], tmp_path / "a")
    tailrace.capture(checkpoint(), items[15:30], tmp_path / "a", append=True)
    store = tailrace.open(
        [tmp_path / "a", tailrace.capture(checkpoint(), items[30:], tmp_path / "b")]
    )
    first = store.read(1)[:, 0]
    store.add_labels({"item": range(40), "label": np.arange(40) % 2})
    across = {"method": "mean_difference", "center": True, "concatenate": True}
    transfer = partial(tailrace.probe, label="label", test=[tmp_path / "b"], **across)
    readouts = (tailrace.lens, tailrace.probe, partial(transfer, where=f"store={tmp_path / 'a'}"))
    here = [readout(store, out=tmp_path / "here") for readout in readouts]
    # Only the workers can now read a layer, or draw a resample.
    monkeypatch.setattr("tailrace.store.segment_list.SegmentList.read", None)
    monkeypatch.setattr("numpy.quantile", None)
    for readout, expected in zip(readouts, here, strict=True):
        result = readout(store, workers=2)
        assert result.details["prediction"] == expected.details["prediction"]
        for name in ("accuracy", "low", "high"):
            np.testing.assert_allclose(result.summary[name], expected.summary[name])
    mapped = store.map(lambda rows, x: x[:, 0], name="first", layers=1, workers=2)
    np.testing.assert_array_equal(mapped.array(), first)
