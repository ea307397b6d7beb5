"""Small random checkpoints, with a real byte-level tokenizer."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tailrace.engine.models.twin import twin_config, twin_model

DEPTH, D_MODEL, WINDOW, CONTEXT = 4, 48, 8, 512
_SIZES = {
    "hidden_size": D_MODEL,
    "intermediate_size": 80,
    "num_hidden_layers": DEPTH,
    "num_attention_heads": 4,
    "max_position_embeddings": CONTEXT,
}
_GROUPED = {**_SIZES, "num_key_value_heads": 2}
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA = {**_GROUPED, **_MIXED, "head_dim": 16, "query_pre_attn_scalar": 9}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
FAMILIES = {
    "llama": {**_GROUPED, "rope_parameters": _LLAMA3_ROPE},
    "mistral": {**_GROUPED, "sliding_window": WINDOW},
    "qwen2": {**_GROUPED, **_MIXED, "use_sliding_window": True, "tie_word_embeddings": True},
    "qwen3": {**_GROUPED, "head_dim": 16},
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA,
    "gpt_neox": _SIZES,
    "gpt2": {
        "n_embd": D_MODEL,
        "n_layer": DEPTH,
        "n_head": 4,
        "n_positions": CONTEXT,
        "scale_attn_by_inverse_layer_idx": True,
    },
}
# Architectures that differ, by the executor that each earns. They are as the self-check's twins.
ARCHITECTURES = {
    "olmo3": "tree",  # norms after its parts, and windows in some blocks
    "phi3": "tree",  # maps that are stored merged
    "smollm3": "tree",  # blocks with no rotary angles
    "phi": "tree",  # a parallel block, and a bias in the head
    "granite": "tree",  # scaled embedding, residuals and logits
    "mixtral": "tree",  # experts that are stored one by one, under other names
    "qwen2_moe": "tree",  # a shared expert, and a window that is only in the mask
    "gpt_oss": "tree",  # sinks, and experts with biases and a clamp
    "deepseek_v3": "tree",  # latent attention, dense first blocks, and a router's saved buffer
    "qwen3_5_text": "tree",  # a convolution and a recurrence
    "bert": "tree",  # a head that is more than a norm
    "bloom": "plain",  # attention of its own, and blocks that return tuples
    "mamba": "plain",  # no attention, and no limit to its context
}
CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def make_tokenizer(texts=()):
    """Adds a start token, and has ` A` to ` Z` as single tokens that differ from `A` to `Z`.

    Each word of `texts` is a single token too.
    """
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    letters = "".join(f" {chr(code)}" for code in range(ord("A"), ord("Z") + 1))
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "</s>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    usual = "Question: What is the capital of\nAnswer:"
    tokenizer.train_from_iterator([letters, usual, *texts], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHATML
    )


def save_model(folder, family="llama", *, seed=0, dtype=torch.float32, texts=(), **overrides):
    """Every parameter is random, norms and biases too, so that skipping one shows."""
    if family not in FAMILIES:
        return save_architecture(folder, family, seed=seed, **overrides)
    tokenizer = make_tokenizer(texts)
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(family, **{**FAMILIES[family], **ids, **overrides})
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim == 2:
            parameter.data = noise * parameter.shape[-1] ** -0.5
        else:
            parameter.data = 0.3 * noise + (0 if "bias" in name else parameter.data)
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_architecture(folder, kind, *, seed=0, **overrides):
    """Any model type of transformers, 64 wide and at least three blocks deep."""
    tokenizer = make_tokenizer()
    config = twin_config(kind, vocab_size=len(tokenizer), context=CONTEXT)
    ids = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    for name, value in (ids | overrides).items():
        setattr(config, name, value)
    twin_model(config, seed=seed).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def load_eager(folder, dtype=torch.float32):
    """Stock transformers with eager attention: the reference for every number."""
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", use_kernels=False
    ).requires_grad_(False)


def save_adapter(folder, destination, **settings):
    """Save a random LoRA adapter, and return the model with that adapter as PEFT applies it."""
    import peft  # the machines that run only the GPU tests lack it

    torch.manual_seed(0)
    config = peft.LoraConfig(
        **{"r": 4, "target_modules": "all-linear", "init_lora_weights": False, **settings}
    )
    adapted = peft.get_peft_model(load_eager(folder), config)
    adapted.save_pretrained(destination)
    return adapted.get_base_model().eval().requires_grad_(False)


def blocks_of(model):
    lists = (each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    return max(lists, key=lambda blocks: sum(weight.numel() for weight in blocks.parameters()))


def residual_of(output):
    """A block's residual [tokens, d_model], for a batch of one prompt."""
    return (output[0] if isinstance(output, tuple) else output)[0]


def eager_pass(model, ids):
    """Residuals [depth + 1, tokens, d_model], none of them normed, and logits [tokens, vocab]."""
    seen = []
    blocks = blocks_of(model)
    hooks = [blocks[0].register_forward_pre_hook(lambda _, args: seen.append(args[0][0]))]
    hooks += [b.register_forward_hook(lambda _, __, y: seen.append(residual_of(y))) for b in blocks]
    logits = model(torch.as_tensor(ids).long()[None], use_cache=False).logits[0]
    for hook in hooks:
        hook.remove()
    return torch.stack(seen), logits


def relative_error(actual, expected):
    """The worst relative L2 error over vectors."""
    assert actual.shape == expected.shape
    difference = (actual.double().cpu() - expected.double().cpu()).norm(dim=-1)
    return float((difference / expected.double().cpu().norm(dim=-1)).max())
