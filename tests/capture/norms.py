"""A reducer that any process can import, and its check."""

from dataclasses import dataclass, field

import pyarrow as pa
import torch

from tailrace.jobs.capture.job import prepare
from tailrace.jobs.capture.settings import CaptureSettings


@dataclass
class Norms:
    """Keeps each row's norm."""

    site: int = 2
    name: str = "norms"
    settings: dict = field(default_factory=dict)
    devices: list = field(default_factory=list)

    def on(self, device):
        self.devices.append(device)
        return lambda x, first: {"norm": x.norm(dim=1), "first": first}

    def table(self, reduced, rows):
        return pa.table({"item": rows["item"], **{k: x.numpy() for k, x in reduced.items()}})


def reduce(reducer, *arguments, **keywords):
    return prepare(CaptureSettings(*arguments, **keywords), reducers_for=lambda _: [reducer]).run()


def assert_norms(store, expected):
    table = store.find_row_results("norms").read()
    assert table["item"].to_pylist() == expected.rows["item"].to_pylist()
    assert table["first"].to_pylist() == [
        x == 0 for x in expected.rows["context_position"].to_pylist()
    ]
    torch.testing.assert_close(torch.tensor(table["norm"].to_numpy()), expected.read(2).norm(dim=1))
