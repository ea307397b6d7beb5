"""Fused blocks: their norm, rotary and gate kernels, what is swapped, and merged products."""

import copy

import pytest
import torch
import transformers
from torch import nn

from tailrace.engine.attention import attend_over
from tailrace.engine.models.build import whole_model
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.models.fused import FusedMLP, FusedRMSNorm, fuse
from tailrace.engine.models.random_weights import RandomCheckpoint, Untrained
from tailrace.engine.models.weights import Weights
from tailrace.engine.parallel.devices import pick_device
from tailrace.kernels import checks, gate, rms_norm, rotary
from tailrace.kernels.linear import linear
from tests import models
from tests.gpus import GPUS
from tests.pretend_gpu.counts import counting

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
DEVICES = ["cpu", *GPUS]
ROWS = 17
TINY = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "vocab_size": 50}


@pytest.fixture(autouse=True)
def nothing_falls_back():
    checks.forget()
    yield
    assert not [verdict for verdict in checks.verdicts() if verdict.fault and not verdict.missing]


def with_gradient(function, x, *others):
    x = x.detach().requires_grad_()
    y = function(x, *others)
    return y, torch.autograd.grad(y, x, torch.linspace(-1, 2, y.numel()).view(y.shape).to(y))[0]


def assert_close(actual, expected, dtype):
    # A few roundings of the type, or the sums of float32.
    assert models.relative_error(actual.detach(), expected.detach()) < max(
        1e-5, 2 * torch.finfo(dtype).eps
    )


def block_function(weights, dtype):
    """Block 1 as a function of the rows of one prompt."""
    positions, device = torch.arange(ROWS), weights.like.device
    attend = attend_over(positions.numpy() * 0 + ROWS, positions.numpy(), device)
    inputs = weights.inputs(positions.to(device), positions.to(device), dtype, embed=False)
    return lambda x: weights.run_block(1, x, inputs, attend)


def eager_block(model):
    """The same in stock transformers: the first block's input is replaced, and its output read."""
    block = models.blocks_of(model)[0]

    def run(x):
        outputs = []
        with (
            block.register_forward_pre_hook(lambda _, args: (x[None], *args[1:])),
            block.register_forward_hook(lambda _, __, y: outputs.append(y[0])),
        ):
            model(torch.zeros(1, ROWS).long(), use_cache=False)
        return outputs[0]

    return run


def load(folder, device, dtype=F32, adapter=None):
    return Weights(Checkpoint(folder, adapter=adapter), range(2), pick_device(device), dtype)


def rows(d_model=models.D_MODEL):
    return torch.randn(ROWS, d_model, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("device", DEVICES[:2])
@pytest.mark.parametrize("family", models.FAMILIES)
def test_a_block_and_its_gradient_equal_transformers(checkpoint, family, device):
    ours = block_function(load(checkpoint(family), device), F32)
    expected = with_gradient(eager_block(models.load_eager(checkpoint(family))), rows())
    assert_close(ours(rows().to(device)), expected[0], F32)
    for actual, wanted in zip(with_gradient(ours, rows().to(device)), expected, strict=True):
        assert_close(actual, wanted, F32)
    used = {verdict.name for verdict in checks.verdicts()}
    assert ("rotary embedding" in used) == (family != "gpt2")
    assert ("RMS norm" in used) == (not family.startswith("gpt"))
    assert ("SwiGLU gate" in used) == (not family.startswith(("gpt", "gemma")))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("targets", [["q_proj", "v_proj", "up_proj"], ["k_proj", "down_proj"]])
def test_adapters_on_some_parts_of_a_merged_product(checkpoint, tmp_path, targets, device):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=3, target_modules=targets, rank_pattern={targets[1]: 5}, init_lora_weights=False
    )
    tuned = peft.get_peft_model(models.load_eager(checkpoint("qwen2")), config)
    tuned.save_pretrained(tmp_path)
    ours = block_function(load(checkpoint("qwen2"), device, adapter=tmp_path), F32)
    expected = with_gradient(eager_block(tuned.base_model.model), rows())
    for actual, wanted in zip(with_gradient(ours, rows().to(device)), expected, strict=True):
        assert_close(actual, wanted, F32)


