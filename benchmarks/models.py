"""HuggingFace's models at real sizes with random weights, sharpened so that a wrong attention shows in the outputs."""

from pathlib import Path
from typing import Any

import torch
from transformers import BertConfig, BertModel, DebertaV2Config, Gemma3TextConfig, PreTrainedConfig

from benchmarks import pre_norm

# BERT's: hidden size, layers, heads.
SIZES = {"mini": (384, 6, 12), "base": (768, 12, 12), "large": (1024, 24, 16), "tiny": (312, 4, 12)}


@torch.no_grad()
def sharpen(model: torch.nn.Module) -> torch.nn.Module:
    """At its default initialisation, BERT gives nearly the same answers with Q and K swapped."""
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter += 0.1 * torch.randn_like(parameter)
        elif any(part in name for part in (".query.", ".key.", ".q_lin.", ".k_lin.", ".q.", ".k.")):
            parameter *= 3
    return model.eval()


def _sizes(hidden: int, layers: int, heads: int, intermediate: int | None = None) -> dict[str, Any]:
    sizes = {"hidden_size": hidden, "num_hidden_layers": layers, "num_attention_heads": heads}
    return sizes | {"intermediate_size": intermediate or 4 * hidden}


def _gemma(recipe: pre_norm.Recipe) -> Gemma3TextConfig:
    is_local = [recipe.reach_of(layer)[0] >= 0 for layer in range(recipe.layers)]
    return Gemma3TextConfig(
        **_sizes(recipe.hidden, recipe.layers, recipe.heads, recipe.intermediate),
        vocab_size=pre_norm.WORDS,
        num_key_value_heads=recipe.kv_heads,
        head_dim=recipe.head_size,
        max_position_embeddings=recipe.longest,
        layer_types=["sliding_attention" if local else "full_attention" for local in is_local],
        sliding_window=sum(recipe.reach_of(0)),
        use_bidirectional_attention=True,
        use_cache=False,
    )


def config_of(size: str) -> PreTrainedConfig:
    match size:
        case "m3":  # XLM-R's layers are BERT's
            return BertConfig(**_sizes(*SIZES["large"]), max_position_embeddings=8194)
        case "deberta":
            terms = {"position_buckets": 256, "pos_att_type": ["p2c", "c2p"], "share_att_key": True}
            positions = {"relative_attention": True, "position_biased_input": False, "norm_rel_ebd": "layer_norm"}
            return DebertaV2Config(**_sizes(*SIZES["base"]), **terms, **positions, vocab_size=pre_norm.WORDS)
        case "gemma":
            return _gemma(pre_norm.SIZES[size])
    return BertConfig(**_sizes(*SIZES[size]))


def save(size: str, folder: Path) -> None:
    torch.manual_seed(0)
    sharpen(BertModel(config_of(size))).save_pretrained(folder)
