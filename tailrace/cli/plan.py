"""`tailrace plan`."""

from datetime import timedelta

from tailrace.cli.command import Command, Flag, Report, Shortened, Typed
from tailrace.jobs.plan.settings import PlanSettings


def plan(typed: Typed) -> Report:
    from tailrace.jobs.data.files import find_data

    find_data(typed["data"])  # a slip here should not wait for torch to be imported
    from tailrace.jobs.plan import job

    facts = job.plan(**typed)
    return Shortened(facts, _for_people(facts))


def _for_people(facts: Report) -> Report:
    from tailrace.store.io.files import human_bytes

    stages = [f"{stage['first_layer']}-{stage['last_layer']}" for stage in facts["stages"]]
    replicas = _count(facts["replicas"], "replica")
    how = "streamed" if facts["streaming"] else f"layers {', '.join(stages)}"
    saes, sites = facts["autoencoders"], facts["sites"]
    kept = _count(len(sites), "layer" if sites == facts["layers"] else "site")
    return {
        "model": f"{facts['model']}, {human_bytes(facts['weight_bytes'])} in {facts['dtype']}",
        "executor": f"{facts['executor']}, because {facts['executor_reason']}",
        "placement": f"{_count(len(stages), 'stage')} ({how}) × {replicas} on {facts['device']}",
        "memory per device": human_bytes(facts["device_bytes"]),
        "autoencoders": saes
        and f"{saes['count']}, {human_bytes(saes['bytes'])} in all; the calling process holds "
        f"{human_bytes(saes['resident_bytes'])} more at most",
        "work": f"{_count(facts['items'], 'item')}, {_count(facts['tokens_computed'], 'token')}",
        "store": f"{human_bytes(facts['store_bytes'])} ({_count(facts['rows'], 'row')} × {kept})",
        "estimated time": f"{timedelta(seconds=round(facts['seconds']))}, at {facts['assumes']}",
    }


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


COMMANDS = [
    Command(
        name="plan",
        summary="what a capture would need; reads no weights",
        run=plan,
        settings=[PlanSettings],
        flags={"saes": Flag(metavar="DIR")},
    )
]
