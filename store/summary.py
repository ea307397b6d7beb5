"""What a store holds, for `tailrace info` and for a notebook."""

import re
from collections import defaultdict
from collections.abc import Mapping
from html import escape
from typing import Any

from tailrace.store.identity import StoredEdit
from tailrace.store.io.files import human_bytes
from tailrace.store.schema import SiteKey
from tailrace.store.segment import Segment
from tailrace.store.segment_list import SegmentList
from tailrace.store.threads import ahead

# The most folders that are listed to count shards. A larger store's log says which are whole.
MOST_LISTED = 2048
MOST_REQUESTED = 128  # as that, where each listing is a request


def summarize(store: SegmentList) -> dict[str, Any]:
    """Shards are counted by name, as asking 100,000 of them their size takes too long."""
    sites, identity, provenance = store.sites, store.identity, store.provenance
    arrays = {site: store.segments[0].array(site) for site in sites}
    committed, n_shards = _count_committed(store, sites), len(sites) * store.n_shards
    # With no arrays, only the writer can say that it has finished.
    finished = all(h.finished and all(map(h.has_folder, h.segments)) for h in store.histories)
    is_mean_of_all = identity.get("pool") == "mean" and identity.get("tokens") == "all"
    return {
        "path": store.path,
        "model": provenance.get("model"),
        "adapter": provenance.get("adapter"),
        **{name: provenance.get(name) for name in ("executor", "executor_reason")},
        "steered": identity.get("edits") is not None,
        "edits": list(map(_describe_edit, store.edits)) if not store.edits_problem() else None,
        "items": store.n_items,
        "rows": store.n_rows,
        "segments": len(store.segments),
        "layers": [site for site in sites if isinstance(site, int)],
        "sites": sites,
        "shapes": {site: list(a.shape[1:]) for site, a in arrays.items() if isinstance(site, str)},
        "d_model": store.d_model,
        "dtype": store.dtype,
        **{name: identity.get(name) for name in ("format", "tokens", "pool", "pack", "generation")},
        "mean_from": identity.get("mean_from", 0) if is_mean_of_all else None,
        "compression": store.compression,
        # Of the vectors, once they are complete and before compression.
        "bytes": sum(store.n_rows * array.row_bytes for array in arrays.values()),
        "shards": n_shards,
        "committed": committed,
        "ended": store.ended,
        "complete": store.ended and committed == n_shards and (n_shards > 0 or finished),
        "columns": _column_names(store),
        "results": sorted(store.files.folders(f"{store.layout.prefix}results", ())),
        "inputs": _inputs(store),
        "format_version": max(root.header.format_version for root in store.roots),
        "fingerprint": store.fingerprint,
        "provenance": provenance,
    }


def for_people(info: dict[str, Any]) -> dict[str, Any]:
    """`summarize`'s facts that a person looks for, in words."""
    state = "complete"
    if not info["complete"]:
        state = f"{info['committed']:,} of {info['shards']:,} shards" if info["shards"] else "begun"
        state += "" if info["ended"] else ", and incomplete: its input has more"
        state += f"; the same {'command' if info['generation'] else 'capture'} resumes it"
    facts = {name: info[name] for name in ("path", "model", "adapter")}
    if info["executor"] == "plain" and info["executor_reason"]:
        facts["executor"] = f"plain, because {info['executor_reason']}"
    else:
        facts["executor"] = info["executor"]
    conditions = (info["generation"] or {}).get("conditions", [])
    if len(conditions) > 1:
        facts["conditions"] = conditions
    elif info["steered"]:
        facts["steered"] = "; ".join(info["edits"] or ["yes, but its record of how is damaged"])
    facts |= {name: info[name] for name in ("items", "columns", "rows", "layers")}
    facts["sites"] = _site_groups(info["shapes"])
    shown = ("format", "tokens", "pool", "pack", "compression", "results")
    facts |= {name: info[name] for name in shown}
    facts["segments"] = info["segments"] if info["segments"] > 1 else None
    if info["mean_from"] == 0:
        facts["pool"] = "mean, first token included"
    facts["vectors"] = f"{info['d_model']:,} × {info['dtype']}"
    size = human_bytes(info["bytes"]) + (" before compression" if info["compression"] else "")
    inputs = info["inputs"]
    data = [*inputs[:3], f"and {len(inputs) - 3:,} more"] if len(inputs) > 4 else inputs
    facts |= {"data": ", ".join(data) or None, "size": size, "state": state}
    return {name: value for name, value in facts.items() if value not in (None, [])}


