"""The sites of every causal model type of transformers, checked on a tiny random model of each.

    python -m benchmarks.site_coverage [TYPE …] [--executor plain]

Sites are found without weights, so this checks them with weights: the parts sum to the residual,
the attention pattern is transformers' own, zeroed neurons or heads leave only a constant, and a
self-patch of every site changes nothing. All types take about two minutes on one core.
"""

import argparse
import sys
from collections import Counter

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import tailrace
from tailrace.engine.models.twin import twin_config, twin_model
from tailrace.engine.quiet import quiet
from tailrace.engine.sites import HOOKS, hook_of
from tailrace.kernels.checks import describe, relative_error

IDS = list(range(8, 31))
TOLERANCE = 1e-4
CAUSES = {"attn.hook_z": "hook_attn_out", "mlp.hook_post": "hook_mlp_out"}


def block_errors(model, eager, number):
    """The error of each check that this block's sites allow."""
    block, errors = model.checkpoint.sites.block(number), {}
    editable = [site for site, place in block.places.items() if place.editable]
    own = model.activations([IDS], [number, number + 1, *editable], tokens="all")
    edits = [tailrace.Edit(site=x, positions=range(len(IDS)), replace=own[x]) for x in editable]
    errors["self-patch"] = relative_error(model.logits([IDS], edits=edits), model.logits([IDS]))
    parts = [own.get(f"blocks.{number}.{name}", 0) for name in CAUSES.values()]
    if block.additive:
        errors["sum"] = relative_error(own[number] + sum(parts), own[number + 1])
    for names in CAUSES.items():
        cause, effect = (f"blocks.{number}.{name}" for name in names)
        if cause in own and effect in own:
            zero = [tailrace.Edit(site=cause, positions="all", scale=0)]
            rows = model.activations([IDS], effect, tokens="all", edits=zero)[effect]
            errors[f"zeroed {names[0]}"] = float(rows.std(0).max())
    if block.mixing:
        seen = []
        with eager.get_submodule(block.attention).register_forward_hook(
            lambda _, __, output: seen.extend(output[1:] if isinstance(output, tuple) else ())
        ):
            eager(input_ids=torch.tensor([IDS]), use_cache=False, output_attentions=True)
        pattern = model.attention(IDS, number)
        for x in seen:
            if torch.is_tensor(x) and x.numel() == pattern.numel():
                errors["pattern"] = relative_error(pattern, x.reshape(pattern.shape))
    return errors


@torch.no_grad()
def examine(kind, executor):
    """The hooks that any of its blocks has, whether all of those are additive, and its faults."""
    eager = twin_model(twin_config(kind))
    model = tailrace.load(eager, executor=executor)
    kinds = {}
    for number in range(model.checkpoint.depth):
        block = model.checkpoint.sites.block(number)
        hooks = frozenset(hook.name for hook in map(hook_of, block.places) if hook)
        kinds.setdefault((hooks, block.additive, block.mixing), number)
    faults = {
        name: f"{error:.0e}"
        for number in kinds.values()
        for name, error in block_errors(model, eager, number).items()
        if not error <= TOLERANCE
    }
    found = {name for hooks, _, _ in kinds for name in hooks}
    found |= {"pattern"} if any(mixing for _, _, mixing in kinds) else set()
    return found | ({"additive"} if all(additive for _, additive, _ in kinds) else set()), faults


def main(types, executor):
    counts, names = Counter(), [*HOOKS[1:-1], "pattern", "additive"]
    for kind in types:
        try:
            with quiet():
                found, faults = examine(kind, executor)
        except Exception as error:
            print(f"{kind:27}refused: {describe(error)[:170]}", flush=True)
            counts["refused"] += 1
            continue
        counts.update([*found, "wrong" if faults else "right"])
        lacking = " ".join(name.rpartition("hook_")[2] for name in names if name not in found)
        print(f"{kind:27}{f'WRONG {faults} ' if faults else ''}lacks: {lacking or '-'}", flush=True)
    print(", ".join(f"{counts[name]} {name}" for name in ["right", "wrong", "refused", *names]))
    return int(bool(counts["wrong"]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("types", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--executor", choices=["tree", "plain"])
    sys.exit(main(**vars(parser.parse_args())))
