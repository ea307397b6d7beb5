"""`--backend vllm` as users run it, against the native engine's stores."""

import gc
import ipaddress
import json
import os
from pathlib import Path

import psutil
import pytest
import torch

import tailrace
from tailrace import Edit, InputError, ModelError, StoreError
from tailrace.cli.main import main
from tailrace.engine.request import Request
from tailrace.engine.settings import ModelSettings
from tailrace.engine.vllm.replica import ISOLATION
from tailrace.jobs.capture.stored import repair
from tailrace.jobs.core.context import Context
from tailrace.jobs.core.models import checkpoint_of, model_of
from tests.capture.questions import questions
from tests.capture.test_capture import assert_rows_are_right, assert_scores_are_right
from tests.models import load_eager, relative_error
from tests.vllm.making import CRAMPED, assert_equal_to_eager, needs_vllm, requests

pytestmark = needs_vllm

SMOL = "HuggingFaceTB/SmolLM2-135M"
ROOMY = {**CRAMPED, "max_num_batched_tokens": 512, "max_num_seqs": 32}
CHATS = [
    {"messages": [{"role": "user", "content": "Hi " * 20}, {"role": "assistant", "content": text}]}
    for text in ("Good day.", "Good evening.")
]


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    """So that items straddle shards. Nothing here may help vLLM to keep to this machine."""
    monkeypatch.setattr("tailrace.jobs.capture.shards.MAX_SHARD_ROWS", 64)
    assert not {"VLLM_HOST_IP", "VLLM_NO_USAGE_STATS"} & os.environ.keys()


def load(name, **options):
    devices = options.get("tensor_parallel", 1) * options.get("stages", 1)
    if 0 < torch.cuda.device_count() < devices * options.setdefault("replicas", 1):
        pytest.skip("needs more GPUs")
    return tailrace.load(name, backend="vllm", dtype="float32", vllm_options=ROOMY, **options)


def assert_same(store, native):
    assert store.identity == native.identity | {"backend": "vllm"}
    assert store.rows == native.rows and store.layers == native.layers
    for layer in native.layers:
        assert relative_error(store.read(layer), native.read(layer)) < 1e-4
    if native.items["choices"].null_count == 0:
        ours, theirs = (s.scores()["scores"].combine_chunks() for s in (store, native))
        assert ours.offsets == theirs.offsets
        assert ours.values.to_pylist() == pytest.approx(theirs.values.to_pylist(), 1e-4, 1e-4)


def both(model, data, folder, **options):
    store = tailrace.capture(model, data, folder / "vllm", **options)
    name = model.checkpoint.name
    assert_same(store, tailrace.capture(name, data, folder / "native", dtype="float32", **options))
    return store


def inside(actor, function):
    """`function(replica)`, called in the replica's own process."""
    import ray

    return ray.get(actor.__ray_call__.remote(lambda host: function(host.replica)))


def assert_keeps_to_this_machine(model):
    def facts(_):
        from vllm.usage.usage_lib import is_usage_stats_enabled
        from vllm.utils import flashinfer, network_utils

        # Settings first, so that a failure here makes no call either.
        assert ISOLATION.items() <= os.environ.items()
        assert "://" not in flashinfer.FLASHINFER_CUBINS_REPOSITORY
        return os.getpid(), network_utils.get_ip(), is_usage_stats_enabled()

    workers = inside(model.schedule.actors[0], lambda r: r.engine.collective_rpc(facts))
    assert {tuple(rest) for _, *rest in workers} == {("127.0.0.1", False)}
    processes = [psutil.Process(pid) for pid, *_ in workers]
    processes.append(processes[0].parent())
    ends = [end for p in processes for c in p.net_connections() for end in (c.laddr, c.raddr)]
    addresses = {ipaddress.ip_address(end.ip.removeprefix("::ffff:")) for end in ends if end}
    assert addresses and all(address.is_loopback for address in addresses)
    return processes


