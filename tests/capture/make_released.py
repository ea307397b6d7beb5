"""Write released.zip: a tiny model, and stores that Tailrace 0.2 captured from it.

Run it as a script from a checkout of that version: python make_released.py OUT.zip
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch

import tailrace

TEXTS = ["What is the capital", "of Peru"]
D_MODEL = 16
_VECTOR = torch.linspace(-1, 1, D_MODEL)
_TALK = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
CAPTURES = {
    "plain": ([{"question": text, "choices": ["a", "b"], "answer": "A"} for text in TEXTS], {}),
    "transcript": ([{"messages": _TALK}], {"tokens": "assistant", "pool": "mean"}),
    "small-edit": (
        TEXTS,
        {"dtype": "bfloat16", "edits": [tailrace.Edit(layer=0, add=_VECTOR / 1e3)]},
    ),
    "mean": (TEXTS, {"pool": "mean"}),
    "system": ([{"messages": _TALK, "system": "Be brief."}], {"tokens": "all"}),
    "spaced": ([{"question": TEXTS[0], "choices": [" a", " b"]}], {"format": "cloze"}),
    "named-twice": (TEXTS, {"edits": [tailrace.Edit(layer=0, positions=[-1, -1], add=_VECTOR)]}),
}


def main(out):
    from tests.models import save_model

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sizes = {"hidden_size": D_MODEL, "intermediate_size": 16, "num_hidden_layers": 3}
        model = save_model(
            folder / "model", dtype=torch.bfloat16, tie_word_embeddings=True, **sizes
        )
        for name, (data, options) in CAPTURES.items():
            tailrace.capture(model, data, folder / name, layers=[1, 2], **options)
            root = folder / name / "activations.zarr" / "zarr.json"
            metadata = json.loads(root.read_text())
            metadata["attributes"]["provenance"]["model"] = "model"
            root.unlink()
            root.write_text(json.dumps(metadata))
        shutil.make_archive(out.removesuffix(".zip"), "zip", folder)


if __name__ == "__main__":
    main(sys.argv[1])
