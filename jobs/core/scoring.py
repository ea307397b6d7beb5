"""Many queries' sequences, packed into a stream of requests, and each query's share of them."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tailrace.engine.errors import ModelError
from tailrace.engine.model import Model
from tailrace.engine.request import Edit, Ints, Request

# Enough rows to fill a device, and few enough that a round gives every replica some requests.
_ROWS_A_REQUEST = {False: 2048, True: 16384}


@dataclass(frozen=True, slots=True)
class Line:
    """One sequence of a request."""

    ids: Ints
    start: int | None = None  # its tokens are scored from here on
    edits: Sequence[Edit] = ()
    taps: Sequence[int] = ()
    keep: int = 0  # how many of its first tokens a later pass will share

    @property
    def own_rows(self) -> int:
        """About how many rows it adds to a tree that has its prompt."""
        edited = [edit.resolve(len(self.ids))[0] for edit in self.edits]
        return len(self.ids) - min([self.start or len(self.ids), *edited, *self.taps[:1]])


@dataclass(frozen=True)
class Share:
    """One group's part of an output, in the order of its lines."""

    scores: Tensor  # float64 [scored lines]
    residuals: dict[int, Tensor] = field(default_factory=dict)  # layer -> [taps, d_model]
    gradients: dict[int, Tensor] = field(default_factory=dict)  # NaN below a line's edit

    def gradient(self, layer: int, taps: int | slice = slice(None)) -> Tensor:
        return _finite(self.gradients[layer][taps])


def run_groups(
    model: Model,
    groups: Iterable[Sequence[Line]],
    *,
    layers: Sequence[int] = (),
    gradients: bool = False,
    float32: bool = False,
) -> Iterator[Share]:
    """A share for each group. A group is never split, so its lines are rounded alike."""
    sent: deque[list[Sequence[Line]]] = deque()

    def requests() -> Iterator[Request]:
        for pack in _packs(groups, _ROWS_A_REQUEST[on_gpu(model)]):
            sent.append(pack)
            lines = [line for group in pack for line in group]
            yield Request(
                sequences=[line.ids for line in lines],
                layers=layers,
                taps=[(i, position) for i, line in enumerate(lines) for position in line.taps],
                scored=[(i, line.start) for i, line in enumerate(lines) if line.start],
                edits={i: line.edits for i, line in enumerate(lines) if line.edits},
                keep=[line.keep for line in lines],
                gradients=gradients,
                float32=float32,
            )

    for output in model.run(requests()):
        scores = torch.empty(0) if output.scores is None else _finite(output.scores)
        scored = tapped = slice(0, 0)
        for group in sent.popleft():
            scored = slice(scored.stop, scored.stop + sum(bool(line.start) for line in group))
            tapped = slice(tapped.stop, tapped.stop + sum(len(line.taps) for line in group))
            yield Share(
                scores[scored].double(),
                {layer: x[tapped] for layer, x in output.residuals.items()},
                {layer: x[tapped] for layer, x in output.gradients.items()},
            )


def _finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise ModelError("The model's scores or slopes are not finite. Try --dtype float32.")
    return values


def _packs(groups: Iterable[Sequence[Line]], most_rows: int) -> Iterator[list[Sequence[Line]]]:
    pack: list[Sequence[Line]] = []
    rows = 0
    for group in groups:
        pack.append(group)
        rows += len(group[0].ids) + sum(line.own_rows for line in group)
        if rows >= most_rows:
            yield pack
            pack, rows = [], 0
    if pack:
        yield pack


def on_gpu(model: Model) -> bool:
    """Whether GPUs do the work, here or on a cluster."""
    return model.placement.device_type() == "cuda"
