"""The prefix cache's account of its slots, against a record of what was saved in each."""

import numpy as np
import pytest

from tailrace.engine.tree.forks import MARK_SHIFT, Forest
from tailrace.engine.tree.prefix_cache import PrefixCache
from tailrace.engine.tree.token_tree import Tree


def forest_of(sequences):
    """Token 2 stands for token 0 under an edit."""
    tree = Tree.of([np.where(np.array(ids) == 2, 1 << MARK_SHIFT, ids) for ids in sequences])
    nodes = np.arange(len(tree.keys))
    prefixes = {
        node: tuple(ids[: position + 1])
        for ids, path in zip(sequences, tree.paths, strict=True)
        for position, node in enumerate(path)
    }
    return Forest(tree, [(), "edit"], -np.ones_like(nodes), nodes, None), prefixes


def keep_all(cache, *sequences):
    forest, _ = forest_of(sequences)
    everything = np.ones(len(forest.base_node), np.int64)
    cache.update(forest, cache.find(forest), everything > 0, everything)


def count_found(cache, sequence):
    return int((cache.find(forest_of([sequence])[0]) >= 0).sum())


@pytest.mark.parametrize("capacity", [0, 5, 20, 10_000])
def test_a_slot_that_is_found_holds_that_prefix_and_nothing_kept_is_missed(capacity):
    rng, cache = np.random.default_rng(capacity), PrefixCache(capacity)
    saved, reachable = {}, set()
    for _ in range(300):
        sequences = [rng.choice(3, rng.integers(1, 9), p=[0.7, 0.2, 0.1]) for _ in range(3)]
        forest, prefixes = forest_of([ids.tolist() for ids in sequences])
        found = cache.find(forest)
        for node, slot in enumerate(found):
            assert slot < 0 or saved[slot] == (prefixes[node], cache.depths(found)[node])
            assert capacity < 10_000 or (slot >= 0) == (prefixes[node] in reachable)
        kept, depth = np.zeros(len(found), bool), rng.integers(1, 4)
        for path in forest.tree.paths:
            kept[path[: rng.integers(12)]] = True
        saves = cache.update(forest, found, kept, np.full(len(found), depth))
        assert not set(saves[(found < 0) & (saves >= 0)]) & set(found)
        assert saves.max() < capacity and cache.n_tokens <= capacity
        saved |= {slot: (prefixes[node], depth) for node, slot in enumerate(saves) if slot >= 0}
        dropped = {prefixes[node] for node in np.flatnonzero(~kept)}
        reachable |= {prefixes[node] for node in np.flatnonzero(kept)}
        reachable = {x for x in reachable if not any(x[:n] in dropped for n in range(1, 9))}


def test_the_least_recently_used_tokens_go_first_from_their_end():
    cache, one, other = PrefixCache(10), [3, 4, 5, 6], [7, 8, 9, 10]
    for sequence in (one, other, one, [11, 12, 13, 14, 15]):
        keep_all(cache, sequence)
    assert (count_found(cache, one), count_found(cache, other)) == (4, 1)
