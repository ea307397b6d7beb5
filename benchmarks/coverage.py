"""Every causal model type of transformers, as a tiny random model: its executor, and its error.

    python -m benchmarks.coverage [TYPE …] [--executor plain] [--generate] [--json FILE]

Each model is saved, loaded by its folder, and asked for every layer and the logits at every token
of some prompts that share prefixes and pass its window. The error is the largest of any vector,
relative to eager transformers on each prompt alone. All types take about two minutes on one core.
"""

import argparse
import json
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tailrace.engine.decode.generation import Continuation, Decoding
from tailrace.engine.errors import ModelError
from tailrace.engine.model import Model
from tailrace.engine.models.twin import twin_config, twin_model
from tailrace.engine.quiet import quiet
from tailrace.engine.request import Request
from tailrace.engine.settings import ModelSettings
from tailrace.kernels.checks import describe
from tests.models import make_tokenizer

TOLERANCE = 1e-4


def prompts() -> list[np.ndarray]:
    one, other = np.random.default_rng(1).permutation(np.arange(8, 250))[:62].reshape(2, 31)
    return [one, np.append(one[:11], other[:9]), other[-5:]]


@torch.no_grad()
def eager_values(eager: Any, blocks: str, ids: np.ndarray) -> tuple[list[Tensor], Tensor]:
    """Each layer [tokens, width] and the logits, by plain hooks."""
    stack, seen = eager.get_submodule(blocks), {}

    def keep(layer: int, value: Any) -> None:
        x = value[0] if isinstance(value, tuple | list) else value
        seen[layer] = x.movedim(x.shape.index(len(ids)), 0).flatten(1).clone()

    hooks = [
        block.register_forward_hook(lambda _, __, output, layer=layer: keep(layer, output))
        for layer, block in enumerate(stack, 1)
    ]
    first = stack[0].register_forward_pre_hook(
        lambda _, given, named: keep(0, given or named["hidden_states"]), with_kwargs=True
    )
    logits = eager(input_ids=torch.tensor(ids)[None], use_cache=False).logits
    for hook in (*hooks, first):
        hook.remove()
    for layer in range(1, len(stack) + 1):  # a block that text skips changes nothing
        seen.setdefault(layer, seen[layer - 1])
    return [seen[layer] for layer in sorted(seen)], logits.reshape(len(ids), -1)


def relative_error(found: Tensor, expected: Tensor) -> float:
    errors = (found.flatten(1) - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-20)
    return float(errors.nan_to_num(torch.inf).max())


def error_of(model: Model, eager: Any, *, generate: bool) -> float:
    sequences, depth, errors = prompts(), model.checkpoint.depth, []
    taps = [(index, at) for index, ids in enumerate(sequences) for at in range(len(ids))]
    output = model.run_one(
        Request(sequences=sequences, sites=range(depth + 1), taps=taps, logits=True)
    )
    assert output.logits is not None
    passes = [eager_values(eager, model.checkpoint.paths.blocks, ids) for ids in sequences]
    errors.append(relative_error(output.logits, torch.cat([logits for _, logits in passes])))
    for layer, found in output.activations.items():
        errors.append(relative_error(found, torch.cat([own[int(layer)] for own, _ in passes])))
    decoding = Decoding(max_new_tokens=8, temperature=1, sites=[depth], end_tokens=())
    written = model.complete([Continuation(prompt=x, seed=len(x)) for x in sequences], decoding)
    for ids, completion in zip(sequences, written, strict=True) if generate else ():
        layers, _ = eager_values(
            eager, model.checkpoint.paths.blocks, np.append(ids, completion.ids)
        )
        errors.append(relative_error(completion.activations[depth], layers[depth][len(ids) :]))
    return max(errors)


def examine(kind: str, executor: Any, *, generate: bool) -> dict[str, Any]:
    """One row of the table."""
    row: dict[str, Any] = {"type": kind, "executor": "no twin", "error": None, "check_s": 0.0}
    try:
        with tempfile.TemporaryDirectory() as folder:
            eager = twin_model(twin_config(kind))
            eager(input_ids=torch.tensor(prompts()[0])[None], use_cache=False)
            eager.save_pretrained(folder)
            if generate:
                make_tokenizer().save_pretrained(folder)
            row["executor"] = "failed"
            model = Model.named(folder, ModelSettings(device="cpu", executor=executor))
            start = time.process_time()
            found, row["reason"] = model.placement.verdict(model.checkpoint)
            row["check_s"] = time.process_time() - start
            row["error"] = error_of(model, eager, generate=generate)
            row["executor"] = found if row["error"] <= TOLERANCE else f"wrong on {found}"
    except ModelError as error:
        row["executor"] = row["executor"].replace("failed", "refused")
        row["reason"] = " ".join(str(error).replace(folder, "it").split())
    except Exception as error:
        row["reason"] = describe(error)
    return row


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("types", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--executor", choices=["tree", "plain"])
    parser.add_argument("--generate", action="store_true", help="also compare 8 new tokens")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    options, rows = parser.parse_args(), []
    for kind in options.types:
        with quiet():
            rows.append(row := examine(kind, options.executor, generate=options.generate))
        error = "" if row["error"] is None else f"{row['error']:.0e}"
        reason = "" if row["executor"] == "tree" else row["reason"][:200]
        print(
            f"{kind:27}{row['executor']:15}{error:7}{row['check_s']:4.1f} s  {reason}", flush=True
        )
    counts = Counter(row["executor"] for row in rows)
    print(", ".join(f"{count} {name}" for name, count in counts.most_common()))
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    return int(any(name.startswith(("wrong", "failed")) for name in counts))


if __name__ == "__main__":
    sys.exit(main())
