"""Joins attention or a maximum with the GEMM before it, and gives heads a size that the fastest kernels take."""

from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.ir.graph import is_used_once
from pipeline.passes.ir.match import op
from pipeline.passes.ir.rewrite import feeding, require, rule
from pipeline.passes.lowering.folded_weights import FoldedWeights
from pipeline.plugins import ops
from pipeline.plugins.ops.attention import Attention
from pipeline.plugins.plan import next_power_of_two


def absorbable(fc: gs.Node, graph: gs.Graph) -> bool:
    return is_used_once(graph, fc.outputs[0]) and fc.attrs["activation"] == "none" and not fc.attrs["gated"]


@rule(op.QKVToContext(op.FC().named("fc")).named("node"))
def fc_attention(fc: gs.Node, node: gs.Node, graph: gs.Graph) -> gs.Node:
    require(absorbable(fc, graph), "the FC stands for itself")
    rest = {name: value for name, value in ops.arguments(node).items() if name != "qkv"}
    return ops.FCQKVToContext(**ops.operands(fc), **rest)


@rule(op.FC(op.FCQKVToContext().named("attention")).named("fc"))
def pad_heads(attention: gs.Node, fc: gs.Node, graph: gs.Graph, fold: FoldedWeights) -> gs.Node:
    """Zeros fill each head up to a power of two, in the projections before and after it."""
    context, before, after = attention.outputs[0], ops.arguments(attention), ops.arguments(fc)
    described = Attention.of(attention)
    heads, size = described.heads, described.head_size
    padded = replace(described, head_size=max(next_power_of_two(size), 16))
    extra = padded.head_size - size
    require(extra and is_used_once(graph, context), "its heads stay as they are")

    def padded_rows(values: np.ndarray) -> np.ndarray:
        by_head = values.reshape(described.projected_heads, size, -1)
        return np.pad(by_head, [(0, 0), (0, extra), (0, 0)]).reshape(-1, *values.shape[1:])

    def padded_columns(values: np.ndarray) -> np.ndarray:
        return np.pad(values.reshape(-1, heads, size), [(0, 0), (0, 0), (0, extra)]).reshape(len(values), -1)

    def padded_channels(values: np.ndarray) -> np.ndarray:
        return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, extra)])

    def padded_gamma(values: np.ndarray) -> np.ndarray:
        """The zeros lower the mean of a head's squares."""
        return padded_channels(values * (size / padded.head_size) ** 0.5)

    paddings = {
        **dict.fromkeys(("kernel", "bias"), padded_rows),
        **dict.fromkeys(("query_gamma", "key_gamma"), padded_gamma),
        **dict.fromkeys(("rotary", "position_keys", "position_queries"), padded_channels),
    }
    before |= {role: fold(padding, before[role]) for role, padding in paddings.items() if role in before}
    wider = ops.FCQKVToContext(**{**before, "head_epsilon": before["head_epsilon"] * size / padded.head_size})
    x = feeding(wider, f"padded {context.name}", context.dtype, [*context.shape[:-1], padded.width])
    wider.name = attention.name
    return ops.FC(**{**after, "x": x, "kernel": fold(padded_columns, after["kernel"])})


@rule(op.Pool(op.FC().named("fc")).named("pool"))
def fc_max_pool(fc: gs.Node, pool: gs.Node, graph: gs.Graph) -> gs.Node | None:
    """Under SPLADE, the FC's output has a value for each token and each word of the vocabulary."""
    if pool.attrs["mode"] != "max" or fc.attrs["activation"] not in ops.bodies.RISING_ACTIVATIONS or fc.attrs["gated"]:
        return None
    require(is_used_once(graph, fc.outputs[0]), "the FC stands for itself")
    return ops.FCMaxPool(**ops.operands(fc), mask=ops.operands(pool).get("mask"), activation=fc.attrs["activation"])


RULES = [fc_attention, pad_heads, fc_max_pool]