@pytest.mark.parametrize("device", DEVICES[:2])
@pytest.mark.parametrize("family", ["qwen2", "gemma2", "gpt2"])
def test_half_precision_weights_also_run_in_float32(checkpoint, family, device):
    folder = checkpoint(family, dtype=BF16)
    weights, exact = load(folder, device, BF16), eager_block(models.load_eager(folder))
    expected = with_gradient(exact, rows())
    found = with_gradient(block_function(weights, F32), rows().to(device))
    for actual, wanted in zip(found, expected, strict=True):
        assert_close(actual, wanted, F32)
    half = rows().bfloat16()
    assert_close(block_function(weights, BF16)(half.to(device)), exact(half.float()), BF16)


def test_a_backward_pass_keeps_no_widened_weight():
    weight, kept = torch.randn(5, 3).bfloat16(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        linear(torch.randn(2, 3, requires_grad=True), weight)
    assert [tensor.data_ptr() for tensor in kept] == [weight.data_ptr()]


@pytest.mark.parametrize("device", DEVICES[:2])
def test_hooks_inside_a_block_see_and_change_what_they_do_in_transformers(checkpoint, device):
    paths = ["input_layernorm", "self_attn.k_proj", "mlp.gate_proj", "mlp.act_fn", "mlp.down_proj"]
    weights, model = load(checkpoint(), device), models.load_eager(checkpoint())

    def hooked(block, run, x):
        seen = []
        for path in paths:
            block.get_submodule(path).register_forward_hook(
                lambda _, __, y: seen.append(y) or 2 * y
            )
        return run(x), *seen

    ours = hooked(weights.blocks[1], block_function(weights, F32), rows().to(device))
    theirs = hooked(models.blocks_of(model)[0], eager_block(model), rows())
    for actual, expected in zip(ours, theirs, strict=True):
        assert_close(actual, expected, F32)


def test_merging_holds_each_weight_once_and_leaves_transformers_alone(checkpoint):
    from transformers.models.llama import modeling_llama

    before = modeling_llama.apply_rotary_pos_emb, modeling_llama.LlamaAttention.forward
    block = load(checkpoint(), "cpu").blocks[1]
    stock = models.blocks_of(models.load_eager(checkpoint()))[0]
    held = sum(tensor.untyped_storage().nbytes() for tensor in block.state_dict().values())
    assert held == sum(parameter.nbytes for parameter in stock.parameters())
    assert before == (modeling_llama.apply_rotary_pos_emb, modeling_llama.LlamaAttention.forward)


@pytest.mark.gpu
@pytest.mark.pretend
def test_a_block_is_four_products_and_one_launch_each_for_rotary_and_gate():
    device = torch.device("cuda", 0)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    weights = Weights(RandomCheckpoint("Llama-3-8B", **TINY), range(2), device, BF16)
    held, peak = torch.cuda.memory_allocated() - before, torch.cuda.max_memory_allocated() - before
    assert peak < 1.4 * held
    run, x = block_function(weights, BF16), rows(64).to(device, BF16)
    run(x)
    with counting() as counts:
        run(x)
    kernels = "mm", "_triton_rope_strided", "_swiglu_fused_gate_up_forward_kernel"
    assert [len(counts.of("launch", what=name)) for name in kernels] == [4, 1, 1], counts
    assert not counts.of("wait"), counts


# What must be swapped in each: norms, the MLP, the rotary embedding.
OTHER_FAMILIES = {
    "cohere": (False, True, False),  # its norm subtracts the mean, and it rotates neighbours
    "olmo2": (True, True, True),
    "gemma": (True, False, True),  # 1 + weight, and GELU
    "glm4": (True, False, False),  # its gate and up are one map already, and it rotates neighbours
    "stablelm": (False, True, False),  # layer norm, and its function takes only part of a head
    "nemotron": (False, False, True),
}


@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_only_what_computes_the_same_is_swapped(family):
    sizes = TINY | {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(family, head_dim=16, **sizes)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    stock = model.requires_grad_(False).layers[0]
    angles = model.rotary_emb(torch.empty(0), torch.arange(ROWS)[None])
    fuse(block := copy.deepcopy(stock), angles, d_head=16)
    swapped = (
        any(isinstance(module, FusedRMSNorm) for module in block.modules()),
        isinstance(block.mlp, FusedMLP),
        type(block.self_attn) is not type(stock.self_attn),
    )
    assert swapped == OTHER_FAMILIES[family]
    block.mlp = stock.mlp  # a fused one runs only once its products are loaded
    outputs = (each(rows(64)[None], position_embeddings=angles) for each in (block, stock))
    assert_close(*outputs, F32)


def test_a_clamped_gate_and_a_norm_with_eps_outside_the_root_are_left_alone():
    from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

    class Clamped(LlamaMLP):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=7)) * self.up_proj(x))

    class Outside(LlamaRMSNorm):
        def forward(self, x):
            return self.weight * x / (x.square().mean(-1, True).sqrt() + self.variance_epsilon)

    block = nn.Sequential(Clamped(transformers.LlamaConfig(**TINY)), Outside(64))
    fuse(block, None, d_head=2)
    assert list(map(type, block)) == [Clamped, Outside]


