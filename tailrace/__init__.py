"""Tailrace: capture a language model's residuals once, then study them from the store."""

import importlib
import sys
from typing import TYPE_CHECKING

from tailrace.jobs.core.version import VERSION

__version__ = VERSION

# Imported on first use, so that `tailrace --help` and `tailrace info` need no torch.
_MODULES = {
    "InputError": "jobs.core.errors",
    "ModelError": "engine.errors",
    "StoreError": "store.errors",
    "load": "jobs.core.models",
    "Model": "engine.model",
    "Edit": "engine.edits",
    "capture": "jobs.reduce.job",
    "generate": "jobs.generate.job",
    "steering_sweep": "jobs.generate.sweep",
    "open": "jobs.core.store",
    "Store": "jobs.core.store",
    "Result": "jobs.core.result",
    "lens": "jobs.lens.logit_lens",
    "probe": "jobs.probe.job",
    "load_probe": "jobs.probe.direction",
    "pca": "jobs.probe.components",
    "train_lens": "jobs.lens.tuned_lens",
    "view": "jobs.view.job",
    "compare": "jobs.papers.unlocked.compare",
    "report": "jobs.papers.unlocked.report",
    "study": "jobs.papers.unlocked.study",
    "load_sae": "jobs.sae.load",
    "open_saes": "jobs.sae.load",
    "SAE": "jobs.sae.autoencoder",
    "features": "jobs.sae.features",
    "encode_sae": "jobs.sae.encode",
    "train_sae": "jobs.sae.train",
    "patch": "jobs.patching.job",
    "path_patch": "jobs.circuit.paths",
    "logit_attribution": "jobs.circuit.logits",
    "circuit": "jobs.circuit.job",
    "ioi": "jobs.papers.ioi",
    "cks": "jobs.papers.mechelk.cks",
    "audit": "jobs.papers.mechelk.audit",
    "elicit": "jobs.papers.mechelk.elicit",
    "evaluate": "jobs.papers.mechelk.evaluate.job",
    "quirky": "jobs.papers.mechelk.quirky.job",
    "plan": "jobs.plan.job",
    "doctor": "jobs.doctor.job",
}

if TYPE_CHECKING:  # the same names, for editors and type checkers
    from tailrace.engine.edits import Edit as Edit
    from tailrace.engine.errors import ModelError as ModelError
    from tailrace.engine.model import Model as Model
    from tailrace.jobs.circuit.job import circuit as circuit
    from tailrace.jobs.circuit.logits import logit_attribution as logit_attribution
    from tailrace.jobs.circuit.paths import path_patch as path_patch
    from tailrace.jobs.core.errors import InputError as InputError
    from tailrace.jobs.core.models import load as load
    from tailrace.jobs.core.result import Result as Result
    from tailrace.jobs.core.store import Store as Store
    from tailrace.jobs.core.store import open as open
    from tailrace.jobs.doctor.job import doctor as doctor
    from tailrace.jobs.generate.job import generate as generate
    from tailrace.jobs.generate.sweep import steering_sweep as steering_sweep
    from tailrace.jobs.lens.logit_lens import lens as lens
    from tailrace.jobs.lens.tuned_lens import train_lens as train_lens
    from tailrace.jobs.papers.ioi import ioi as ioi
    from tailrace.jobs.papers.mechelk.audit import audit as audit
    from tailrace.jobs.papers.mechelk.cks import cks as cks
    from tailrace.jobs.papers.mechelk.elicit import elicit as elicit
    from tailrace.jobs.papers.mechelk.evaluate.job import evaluate as evaluate
    from tailrace.jobs.papers.mechelk.quirky.job import quirky as quirky
    from tailrace.jobs.papers.unlocked.compare import compare as compare
    from tailrace.jobs.papers.unlocked.report import report as report
    from tailrace.jobs.papers.unlocked.study import study as study
    from tailrace.jobs.patching.job import patch as patch
    from tailrace.jobs.plan.job import plan as plan
    from tailrace.jobs.probe.components import pca as pca
    from tailrace.jobs.probe.direction import load_probe as load_probe
    from tailrace.jobs.probe.job import probe as probe
    from tailrace.jobs.reduce.job import capture as capture
    from tailrace.jobs.sae.autoencoder import SAE as SAE
    from tailrace.jobs.sae.encode import encode_sae as encode_sae
    from tailrace.jobs.sae.features import features as features
    from tailrace.jobs.sae.load import load_sae as load_sae
    from tailrace.jobs.sae.load import open_saes as open_saes
    from tailrace.jobs.sae.train import train_sae as train_sae
    from tailrace.jobs.view.job import view as view
    from tailrace.store.errors import StoreError as StoreError
else:
    __all__ = list(_MODULES)

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'tailrace' has no attribute {name!r}")
        return getattr(importlib.import_module(f"tailrace.{_MODULES[name]}"), name)

    def __dir__():
        return __all__


if "ipykernel" in sys.modules:
    from tailrace.notebook import adapt

    adapt()
