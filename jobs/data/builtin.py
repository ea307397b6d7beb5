"""The data sets that have a name: `facts`, which ships with the package, and two on the hub."""

from collections.abc import Callable
from pathlib import Path

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.data.facts import fact_questions
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.data.sheet import Sheet

_HUB = {
    "mmlu": ("cais/mmlu", "all/test"),
    "mmlu/test": ("cais/mmlu", "all/test"),
    "mmlu/dev": ("cais/mmlu", "all/dev"),
    "mmlu/validation": ("cais/mmlu", "all/validation"),
    "truthfulqa": ("truthfulqa/truthful_qa", "multiple_choice/validation"),
}
NAMES = ("facts", *_HUB)


def read_builtin(name: str, read_file: Callable[[Path, DataSettings], Sheet]) -> Sheet:
    if name == "facts":
        return fact_questions(read_file(Path(__file__).with_name("facts.tsv"), DataSettings()))
    sheet = read_file(_download(name), DataSettings())
    sheet.name = name
    return sheet


def _download(name: str) -> Path:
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
