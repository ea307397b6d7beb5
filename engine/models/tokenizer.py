"""Loading a checkpoint's tokenizer, so that its ids are those of its tokenizer.json."""

from typing import Any

from tailrace.engine.errors import ModelError
from tailrace.engine.models.hub import ModelFiles

_TOKENIZER, _CONFIG, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_BESIDE_VOCABULARY = (
    _TEMPLATE,
    "additional_chat_templates/tool_use.jinja",
    "special_tokens_map.json",
    "added_tokens.json",
)


def read_tokenizer(files: ModelFiles, adapter_files: ModelFiles | None = None) -> Any:
    """A transformers tokenizer. What an adapter was saved with comes before its base model's."""
    if adapter_files is None:
        return _load(files, model_files=files)
    owner = adapter_files if adapter_files.optional(_TOKENIZER) else files
    tokenizer = _load(owner, model_files=files)
    if owner is files:
        config = _config(adapter_files)
        for name in ("bos_token", "eos_token"):
            if token := config.get(name):
                setattr(tokenizer, name, token["content"] if isinstance(token, dict) else token)
    template = _chat_template(adapter_files) or _chat_template(files)
    if owner is files or not tokenizer.chat_template:
        tokenizer.chat_template = template
    return tokenizer


def _load(files: ModelFiles, model_files: ModelFiles) -> Any:
    import transformers

    # Without its files, transformers may build an empty tokenizer and say nothing.
    vocabulary = files.first(_TOKENIZER, "tokenizer.model", "vocab.json")
    if vocabulary is None:
        advice = "Save one there with save_pretrained."
        if not (files.local or files.is_online):
            advice = "None is downloaded, and the hub cannot be reached: check the network."
        raise ModelError(f"{files.name} has no tokenizer. {advice}")
    config = _config(files)
    if config.get("auto_map") and not hasattr(transformers, str(config.get("tokenizer_class"))):
        raise ModelError(
            f"The tokenizer of {files.name} needs its own code, and a model's own code is never "
            "run. Use a copy whose tokenizer_class is one that transformers has."
        )
    # AutoTokenizer keeps only the vocabulary of tokenizer.json, and splits text by the rules of
    # the class that the config names. Those differ for SmolLM2 and DeepSeek, among others.
    has_json = vocabulary == _TOKENIZER
    loader: Any = transformers.PreTrainedTokenizerFast if has_json else transformers.AutoTokenizer
    # Given a hub name, transformers would ask the hub again, and wait minutes for an answer.
    for name in _BESIDE_VOCABULARY if has_json else (*_BESIDE_VOCABULARY, "merges.txt"):
        files.optional(name)
    folder = files.path(vocabulary).parent
    try:
        tokenizer = loader.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True, split_special_tokens=False
        )
    except Exception as error:  # the tokenizers library raises a bare Exception for a damaged file
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f"The tokenizer of {files.name} cannot be read: {reason}") from error
    _name_special_tokens(tokenizer, config, model_files.json("config.json"))
    return tokenizer


def _name_special_tokens(tokenizer: Any, config: dict[str, Any], model: dict[str, Any]) -> None:
    """Older checkpoints, such as GPT-2, leave the names of these two to their tokenizer's class."""
    for name in ("bos_token", "eos_token"):
        token = tokenizer.added_tokens_decoder.get(_first(model.get(f"{name}_id")))
        if token and name not in config and getattr(tokenizer, name) is None:
            setattr(tokenizer, name, token.content)


def _first(ids: int | list[int] | None) -> int | None:
    return next(iter(ids), None) if isinstance(ids, list) else ids


def _config(files: ModelFiles) -> dict[str, Any]:
    return files.json(_CONFIG) if files.optional(_CONFIG) else {}


def _chat_template(files: ModelFiles) -> str | dict[str, str] | None:
    if path := files.optional(_TEMPLATE):
        return path.read_text("utf-8")
    templates: str | list[dict[str, str]] | None = _config(files).get("chat_template")
    if isinstance(templates, list):
        return {named["name"]: named["template"] for named in templates}
    return templates
