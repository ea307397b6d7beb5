"""GPT-2's 32,491 edges, exactly and by EAP-IG, against batched plain hooks.

`exact` runs them all. It then times a batched pass for each of a random sample, and the fastest
counts. With --out the exact effects are kept, and `errors` says how far off the estimates are.
"""

import argparse
import resource

import numpy as np
import torch

import tailrace
from benchmarks.hooked_gpt2 import HookedGpt2
from benchmarks.timing import print_race, race, seconds
from tailrace.engine.edges.graph import EdgeGraph
from tests.causal.ioi import ioi_pairs

GRAPH = EdgeGraph((12,) * 12, (False,) * 12)
STEPS = 5


def in_graph_order(table):
    """The effects of a summary, or of one pair's details."""
    rows = zip(*(table[name].to_pylist() for name in ("target", "source", "effect")), strict=True)
    effects = {(target, source): effect for target, source, effect in rows}
    edges = np.argwhere(GRAPH.is_edge)
    return np.array([effects[GRAPH.targets[t], GRAPH.sources[s]] for t, s in edges])


@torch.no_grad()
def sample_of_passes(rows, edges):
    """The best seconds per pair and edge, and the first pair's effects."""
    gpt2, best = HookedGpt2.load(), np.inf
    for batch in (8, 32):
        hooked, effects = HookedGpt2(*gpt2, rows[:batch]), []
        plain, _, clean = hooked.record(hooked.clean)
        changes = hooked.record(hooked.corrupted)[2].sub_(clean)
        for target, source in np.argwhere(GRAPH.is_edge)[edges]:

            def patch(hooked=hooked, change=changes[source], target=target, effects=effects):
                effects.append(float(hooked.patch_edge(change, target)[0]))

            best = min(best, seconds(patch) / batch)
    return best, np.array(effects) - float(plain[0])


def exact(model, rows, count, out, **_):
    edges, found = np.random.default_rng(0).integers(GRAPH.n_edges, size=4), []
    ours = seconds(lambda: found.append(tailrace.circuit(model, pairs=rows[:count], out=out)))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    per_edge, expected = sample_of_passes(rows, edges)
    first = in_graph_order(found[0].details.slice(0, GRAPH.n_edges))
    np.testing.assert_allclose(first[edges], expected, atol=1e-4)
    times = {"tailrace": ours / count, "a batched pass for each edge": per_edge * GRAPH.n_edges}
    print_race("Seconds per pair for every edge, exactly", times)
    print(f"  Tailrace's process held at most {peak:.2f} GB.")


def eap_ig(model, rows, count, rounds, **_):
    gpt2, rows, found = HookedGpt2.load(), rows[:count], {}

    def ours(**options):
        found["ours"] = tailrace.circuit(model, pairs=rows, method="eap-ig", **options).summary

    def hooks(batch):
        parts = [HookedGpt2(*gpt2, rows[i : i + batch]) for i in range(0, count, batch)]
        found["hooks"] = sum(part.eap_ig(STEPS) * len(part.clean) for part in parts) / count

    tailrace.circuit(model, pairs=rows[:1], method="eap", best=[])  # measures the blocks' parts
    contenders = {
        "tailrace": lambda: ours(best=[]),
        "tailrace, and three circuits' faithfulness": ours,
    }
    contenders |= {f"plain hooks, batches of {n}": lambda n=n: hooks(n) for n in (8, 16)}
    times = race(contenders, rounds)
    expected = found["hooks"].numpy()[GRAPH.is_edge]
    np.testing.assert_allclose(in_graph_order(found["ours"]), expected, atol=1e-4, rtol=1e-4)
    print_race(
        f"Seconds per pair for EAP-IG, {STEPS} steps", {k: x / count for k, x in times.items()}
    )


def errors(model, rows, count, out, **_):
    print("method   correlation   error  best 100  best 1000  faithfulness")
    truth = None
    for method in ("exact", "eap", "eap-ig"):
        result = tailrace.circuit(model, pairs=rows[:count], method=method, out=out)
        effects = in_graph_order(result.summary)
        truth = effects if truth is None else truth
        ranks = [np.argsort(-np.abs(each)) for each in (effects, truth)]
        shared = [len(np.intersect1d(ranks[0][:n], ranks[1][:n])) / n for n in (100, 1000)]
        error = np.linalg.norm(effects - truth) / np.linalg.norm(truth)
        kept = ", ".join(f"{x:.2f}" for x in result.faithfulness["faithfulness"].to_pylist())
        correlation, overlap = (
            np.corrcoef(effects, truth)[0, 1],
            "{:>10.0%}{:>11.0%}".format(*shared),
        )
        print(f"{method:<8}{correlation:>12.3f}{error:>8.0%}{overlap}  {kept}")


if __name__ == "__main__":
    jobs = {"exact": exact, "eap-ig": eap_ig, "errors": errors}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--count", type=int, help="how many pairs: by default 2, or 16 for eap-ig")
    parser.add_argument("--rounds", type=int, default=3, help="of eap-ig")
    parser.add_argument("--out", help="a folder for the effects; `exact` needs a new one")
    parser.add_argument("--from-first-token", action="store_true", help="the prompts share nothing")
    given = parser.parse_args()
    given.count = given.count or (16 if given.job == "eap-ig" else 2)
    pairs = ioi_pairs(max(given.count, 32), from_first_token=given.from_first_token)
    jobs[given.job](tailrace.load("gpt2", device="cpu"), pairs, **vars(given))
