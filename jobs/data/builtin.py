"""The data sets that have a name: `facts`, which ships with the package, and two on the hub."""

from pathlib import Path

from tailrace.engine.errors import ModelError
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
    import huggingface_hub  # here, since it is slow to import

    from tailrace.engine.models.hub import ModelFiles

    repository, split = _HUB[name]
    file = f"{split}-00000-of-00001.parquet"
    # The copy comes first, so that a capture resumes on the data that it began with.
    cached = huggingface_hub.try_to_load_from_cache(repository, file, repo_type="dataset")
    if isinstance(cached, str):
        return Path(cached)
    try:
        return ModelFiles(repository, None, marker=file, repo_type="dataset").path(file)
    except ModelError as error:
        advice = str(error).rpartition("\n")[2]
        raise InputError(
            f"{name} could not be downloaded from the hub. {advice}\nOr fetch {file} from "
            f"{repository}, and pass its path."
        ) from error
