"""A model's files, on the Hub or in a folder, and the checks that come before any of its weights are loaded."""

import copy
import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES
from transformers.utils import cached_file

from pipeline.plugins.errors import BertfuseError, first_line

ADAPTER = "adapter_config.json"
MAX_LAYERS = 256
_TOKENIZER_FILES = (
    "tokenizer.json",
    "vocab.txt",
    "vocab.json",
    "sentencepiece.bpe.model",
    "sentencepiece.model",
    "spiece.model",
    "spm.model",
)
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_FEW_PARAMETERS = 2**28


@dataclass(frozen=True)
class Source:
    name: str
    subfolder: str = ""

    def file(self, name: str) -> Path | None:
        try:
            found = cached_file(self.name, name, subfolder=self.subfolder)
        except (OSError, ValueError):
            return None
        return Path(found) if found else None

    def json(self, name: str) -> Any:
        """Empty if there is no such file."""
        return self.attempt(name, lambda: json.loads(path.read_bytes()) if (path := self.file(name)) else {})

    def inside(self, path: str) -> "Source":
        if Path(path).is_absolute() or ".." in Path(path).parts:
            raise BertfuseError(f"'{self.name}' keeps a module at '{path}', outside its folder")
        return Source(self.name, "/".join(Path(self.subfolder, path).parts))

    @property
    def has_tokenizer(self) -> bool:
        return any(map(self.file, _TOKENIZER_FILES))

    @property
    def base(self) -> "Source":
        """The model that a LoRA adapter changes. Any other model is its own base."""
        if not (adapter := self.json(ADAPTER)):
            return self
        try:
            import peft  # noqa: F401
        except ImportError as error:
            raise BertfuseError(f"'{self.name}' is an adapter, which needs peft: `pip install peft`") from error
        if "num_virtual_tokens" in adapter:
            raise BertfuseError(f"'{self.name}' is a {adapter.get('peft_type')} adapter, which cannot be merged")
        if not adapter.get("base_model_name_or_path"):
            raise BertfuseError(f"the {ADAPTER} of '{self.name}' has no base_model_name_or_path")
        return Source(str(adapter["base_model_name_or_path"]))

    def needs_code(self) -> BertfuseError:
        return BertfuseError(f"'{self.name}' needs its own Python code, which bertfuse never runs: export it yourself")

    def attempt(self, what: str, load: Callable[[], Any]) -> Any:
        try:
            return load()
        except BertfuseError:
            raise
        except Exception as error:  # each of the Hub's, the config's and the weights' libraries has its own errors
            if "trust_remote_code" in str(error):
                raise self.needs_code() from error
            raise BertfuseError(
                f"cannot load the {what} of '{self.name}' (a Hub name or a local folder): {first_line(error)}"
            ) from error


def require_few_layers(name: str, config: Any) -> None:
    layers = max(getattr(config, "num_hidden_layers", 0), getattr(config, "num_hidden_groups", 0))
    if layers * max(getattr(config, "inner_group_num", 1), 1) > MAX_LAYERS:  # the last two are ALBERT's
        raise BertfuseError(f"the config of '{name}' asks for more than {MAX_LAYERS} layers, which is the limit")


def _weight_files(source: Source) -> set[str]:
    for file in _WEIGHT_FILES:
        if source.file(file):
            return {file}
        if index := source.json(f"{file}.index.json"):
            return set(index["weight_map"].values())
    return set()


def _require_weights_to_fill(source: Source, config: Any) -> None:
    """transformers makes whatever the config asks for and the files lack, before it tells."""
    require_few_layers(source.name, config)
    files = source.attempt("weights", lambda: _weight_files(source))
    if outside := [file for file in files if Path(str(file)).name != file]:
        raise BertfuseError(f"'{source.name}' keeps weights at '{outside[0]}', which is not a file of its folder")
    with torch.device("meta"):
        make = functools.partial(
            transformers.AutoModel.from_config, attn_implementation="eager", trust_remote_code=False
        )
        count = source.attempt("config", lambda: make(copy.deepcopy(config))).num_parameters()
    stored = sum(path.stat().st_size for path in map(source.file, files) if path)
    if count > max(stored, _FEW_PARAMETERS):
        raise BertfuseError(
            f"the config of '{source.name}' asks for {count} weights, but its files hold {stored} bytes"
        )


def _obstacle(config: Any) -> str | None:
    """Why the model is not one stack of attention and feed-forward layers over text."""
    if getattr(config, "is_encoder_decoder", False) or getattr(config, "add_cross_attention", False):
        return "has a decoder that reads an encoder"
    if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return "is set up as a decoder (is_decoder)" if getattr(config, "is_decoder", False) else None
    if config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or config.get_text_config() is not config:
        return "is not a model of text alone"
    if any(getattr(config, name, None) for name in ("num_experts", "num_local_experts", "n_routed_experts")):
        return "is a mixture of experts"
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"has layers of the kind {min(others)}"
    if not getattr(config, "num_attention_heads", None):
        return "has no attention"
    return None if getattr(config, "max_position_embeddings", 0) > 0 else "does not say how many tokens it takes"


def encoder_config(source: Source) -> Any:
    """The config of a model that may be loaded. An adapter without one has its base model's."""
    base = source.base
    own = source if source.file("config.json") else base
    load = transformers.AutoConfig.from_pretrained
    config = own.attempt("config", lambda: load(own.name, subfolder=own.subfolder, trust_remote_code=False))
    if obstacle := _obstacle(config):
        raise BertfuseError(
            f"'{source.name}' ({config.model_type}) {obstacle}: bertfuse compiles text encoders such as BERT, "
            "XLM-R, ModernBERT and DeBERTa, and language models such as Qwen3 that embed or score texts"
        )
    _require_weights_to_fill(base, config)
    return config


def no_weights(source: Source, missing: list[str], task: str) -> BertfuseError:
    return BertfuseError(
        f"'{source.name}' has no weights for {', '.join(missing[:4])}{', ...' * (len(missing) > 4)}, "
        f"which {task} needs: choose a model trained for it, or another --task"
    )
