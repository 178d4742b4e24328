"""The fastest pre-norm, rotary encoder that stock libraries give.

It has no padding, and one cuBLASLt product each for QKV and for the gate. torch.compile fuses each stretch between
products. Attention is FlashAttention, which skips what a window hides, or cuDNN's where that applies and is faster.
All of it runs in one CUDA graph and skips the embeddings and the head, which favours it.
"""

import functools

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.pre_norm import Recipe
from benchmarks.yardstick import replayed

_NORMS = {"layer": functional.layer_norm, "rms": functional.rms_norm}
_EPSILON = 1e-6


def _residual(
    branch: torch.Tensor, stream: torch.Tensor, gamma: torch.Tensor, recipe: Recipe
) -> tuple[torch.Tensor, torch.Tensor]:
    """The new stream, and the next block's input."""
    stream = stream + branch
    return stream, _NORMS[recipe.norm](stream, [recipe.hidden], gamma, eps=_EPSILON)


def _positioned(heads: torch.Tensor, turns: torch.Tensor, gamma: torch.Tensor, recipe: Recipe) -> torch.Tensor:
    """`turns` is each token's cosines, and its sines with the signs that each half of a head needs."""
    if recipe.head_norm:
        heads = functional.rms_norm(heads, [recipe.head_size], gamma, eps=_EPSILON)
    return heads * turns[0] + heads.unflatten(-1, (2, -1)).flip(-2).flatten(-2) * turns[1]


def _gate(both: torch.Tensor, recipe: Recipe) -> torch.Tensor:
    return getattr(functional, recipe.activation)(both[:, : recipe.intermediate]) * both[:, recipe.intermediate :]


@torch.no_grad()
def library(recipe: Recipe, mask: torch.Tensor, dtype: torch.dtype) -> float:
    lengths, size, hidden = mask.sum(1), recipe.head_size, recipe.hidden
    bounds, longest = functional.pad(lengths.cumsum(0), (1, 0)).int(), int(lengths.max())
    normal = functools.partial(torch.randn, device=mask.device, dtype=dtype)
    tokens, turns = normal(int(bounds[-1]), hidden), normal(2, int(bounds[-1]), 1, size).sin()
    gamma, head_gamma = 1 + normal(hidden) / 50, 1 + normal(size) / 50
    turned = recipe.heads + recipe.kv_heads
    shapes = {
        "qkv": ((turned + recipe.kv_heads) * size, hidden),
        "out": (hidden, recipe.heads * size),
        "up": (2 * recipe.intermediate, hidden),
        "down": (hidden, recipe.intermediate),
    }
    layers = [{name: normal(shape) / 50 for name, shape in shapes.items()} for _ in range(recipe.layers)]
    torch.compiler.reset()
    residual, positioned, gate = (torch.compile(each, dynamic=False) for each in (_residual, _positioned, _gate))

    def attention(qkv: torch.Tensor, reach: tuple[int, int], by_cudnn: bool) -> torch.Tensor:
        qk = positioned(qkv[:, :turned], turns, head_gamma, recipe)
        parts, is_causal = (qk[:, : recipe.heads], qk[:, recipe.heads :], qkv[:, turned:]), reach == (-1, 0)
        window = {"window_size_left": reach[0], "window_size_right": reach[1]} if reach[0] >= 0 else {}
        if window or not by_cudnn:
            spans = bounds, bounds, longest, longest
            return torch.ops.aten._flash_attention_forward(*parts, *spans, 0.0, is_causal, False, **window)[0]
        batched = [part.unflatten(0, mask.shape).transpose(1, 2) for part in parts]
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            mixed = functional.scaled_dot_product_attention(*batched, is_causal=is_causal, enable_gqa=True)
        return mixed.transpose(1, 2)

    def forward(by_cudnn: bool) -> None:
        stream = x = tokens
        for index, weights in enumerate(layers):
            context = attention((x @ weights["qkv"].T).unflatten(1, (-1, size)), recipe.reach_of(index), by_cudnn)
            stream, x = residual(context.reshape(len(x), -1) @ weights["out"].T, stream, gamma, recipe)
            stream, x = residual(gate(x @ weights["up"].T, recipe) @ weights["down"].T, stream, gamma, recipe)

    return min(replayed(functools.partial(forward, by_cudnn)) for by_cudnn in {False, bool(mask.all())})
