"""The runner, and users' own functions through it. Their Ray side is in test_ray.py."""

import functools
import os
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import tailrace
from tailrace import InputError, StoreError
from tailrace.jobs.core.function_hash import digest
from tailrace.jobs.core.runner import fan_out, run_units
from tests.cluster.checks import committed
from tests.store.making import expected, make_store


@pytest.fixture
def store(tmp_path):
    return tailrace.open(make_store(tmp_path / "store"))


def test_the_runner_does_only_what_has_no_commit():
    seen = []

    def work(units):
        seen.extend(units)
        return reversed(seen)

    run_units([3, 5, 8, 9], done={5}, work=work, label="test")
    run_units([3], done={3}, work=None, label="test")
    assert seen == [3, 8, 9]
    with pytest.raises(RuntimeError, match="1 units not committed"):
        run_units([1, 2], done=(), work=lambda units: iter([1]), label="test")


def test_threads_keep_the_order_and_take_only_a_few_ahead():
    arguments = iter(range(1000))
    results = fan_out(lambda n: time.sleep(0.02 * (n == 0)) or n * n, arguments, threads=3)
    assert [next(results) for _ in range(4)] == [0, 1, 4, 9]
    assert next(arguments) < 12


def test_arrays_line_up_with_the_rows(store):
    norms = store.map(lambda rows, x: x.norm(dim=-1), name="norms", layers=2, size=7)
    np.testing.assert_array_equal(norms.array(), expected(store, 2).norm(dim=-1))
    assert norms.path == f"{store.path}/results/norms"
    both = store.map(lambda rows, x: x.transpose(0, 1)[..., :3].bfloat16(), name="both", size=16)
    stacked = torch.stack([expected(store, 1), expected(store, 2)], 1)
    np.testing.assert_array_equal(both.array(), stacked[..., :3].bfloat16().float())
    assert sum(map(len, both.parts())) == store.n_rows
    assert norms.plot().axes[0].get_xlabel() == "value"


def test_tables_filters_and_reductions(store):
    def large(rows, x):
        kept = rows[x[:, 0] > 0]
        return store.read_rows(kept).append_column("note", pa.array(["<b>"] * len(kept), "string"))

    found = store.map(large, name="large", layers=1, size=4)
    wanted = np.flatnonzero(expected(store, 1)[:, 0] > 0)
    assert found.details["item"].to_pylist() == wanted.tolist() != []
    assert "<b>" not in found._repr_html_()
    chosen = [140, 3, 3, 77, 9]
    sums = store.map(
        lambda rows, x: None if 77 in rows else {"n": len(rows), "sum": x.sum(0, keepdim=True)},
        name="sums", layers=1, rows=chosen, size=2,
    )  # fmt: skip
    assert sums.array("n").tolist() == [2, 1]
    np.testing.assert_allclose(sums.array("sum").sum(0), expected(store, 1)[[140, 3, 9]].sum(0))
    empty = store.map(lambda rows, x: x[rows == 149], name="one", layers=1, size=50)
    np.testing.assert_array_equal(empty.array(), expected(store, 1)[149:])


def test_out_leaves_the_store_untouched(store, tmp_path):
    before = committed(tmp_path / "store")
    result = store.map(lambda rows, x: rows, name="rows", out=tmp_path / "mine")
    assert result.array().tolist() == list(range(store.n_rows))
    assert committed(tmp_path / "store") == before


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda rows, x: {"a": rows, "b": rows[:1]}, "one length"),
        (lambda rows, x: object(), "cannot be saved"),
        (lambda rows, x: x[:, : 1 + int(rows[0])], "differ in type or shape"),
        ("norm", "use a function"),
    ],
)
def test_what_cannot_be_saved_is_explained(store, fn, message):
    with pytest.raises(InputError, match=message):
        store.map(fn, name="bad", layers=1, size=2)


def test_other_functions_and_settings_do_not_resume_onto_old_results(store):
    def scaled(factor):
        return lambda rows, x: factor * x[..., 0]

    store.map(scaled(1), name="mine", layers=1)
    store.map(scaled(1), name="mine", layers=1)
    for fn, options in [(scaled(2), {}), (scaled(1), {"rows": [1]}), (scaled(1), {"size": 5})]:
        with pytest.raises(StoreError, match="other settings"):
            store.map(fn, name="mine", layers=1, **options)


def test_version_stands_in_for_what_cannot_be_fingerprinted(store):
    counter = (n for n in range(1000))

    def fn(rows, x):
        return next(counter)

    with pytest.raises(InputError, match=r"generator.*version="):
        store.map(fn, name="mine")
    assert store.map(fn, name="mine", version="1").array().tolist() == [0, 1, 2]
    with pytest.raises(StoreError, match="version 1"):
        store.map(fn, name="mine", version="2")


