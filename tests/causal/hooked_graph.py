"""A model's edges by plain hooks on eager transformers: every target has an input of its own."""

import copy
import functools
from types import SimpleNamespace

import torch

from tests.models import blocks_of


def layout(block):
    """The modules that matter, by the names that the tested families give them."""

    def first(*paths):
        modules = dict(block.named_modules())
        return next((modules[path] for path in paths if path in modules), None)

    after = first("post_feedforward_layernorm")
    before = first("ln_1", "input_layernorm")
    return SimpleNamespace(
        norm=before or (lambda x: x),
        fused=first("attn.c_attn", "attention.query_key_value"),
        apart=[first(f"self_attn.{name}_proj") for name in "qkv"],
        out=first("attn.c_proj", "attention.dense", "self_attn.o_proj"),
        out_norm=after and block.post_attention_layernorm,
        mlp_in=first("ln_2", "pre_feedforward_layernorm")
        or (block.post_attention_layernorm if before else block.mlp),
        mlp_out=after or block.mlp,
    )


def ungrouped(eager):
    """A copy in which every head has keys and values of its own."""
    eager = copy.deepcopy(eager)
    for attention in (getattr(block, "self_attn", None) for block in blocks_of(eager)):
        if (group := getattr(attention, "num_key_value_groups", 1)) > 1:
            attention.num_key_value_groups = 1
            for weight in (*attention.k_proj.parameters(), *attention.v_proj.parameters()):
                by_head = weight.data.unflatten(0, (-1, attention.head_dim))
                weight.data = by_head.repeat_interleave(group, 0).flatten(0, 1)
    return eager


