"""Find the attention heads with which GPT-2 names the indirect object, and test them.

After "When Mary and John went to the store, John gave a drink to", the model should say Mary.

    python examples/ioi_circuit.py
"""

import argparse
import random
from itertools import permutations
from pathlib import Path

import tailrace

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="gpt2")
parser.add_argument("--out", type=Path, default=Path("runs/ioi_circuit"))
parser.add_argument("--small", action="store_true", help="a few items, only to see that it runs")
args = parser.parse_args()
n_pairs = 2 if args.small else 16

model = tailrace.load(args.model)

# 1. Path patching finds the heads that write the name, and those that tell them where to look.
found = tailrace.ioi(model, sample=n_pairs, out=args.out / "heads")
found.plot().savefig(args.out / "heads.png", dpi=150)
roles = {}
for row in found.summary.to_pylist():
    roles.setdefault(row["role"], []).append((row["block"], row["head"]))
for role, heads in roles.items():
    print(f"{role} heads:", ", ".join(f"{block}.{head}" for block, head in heads))

# 2. Knock each group out, on a sentence that the search never saw. Random heads are the control.
sentence = "Once {} and {} had eaten, {} read a poem to"
names = ["Mary", "John", "Alice", "Tom"]
prompts = [sentence.format(right, wrong, wrong) for right, wrong in permutations(names, 2)]
answers = [[f" {right}", f" {wrong}"] for right, wrong in permutations(names, 2)]
no_repeat = [sentence.format(*three) for three in permutations(names, 3)]
usual = model.activations(no_repeat, "blocks.*.attn.hook_z")


def lead_without(heads):
    """How far the right name leads, if these heads write their mean output at the last token."""
    edits = []
    for block, head in heads:
        site = f"blocks.{block}.attn.hook_z"
        edits.append(tailrace.Edit(site=site, heads=head, replace=usual[site][:, head].mean(0)))
    scores = model.score(prompts, answers, edits=edits)
    return (scores[:, 0] - scores[:, 1]).mean().item()


every_head = {(r["block"], r["head"]) for r in found.details.to_pylist() if r["head"] is not None}
others = sorted(every_head.difference(*roles.values()))
controls = [lead_without(random.Random(seed).sample(others, 4)) for seed in range(10)]
print(f"\nThe right name's lead in logits, on {len(prompts)} new prompts")
print(f"  with every head: {lead_without([]):.2f}")
print(f"  without 4 random heads, in 10 draws: {min(controls):.2f} to {max(controls):.2f}")
for role, heads in roles.items():
    print(f"  without the {role} heads: {lead_without(heads):.2f}")

# 3. Estimate the effect of every edge between heads and MLPs, and run the strongest alone.
circuit = tailrace.circuit(
    model, pairs="ioi", sample=n_pairs, method="eap-ig", out=args.out / "edges"
)
circuit.plot(edges=30).savefig(args.out / "circuit.png", dpi=150)
print(f"\nOf {len(circuit.summary):,} edges, on the {n_pairs} pairs that ranked them,")
for row in circuit.faithfulness.to_pylist():
    print(f"  the best {row['edges']:5,} keep {row['faithfulness']:4.0%} of the model's behaviour")
print(f"\nThe pictures are in {args.out}.")