NOTEBOOK = """
import dataclasses, functools, logging, re, numpy as np, pyarrow as pa, torch, helpers
SCALE, NAMES, UNUSED = 2.0, {"a", "b", "c"}, 1
DIRECTION, TABLE = torch.full([2000], 3.0), pa.table({"k": [11]})
LABELS = np.zeros(5000)
LABELS[2500] = 4
PROBE = torch.nn.Linear(2, 1)
torch.nn.init.constant_(PROBE.weight, 5.0), torch.nn.init.zeros_(PROBE.bias)
PATTERN, LOG = re.compile("x+"), logging.getLogger("mine")

@dataclasses.dataclass
class Settings:
    shift: int = 6
    def apply(self, x):
        return x + self.shift + self.extra
    @property
    def extra(self):
        return 7

@functools.cache
def recursive(n):
    return 8 if n == 0 else recursive(n - 1)

def make(bound, settings=Settings()):
    @torch.no_grad()
    def inner(rows, x, power, *, keyword=9):
        from late import OFFSET
        LOG.debug("%s", PATTERN)
        f = helpers.f()
        parts = [SCALE * DIRECTION[i] for i in rows if i in NAMES or i in {"p", "q"}]
        return np.sum(parts), LABELS, TABLE, PROBE(x), settings.apply(bound), recursive(2), f
    return functools.partial(inner, power=10)

fn = make(12)
"""


@pytest.fixture
def digest_of(tmp_path, monkeypatch):
    """The digest of `fn` in the notebook, with one change to it or to the modules beside it."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(old="", new=""):
        sources = {"helpers": "K = 13\ndef f(): return K\nOTHER = 0", "late": "OFFSET = 14"}
        assert old in NOTEBOOK + "".join(sources.values())
        for name, source in sources.items():
            (tmp_path / f"{name}.py").write_text(source.replace(old, new))
            monkeypatch.delitem(sys.modules, name, raising=False)
        scope = {"__name__": "__main__"}
        exec(NOTEBOOK.replace(old, new), scope)
        return digest(scope["fn"])

    return run


def test_the_digest_follows_everything_that_the_function_uses(digest_of):
    changes = {
        "SCALE * D": "SCALE + D", "2.0,": "2.5,", '"c"}': '"d"}', "3.0)": "3.5)", "= 4": "= 5",
        "5.0)": "5.5)", "= 6": "= 7", "return 7": "return 8", "8 if": "9 if", "=9": "=8",
        "=10": "=11", "[11]": "[12]", "(12)": "(13)", "= 13": "= 14", "= 14": "= 15",
        "x + self": "x - self", "np.sum": "np.mean", '"q"': '"r"', "x+": "y+",
    }  # fmt: skip
    digests = {change: digest_of(*change) for change in [("", ""), *changes.items()]}
    assert len(set(digests.values())) == len(digests)


def test_the_digest_ignores_what_has_no_effect(digest_of):
    harmless = [
        ("", ""),
        ("def make", "# A comment\n\ndef make"),
        ("}, 1", "}, 2"),
        ("R = 0", "R = 1"),
    ]
    assert len({digest_of(*change) for change in harmless}) == 1
    assert digest(functools.partial(max, 1)) != digest(functools.partial(min, 1))


def test_a_killed_map_resumes_in_a_new_process(store, tmp_path, digest_of):
    digest_of()  # which writes the notebook's modules
    script = NOTEBOOK + textwrap.dedent("""
        import os, sys, tailrace
        def mine(rows, x):
            print(int(rows[0]), flush=True)
            if os.getenv("DIE_AT") == str(int(rows[0])):
                os.kill(os.getpid(), 9)
            return x[:, 0] * SCALE if fn else None
        tailrace.open(sys.argv[1]).map(mine, name="mine", layers=1, size=10)
    """)
    (tmp_path / "script.py").write_text(script)

    def batches_run(**environment):
        command = [sys.executable, tmp_path / "script.py", store.path]
        done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
        assert done.returncode == (-9 if "DIE_AT" in environment else 0), done.stderr
        return [int(line) for line in done.stdout.split()]

    assert batches_run(PYTHONHASHSEED="1", DIE_AT="60") == list(range(0, 70, 10))
    assert batches_run(PYTHONHASHSEED="2") == list(range(60, 150, 10))
    saved = pq.read_table(f"{store.path}/results/mine")["value"]
    np.testing.assert_array_equal(saved, expected(store, 1)[:, 0] * 2)


def test_the_manual_s_examples_run(store):
    page = (Path(__file__).parents[2] / "docs" / "custom-readouts.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    exec(code.replace("runs/base", store.path), scope := {"__name__": "__main__"})
    assert scope["found"]["row"].equals(scope["found"]["item"])
    np.testing.assert_allclose(scope["means"][1], expected(store, 2).double().mean(0))
