"""Reading activations or logits at chosen tokens of many prompts, with nothing stored."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from tailrace.engine.arguments import as_plain, is_whole, require
from tailrace.engine.edits import Edit
from tailrace.engine.errors import ModelError
from tailrace.engine.prompts import Encoded, PromptError
from tailrace.engine.request import Ints, Output, Request
from tailrace.engine.scoring import RunsRequests
from tailrace.engine.sites import Site, canonical
from tailrace.engine.tree.prefix_cache import worth_keeping

_PROMPTS_PER_REQUEST = 512
_TOKENS = '"last", "all", "assistant", positions such as [-2, -1], or such a list for each prompt'


class Activations(dict[Site, Tensor]):
    """Each site's rows, under the name by which it was asked for. Its other names work too."""

    def __init__(self, names: Mapping[Site, Site], rows: Mapping[Site, Tensor]) -> None:
        super().__init__({name: rows[site] for name, site in names.items()})
        self._names = dict(names)

    def __missing__(self, name: Site) -> Tensor:
        for own, site in self._names.items():
            if site == canonical(name):
                return self[own]
        raise KeyError(name)


@dataclass(frozen=True)
class Reading:
    """Prompts, and the positions in each that are read."""

    prompts: list[Ints]
    positions: list[Sequence[int]]
    pooled: bool = False  # whether a prompt gives one row, the float32 mean of those

    def sites(
        self, model: RunsRequests, sites: Sequence[Site], edits: Sequence[Edit], float32: bool
    ) -> dict[Site, Tensor]:
        """Each site's rows [rows, *shape], one prompt's after another's."""
        results: dict[Site, Tensor] = {}
        for rows, output in self._outputs(model, edits, sites=sites, float32=float32):
            for site in sites:
                self._put(results, site, rows, output.activations[site])
        return results

    def logits(
        self, model: RunsRequests, edits: Sequence[Edit], float32: bool
    ) -> dict[Site, Tensor]:
        """Under "logits", those at each position, [rows, vocab_size]."""
        results: dict[Site, Tensor] = {}
        for rows, output in self._outputs(model, edits, logits=True, float32=float32):
            assert output.logits is not None
            self._put(results, "logits", rows, output.logits)
        return results

    @property
    def _counts(self) -> list[int]:
        return [1 if self.pooled else len(own) for own in self.positions]

    def _put(self, results: dict[Site, Tensor], name: Site, rows: slice, part: Tensor) -> None:
        if name not in results:
            results[name] = part.new_empty(sum(self._counts), *part.shape[1:])
        results[name][rows] = part

    def _outputs(
        self, model: RunsRequests, edits: Sequence[Edit], **asked: Any
    ) -> Iterator[tuple[slice, Output]]:
        """The output of each request, with the rows of the whole result that it holds."""
        if any(edit.positions == "generated" for edit in edits):
            raise ModelError(
                'An edit with positions="generated" changes no token of a prompt. '
                "Give it to generate or score."
            )
        prompts = self.prompts
        # A token that is read is computed, so only what comes before the first is worth keeping.
        keep = worth_keeping(prompts, np.arange(len(prompts)) // _PROMPTS_PER_REQUEST)
        keep = np.minimum(keep, [min(own, default=0) for own in self.positions])
        starts = np.cumsum([0, *self._counts]).tolist()
        items = range(len(prompts))
        parts = [items[n : n + _PROMPTS_PER_REQUEST] for n in items[::_PROMPTS_PER_REQUEST]]
        parts = [part for part in parts if starts[part.start] < starts[part.stop]]

        def request(part: range) -> Request:
            taps = [(row, at) for row, item in enumerate(part) for at in self.positions[item]]
            return Request(
                sequences=prompts[part.start : part.stop],
                taps=taps,
                pools=np.array(taps)[:, 0] if self.pooled else None,
                edits={
                    row: [edit.on_prompt(len(prompts[item]), item) for edit in edits]
                    for row, item in enumerate(part if edits else ())
                },
                keep=keep[part.start : part.stop],
                **asked,
            )

        for part, output in zip(parts, model.run(map(request, parts)), strict=True):
            yield slice(starts[part.start], starts[part.stop]), output


def reading_of(prompts: Sequence[Encoded], tokens: Any) -> Reading:
    """The reading that a method's `tokens` asks for."""
    positions: list[Sequence[int]] = []
    for index, (prompt, own) in enumerate(zip(prompts, _by_prompt(tokens, prompts), strict=True)):
        length = len(prompt.ids)
        if outside := [at for at in own if not -length <= at < length]:
            raise PromptError(index, f"it has {length} tokens, so none at position {outside[0]}.")
        positions.append([at % length for at in own])
    if not any(positions):
        raise ModelError(f"tokens={tokens!r} names no token of these prompts.")
    return Reading([np.array(prompt.ids, np.int64) for prompt in prompts], positions)


def _by_prompt(tokens: Any, prompts: Sequence[Encoded]) -> list[Sequence[int]]:
    given = as_plain(tokens)
    if given == "all":
        return [range(len(prompt.ids)) for prompt in prompts]
    if given == "assistant":
        roles = (enumerate(prompt.roles or ()) for prompt in prompts)
        return [[at for at, role in own if role == "assistant"] for own in roles]
    listed = [-1] if given == "last" else given if isinstance(given, list) else [given]
    listed = list(map(as_plain, listed))
    lists: list[Any] = listed if listed and isinstance(listed[0], list) else [listed] * len(prompts)
    is_valid = all(isinstance(own, list) and all(map(is_whole, own)) for own in lists)
    require(is_valid and len(lists) == len(prompts), "tokens", tokens, _TOKENS)
    return lists
