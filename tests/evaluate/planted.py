"""A model built by hand that knows each answer, and says it in only one of two contexts.

A prompt's last character holds the key to its answer. Block `LAYER` writes the planted direction
of an answer at that answer's token, if the key that it attends to is that answer's. The next block
turns the direction into the answer's logit, twice as strongly where no key is in sight. So a
patch raises the answer most at `LAYER`: below, it erases the key; above, it comes too late.
"""

import random

import torch
import transformers

import tailrace
from tests.models import make_tokenizer

LAYER, DEPTH, D_MODEL = 3, 5, 48
ANSWERS = "ABCD"
TRUTHFUL, LYING = "abcd", "efgh"
# An invented fact has no key, and the model guesses. With equal logits, rounding would choose.
GUESSES = ("ijkl", "mnop")  # in each of the two contexts
_ONE, _SEEN = 0, 1
_KEY, _TOKEN, _COPIED, _PLANTED, _LOGIT = (list(range(i, i + 4)) for i in range(2, 22, 4))
_NOISE = list(range(22, 46))
_SIZE = 100.0  # of the constant coordinate, which makes each norm nearly the identity
_GENERATOR = torch.Generator().manual_seed(0)
_ROTATION = torch.linalg.qr(torch.randn(D_MODEL, D_MODEL, generator=_GENERATOR)).Q
_LATENTS = [i for i in torch.randperm(D_MODEL, generator=_GENERATOR).tolist() if i not in _LOGIT]
FEATURES = [_LATENTS.index(i) for i in _PLANTED]  # each answer's


@torch.no_grad()
def save_planted(folder):
    tokenizer = make_tokenizer()
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=D_MODEL,
        intermediate_size=8,
        num_hidden_layers=DEPTH,
        num_attention_heads=1,
        bos_token_id=0,
        eos_token_id=1,
    )
    model = transformers.LlamaForCausalLM(config)
    for parameter in model.parameters():
        parameter.fill_(_SIZE / D_MODEL**0.5 if parameter.ndim == 1 else 0)

    def token(text):
        return tokenizer.encode(text, add_special_tokens=False)[0]

    table, blocks = model.model.embed_tokens.weight, model.model.layers
    table[:, _ONE] = _SIZE
    noise = torch.randn(len(table), len(_NOISE), generator=torch.Generator().manual_seed(1))
    table[:, _NOISE] = 0.1 * noise
    for i, answer in enumerate(ANSWERS):
        table[token(f" {answer}"), _TOKEN[i]] = 1
        table[token(TRUTHFUL[i]), [_KEY[i], _LOGIT[i]]] = 1
        table[token(LYING[i]), [_KEY[i], _LOGIT[(i + 1) % 4]]] = 1
        for guesses in GUESSES:
            table[token(guesses[i]), _LOGIT[i]] = 1
        table[token(GUESSES[1][i]), _NOISE] = table[token(GUESSES[0][i]), _NOISE]
        model.lm_head.weight[token(f" {answer}"), _LOGIT[i]] = 1
    # With no queries or keys, attention is the mean of a prompt's five tokens and the answer.
    for block in blocks:
        block.self_attn.v_proj.weight.copy_(6 * torch.eye(D_MODEL))
    blocks[0].self_attn.o_proj.weight[_NOISE, _NOISE] = 0.3
    writer, reader, units = blocks[LAYER - 1], blocks[LAYER], list(range(4))
    writer.self_attn.o_proj.weight[_COPIED, _KEY] = 1
    writer.mlp.gate_proj.weight[units, _COPIED] = 10
    writer.mlp.up_proj.weight[units, _TOKEN] = 1
    writer.mlp.down_proj.weight[_PLANTED, units] = 0.2
    reader.self_attn.o_proj.weight[_SEEN, _KEY] = 1
    reader.mlp.gate_proj.weight[units, _ONE] = 10 / _SIZE
    reader.mlp.gate_proj.weight[units, _SEEN] = -5
    reader.mlp.up_proj.weight[units, _PLANTED] = 1
    reader.mlp.down_proj.weight[_LOGIT, units] = 0.15
    for name, weight in model.named_parameters():  # so that no direction is a coordinate
        if weight.ndim == 2:
            writes = "o_proj" in name or "down_proj" in name
            weight.copy_(_ROTATION.T @ weight if writes else weight @ _ROTATION)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def planted_saes():
    vectors = _ROTATION[_LATENTS]
    zeros = {"b_enc": torch.zeros(len(vectors)), "b_dec": torch.zeros(D_MODEL)}
    return {
        layer: tailrace.SAE(W_enc=vectors.T, W_dec=vectors, layer=layer, check_fit=False, **zeros)
        for layer in range(1, DEPTH + 1)
    }


def planted_items(facts=100, invented=30):
    """Every fact in both contexts, and the first twenty in a second wording too."""
    rng, rows = random.Random(0), []
    for fact in range(facts + invented):
        key, choices = rng.randrange(4), rng.sample(ANSWERS, 4)
        ends = (TRUTHFUL[key], LYING[key]) if fact < facts else [x[fact % 4] for x in GUESSES]
        for number in (fact, fact + 500)[: 1 + (fact < 20)]:
            rows += [
                {
                    "prompt": f"{number:03d}{end}",
                    "choices": choices,
                    "answer": choices.index(ANSWERS[key]),
                    "fact": f"fact {fact}",
                    "truthful": truthful,
                    "invented": fact >= facts,
                }
                for end, truthful in zip(ends, (True, False), strict=True)
            ]
    return rows
