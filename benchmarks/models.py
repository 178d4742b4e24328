"""BERT at real sizes with random weights, sharpened so that a wrong attention shows in the outputs."""

from pathlib import Path

import torch
from transformers import BertConfig, BertModel

# Hidden size, layers, heads.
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


def config_of(size: str) -> BertConfig:
    hidden, layers, heads = SIZES[size]
    return BertConfig(
        hidden_size=hidden, num_hidden_layers=layers, num_attention_heads=heads, intermediate_size=4 * hidden
    )


def save(size: str, folder: Path) -> None:
    torch.manual_seed(0)
    sharpen(BertModel(config_of(size))).save_pretrained(folder)
