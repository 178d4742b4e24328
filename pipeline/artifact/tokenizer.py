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


def from_folder(folder: Path) -> dict[str, str]:
    """The metadata for the tokenizer saved in this folder, if there is one."""
    present = [name for name in _FILES if (folder / name).is_file() and (folder / _MAIN).is_file()]
    try:
        return {_PREFIX + name: (folder / name).read_text(encoding="utf-8-sig") for name in present}
    except UnicodeDecodeError as error:
        raise BertfuseError(f"the tokenizer in {folder} is not UTF-8 text: {error}") from error


def beside(model: Path) -> dict[str, str]:
    """Where other exporters leave it: next to the file, or above an `onnx` folder."""
    return from_folder(model.parent) or (from_folder(model.parent.parent) if model.parent.name == "onnx" else {})


def move_to_folder(metadata: dict[str, str], folder: Path) -> None:
    for name in _FILES:
        if _PREFIX + name in metadata:
            folder.mkdir(exist_ok=True)
            (folder / name).write_text(metadata.pop(_PREFIX + name), encoding="utf-8")


def limit(metadata: Mapping[str, str]) -> int | None:
    """The length in tokens at which the model's own library cuts a text."""
    try:
        found = json.loads(metadata.get(_PREFIX + _CONFIG, "{}")).get("model_max_length")
    except (ValueError, AttributeError) as error:
        raise BertfuseError(f"the model's {_CONFIG} cannot be read: {error}") from error
    return found if isinstance(found, int) and 0 < found < _NO_LIMIT else None


def load(metadata: Mapping[str, str]) -> "Tokenizer | None":
    """It neither pads nor truncates."""
    from tokenizers import Tokenizer

    if _PREFIX + _MAIN not in metadata:
        return None
    try:
        tokenizer = Tokenizer.from_str(metadata[_PREFIX + _MAIN])
    except Exception as error:  # the library raises nothing narrower
        raise BertfuseError(f"the model's {_MAIN} cannot be read: {error}") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