class HookedGraph:
    def __init__(self, eager):
        self.eager, self.n_heads = ungrouped(eager), eager.config.num_attention_heads

    def run(self, ids, shift=lambda target, outputs: 0, replaced=None, embeddings=None):
        """The logits, each source's output, and each target's input.

        `shift` gives what is added to a target's input, from the outputs so far. `replaced` has
        values by ("z", head), ("out", MLP) and ("in", target).
        """
        seen = SimpleNamespace(outputs={}, inputs={}, z={}, shift=shift, replaced=replaced or {})
        blocks = blocks_of(self.eager)

        def embed(_, args):
            seen.outputs["input"] = args[0] if embeddings is None else embeddings
            return seen.outputs["input"], *args[1:]

        hooks = [blocks[0].register_forward_pre_hook(embed)]
        for number, block in enumerate(blocks):
            hooks += self._hooks(number, block, seen)
        hooks.append(blocks[-1].register_forward_hook(lambda _, __, x: _read(seen, "logits", x)))
        try:
            seen.logits = self.eager(torch.tensor([ids]), use_cache=False).logits[0]
        finally:
            for hook in hooks:
                hook.remove()
        return seen

    def _hooks(self, number, block, seen):
        parts, n_heads, state = layout(block), self.n_heads, SimpleNamespace()
        heads = [f"a{number}.h{head}" for head in range(n_heads)]

        def project(kinds, module, _, output):
            by_head = len(kinds) > 1 and isinstance(module, torch.nn.Linear)  # as NeoX has them
            order = [(h, k) for k in kinds for h in heads]
            order = [(h, k) for h in heads for k in kinds] if by_head else order
            inputs = [parts.norm(_read(seen, f"{head}<{kind}>", state.x)) for head, kind in order]
            own = [module.forward(x).chunk(len(order), -1)[i] for i, x in enumerate(inputs)]
            return torch.cat(own, -1)

        def write_heads(module, args):
            own = zip(heads, args[0].chunk(n_heads, -1), strict=True)
            seen.z |= {head: seen.replaced.get(("z", head), z) for head, z in own}
            z = torch.cat([seen.z[head] for head in heads], -1)
            bias, gain = module.forward(0 * z), 1
            if parts.out_norm:
                gain = parts.out_norm(module.forward(z)) / module.forward(z)
            for head, mask in zip(heads, torch.eye(n_heads), strict=True):
                alone = module.forward(z * mask.repeat_interleave(z.shape[-1] // n_heads))
                seen.outputs[head] = (alone - bias + bias / n_heads) * gain
            return z

        def write_mlp(_, __, output):
            seen.outputs[f"m{number}"] = seen.replaced.get(("out", f"m{number}"), output)
            return seen.outputs[f"m{number}"]

        def read_mlp(_, args):
            parallel = getattr(block, "use_parallel_residual", False)
            return _read(seen, f"m{number}", args[0], unseen=heads if parallel else ())

        modules = (
            {"qkv": parts.fused} if parts.fused else dict(zip("qkv", parts.apart, strict=True))
        )
        return [
            block.register_forward_pre_hook(lambda _, args: setattr(state, "x", args[0])),
            *(x.register_forward_hook(functools.partial(project, k)) for k, x in modules.items()),
            parts.out.register_forward_pre_hook(write_heads),
            parts.mlp_in.register_forward_pre_hook(read_mlp),
            parts.mlp_out.register_forward_hook(write_mlp),
        ]


def _read(seen, target, x, unseen=()):
    outputs = {name: output for name, output in seen.outputs.items() if name not in unseen}
    seen.inputs[target] = seen.replaced.get(("in", target), x + seen.shift(target, outputs))
    return seen.inputs[target]


class HookedPair:
    """Every method on one pair, whose metric is the answer's score less the wrong one's."""

    def __init__(self, graph, tokenizer, row):
        self.graph = graph
        self.clean, self.corrupted = (tokenizer(row[x]).input_ids for x in ("clean", "corrupted"))
        texts = [f" {row[name]}" for name in ("answer", "wrong")]
        self.answers = [tokenizer(text, add_special_tokens=False).input_ids for text in texts]

    def _total(self, term):
        """The sum over the answers of `term(run, score, clean, corrupted)`, with their signs."""
        total = 0
        for sign, answer in zip((1, -1), self.answers, strict=True):
            run = functools.partial(self.graph.run, [*self.clean, *answer[:-1]])

            def score(seen, answer=answer):
                return seen.logits[-len(answer) :].log_softmax(-1)[range(len(answer)), answer].sum()

            total += sign * term(run, score, run(), self.graph.run([*self.corrupted, *answer[:-1]]))
        return total

    def exact(self, edges):
        def term(run, score, clean, corrupted):
            def patched(source, target):
                change = corrupted.outputs[source] - clean.outputs[source]
                return score(run(lambda name, _: change * (name == target))) - score(clean)

            return torch.stack([patched(*edge) for edge in edges])

        return self._total(term)

    def attributed(self, edges, steps):
        def term(run, score, clean, corrupted):
            total = 0
            for step in range(1, steps + 1):
                point = torch.lerp(corrupted.outputs["input"], clean.outputs["input"], step / steps)
                seen = run(embeddings=point.requires_grad_())
                gradients = torch.autograd.grad(score(seen), list(seen.inputs.values()))
                total += torch.stack(gradients) / steps
            at = dict(zip(seen.inputs, total, strict=True))
            changes = {name: corrupted.outputs[name] - x for name, x in clean.outputs.items()}
            return torch.stack([(changes[source] * at[target]).sum() for source, target in edges])

        return self._total(term)

    def in_circuit(self, edges):
        def term(run, score, _, corrupted):
            def shift(target, outputs):
                outside = [name for name in outputs if (name, target) not in edges]
                return sum(corrupted.outputs[name] - outputs[name] for name in outside)

            return score(run(shift))

        return float(self._total(term))

    def paths(self, senders, receivers):
        def term(run, score, clean, corrupted):
            def patched(sender):
                frozen = {("z", head): z for head, z in clean.z.items()}
                if sender in clean.z:
                    frozen["z", sender] = corrupted.z[sender]
                else:
                    frozen["out", sender] = corrupted.outputs[sender]
                read = run(replaced=frozen).inputs
                return score(run(replaced={("in", name): read[name] for name in receivers}))

            return torch.stack([patched(sender) for sender in senders]) - score(clean)

        return self._total(term)
