"""Convolutions and recurrences over a token tree, against one token at a time in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tailrace.engine.mixing import Survey
from tailrace.engine.tree.kv_cache import PrefixPool
from tailrace.engine.tree.row_states import RowStates
from tailrace.engine.tree.token_tree import Tree
from tailrace.engine.tree_mixer import DenseQueries, DenseTree, Queries, TreeMixer
from tailrace.kernels import recurrence_layout, tree_convolution, tree_recurrence
from tailrace.kernels.recurrence import RecurrenceRule, Update
from tailrace.kernels.recurrence_layout import RecurrenceLayout
from tests.engine.reference import branching
from tests.models import relative_error

pytest.importorskip("triton")
from tests.kernels.compiling import ARCHS, compiling, interpreting

RULES = {
    "delta net": RecurrenceRule(4, 2, 8, 12, delta=True, normalises=True, scale=0.3),
    "state space": RecurrenceRule(4, 1, 6, 8, delta=False, normalises=False, scale=1.0),
}
ROUTES = ["tiles", "small tiles", "dense", pytest.param("cuda", marks=pytest.mark.gpu)]


def bushy_tree(seed=0):
    """Long stems, and also a branch at nearly every token."""
    rng = np.random.default_rng(seed)
    bush = [rng.integers(0, 2, rng.integers(1, 9)) for _ in range(30)]
    return Tree.of([*map(np.array, branching(seed)), *bush])


def random_inputs(rows, rule):
    torch.manual_seed(0)
    query, key = torch.randn(2, rows, rule.key_heads, rule.d_key)
    # One head forgets at once, and one hardly at all.
    log_decay = -torch.rand(rows, rule.heads) * torch.tensor([200, 1, 0.1, 1e-4])
    value, rate = torch.randn(rows, rule.heads, rule.d_value), torch.rand(rows, rule.heads)
    return query, Update(key, value, rate, log_decay)


def recur_by_token(parents, query, update, rule, states=None):
    """Every row's output. Its state is left in `states`."""
    q, k, v, rate, log_decay = (x.double() for x in (query, *update))
    if rule.normalises:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(rule.heads // rule.key_heads, 1) for x in (q, k))
    states, outputs = {} if states is None else states, []
    states[-1] = torch.zeros(rule.state_shape, dtype=torch.float64)
    for row, parent in enumerate(parents):
        state = states[parent] * log_decay[row].exp()[:, None, None]
        written = v[row] - rule.delta * torch.einsum("hk,hkv->hv", k[row], state)
        states[row] = state + torch.einsum("h,hk,hv->hkv", rate[row], k[row], written)
        outputs.append(torch.einsum("hk,hkv->hv", q[row], states[row]) * rule.scale)
    return torch.stack(outputs)


def convolve_by_path(tree, x, weight, bias):
    outputs = {}
    for path in tree.paths:
        padded = F.pad(x[path].T, (weight.shape[1] - 1, 0))
        y = F.conv1d(padded, weight[:, None], bias, groups=len(weight)).T
        outputs |= dict(zip(path.tolist(), y, strict=True))
    return torch.stack([outputs[row] for row in range(len(x))])


def mixer_of(tree, route, monkeypatch):
    if route == "small tiles":
        monkeypatch.setitem(recurrence_layout.TILE_ROWS, "cpu", 4)
    rows = np.arange(len(tree.keys))
    if route == "dense":
        ends, positions, places = map(torch.from_numpy, (tree.ends, tree.positions, rows))
        return TreeMixer(DenseQueries(DenseTree(ends, positions, torch.float32), places, places))
    device = torch.device("cuda" if route == "cuda" else "cpu")
    return TreeMixer(Queries(tree.ends, tree.positions, rows >= 0, rows, device))


def assert_same_with_gradients(actual, expected, inputs):
    assert relative_error(actual.detach().flatten(1), expected.detach().flatten(1)) < 5e-6
    upstream = torch.randn(actual.shape)
    losses = ((y.cpu() * upstream).sum() for y in (actual, expected))
    for found, right in zip(*(torch.autograd.grad(loss, inputs) for loss in losses), strict=True):
        assert relative_error(found.flatten(), right.flatten()) < 5e-6


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", RULES)
def test_a_recurrence_and_its_gradients_equal_float64(monkeypatch, route, kind):
    tree, rule, device = bushy_tree(), RULES[kind], "cuda" if route == "cuda" else "cpu"
    query, update = random_inputs(len(tree.keys), rule)
    inputs = [x.requires_grad_() for x in (query, *update)]
    moved = Update(*(x.to(device) for x in update))
    actual = mixer_of(tree, route, monkeypatch).recur(query.to(device), moved, rule)
    assert_same_with_gradients(actual, recur_by_token(tree.parents, query, update, rule), inputs)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("width", [1, 4])
def test_a_convolution_and_its_gradient_equal_float64(monkeypatch, route, width):
    tree, device = bushy_tree(), "cuda" if route == "cuda" else "cpu"
    torch.manual_seed(0)
    inputs = [
        torch.randn(shape, requires_grad=True) for shape in [(len(tree.keys), 9), (9, width), 9]
    ]
    actual = mixer_of(tree, route, monkeypatch).convolve(*(x.to(device) for x in inputs))
    expected = convolve_by_path(tree, *(x.double() for x in inputs))
    assert_same_with_gradients(actual, expected, inputs)
    with torch.no_grad():  # which takes another route
        actual = mixer_of(tree, route, monkeypatch).convolve(*(x.to(device) for x in inputs))
        assert relative_error(actual, expected) < 2e-6


def small_case(rule, dtype, device="cpu"):
    """A state is given after row 2, and the table lacks the rows up to it."""
    tree = Tree.of(list(map(np.array, [range(7), [0, 1, 2, 3, 9, 9], [0, 1, 2, 8], [5, 5]])))
    query, update = random_inputs(len(tree.keys), rule)
    query, update = query.to(dtype), Update(*(x.to(dtype) for x in update[:3]), update.log_decay)
    states, table = {}, rule.pack(update)
    outputs = recur_by_token(tree.parents, query, update, rule, states)
    table[:3] = torch.nan
    queries, wanted = np.array([4, 6, 7, 8, 9, 11]), np.array([8, 2, 5])
    layout = RecurrenceLayout(
        ends=tree.ends,
        parents=tree.parents,
        queries=queries,
        wanted=wanted,
        given=np.array([2]),
        device=torch.device(device),
    )
    given = states[2][None].float().to(device)
    arguments = query[queries].to(device), table.to(device), layout, rule, given
    return arguments, (outputs[queries], torch.stack([states[row] for row in wanted]))


@pytest.mark.parametrize("route", ["tiles", "interpreter", ROUTES[-1]])
@pytest.mark.parametrize(
    ("kind", "dtype"), [("delta net", torch.float32), ("state space", torch.bfloat16)]
)
def test_a_given_state_stands_in_for_its_rows(route, kind, dtype):
    arguments, expected = small_case(RULES[kind], dtype, "cuda" if route == "cuda" else "cpu")
    if route == "interpreter":
        with interpreting():
            outputs, states = tree_recurrence.by_triton(*arguments)
    else:
        outputs, states = tree_recurrence.tree_recurrence(*arguments)
    assert relative_error(outputs.flatten(1), expected[0].flatten(1)) < 8 * torch.finfo(dtype).eps
    assert relative_error(states.flatten(1), expected[1].flatten(1)) < 1e-5


def test_the_kernel_takes_one_step_in_place():
    rule, rows = RULES["delta net"], torch.tensor([2, 0])
    (query, update), states = random_inputs(2, rule), torch.randn(3, *rule.state_shape)
    by_kernel = states.clone()
    expected = tree_recurrence.step_rows(states, rows, query, update, rule)
    with interpreting():
        actual = tree_recurrence.step_by_triton(by_kernel, rows, query, update, rule)
    torch.testing.assert_close((actual, by_kernel), (expected, states))


def layout_of(tree):
    rows = np.arange(len(tree.keys))
    return RecurrenceLayout(
        ends=tree.ends,
        parents=tree.parents,
        queries=rows,
        wanted=rows[:0],
        given=rows[:0],
        device=torch.device("cpu"),
    )


def windows_of(tree, width):
    rows, cpu = np.arange(len(tree.keys)), torch.device("cpu")
    return tree_convolution.ConvolutionLayout(
        parents=tree.parents, queries=rows, width=width, device=cpu
    )


def test_the_convolutions_kernel_equals_float64():
    tree = bushy_tree()
    inputs = torch.randn(len(tree.keys), 300), torch.randn(300, 3), torch.randn(300)
    with interpreting():
        actual = tree_convolution.by_triton(inputs[0], windows_of(tree, 3), *inputs[1:])
    assert relative_error(actual, convolve_by_path(tree, *(x.double() for x in inputs))) < 2e-6


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(
    "rule",
    [
        RecurrenceRule(32, 16, 128, 128, True, True, 0.1),
        RecurrenceRule(32, 1, 256, 128, False, False, 1.0),
    ],
    ids=["Qwen3.5", "Falcon-H1"],
)
def test_the_kernels_compile_without_spills(arch, rule):
    tree = Tree.of([np.arange(5)])
    layout = layout_of(tree)
    shapes = (5, rule.key_heads, rule.d_key), (5, sum(rule.widths)), (5, 8192), (8192, 4)
    query, table, x, weight = (torch.zeros(shape, dtype=torch.bfloat16) for shape in shapes)
    with compiling(arch) as kernels:
        tree_recurrence.by_triton(query, table, layout, rule, None)
        tree_convolution.by_triton(x, windows_of(tree, 4), weight, None)
    assert len(kernels) == 2


def test_a_slow_decay_does_not_drift_in_half_precision(monkeypatch):
    tree, rule = Tree.of([np.zeros(300, np.int64)]), RULES["state space"]
    query, (key, value, rate, _) = random_inputs(300, rule)
    rate[1:] = 0  # only the first token writes, so the output is that, decayed
    halves = [x.bfloat16() for x in (query, key, value, rate)]
    update = Update(*halves[1:], torch.full((300, rule.heads), -0.1003))  # bfloat16 has -0.1001
    actual = mixer_of(tree, "tiles", monkeypatch).recur(halves[0], update, rule)
    expected = recur_by_token(tree.parents, halves[0], update, rule)
    assert relative_error(actual.flatten(1), expected.flatten(1)) < 0.005


def test_the_work_grows_with_the_rows_and_few_states_are_made():
    rng = np.random.default_rng(0)
    shots, questions = rng.integers(0, 999, 500), rng.integers(1000, 9999, (40, 30))
    choices = [[*shots, *question, choice, 1, 2] for question in questions for choice in range(4)]
    tree = Tree.of(list(np.array(choices)))
    layout = layout_of(tree)
    groups = [group for depth in layout.tiling.depths for group in depth]
    assert sum(len(group.rows) for group in groups) < 1.25 * len(tree.keys)
    assert sum(len(group.exit_rows) for group in groups) <= 10  # along the shots, and no question


@pytest.mark.parametrize("kind", RULES)
@pytest.mark.parametrize("rows", [slice(1, 4), torch.tensor([3, 0, 2])], ids=["slice", "selection"])
def test_rows_go_on_from_their_prompts_one_token_at_a_time(kind, rows):
    rule, stem = RULES[kind], list(range(70))
    sequences = [[*stem, 70, 71, 72], [*stem[:9], 73, 74, 75], [76, 77, 78]]
    tree = Tree.of(list(map(np.array, sequences)))
    query, update = random_inputs(len(tree.keys), rule)
    x, weight, survey = torch.randn(len(tree.keys), 5), torch.randn(5, 4), Survey()
    survey.convolve(x, weight, None)
    survey.recur(query, update, rule)
    pool = PrefixPool({1: survey.calls}, torch.empty(0))
    pool.grow(len(tree.keys), range(2))
    pool.layers[1][0][1:], pool.layers[1][1][1:] = x, rule.pack(update)

    states = RowStates(pool, range(2), n_rows=4)
    states.start(torch.arange(4)[rows].numpy(), [path[:-2] for path in tree.paths])
    convolved = convolve_by_path(tree, x, weight, None)
    recurred = recur_by_token(tree.parents, query, update, rule)
    for position in (-2, -1):
        nodes = [path[position] for path in tree.paths]
        found = states.convolve(1, 0, rows, x[nodes], weight, None)
        assert relative_error(found, convolved[nodes]) < 2e-6
        found = states.recur(1, 1, rows, query[nodes], Update(*(y[nodes] for y in update)), rule)
        assert relative_error(found.flatten(1), recurred[nodes].flatten(1)) < 5e-6
