"""The data sets that have a name: `facts`, which ships with the package, and two on the hub."""

from pathlib import Path

from tailrace.jobs.core.errors import InputError

_HUB = {
    "mmlu": ("cais/mmlu", "all/test"),
    "mmlu/test": ("cais/mmlu", "all/test"),
    "mmlu/dev": ("cais/mmlu", "all/dev"),
    "mmlu/validation": ("cais/mmlu", "all/validation"),
    "truthfulqa": ("truthfulqa/truthful_qa", "multiple_choice/validation"),
}
NAMES = ("facts", *_HUB)


def download(name: str) -> Path:
    """Fetch one of the data sets on the hub, unless it is in the hub's cache."""
    import huggingface_hub

    repository, split = _HUB[name]
    file = f"{split}-00000-of-00001.parquet"
    # With no network, the hub's client would retry for minutes before it used its copy.
    cached = huggingface_hub.try_to_load_from_cache(repository, file, repo_type="dataset")
    if isinstance(cached, str):
        return Path(cached)
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file, repo_type="dataset"))
    except Exception as error:  # the hub's client lets its HTTP library's own errors through
        raise InputError(
            f"{name} could not be downloaded from the hub ({type(error).__name__}). Check the "
            f"connection, or fetch {file} from {repository} and pass its path."
        ) from error
