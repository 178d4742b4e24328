"""The fastest BERT encoder that stock libraries give, and HuggingFace's encoders under torch.compile.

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
_FP8 = torch.float8_e4m3fn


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


def replayed(work: Callable[[], object]) -> float:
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
    x: tl.tensor,
    skip: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    y: tl.tensor,
    copy: tl.tensor,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    lane = tl.arange(0, BLOCK)
    used, offsets = lane < N, tl.program_id(0) * N + lane
    z = tl.load(x + offsets, used, 0.0).to(tl.float32) + tl.load(skip + offsets, used, 0.0).to(tl.float32)
    z = tl.where(used, z - tl.sum(z) / N, 0.0)
    z *= tl.rsqrt(tl.sum(z * z) / N + 1e-12)
    z = z * tl.load(gamma + lane, used) + tl.load(beta + lane, used)
    tl.store(y + offsets, z, used)
    if copy is not None:
        tl.store(copy + offsets, z, used)


def _normalised(
    x: torch.Tensor, skip: torch.Tensor, norm: torch.nn.Module, fp8: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The result as the residual, and as the next GEMM's input."""
    y, (rows, width) = torch.empty_like(skip), skip.shape
    copy = torch.empty_like(skip, dtype=_FP8) if fp8 else None
    sizes = width, triton.next_power_of_2(width)
    _residual_norm[(rows,)](x, skip, norm.weight, norm.bias, y, copy, *sizes, num_warps=1 if rows >= 512 else 4)
    return y, y if copy is None else copy


@triton.jit
def _to_fp8(x: tl.tensor, y: tl.tensor, count: tl.tensor, GELU: tl.constexpr) -> None:
    offsets = tl.program_id(0) * 2048 + tl.arange(0, 2048)
    z = tl.load(x + offsets, offsets < count).to(tl.float32)
    if GELU:
        z *= tl.sigmoid(z * (1.5957691 + 0.0713548 * z * z))
    tl.store(y + offsets, z, offsets < count)


def _quantised(x: torch.Tensor, gelu: bool = False) -> torch.Tensor:
    y = torch.empty_like(x, dtype=_FP8)
    _to_fp8[(triton.cdiv(x.numel(), 2048),)](x, y, x.numel(), gelu)
    return y


@torch.no_grad()
def library(model: torch.nn.Module, ids: torch.Tensor, mask: torch.Tensor, fp8: bool = False) -> float:
    """No padding, one QKV product, GELU in cuBLASLt's epilogue, and the fastest attention that applies.

    In FP8, LayerNorm and GELU write the next GEMM's input, and all scales are 1: only the time means anything.
    """
    (batch, sequence), heads, lengths = mask.shape, model.config.num_attention_heads, mask.sum(1)
    tokens, full = model.embeddings(input_ids=ids)[mask.bool()], bool(mask.all())
    bounds, longest = functional.pad(lengths.cumsum(0), (1, 0)).int(), int(lengths.max())
    size = tokens.shape[1] // heads
    layers, one = [], torch.ones((), device="cuda")
    for layer in model.encoder.layer:
        parts = layer.attention.self.query, layer.attention.self.key, layer.attention.self.value
        linears = [[torch.cat([part.weight for part in parts]), torch.cat([part.bias for part in parts])]]
        linears += [
            [block.dense.weight, block.dense.bias]
            for block in (layer.attention.output, layer.intermediate, layer.output)
        ]
        layers.append([(weight.to(_FP8) if fp8 else weight, bias) for weight, bias in linears])
    first_input = tokens.to(_FP8) if fp8 else tokens

    def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        if fp8:
            return torch._scaled_mm(x, weight.T, one, one, bias, out_dtype=bias.dtype, use_fast_accum=True)
        return functional.linear(x, weight, bias)

    def attention(qkv: torch.Tensor) -> torch.Tensor:
        if full:
            split = qkv.view(batch, sequence, 3, heads, size).transpose(1, 3).unbind(2)
            return functional.scaled_dot_product_attention(*split).transpose(1, 2).reshape(tokens.shape)
        split = qkv.view(-1, 3, heads, size).unbind(1)
        mixed = torch.ops.aten._flash_attention_forward(*split, bounds, bounds, longest, longest, 0.0, False, False)
        return mixed[0].reshape(tokens.shape)

    def forward() -> None:
        skip, x = tokens, first_input
        for layer, (qkv, out, up, down) in zip(model.encoder.layer, layers, strict=True):
            context = attention(linear(x, *qkv))
            mixed = linear(_quantised(context) if fp8 else context, *out)
            skip, x = _normalised(mixed, skip, layer.attention.output.LayerNorm, fp8)
            wide = (
                _quantised(linear(x, *up), True) if fp8 else torch._addmm_activation(up[1], x, up[0].T, use_gelu=True)
            )
            skip, x = _normalised(linear(wide, *down), skip, layer.output.LayerNorm, fp8)

    times = []
    for backend in [SDPBackend.FLASH_ATTENTION, *[SDPBackend.CUDNN_ATTENTION] * (full and size % 8 == 0)]:
        with sdpa_kernel(backend):
            times.append(replayed(forward))
    return min(times)


@torch.no_grad()
def compiled(model: torch.nn.Module, ids: torch.Tensor, mask: torch.Tensor) -> float:
    """HuggingFace's own layers, padded. Masks and tables of positions are made once, outside the timed part."""
    layers = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    calls: list[tuple] = []
    hooks = [layer.register_forward_pre_hook(lambda *call: calls.append(call), with_kwargs=True) for layer in layers]
    model(input_ids=ids, attention_mask=mask)
    for hook in hooks:
        hook.remove()
    torch.compiler.reset()
    run_layer = torch.compile(lambda layer, *operands, **options: layer(*operands, **options), dynamic=False)

    def forward() -> None:
        x = calls[0][1][0]
        for layer, operands, options in calls:
            result = run_layer(layer, x, *operands[1:], **options)
            x = result[0] if isinstance(result, tuple) else result

    return replayed(forward)
