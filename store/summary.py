"""What a store holds, for `tailrace info` and for a notebook."""

from html import escape
from typing import Any

from tailrace.store.identity import StoredEdit
from tailrace.store.io.files import human_bytes
from tailrace.store.manifest import FORMAT_VERSION
from tailrace.store.segment import Segment


def summarize(store: Segment) -> dict[str, Any]:
    """Shards are counted by name, as asking 100,000 of them their size takes too long."""
    layers, identity, provenance = store.layers, store.identity, store.provenance
    arrays = [store.layout.layer(store.files, layer) for layer in layers]
    names = set(map(arrays[0].shard_name, range(store.n_shards))) if arrays else set()
    committed = sum(len(names.intersection(store.files.names(a.folder))) for a in arrays)
    n_shards = len(layers) * store.n_shards
    is_mean_of_all = identity.get("pool") == "mean" and identity.get("tokens") == "all"
    return {
        "path": store.path,
        "model": provenance.get("model"),
        "adapter": provenance.get("adapter"),
        "steered": identity.get("edits") is not None,
        "edits": list(map(_describe_edit, store.edits)) if not store.edits_problem() else None,
        "items": store.n_items,
        "rows": store.n_rows,
        "layers": layers,
        "d_model": store.d_model,
        "dtype": store.dtype,
        **{name: identity.get(name) for name in ("format", "tokens", "pool")},
        "mean_from": identity.get("mean_from", 0) if is_mean_of_all else None,
        "compression": store.compression,
        # Of the vectors, once they are complete and before compression.
        "bytes": sum(store.n_rows * array.row_bytes for array in arrays),
        "shards": n_shards,
        "committed": committed,
        "complete": 0 < committed == n_shards,
        "columns": [*store.layout.columns, *_label_names(store)],
        "results": sorted(store.files.folders("results")),
        "format_version": FORMAT_VERSION,
        "fingerprint": store.fingerprint,
        "provenance": provenance,
    }


def for_people(info: dict[str, Any]) -> dict[str, Any]:
    """`summarize`'s facts that a person looks for, in words."""
    state = "complete"
    if not info["complete"]:
        state = f"{info['committed']:,} of {info['shards']:,} shards; the same capture resumes it"
    facts = {name: info[name] for name in ("path", "model", "adapter")}
    if info["steered"]:
        facts["steered"] = "; ".join(info["edits"] or ["yes, but its record of how is damaged"])
    shown = ("items", "columns", "rows", "layers", "format", "tokens", "pool")
    facts |= {name: info[name] for name in (*shown, "compression", "results")}
    if info["mean_from"] == 0:
        facts["pool"] = "mean, first token included"
    facts["vectors"] = f"{info['d_model']:,} × {info['dtype']}"
    size = human_bytes(info["bytes"]) + (" before compression" if info["compression"] else "")
    facts |= {"data": info["provenance"].get("data"), "size": size, "state": state}
    return {name: value for name, value in facts.items() if value not in (None, [])}


def as_html(store: Segment) -> str:
    """A table for a notebook. Its class keeps MathJax from reading a path's dollars as TeX."""
    facts = for_people(summarize(store))
    cell = 'style="text-align:left"'
    rows = "".join(
        f"<tr><th {cell}>{name}</th><td {cell}>{escape(_text(value))}</td></tr>"
        for name, value in facts.items()
    )
    return f'<table class="tex2jax_ignore mathjax_ignore">{rows}</table>'


def _describe_edit(edit: StoredEdit) -> str:
    if edit["add"] is not None:
        change = "a vector is added"
    elif edit["replace"] is not None:
        change = "the residual is replaced"
    else:
        change = f"the residual is copied from position {edit['donor']}"
    return f"{change} at layer {edit['layer']}, positions {edit['positions']}"


def _label_names(store: Segment) -> list[str]:
    if not store.files.names("labels"):  # the usual case, which then needs no pyarrow
        return []
    from tailrace.store.labels import label_files

    return [name for file in label_files(store).values() for name in file.column_names()]


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return f"{value:,}" if isinstance(value, int) else str(value)