@pytest.mark.parametrize("device", DEVICES[:2])
@pytest.mark.parametrize("dtype", [F32, F16, BF16])
@pytest.mark.parametrize("plus_one", [False, True])
def test_rms_norm_equals_float64(device, dtype, plus_one):
    x, weight = rows(577).to(dtype), (rows(577)[0] / 8 + (0 if plus_one else 1)).to(dtype)
    x[0, 0] = 19_000
    wide = x.double()
    expected = wide / (wide.square().mean(1, True) + 0.01).sqrt() * (weight.double() + plus_one)
    actual = rms_norm.rms_norm(x.to(device), weight.to(device), eps=0.01, plus_one=plus_one)
    assert actual.dtype == dtype
    assert_close(actual, expected, dtype)


def through_liger(heads, d_head, width, d_mlp, dtype, rope, swiglu):
    """Outputs and gradients of both operations, on slices of a merged product."""
    angles = rows(width // 2).repeat(1, 2)
    cos, sin = angles.cos().half().to(dtype), angles.sin().half().to(dtype)

    def rotate(qkv):
        return torch.cat(rope(*qkv.split([*heads, 1], 2)[:2], cos, sin), 2)

    qkv = rows((sum(heads) + 1) * d_head).view(1, ROWS, -1, d_head).half().to(dtype)
    gate_and_up = rows(2 * d_mlp)[None].half().to(dtype)
    return *with_gradient(rotate, qkv), *with_gradient(swiglu, gate_and_up)


@pytest.mark.parametrize(
    ("sizes", "dtype"), [(((3, 1), 12, 12, 80), F32), (((2, 2), 20, 6, 129), F16)]
)
def test_ligers_kernels_as_we_call_them_equal_float64(sizes, dtype):
    pytest.importorskip("liger_kernel")
    from tests.kernels.compiling import interpreting

    with interpreting():
        found = through_liger(*sizes, dtype, rotary.with_liger, gate.with_liger)
    expected = through_liger(*sizes, torch.float64, rotary.reference, gate.reference)
    for actual, wanted in zip(found, expected, strict=True):
        assert_close(actual.flatten(2), wanted.flatten(2), dtype)


@pytest.mark.parametrize("arch", [80, 90])
def test_ligers_kernels_compile_without_spills_for_llama_3(arch):
    pytest.importorskip("liger_kernel")
    from tests.kernels.compiling import compiling

    with compiling(arch) as kernels:
        through_liger((32, 8), 128, 128, 14336, BF16, rotary.with_liger, gate.with_liger)
    assert len(kernels) == 4


@pytest.mark.parametrize("device", DEVICES[1:2])
def test_random_weights_are_the_same_on_every_device_and_by_every_road(device):
    random = RandomCheckpoint("Llama-3-8B", **TINY)
    like, head = torch.empty(0, device=device, dtype=BF16), random.head()
    assert torch.equal(
        random.tensor("model.norm.weight", [64], like).cpu().float(), head.norm_weight
    )
    assert torch.equal(random.tensor("lm_head.weight", [50, 64], like).cpu().float(), head.unembed)
    assert torch.linalg.matrix_rank(head.unembed) == 50


@pytest.mark.parametrize("family", [None, "qwen2", "gemma2", "gpt2"])
def test_the_whole_model_has_the_engines_weights(checkpoint, family):
    random = RandomCheckpoint("Llama-3-8B", **TINY)
    source, cpu = (
        Untrained(Checkpoint(checkpoint(family))) if family else random,
        pick_device("cpu"),
    )
    weights, ids = Weights(source, range(2), cpu, F32), torch.arange(ROWS)
    model = whole_model(source, cpu, F32)
    residuals, _ = models.eager_pass(model, ids)
    assert_close(
        block_function(weights, F32)(weights.inputs(ids, ids, F32).hidden), residuals[1], F32
    )
    assert torch.equal(model.get_output_embeddings().weight, weights.head.unembed)
