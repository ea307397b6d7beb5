"""The edits of one batch of lines, gathered so that each is applied to all its rows at once."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.edits import SiteEdit
from tailrace.engine.plain.plan import PlacedEdit
from tailrace.engine.sites import Site
from tailrace.kernels.tree_attention import to_device

# One line's unedited rows, by (site, position).
Donors: TypeAlias = Mapping[tuple[Site, int], Tensor]


@dataclass
class _Application:
    """One edit at one site, on the rows of any number of lines."""

    edit: SiteEdit
    rows: list[int] = field(default_factory=list)  # of the flattened batch
    value_rows: list[int] = field(default_factory=list)
    donors: list[Tensor] = field(default_factory=list)


class BatchEdits:
    """`starts` has the row of the flattened batch at which each line's position 0 would lie."""

    def __init__(
        self,
        edits: Sequence[Sequence[PlacedEdit]],
        starts: Sequence[int],
        donors: Sequence[Donors],
    ) -> None:
        # By site, and then by an edit's turn among its line's edits there, which keeps their order.
        self._by_site: dict[Site, dict[tuple[int, int], _Application]] = defaultdict(dict)
        for own, start, own_donors in zip(edits, starts, donors, strict=True):
            turns: Counter[Site] = Counter()
            for edit, rows in own:
                key = turns[edit.site], edit.edit.uid
                turns[edit.site] += 1
                application = self._by_site[edit.site].setdefault(key, _Application(edit))
                application.rows += [start + position for position in rows]
                application.value_rows += rows.values()
                if edit.edit.donor is not None:
                    application.donors += [own_donors[edit.site, edit.edit.donor]] * len(rows)

    @property
    def sites(self) -> set[Site]:
        return set(self._by_site)

    def apply(self, site: Site, rows: Tensor) -> Tensor:
        """The batch's `rows` [batch * tokens, *shape] at a site, after its edits there."""
        if site not in self._by_site:
            return rows
        edited = rows.clone(memory_format=torch.contiguous_format)
        applications = self._by_site[site]
        for key in sorted(applications):
            one = applications[key]
            chosen, which = to_device(np.array([one.rows, one.value_rows]), rows.device)
            donors = torch.stack(one.donors).to(rows) if one.donors else None
            changed = one.edit.change.apply(edited.index_select(0, chosen), which, donors)
            edited.index_copy_(0, chosen, changed)
        return edited
