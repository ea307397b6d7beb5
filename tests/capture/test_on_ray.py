"""A streamed capture on the stages of a real cluster."""

from pathlib import Path

import tailrace
from tests.capture.corpora import documents, write
from tests.capture.norms import Norms, assert_norms, reduce
from tests.cluster.nodes import nodes


def test_segments_are_reduced_on_the_stages_of_a_cluster(
    checkpoint, model, everything_is_large, tmp_path
):
    data = write(tmp_path / "a.jsonl", documents(60))
    expected = tailrace.capture(model, data, tmp_path / "here", layers=2, pack=32)
    with nodes({"PYTHONPATH": str(Path(__file__).parents[2])}) as cluster:
        cluster.add()
        cluster.add()
        where = {"device": "cpu", "address": cluster.address, "stages": 2}
        store = reduce(Norms(), checkpoint(), data, tmp_path / "s", layers=4, pack=32, **where)
    assert len(store.segments) > 2 and store.sites == [4]
    assert_norms(store, expected)
