"""ModernBERT-base, Qwen3-Embedding-0.6B and EmbeddingGemma-300m as fused graphs with random weights."""

from dataclasses import dataclass

from pipeline.passes.ir.model import Model
from tests.graphs import Builder

WORDS = 30000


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
    longest: int = 8192
    norms_both_sides: bool = False  # of each block

    def reach_of(self, layer: int) -> tuple[int, int]:
        return self.reaches[layer % len(self.reaches)]


SIZES = {
    "modern": Recipe(768, 22, 12, 12, 64, 1152, "layer", "gelu", False, ((-1, -1), (64, 64), (64, 64))),
    "qwen": Recipe(1024, 28, 16, 8, 128, 3072, "rms", "silu", True, ((-1, 0),)),
    "gemma": Recipe(768, 24, 3, 1, 256, 1152, "rms", "gelu_tanh", True, (*[(256, 256)] * 5, (-1, -1)), 2048, True),
}


def fused(recipe: Recipe) -> Model:
    """It ends in a mean, so that the last layer must compute every token, as the library's does."""
    b, embeds_with_norm = Builder(), recipe.norm == "layer"
    x, mask = b.words(recipe.hidden, WORDS, "layer" if embeds_with_norm else None), b.input("attention_mask")
    attention = {"head_size": recipe.head_size, "rotary": b.rotary(recipe.head_size, recipe.longest)}
    attention["num_kv_heads"] = recipe.kv_heads % recipe.heads
    block = {"wider": recipe.intermediate / recipe.hidden, "both_sides": recipe.norms_both_sides}
    for layer in range(recipe.layers):
        attention["reach_back"], attention["reach_ahead"] = recipe.reach_of(layer)
        attention |= b.head_norm(recipe.head_size) if recipe.head_norm else {}
        block["bare"] = embeds_with_norm and layer == 0
        x = b.pre_norm_layer(x, recipe.heads, mask, recipe.norm, recipe.activation, **block, **attention)
    return b.model(pooled=b.pool(b.normalised(x, recipe.norm), "mean", mask))
