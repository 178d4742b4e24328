"""Loads a HuggingFace model for a task, with no remote code and nothing left at random values."""

import copy
import functools
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES
from transformers.utils import cached_file

from pipeline.artifact import tokenizer
from pipeline.plugins.errors import BertfuseError, first_line

# For each task: the end of its architectures' names, and its outputs.
_HEADS = {
    "sequence-classification": ("ForSequenceClassification", ["logits"]),
    "token-classification": ("ForTokenClassification", ["logits"]),
    "question-answering": ("ForQuestionAnswering", ["start_logits", "end_logits"]),
    "hidden-states": ("", ["last_hidden_state", "pooler_output"]),
}
_TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "sentencepiece.bpe.model", "spiece.model")
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
MAX_LAYERS = 256
_FEW_PARAMETERS = 2**28


class Wrapper(torch.nn.Module):
    """Tensors in and out by position, which is what the exporter wants."""

    def __init__(self, model: torch.nn.Module, inputs: list[str], outputs: list[str], takes_dict: bool) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs, self.takes_dict = model, inputs, outputs, takes_dict

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        features = dict(zip(self.inputs, tensors, strict=True))
        results = self.model(features) if self.takes_dict else self.model(**features, return_dict=True)
        return tuple(results[name] for name in self.outputs)


@dataclass(frozen=True)
class Loaded:
    module: Wrapper
    task: str
    config: Any
    tokenizer: dict[str, str]  # as metadata; empty if the model has none


def _needs_code(name: str) -> BertfuseError:
    return BertfuseError(f"'{name}' needs its own Python code, which bertfuse never runs: export it yourself")


def _attempt(name: str, what: str, load: Callable[[], Any]) -> Any:
    try:
        return load()
    except Exception as error:  # each of the Hub's, the config's and the weights' libraries has its own errors
        if "trust_remote_code" in str(error):
            raise _needs_code(name) from error
        reason = first_line(error)
        raise BertfuseError(f"cannot load the {what} of '{name}' (a Hub name or a local folder): {reason}") from error


def _has_file(name: str, file: str) -> bool:
    try:
        return cached_file(name, file) is not None
    except OSError:
        return False


def require_few_layers(name: str, config: Any) -> None:
    layers = max(getattr(config, "num_hidden_layers", 0), getattr(config, "num_hidden_groups", 0))
    if layers * max(getattr(config, "inner_group_num", 1), 1) > MAX_LAYERS:  # the last two are ALBERT's
        raise BertfuseError(f"the config of '{name}' asks for more than {MAX_LAYERS} layers, which is the limit")


def _weight_files(name: str) -> set[str]:
    for file in _WEIGHT_FILES:
        if _has_file(name, file):
            return {file}
        if _has_file(name, index := f"{file}.index.json"):
            return set(json.loads(Path(cached_file(name, index)).read_bytes())["weight_map"].values())
    return set()


def _require_weights_to_fill(name: str, config: Any) -> None:
    """transformers makes whatever the config asks for and the files lack, before it tells."""
    require_few_layers(name, config)
    files = _attempt(name, "weights", lambda: _weight_files(name))
    if outside := [file for file in files if Path(str(file)).name != file]:
        raise BertfuseError(f"'{name}' keeps weights at '{outside[0]}', which is not a file of its folder")
    with torch.device("meta"):
        make = functools.partial(
            transformers.AutoModel.from_config, attn_implementation="eager", trust_remote_code=False
        )
        count = _attempt(name, "config", lambda: make(copy.deepcopy(config))).num_parameters()
    stored = _attempt(name, "weights", lambda: sum(Path(cached_file(name, file)).stat().st_size for file in files))
    if count > max(stored, _FEW_PARAMETERS):
        raise BertfuseError(f"the config of '{name}' asks for {count} weights, but its files hold {stored} bytes")


def _task_of(name: str, config: Any) -> str:
    task = next(task for task, (end, _) in _HEADS.items() if any(a.endswith(end) for a in config.architectures or [""]))
    return "sentence-embedding" if task == "hidden-states" and _has_file(name, "modules.json") else task


def _load_tokenizer(name: str, own: Any) -> tuple[dict[str, str], list[str] | None]:
    """`own` is a sentence-transformers model's, which has that model's length limit and lower-casing."""
    if not any(_has_file(name, file) for file in _TOKENIZER_FILES):
        return {}, None
    loaded = own or _attempt(
        name, "tokenizer", lambda: transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    )
    with tempfile.TemporaryDirectory() as folder:
        loaded.save_pretrained(folder)
        return tokenizer.from_folder(Path(folder)), loaded.model_input_names


def _load_head(name: str, task: str) -> tuple[torch.nn.Module, list[str]]:
    ending, outputs = _HEADS[task]
    options = {"trust_remote_code": False, "weights_only": True, "dtype": torch.float32, "output_loading_info": True}
    kind = getattr(transformers, f"AutoModel{ending}")
    model, info = _attempt(name, "weights", lambda: kind.from_pretrained(name, attn_implementation="eager", **options))
    missing = sorted(info["missing_keys"])
    if task == "hidden-states" and (getattr(model, "pooler", None) is None or any("pooler" in key for key in missing)):
        outputs, missing = outputs[:1], [key for key in missing if "pooler" not in key]
    if missing:
        raise BertfuseError(
            f"'{name}' has no weights for {', '.join(missing[:4])}{', ...' * (len(missing) > 4)}, "
            f"which {task} needs: choose a model trained for it, or another --task"
        )
    return model, outputs


def _load_sentence_model(name: str) -> torch.nn.Module:
    from sentence_transformers import SentenceTransformer

    def modules() -> list[tuple[str, Path]]:
        listed = json.loads(Path(cached_file(name, "modules.json")).read_bytes())
        return [(str(each["type"]), Path(each["path"])) for each in listed]

    for kind, path in _attempt(name, "modules", modules) if _has_file(name, "modules.json") else []:
        if not kind.startswith("sentence_transformers."):
            raise _needs_code(name)
        if path.is_absolute() or ".." in path.parts:
            raise BertfuseError(f"'{name}' keeps a module at '{path}', outside its folder")
    _load_head(name, "hidden-states")  # sentence-transformers would fill missing weights at random
    options = {"attn_implementation": "eager", "dtype": torch.float32}
    return _attempt(
        name, "modules", lambda: SentenceTransformer(name, device="cpu", trust_remote_code=False, model_kwargs=options)
    )


def load(name: str, task: str) -> Loaded:
    config = _attempt(name, "config", lambda: transformers.AutoConfig.from_pretrained(name, trust_remote_code=False))
    decodes = getattr(config, "is_decoder", False) or getattr(config, "is_encoder_decoder", False)
    if decodes or config.model_type not in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        raise BertfuseError(
            f"'{name}' ({config.model_type}) is a decoder or another kind of model: "
            "bertfuse compiles text encoders such as BERT, RoBERTa, DistilBERT, ELECTRA, ALBERT and MPNet"
        )
    _require_weights_to_fill(name, config)
    task = _task_of(name, config) if task == "auto" else task
    embeds = task == "sentence-embedding"
    model, outputs = (_load_sentence_model(name), ["sentence_embedding"]) if embeds else _load_head(name, task)
    metadata, produced = _load_tokenizer(name, model.tokenizer if embeds else None)
    has_types = getattr(config, "type_vocab_size", 0) > 1 and (produced is None or "token_type_ids" in produced)
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * has_types]
    module = Wrapper(model, inputs, outputs, takes_dict=embeds)
    return Loaded(module.eval(), task, config, metadata)
