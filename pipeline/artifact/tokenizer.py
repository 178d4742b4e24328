"""The tokenizer, which travels in the ONNX file's metadata and ends up in the engine folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.plugins.errors import BertfuseError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_MAIN, _CONFIG = "tokenizer.json", "tokenizer_config.json"
_NO_LIMIT = 10**9  # transformers writes 1e30
_FILES = (_MAIN, _CONFIG, "special_tokens_map.json")
_PREFIX = "bertfuse.tokenizer/"
MAIN_KEY, CONFIG_KEY = _PREFIX + _MAIN, _PREFIX + _CONFIG


def from_folder(folder: Path) -> dict[str, str]:
    """The metadata for the tokenizer saved in this folder, if there is one."""
    present = [name for name in _FILES if (folder / name).is_file() and (folder / _MAIN).is_file()]
    try:
        return {_PREFIX + name: (folder / name).read_text(encoding="utf-8-sig") for name in present}
    except UnicodeDecodeError as error:
        raise BertfuseError(f"the tokenizer in {folder} is not UTF-8 text: {error}") from error


def move_to_folder(metadata: dict[str, str], folder: Path) -> None:
    for name in _FILES:
        if _PREFIX + name in metadata:
            folder.mkdir(exist_ok=True)
            (folder / name).write_text(metadata.pop(_PREFIX + name), encoding="utf-8")


def as_limit(model_max_length: object) -> int | None:
    return model_max_length if isinstance(model_max_length, int) and 0 < model_max_length < _NO_LIMIT else None


def limit(metadata: Mapping[str, str]) -> int | None:
    """The length in tokens at which the model's own library cuts a text."""
    try:
        found = json.loads(metadata.get(CONFIG_KEY, "{}")).get("model_max_length")
    except (ValueError, AttributeError) as error:
        raise BertfuseError(f"the model's {_CONFIG} cannot be read: {error}") from error
    return as_limit(found)


def load(metadata: Mapping[str, str]) -> "Tokenizer | None":
    """It neither pads nor truncates."""
    from tokenizers import Tokenizer

    if MAIN_KEY not in metadata:
        return None
    try:
        tokenizer = Tokenizer.from_str(metadata[MAIN_KEY])
    except Exception as error:  # the library raises nothing narrower
        raise BertfuseError(f"the model's {_MAIN} cannot be read: {error}") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
