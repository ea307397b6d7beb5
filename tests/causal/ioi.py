"""GPT-2's indirect-object task, and TransformerLens's sweep of it."""

import itertools

import torch

NAMES = ["John", "Mary", "Tom", "James", "Dan", "Amy"]
# TransformerLens puts this token first, and GPT-2's own tokenizer does not.
PATTERN = "<|endoftext|>When {} and {} went to the store, {} gave a drink to"


def ioi_pairs(count, *, from_first_token=False):
    """Pairs of 15 tokens, which differ from the eleventh or from the first."""
    corrupted = PATTERN.replace("<|endoftext|>When", "So when") if from_first_token else PATTERN
    return [
        {
            "clean": PATTERN.format(giver, other, giver),
            "corrupted": corrupted.format(giver, other, other),
            "answer": other,
            "wrong": giver,
        }
        for giver, other in itertools.islice(
            itertools.cycle(itertools.permutations(NAMES, 2)), count
        )
    ]


def load_lens(name="gpt2"):
    from transformer_lens.model_bridge import TransformerBridge

    return TransformerBridge.boot_transformers(name, device="cpu")


@torch.no_grad()
def lens_sweep(lens, rows, layers=None, positions=None):
    """The mean effect on the logit difference, [layers, positions], by its own patching code."""
    import pandas as pd
    from transformer_lens import patching

    clean, corrupted, by_pair = lens_task(lens, rows)

    def difference(logits):
        return by_pair(logits).mean()

    _, cache = lens.run_with_cache(clean)
    plain = difference(lens(corrupted))
    if layers is None:
        return patching.get_act_patch_resid_pre(lens, corrupted, cache, difference) - plain
    cells = pd.DataFrame(itertools.product(layers, positions), columns=["layer", "pos"])
    patched = patching.generic_activation_patch(
        lens, corrupted, cache, difference, patching.layer_pos_patch_setter, "resid_pre",
        index_df=cells,
    )  # fmt: skip
    return patched.view(len(layers), -1) - plain


@torch.no_grad()
def lens_heads(lens, rows):
    """`effect(block, head, position)` [pairs], by a hook such as its sweeps are made of."""
    clean, corrupted, difference = lens_task(lens, rows)
    _, cache = lens.run_with_cache(clean, names_filter=lambda name: name.endswith("hook_z"))
    plain = difference(lens(corrupted))

    @torch.no_grad()
    def effect(block, head, position=slice(None)):
        name = f"blocks.{block}.attn.hook_z"

        def replace(z, hook):
            z[:, position, head] = cache[name][:, position, head]
            return z

        return difference(lens.run_with_hooks(corrupted, fwd_hooks=[(name, replace)])) - plain

    return effect


def lens_task(lens, rows):
    """The clean and corrupted ids, and the function from logits to each pair's difference."""
    clean, corrupted = (
        lens.to_tokens([row[name] for row in rows], prepend_bos=False)
        for name in ("clean", "corrupted")
    )
    names = [[lens.to_single_token(f" {row[key]}") for key in ("answer", "wrong")] for row in rows]

    def difference(logits):
        right, wrong = logits[:, -1].gather(1, torch.tensor(names)).T
        return right - wrong

    return clean, corrupted, difference
