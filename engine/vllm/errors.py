"""What the vLLM back end refuses both before it starts and while it runs."""

from collections.abc import Iterable

from tailrace.engine.errors import ModelError
from tailrace.engine.sites import Site

NO_EDITS = "vLLM cannot edit residuals or take gradients. Use --backend native for this."


def require_layers(sites: Iterable[Site]) -> None:
    """Refuse every site but a layer, since vLLM's blocks are not transformers' modules."""
    for site in sites:
        if isinstance(site, str):
            raise ModelError(
                f"vLLM reads only layers of the residual stream. For {site}, use --backend native."
            )
