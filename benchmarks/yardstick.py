"""The fastest BERT encoder that stock libraries give, and the same model under torch.compile.

Both run in one CUDA graph and skip the embeddings and the head, which favours them.
"""

import statistics
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

_WINDOW_MS = 100  # long enough for the GPU to reach its power limit
_WINDOWS = 5


def milliseconds(work: Callable[[], object]) -> float:
    """The median, over several windows, of the time per call."""

    def window(calls: int) -> float:
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        marks[0].record()
        for _ in range(calls):
            work()
        marks[1].record()
        torch.cuda.synchronize()
        return marks[0].elapsed_time(marks[1]) / calls

    window(3)
    calls = max(round(_WINDOW_MS / window(3)), 3)
    return statistics.median([window(calls) for _ in range(_WINDOWS + 1)][1:])


def _replayed(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        work()
        work()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        work()
    return milliseconds(graph.replay)


@triton.jit
def _residual_norm(
    x: tl.tensor, skip: tl.tensor, gamma: tl.tensor, beta: tl.tensor, y: tl.tensor, N: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    lane = tl.arange(0, BLOCK)
    used, offsets = lane < N, tl.program_id(0) * N + lane
    z = tl.load(x + offsets, used, 0.0).to(tl.float32) + tl.load(skip + offsets, used, 0.0).to(tl.float32)
    z = tl.where(used, z - tl.sum(z) / N, 0.0)
    z *= tl.rsqrt(tl.sum(z * z) / N + 1e-12)
    tl.store(y + offsets, z * tl.load(gamma + lane, used) + tl.load(beta + lane, used), used)


def _block_output(block: torch.nn.Module, x: torch.Tensor, skip: torch.Tensor) -> torch.Tensor:
    y, (rows, width), norm = torch.empty_like(skip), skip.shape, block.LayerNorm
    sizes = width, triton.next_power_of_2(width)
    _residual_norm[(rows,)](block.dense(x), skip, norm.weight, norm.bias, y, *sizes, num_warps=1 if rows >= 512 else 4)
    return y


@torch.no_grad()
def library(model: torch.nn.Module, ids: torch.Tensor, mask: torch.Tensor) -> float:
    """No padding, one QKV product, GELU in cuBLASLt's epilogue, and the fastest attention that applies."""
    (batch, sequence), heads, lengths = mask.shape, model.config.num_attention_heads, mask.sum(1)
    tokens, full = model.embeddings(input_ids=ids)[mask.bool()], bool(mask.all())
    bounds, longest = functional.pad(lengths.cumsum(0), (1, 0)).int(), int(lengths.max())
    size = tokens.shape[1] // heads
    projections = [
        [torch.cat([getattr(part, role) for part in (a.query, a.key, a.value)]) for role in ("weight", "bias")]
        for a in (layer.attention.self for layer in model.encoder.layer)
    ]

    def attention(qkv: torch.Tensor) -> torch.Tensor:
        if full:
            split = qkv.view(batch, sequence, 3, heads, size).transpose(1, 3).unbind(2)
            return functional.scaled_dot_product_attention(*split).transpose(1, 2).reshape(tokens.shape)
        split = qkv.view(-1, 3, heads, size).unbind(1)
        mixed = torch.ops.aten._flash_attention_forward(*split, bounds, bounds, longest, longest, 0.0, False, False)
        return mixed[0].reshape(tokens.shape)

    def forward() -> None:
        x = tokens
        for layer, projection in zip(model.encoder.layer, projections, strict=True):
            x = _block_output(layer.attention.output, attention(functional.linear(x, *projection)), x)
            up = layer.intermediate.dense
            x = _block_output(layer.output, torch._addmm_activation(up.bias, x, up.weight.T, use_gelu=True), x)

    times = []
    for backend in [SDPBackend.FLASH_ATTENTION, *[SDPBackend.CUDNN_ATTENTION] * (full and size % 8 == 0)]:
        with sdpa_kernel(backend):
            times.append(_replayed(forward))
    return min(times)


@torch.no_grad()
def compiled(model: torch.nn.Module, ids: torch.Tensor, mask: torch.Tensor) -> float:
    """HuggingFace's own layers, padded."""
    torch.compiler.reset()
    run_layer = torch.compile(lambda layer, x, keys: layer(x, keys), dynamic=False)
    embedded = model.embeddings(input_ids=ids)
    keys = None if mask.all() else mask.bool()[:, None, None].repeat(1, 1, mask.shape[1], 1)

    def forward() -> None:
        x = embedded
        for layer in model.encoder.layer:
            x = run_layer(layer, x, keys)

    return _replayed(forward)
