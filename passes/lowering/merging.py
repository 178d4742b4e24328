"""Joins attention with its projection, and gives its heads a size that the fastest kernels take."""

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

    wider = ops.FCQKVToContext(**{**before, **{role: fold(padded_rows, before[role]) for role in ("kernel", "bias")}})
    x = feeding(wider, f"padded {context.name}", context.dtype, [*context.shape[:-1], padded.width])
    wider.name = attention.name
    return ops.FC(**{**after, "x": x, "kernel": fold(padded_columns, after["kernel"])})


RULES = [fc_attention, pad_heads]
