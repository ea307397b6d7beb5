"""What `patch` and `circuit` are timed against: GPT-2 in transformers, with hooks and batches.

There is no vocabulary head: only the two answers' rows of the unembedding are multiplied.
"""

from contextlib import ExitStack

import torch
import transformers


class HookedGpt2:
    """Some pairs of one length, which go through every pass together."""

    def __init__(self, model, tokenizer, rows):
        self.model, self.blocks, self.n_heads = model, model.h, model.config.n_head
        self.clean, self.corrupted = (
            torch.tensor(tokenizer([row[name] for row in rows]).input_ids)
            for name in ("clean", "corrupted")
        )
        answers = tokenizer([f" {row['answer']} {row['wrong']}" for row in rows]).input_ids
        right, wrong = model.wte.weight[torch.tensor(answers)].unbind(1)
        self.direction = right - wrong

    @staticmethod
    def load():
        model = transformers.AutoModel.from_pretrained(
            "gpt2", activation_function="gelu_pytorch_tanh"
        )
        return model.eval().requires_grad_(False), transformers.AutoTokenizer.from_pretrained(
            "gpt2"
        )

    def measure(self, ids, *hooks):
        """The logit difference of each prompt. The hooks are removed afterwards."""
        with ExitStack() as stack:
            for hook in hooks:
                stack.enter_context(hook)
            last = self.model(ids, use_cache=False).last_hidden_state[:, -1]
        return (last * self.direction).sum(1)

    def record(self, ids):
        """The measure, each block's z, and the outputs [sources, pairs, tokens, d_model]."""
        zs, outputs = [], []

        def heads(module, args):
            zs.append(args[0].unflatten(-1, (self.n_heads, -1)))
            by_head = module.weight.unflatten(0, (self.n_heads, -1))
            outputs.append(torch.einsum("bthe,hed->hbtd", zs[-1], by_head))

        def whole(_, __, output):
            outputs.append(output[None])

        hooks = [self.model.drop.register_forward_hook(whole)]
        for block in self.blocks:
            hooks.append(block.attn.c_proj.register_forward_pre_hook(heads))
            hooks.append(block.mlp.register_forward_hook(whole))
        return self.measure(ids, *hooks), zs, torch.cat(outputs)

    def patch_head(self, zs, block, head, position=slice(None)):
        """The corrupted run's measure, with one head's z from `zs`."""

        def replace(_, args):
            args[0].unflatten(-1, (self.n_heads, -1))[:, position, head] = zs[block][
                :, position, head
            ]

        hook = self.blocks[block].attn.c_proj.register_forward_pre_hook(replace)
        return self.measure(self.corrupted, hook)

    def patch_edge(self, change, target):
        """The clean run's measure, with `change` added to what one target reads."""
        number, place = divmod(target, 3 * self.n_heads + 1)
        if number == len(self.blocks) or place == 3 * self.n_heads:
            norm = self.blocks[number].ln_2 if number < len(self.blocks) else self.model.ln_f
            return self.measure(
                self.clean, norm.register_forward_pre_hook(lambda _, x: x[0] + change)
            )
        block, width, read = self.blocks[number], self.model.config.n_embd // self.n_heads, []
        columns = slice(place * width, (place + 1) * width)

        def project(module, _, output):
            normed = block.ln_1(read[0] + change)
            output[..., columns] = normed @ module.weight[:, columns] + module.bias[columns]

        return self.measure(
            self.clean,
            block.register_forward_pre_hook(lambda _, args: read.append(args[0])),
            block.attn.c_attn.register_forward_hook(project),
        )

    def eap_ig(self, steps):
        """The mean estimate of each [target, source], whether or not that is an edge."""
        with torch.no_grad():
            clean, corrupted = (self.record(ids)[2] for ids in (self.clean, self.corrupted))
        total = 0
        for step in range(1, steps + 1):
            total += self._gradients(torch.lerp(corrupted[0], clean[0], step / steps))
        return total.flatten(1) @ (corrupted - clean).flatten(1).T / (steps * len(self.clean))

    def _gradients(self, embeddings):
        """At what each target reads, [targets, pairs, tokens, d_model]."""
        inputs = []

        def own_input(_, args):
            inputs.append(args[0][None])
            return inputs[-1][0]

        def split(_, args):
            inputs.append(args[0].expand(3 * self.n_heads, -1, -1, -1))
            return inputs[-1]

        def project(module, x):
            weight = module.weight.unflatten(1, (3 * self.n_heads, -1))
            return torch.einsum("hbtd,dhe->bthe", x, weight).flatten(2) + module.bias

        hooks = [self.model.drop.register_forward_hook(lambda *_: embeddings.requires_grad_())]
        for block in self.blocks:
            hooks.append(block.ln_1.register_forward_pre_hook(split))
            hooks.append(block.ln_2.register_forward_pre_hook(own_input))
            block.attn.c_attn.forward = lambda x, module=block.attn.c_attn: project(module, x)
        hooks.append(self.model.ln_f.register_forward_pre_hook(own_input))
        total = self.measure(self.clean, *hooks).sum()
        for block in self.blocks:
            del block.attn.c_attn.forward
        return torch.cat(torch.autograd.grad(total, inputs))
