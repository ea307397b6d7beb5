"""What a page takes from the model's files: the tokenizer, and for the lens the head."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING

from tokenizers import Tokenizer

from tailrace.engine.errors import ModelError
from tailrace.engine.models.hub import ModelFiles
from tailrace.engine.parallel.devices import pick_device
from tailrace.jobs.core.context import Context
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.progress import waiting
from tailrace.jobs.core.token_texts import Speller
from tailrace.jobs.core.translators import Translators
from tailrace.jobs.lens.vocabulary import VocabularyLens
from tailrace.jobs.view.shown import Showable

if TYPE_CHECKING:
    from tailrace.engine.models.checkpoint import Checkpoint

LENS_TOP = 3
# Opening a checkpoint imports transformers and may hash the weights, which takes seconds.
_MOST_ROWS_FOR_LENS, _MOST_BYTES_FOR_LENS = 50_000, 4 << 30


@dataclass(frozen=True)
class StoreModel:
    """The store's model. A page does without what is gone, unless that was asked for."""

    showable: Showable
    notes: list[str] = field(default_factory=list)

    @cached_property
    def speller(self) -> Speller | None:
        """None if the tokenizer cannot be found."""
        if self.showable.settings.model is not None:
            return Speller.of(self._checkpoint.tokenizer)
        try:
            # Read without transformers, whose import would take most of the page's time.
            if path := next(
                filter(None, (x.optional("tokenizer.json") for x in self._files)), None
            ):
                tokenizer = Tokenizer.from_file(str(path))
                lead = tokenizer.encode("a", add_special_tokens=False).ids[-1]
                return Speller(partial(tokenizer.decode, skip_special_tokens=False), lead)
            return Speller.of(self._checkpoint.tokenizer)
        except ModelError:
            self.notes.append(
                "The model's tokenizer was not found, so tokens are shown as their ids. Say where "
                "the model is with --model."
            )
            return None

    @cached_property
    def lens(self) -> VocabularyLens | None:
        """None if it is not to be shown."""
        settings = self.showable.settings
        if settings.lens is None:
            return self._lens_by_default()
        if settings.lens != "none" and not self._layers:
            raise InputError("the lens reads layers, and the store has none to show.")
        return None if settings.lens == "none" else self._open_lens()

    @cached_property
    def lens_layers(self) -> list[int]:
        tuned = self.lens and self.lens.tuned
        layers = [x for x in self._layers if not tuned or x in tuned.layers]
        if self.lens and not layers:
            raise InputError(f"the tuned lens has none of the layers {self._layers}.")
        return layers if self.lens else []

    def _lens_by_default(self) -> VocabularyLens | None:
        if not (self._layers and self.speller):
            return None
        if self.showable.store.n_rows > _MOST_ROWS_FOR_LENS or not self._is_at_hand():
            self.notes.append("The logit lens is left out to save time. --lens some adds it.")
            return None
        try:
            return self._open_lens()
        except (ModelError, InputError) as error:
            self.notes.append(f"The logit lens is left out: {' '.join(str(error).splitlines())}")
            return None

    def _is_at_hand(self) -> bool:
        """Whether the weights are small, and need not be downloaded."""
        if self.showable.settings.model is not None:
            return self._checkpoint.unembedding_weights < _MOST_BYTES_FOR_LENS // 16
        weights = self._files[-1].path("config.json").parent.glob("*.safetensors")
        return 0 < sum(path.stat().st_size for path in weights) <= _MOST_BYTES_FOR_LENS

    def _open_lens(self) -> VocabularyLens:
        store, settings = self.showable.store, self.showable.settings
        tuned = None if settings.tuned is None else Translators.open(settings.tuned, store, [])
        with waiting("loading the head"):
            head = self._checkpoint.head()
        head.normalize(head.norm_weight.new_zeros(1, store.d_model))  # refuses one with no lens
        return VocabularyLens(store, head, tuned, LENS_TOP, str(pick_device(settings.device)))

    @property
    def _layers(self) -> list[int]:
        return [site for site in self.showable.sites if isinstance(site, int)]

    @cached_property
    def _files(self) -> list[ModelFiles]:
        """The adapter's, whose tokenizer comes first, and then the model's."""
        provenance = self.showable.store.provenance
        model = ModelFiles(provenance["model"], provenance.get("revision"), marker="config.json")
        if not (adapter := provenance.get("adapter")):
            return [model]
        return [ModelFiles(adapter, None, marker="adapter_config.json"), model]

    @cached_property
    def _checkpoint(self) -> "Checkpoint":
        return Context(self.showable.store, given_model=self.showable.settings.model).checkpoint