def as_html(store: SegmentList) -> str:
    """A table for a notebook. Its class keeps MathJax from reading a path's dollars as TeX."""
    facts = for_people(summarize(store))
    cell = 'style="text-align:left"'
    rows = "".join(
        f"<tr><th {cell}>{name}</th><td {cell}>{escape(_text(value))}</td></tr>"
        for name, value in facts.items()
    )
    return f'<table class="tex2jax_ignore mathjax_ignore">{rows}</table>'


def _describe_edit(edit: StoredEdit) -> str:
    stored: Mapping[str, Any] = edit
    what = "residual" if "layer" in edit else "activation"
    changes = {
        "add": "a vector is added",
        "replace": f"the {what} is replaced",
        "scale": f"the {what} is multiplied by {edit.get('scale')}",
        "project_out": "a direction is projected out",
        "fn": "a function is applied",
        "donor": f"the {what} is copied from position {edit.get('donor')}",
    }
    change = next(text for name, text in changes.items() if stored.get(name) is not None)
    sites = edit["site"] if "site" in edit else [edit["layer"]]
    places = [f"layer {site}" if isinstance(site, int) else site for site in sites]
    places += [f"{name} {stored[name]}" for name in ("heads", "neurons") if name in edit]
    positions = stored["positions"]
    listed = positions if isinstance(positions, list) else []
    if isinstance(positions, dict) or any(isinstance(each, list) for each in listed):
        positions = "that differ by item"
    return f"{change} at {', '.join(places)}, positions {positions}"


def _count_committed(store: SegmentList, sites: list[SiteKey]) -> int:
    trusted: list[Segment] = []
    listed = store.segments
    most = MOST_REQUESTED if "://" in store.path else MOST_LISTED
    if store.histories and len(listed) * len(sites) > most:
        listed = []
        for history in store.histories:
            n_whole = history.n_whole(history.root.sites)
            for segment in history.segments:
                is_trusted = segment.number < n_whole and history.has_folder(segment)
                (trusted if is_trusted else listed).append(segment)

    def count(pair: tuple[Segment, SiteKey]) -> int:
        array = pair[0].array(pair[1])
        names = set(map(array.shard_name, range(array.n_shards)))
        return len(names.intersection(array.files.names(array.folder, names)))

    pairs = [(segment, site) for segment in listed for site in sites]
    counts = ahead(count, pairs, store.files.threads if "://" in store.path else 1)
    return sum(counts) + len(sites) * sum(segment.layout.n_shards for segment in trusted)


def _inputs(store: SegmentList) -> list[str]:
    """The name of each input, where it had one."""
    records = [
        segment.note or (segment.root.header.provenance if not segment.number else {})
        for segment in store.segments
    ]
    return list(dict.fromkeys(str(record["data"]) for record in records if record.get("data")))


def _site_groups(shapes: dict[str, list[int]]) -> list[str]:
    """Sites that differ only in their block, as one: blocks.{0,1}.attn.hook_z [12, 64]."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for site, shape in shapes.items():
        before, *block, after = [*re.split(r"(?<=\.)(\d+)(?=\.)", site, maxsplit=1), ""][:3]
        groups[before, f"{after} {shape}"] += block
    return [
        before + (f"{{{','.join(blocks)}}}" if len(blocks) > 1 else "".join(blocks)) + after
        for (before, after), blocks in groups.items()
    ]


def _column_names(store: SegmentList) -> list[str]:
    if len(store.roots) == 1 and not store.files.names("labels", ["0000.parquet"]):
        return store.captured_columns  # the usual case, which then needs no pyarrow
    from tailrace.store.labels import item_columns

    return item_columns(store)


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return f"{value:,}" if isinstance(value, int) else str(value)
