"""`plan`."""

from datetime import timedelta
from typing import Any

from tailrace.cli.capture import add_capture_options
from tailrace.cli.common import Commands, Report, add_command


def register(commands: Commands) -> None:
    parser = add_command(commands, "plan", "what a capture would need; reads no weights", plan)
    parser.add_argument("model", metavar="MODEL", help="a hub name or a folder")
    parser.add_argument("data", metavar="DATA", help="a file, a folder, mmlu, truthfulqa or facts")
    parser.add_argument("--saes", metavar="DIR", help="also count these autoencoders")
    add = parser.add_argument_group("other hardware").add_argument
    add("--gpus", type=int, metavar="N", help="plan for N GPUs of --memory each (default: 80GiB)")
    add("--tflops", type=float, help="one device's rate (default: measured here, or an A100's)")
    add_capture_options(parser)


class _Plan(dict[str, Any]):
    @property
    def for_people(self) -> Report:
        from tailrace.store.io.files import human_bytes

        stages = [f"{stage['first_layer']}-{stage['last_layer']}" for stage in self["stages"]]
        replicas = _count(self["replicas"], "replica")
        how = "streamed" if self["streaming"] else f"layers {', '.join(stages)}"
        saes = self["autoencoders"]
        return {
            "model": f"{self['model']}, {human_bytes(self['weight_bytes'])} in {self['dtype']}",
            "placement": f"{_count(len(stages), 'stage')} ({how}) × {replicas} on {self['device']}",
            "memory a device": human_bytes(self["device_bytes"]),
            "autoencoders": saes
            and f"{saes['count']}, {human_bytes(saes['bytes'])} in all; the calling process holds "
            f"{human_bytes(saes['resident_bytes'])} more at most",
            "work": f"{_count(self['items'], 'item')}, {_count(self['tokens_computed'], 'token')}",
            "store": f"{human_bytes(self['store_bytes'])} "
            f"({_count(self['rows'], 'row')} × {_count(len(self['layers']), 'layer')})",
            "estimated time": f"{timedelta(seconds=round(self['seconds']))}, at {self['assumes']}",
        }


def plan(**options: Any) -> Report:
    from tailrace.jobs.data.files import find_data

    find_data(options["data"])  # before torch is imported
    from tailrace.jobs.plan import job

    return _Plan(job.plan(**options))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
