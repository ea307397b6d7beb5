"""The settings of the vLLM back end. This module works without vLLM."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING, Any, Self

from tailrace.engine.errors import ModelError
from tailrace.engine.sites import Site
from tailrace.engine.vllm.errors import NO_EDITS, require_layers

if TYPE_CHECKING:
    from tailrace.engine.models.checkpoint import Checkpoint
    from tailrace.engine.parallel.placement import Placement
    from tailrace.engine.parallel.schedule import Schedule

TESTED = "0.36"  # the `vllm` extra has the same bounds
_INSTALL = "In Tailrace's folder, and best in a new environment, run: pip install '.[vllm]'"
# Only settings of speed and memory: a store would not know of one that changed its values.
_OPTIONS = (
    "block_size",
    "cpu_offload_gb",
    "disable_custom_all_reduce",
    "enable_prefix_caching",
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
    "max_model_len",
    "max_num_batched_tokens",
    "max_num_seqs",
)


@dataclass(frozen=True, kw_only=True)
class VllmSettings:
    """The keywords of `load` that only vLLM takes."""

    tensor_parallel: int = 1
    vllm_options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not (isinstance(self.tensor_parallel, int) and self.tensor_parallel >= 1):
            raise ModelError(
                f"tensor_parallel must be a whole number from 1, not {self.tensor_parallel!r}."
            )
        if not isinstance(self.vllm_options, Mapping) or self.vllm_options.keys() - set(_OPTIONS):
            raise ModelError(
                f"vllm_options cannot be {self.vllm_options!r}.\nIt maps any of "
                f"{', '.join(_OPTIONS)} to a value."
            )

    @classmethod
    def of(
        cls, backend: str, tensor_parallel: int | None, options: Mapping[str, Any] | None
    ) -> Self | None:
        """The settings that these options give, or None for the native back end."""
        if backend == "vllm":
            split = 1 if tensor_parallel is None else tensor_parallel
            return cls(tensor_parallel=split, vllm_options=options or {})
        if backend != "native":
            raise ModelError(f"There is no {backend} back end. Use native or vllm.")
        if tensor_parallel not in (None, 1) or options:
            raise ModelError("--tensor-parallel and --vllm-options need --backend vllm.")
        return None

    def check_runs(self, *, edited: bool = False, sites: Iterable[Site] = ()) -> None:
        """Refuse edits, sites that are no layers, and an environment without the tested vLLM."""
        require_layers(sites)
        if edited:
            raise ModelError(NO_EDITS)
        try:
            found = version("vllm")
        except PackageNotFoundError:
            raise ModelError(f"--backend vllm needs the vllm extra.\n{_INSTALL}") from None
        if not found.startswith(f"{TESTED}."):
            raise ModelError(f"vLLM {found} is untested: Tailrace needs {TESTED}.\n{_INSTALL}")

    def schedule(self, checkpoint: "Checkpoint", placement: "Placement") -> "Schedule":
        """Start vLLM, unless it cannot run this model."""
        self._check_model(checkpoint, placement.stages or 1)
        self.check_runs()
        from tailrace.engine.vllm.schedule import VllmSchedule  # Ray is slow to import

        return VllmSchedule(checkpoint, placement, self.tensor_parallel, self.vllm_options)

    def _check_model(self, checkpoint: "Checkpoint", stages: int) -> None:
        from tailrace.engine.plain.lengths import LengthGroups
        from tailrace.engine.selfcheck.verdict import habits_of

        name, heads = checkpoint.name, getattr(checkpoint.config, "num_attention_heads", 0)
        if checkpoint.in_memory:
            raise ModelError("vLLM reads a model's files. Save this one, or use --backend native.")
        if LengthGroups.of(checkpoint.config).group(checkpoint.context):
            raise ModelError(
                f"vLLM would give every prompt of {name} the rotary angles of the longest that it "
                "can take, which transformers does not. Use --backend native."
            )
        if checkpoint.adapter:
            raise ModelError(
                "--backend vllm takes no adapter. Merge it with PEFT's merge_and_unload and load "
                "the saved model, or use --backend native."
            )
        if not getattr(checkpoint.config, "scale_attn_weights", True):
            raise ModelError(
                f"vLLM would ignore scale_attn_weights of {name}. Use --backend native."
            )
        if stages > checkpoint.depth:
            raise ModelError(f"{name} has {checkpoint.depth} blocks: use fewer stages.")
        if heads % self.tensor_parallel:
            raise ModelError(f"--tensor-parallel must divide the {heads} heads of {name}.")
        habits_of(checkpoint)  # refuses a model that is not causal
        checkpoint.head([])  # refuses a quantised unembedding