class TestOneEngine:
    @pytest.fixture(scope="class")
    @staticmethod
    def model(small):
        with load(small("qwen3")) as model:
            yield model

    @pytest.mark.parametrize("format", ["letters", "cloze"])
    @pytest.mark.parametrize("keep", [{}, {"tokens": "all"}, {"pool": "mean"}], ids=str)
    def test_every_kind_of_row(self, model, tmp_path, format, keep):
        data = questions(3 if "tokens" in keep else 16)
        both(model, data + data[:2], tmp_path, format=format, layers="0-4", **keep)

    def test_assistant_turns(self, model, tmp_path):
        both(model, CHATS, tmp_path, tokens="assistant")

    def test_resuming_adding_layers_repairing_and_reading_out(self, model, tmp_path):
        data, name = questions(70), model.checkpoint.name
        first = tailrace.capture(model, data, tmp_path / "vllm", layers=[2])
        shards = sorted(Path(first.path).glob("**/resid/2/c.*"))
        assert len(shards) == first.n_shards == 2
        shards[0].unlink()
        store = both(model, data, tmp_path)
        shards[1].write_bytes(shards[1].read_bytes()[:-9])
        repair(Context(store, given_model=model), store.verify())
        native = tailrace.open(tmp_path / "native")
        assert_same(store, native)
        assert tailrace.lens(store).summary == tailrace.lens(native).summary
        assert store.provenance["versions"]["vllm"].startswith("0.36.")

        assert tailrace.capture(name, data, store.path).identity["backend"] == "vllm"
        with pytest.raises(StoreError, match="backend"):
            tailrace.capture(name, data, store.path, backend="native")
        with pytest.raises(InputError, match="captured with --backend vllm"):
            repair(Context(store, loading=ModelSettings(backend="native")), [])
        assert model_of(store).backend == "native"

    def test_it_scores_and_generates_but_takes_no_edits(self, model):
        native = tailrace.load(model.checkpoint.name, dtype="float32")
        assert model.generate("What", max_new_tokens=5) == native.generate("What", max_new_tokens=5)
        scores = [m.score("What is", [" A", " the capital"]) for m in (model, native)]
        torch.testing.assert_close(*scores, rtol=1e-4, atol=1e-4)
        with pytest.raises(ModelError, match="Use --backend native"):
            model.residuals("What", edits=[Edit(layer=1, add=torch.ones(128))])
        with pytest.raises(ModelError, match="Use --backend native"):
            model.run_one(Request(sequences=[[4, 5]], sites=[1], scored=[(0, 1)], gradients=True))

    def test_a_sinks_error_reaches_the_caller_and_the_engine_goes_on(self, model, capfd):
        def full(_):
            raise StoreError("the disk is full")

        with pytest.raises(StoreError, match="the disk is full"):
            list(model.run([Request(sequences=[[4]], sites=[1], taps=[(0, 0)], sink=full)] * 5))
        assert model.residuals("What").shape == (4, 1, 128)
        gc.collect()
        assert "disk" not in capfd.readouterr().err  # as Ray would, for the plans that were left


@pytest.mark.parametrize(
    ("family", "stages"), [("qwen3", 2), ("qwen3_moe", 2), ("llama", 1)], ids=str
)
def test_tensor_and_pipeline_parallelism(small, tmp_path, family, stages):
    eager = load_eager(small(family))
    with load(small(family), tensor_parallel=2, stages=stages) as model:
        for request, output in zip(requests(), model.run(requests()), strict=True):
            assert_equal_to_eager(eager, request, output)
        store = tailrace.capture(model, questions(16), tmp_path / "store", format="cloze")
        processes = assert_keeps_to_this_machine(model)
    assert_rows_are_right(store, eager)
    assert_scores_are_right(store, eager)
    assert not psutil.wait_procs(processes, timeout=20)[1]
    assert checkpoint_of(store).depth == 4
    assert model_of(store).executor == "tree"


def test_replicas_share_the_work_and_one_that_dies_is_replaced(small, tmp_path):
    with load(small("qwen3"), replicas=2) as model:
        pids = [inside(actor, lambda _: os.getpid()) for actor in model.schedule.actors]
        marks = tmp_path / "marks"
        marks.mkdir()

        def mark(_):
            (marks / str(os.getpid())).touch()
            if os.getpid() == pids[1]:
                os._exit(1)

        list(model.run([Request(sequences=[[4]], sites=[1], taps=[(0, 0)], sink=mark)] * 4))
        seen = {int(path.name) for path in marks.iterdir()}
        assert len(seen) == 3 and seen > set(pids)
        both(model, questions(4), tmp_path, tokens="all")


def test_smollm2_from_the_command_line_and_in_two_stages(tmp_path, capfd):
    data, options = ("facts", {"sample": 8, "dtype": "float32", "layers": "0-30"})
    native = tailrace.capture(SMOL, data, tmp_path / "native", **options)
    flags = [f"--{name}={value}" for name, value in options.items()]
    capfd.readouterr()
    assert (
        main(["capture", SMOL, data, str(tmp_path / "a"), "--backend=vllm", "--json", *flags]) == 0
    )
    assert isinstance(json.loads(capfd.readouterr().out), dict)
    assert_same(tailrace.open(tmp_path / "a"), native)
    if torch.cuda.device_count() != 1:
        assert_same(
            tailrace.capture(SMOL, data, tmp_path / "b", backend="vllm", stages=2, **options),
            native,
        )


def test_a_failed_start_names_its_cause_and_leaves_no_store(small, tmp_path):
    options = {"backend": "vllm", "vllm_options": {**ROOMY, "max_model_len": 10**6}}
    with pytest.raises(ModelError, match=r"vLLM could not start: .*max_model_len") as caught:
        tailrace.capture(small("qwen3"), ["a"], tmp_path / "store", **options)
    _, advice = str(caught.value).splitlines()
    Path(advice.split()[3]).unlink()  # its log
    assert not (tmp_path / "store").exists()
