"""What a store holds, for `tailrace info` and for a notebook."""

from html import escape
from typing import TYPE_CHECKING, Any

from tailrace.store.io.files import human_bytes
from tailrace.store.manifest import FORMAT_VERSION

if TYPE_CHECKING:
    from tailrace.store.segment import Segment


def summarize(store: "Segment") -> dict[str, Any]:
    """Shards are counted by name, as asking 100,000 of them their size takes too long."""
    layers = store.layers
    arrays = [store.layout.layer(store.files, layer) for layer in layers]
    names = set(map(arrays[0].shard_name, range(store.n_windows))) if arrays else set()
    committed = sum(len(names.intersection(store.files.names(a.folder))) for a in arrays)
    n_shards = len(layers) * store.n_windows
    n_bytes = sum(store.n_rows * array.row_bytes for array in arrays)
    return {
        "path": store.path,
        "model": store.provenance.get("model"),
        "items": store.n_items,
        "rows": store.n_rows,
        "layers": layers,
        "d_model": store.d_model,
        "dtype": store.dtype,
        **{name: store.identity.get(name) for name in ("format", "tokens", "pool")},
        "compression": store.compression,
        "bytes": n_bytes,  # of the vectors, once complete and before compression
        "shards": n_shards,
        "committed": committed,
        "complete": 0 < committed == n_shards,
        "columns": [*store.layout.columns, *_label_names(store)],
        "results": sorted(store.files.folders("results")),
        "format_version": FORMAT_VERSION,
        "fingerprint": store.fingerprint,
        "provenance": store.provenance,
    }


def _label_names(store: "Segment") -> list[str]:
    if not store.files.names("labels"):  # the usual case, which then needs no pyarrow
        return []
    from tailrace.store.labels import label_files

    return [name for file in label_files(store).values() for name in file.column_names()]


def for_people(info: dict[str, Any]) -> dict[str, Any]:
    """`summarize`'s facts that a person looks for, in words."""
    state = "complete"
    if not info["complete"]:
        state = f"{info['committed']:,} of {info['shards']:,} shards; the same capture resumes it"
    shown = ("path", "model", "items", "columns", "rows", "layers", "format", "tokens", "pool")
    facts = {name: info[name] for name in (*shown, "compression", "results")}
    facts["vectors"] = f"{info['d_model']:,} × {info['dtype']}"
    size = human_bytes(info["bytes"]) + (" before compression" if info["compression"] else "")
    facts |= {"data": info["provenance"].get("data"), "size": size, "state": state}
    return {name: value for name, value in facts.items() if value not in (None, [])}


def as_html(store: "Segment") -> str:
    facts = for_people(summarize(store))
    cell = 'style="text-align:left"'
    rows = "".join(
        f"<tr><th {cell}>{name}</th><td {cell}>{escape(_text(value))}</td></tr>"
        for name, value in facts.items()
    )
    return f'<table class="tex2jax_ignore mathjax_ignore">{rows}</table>'


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return f"{value:,}" if isinstance(value, int) else str(value)
