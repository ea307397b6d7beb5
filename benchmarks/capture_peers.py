"""What people would run in place of `tailrace capture`, each with its best settings.

A peer maps a right-padded batch of ids, and the (row, position) pairs that are wanted, to
[layers, wanted, d_model]. Padding on the right needs no mask, which is the fastest path of all.
"""

from functools import partial

import torch
import transformers

from tailrace.kernels import linear

TOKEN_BUDGET = 512  # on two cores, larger batches fall out of cache and are slower


def run(peer, sequences, wanted, token_budget=TOKEN_BUDGET):
    """Sorted by length and batched by token budget. `wanted[i]` are positions in sequence i."""
    order = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
    found = {}
    while order:
        count = max(1, token_budget // len(sequences[order[0]]))
        batch, order = order[:count], order[count:]
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(sequences[i]) for i in batch], True)
        rows = [row for row, index in enumerate(batch) for _ in wanted[index]]
        positions = [position for index in batch for position in wanted[index]]
        with torch.no_grad():
            values = peer(ids, (rows, positions))
        found |= zip(batch, values.split([len(wanted[i]) for i in batch], 1), strict=True)
    return torch.cat([found[index] for index in range(len(sequences))], 1)


def hand_tuned(name, *, our_linear=False):
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    if our_linear:
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                module.forward = lambda x, m=module: linear.linear(x, m.weight, m.bias)
    return with_hooks(model)


def with_hooks(model):
    """Transformers' base model on any device, with no head, final norm or KV cache."""
    model.norm = torch.nn.Identity()

    def peer(ids, where):
        # Sent once and without a wait, so that the host stays ahead of a GPU.
        ids, *where = (
            torch.as_tensor(x).to(model.device, non_blocking=True) for x in (ids, *where)
        )
        seen, where = [], tuple(where)
        hooks = [
            b.register_forward_hook(lambda _, __, y: seen.append(y[where])) for b in model.layers
        ]
        model(ids, use_cache=False)
        for hook in hooks:
            hook.remove()
        return torch.stack(seen)

    return peer


def with_nnsight(name, *, head=False):
    import nnsight

    kind = transformers.AutoModelForCausalLM if head else transformers.AutoModel
    model = nnsight.NNsight(kind.from_pretrained(name, dtype=torch.float32))

    def peer(ids, where):
        with model.trace(ids, use_cache=False):
            seen = nnsight.save([])
            for block in model.model.layers if head else model.layers:
                seen.append(block.output[where])
        return torch.stack(seen)

    return peer


def with_transformer_lens(name, *, cache=False):
    from transformer_lens.model_bridge import TransformerBridge

    model = TransformerBridge.boot_transformers(name, device="cpu", dtype=torch.float32)
    sites = [f"blocks.{index}.hook_resid_post" for index in range(model.cfg.n_layers)]

    def cached(ids, where):
        _, activations = model.run_with_cache(ids, names_filter=sites)
        return torch.stack([activations[site][where] for site in sites])

    def hooked(ids, where):
        seen = []
        hooks = [(site, lambda x, hook: seen.append(x[where])) for site in sites]
        model.run_with_hooks(ids, fwd_hooks=hooks, stop_at_layer=len(sites))
        return torch.stack(seen)

    return cached if cache else hooked


PEERS = {
    "hand-tuned transformers": hand_tuned,
    "nnsight": with_nnsight,
    "TransformerLens": with_transformer_lens,
}
if linear.uses_onednn():  # a library setting that any of them could use
    PEERS["hand-tuned transformers, with oneDNN"] = partial(hand_tuned, our_linear=True)
# As their tutorials have it, which also runs the vocabulary's head. Batched as well as the others.
USUAL = {
    "nnsight, on the whole model": partial(with_nnsight, head=True),
    "TransformerLens, run_with_cache": partial(with_transformer_lens, cache=True),
}
