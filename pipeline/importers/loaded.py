"""A model as its own library loaded it: what to trace, its text record, and that library's answers."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from pipeline.artifact import tokenizer
from pipeline.artifact.record import Record, Refusal, Route
from pipeline.text.tasks import Answer

Text = tuple[str, ...]  # one, or a pair


class Traceable(torch.nn.Module):
    """Tensors in and out by position, which is what the exporter wants."""

    def __init__(
        self, model: torch.nn.Module, inputs: list[str], outputs: list[str], call: Callable[[dict], Sequence[Any]]
    ) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs, self.call = model, inputs, outputs, call
        self.eval()

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.call(dict(zip(self.inputs, tensors, strict=True))))


@dataclass(frozen=True)
class Library:
    """Each function takes a text, a prompt's name and a prompt."""

    name: str
    answer: Callable[[Text, str | None, str | None], Answer]  # with some or all of our answer's fields
    token_ids: Callable[[Text, str | None, str], list[int]]


@dataclass(frozen=True)
class Loaded:
    module: Traceable
    task: str
    positions: int
    tokenizer: dict[str, str]  # as metadata; empty if the model has none
    record: Record | Refusal | None  # None for hidden states
    library: Library | None = None


def inputs_of(config: Any, loaded_tokenizer: Any) -> list[str]:
    gives_types = loaded_tokenizer is None or "token_type_ids" in loaded_tokenizer.model_input_names
    return [
        "input_ids",
        "attention_mask",
        *["token_type_ids"] * (getattr(config, "type_vocab_size", 0) > 1 and gives_types),
    ]


def positions_of(model: Any) -> int:
    """The most tokens that a model of transformers takes. RoBERTa's positions start after its padding id."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    most = model.config.max_position_embeddings - (0 if padding is None else padding + 1)
    stretching = (scheme for scheme in _rotary_schemes(model.config) if scheme.get("rope_type") == "longrope")
    return min([most, *(scheme["original_max_position_embeddings"] for scheme in stretching)])


def _rotary_schemes(config: Any) -> list[dict[str, Any]]:
    """One for the model, or one for each kind of layer."""
    given = getattr(config, "rope_parameters", None) or {}
    return [each for each in (given, *given.values()) if isinstance(each, dict)]


def _stretches(module: Any) -> bool:
    schemes = _rotary_schemes(module.config) if hasattr(module, "rope_type") and hasattr(module, "config") else []
    return any(scheme.get("rope_type") in ("dynamic", "longrope") for scheme in schemes)


def fix_rotary_positions(model: torch.nn.Module) -> bool:
    """Some schemes change every angle once a batch is longer than `positions_of`. Up to there, they change nothing.

    Returns whether the model has one. It is then right only up to that length.
    """
    modules: list[Any] = list(filter(_stretches, model.modules()))
    for module in modules:
        kinds = module.rope_type
        module.rope_type = dict.fromkeys(kinds, "default") if isinstance(kinds, dict) else "default"
    return bool(modules)


def tokenizer_files(loaded_tokenizer: Any) -> dict[str, str]:
    if loaded_tokenizer is None or not is_fast(loaded_tokenizer):
        return {}
    with tempfile.TemporaryDirectory() as folder:
        loaded_tokenizer.save_pretrained(folder)
        return tokenizer.from_folder(Path(folder))


def is_fast(loaded_tokenizer: Any) -> bool:
    return hasattr(loaded_tokenizer, "backend_tokenizer")


def no_fast_form(loaded_tokenizer: Any) -> Refusal:
    return Refusal(
        f"the model's {type(loaded_tokenizer).__name__} has no fast form (a tokenizer.json), and bertfuse runs no "
        "other: tokenise with transformers"
    )


def plain_route(output: str, loaded_tokenizer: Any) -> Route:
    """With the settings that lie outside tokenizer.json."""
    if loaded_tokenizer is None:
        return Route(output)
    return Route(
        output,
        max_length=tokenizer.as_limit(loaded_tokenizer.model_max_length),
        truncation_side=loaded_tokenizer.truncation_side,
        split_special_tokens=bool(loaded_tokenizer.split_special_tokens),
        token_types="token_type_ids" in loaded_tokenizer.model_input_names,
    )


def merge_adapters(model: Any) -> None:
    """A merged layer runs as its plain layer, so the trace shows no adapter."""
    for layer in model.modules():
        if type(layer).__module__.startswith("peft.") and hasattr(layer, "base_layer"):
            layer.merge()
