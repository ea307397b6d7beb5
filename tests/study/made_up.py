"""Predictions with chosen accuracies, as a study would save them."""

import numpy as np
import pyarrow as pa

from tailrace.jobs.papers.unlocked.predictions import SCHEMA, ModelPair, StoreRecord

LAYERS = [2, 4, 6, 8]


def made_up(n=800, k=4, *, base=0.6, tuned=0.75, second=0.5, probe=0.25, lens=0.25, **changes):
    """`second` is how often a wrong model's second choice is right. Readouts rise at layer 6."""
    rng = np.random.default_rng(0)
    answer, items = rng.integers(k, size=n), np.arange(n)

    def picks(accuracy):
        return np.where(rng.random(n) < accuracy, answer, (answer + rng.integers(1, k, n)) % k)

    columns = {
        "item": items,
        "prompt": [f"question {i}" for i in items],
        "choices": [[f"choice {j}" for j in range(k)]] * n,
        "answer": answer,
        "shuffled_answer": rng.permutation(answer),
        "fold": items % 5,
    }
    for role, accuracy in (("base", base), ("tuned", tuned)):
        scores = rng.random((n, k))
        scores[items, answer] = np.where(rng.random(n) < second, 2, -1)
        scores[items, picks(accuracy)] = 3
        columns[f"scores_of_{role}"] = scores.tolist()
        for readout, best in (("probe", probe), ("lens", lens), ("shuffled", 1 / k)):
            curve = [picks(best if layer >= 6 else 1 / k) for layer in LAYERS]
            columns[f"{readout}_of_{role}"] = np.transpose(curve).tolist()
    columns |= changes
    table = pa.table({name: columns.get(name, pa.nulls(n)) for name in SCHEMA.names})
    common = {"revision": None, "adapter": None, "depth": 8, "layers": LAYERS, "dtype": "float32"}
    sources = {
        role: StoreRecord(name=role, fingerprint=role, **common) for role in ("base", "tuned")
    }
    return ModelPair(
        table=table.cast(SCHEMA), sources=sources, format="letters", data=None, notes=[]
    )
