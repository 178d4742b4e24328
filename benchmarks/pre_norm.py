"""ModernBERT-base and Qwen3-Embedding-0.6B with random weights, made as fused graphs to save the time of an export."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.passes.ir.model import Model
from pipeline.settings import Settings
from pipeline.stages.build import build_into, engine_folder
from tests.graphs import Builder

WORDS, LONGEST, LONGEST_OF_SHORT = 30000, 8192, 512


@dataclass(frozen=True)
class Recipe:
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    intermediate: int
    norm: str
    activation: str  # of the gate
    head_norm: bool
    reaches: tuple[tuple[int, int], ...]  # back and ahead, for layer after layer in turn. -1 is no limit.

    def reach_of(self, layer: int) -> tuple[int, int]:
        return self.reaches[layer % len(self.reaches)]


SIZES = {
    "modern": Recipe(768, 22, 12, 12, 64, 1152, "layer", "gelu", False, ((-1, -1), (64, 64), (64, 64))),
    "qwen": Recipe(1024, 28, 16, 8, 128, 3072, "rms", "silu", True, ((-1, 0),)),
}


def fused(recipe: Recipe) -> Model:
    """It ends in a mean, so that the last layer must compute every token, as the library's does."""
    b, embeds_with_norm = Builder(), recipe.norm == "layer"
    x, mask = b.words(recipe.hidden, WORDS, "layer" if embeds_with_norm else None), b.input("attention_mask")
    attention = {"head_size": recipe.head_size, "rotary": b.rotary(recipe.head_size, LONGEST)}
    attention["num_kv_heads"] = recipe.kv_heads % recipe.heads
    for layer in range(recipe.layers):
        attention["reach_back"], attention["reach_ahead"] = recipe.reach_of(layer)
        attention |= b.head_norm(recipe.head_size) if recipe.head_norm else {}
        sizes = {"wider": recipe.intermediate / recipe.hidden, "bare": embeds_with_norm and layer == 0}
        x = b.pre_norm_layer(x, recipe.heads, mask, recipe.norm, recipe.activation, **sizes, **attention)
    return b.model(pooled=b.pool(b.normalised(x, recipe.norm), "mean", mask))


def engine_for(size: str, sequence: int, work: Path, precision: str) -> Path:
    """One engine takes many short texts, and another a few long ones. What is in `work` already is kept."""
    batch, longest = (64, LONGEST_OF_SHORT) if sequence <= LONGEST_OF_SHORT else (8, LONGEST)
    engine = work / size / f"{precision}-{longest}"
    if engine.exists():
        return engine
    engine.parent.mkdir(parents=True, exist_ok=True)
    options = {}
    if precision in ("fp8", "int8"):
        ids = np.random.default_rng(0).integers(0, WORDS, (8, 64))
        np.savez(engine.with_name("examples.npz"), input_ids=ids, attention_mask=np.ones_like(ids))
        options = {"calib": str(engine.with_name("examples.npz")), "accuracy_budget": 1.0}
    settings = Settings(precision=precision, batch_size=(batch,), sequence_length=(longest,), **options)
    with engine_folder(engine) as folder:
        build_into(folder, fused(SIZES[size]), None, settings)
    return engine
