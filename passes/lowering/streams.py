"""Lowers the residual stream of a pre-norm model: the chain of sums that every block adds to and every norm reads.

Where only norms read the stream, it may be held in any form that they cannot tell from the true one:

- Scaled. A stream grows in a few channels to thousands or millions of times its first size, past the end of FP16. So it
  is multiplied by the power of two that starts it near the bottom of FP16's range, and epsilon by the square of that.
- Centred, if all the norms take away the mean. deferral.py says what that is for.

Each sum is then written with its statistics, by the GEMM before it or else by a NormSkip.
"""

import math
from dataclasses import dataclass, field

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.ir.graph import change, is_output, is_used_once, made_by
from pipeline.passes.ir.match import op, var
from pipeline.passes.ir.rewrite import rewrite, rule
from pipeline.passes.lowering.deferral import centred
from pipeline.passes.lowering.folded_weights import FoldedWeights
from pipeline.passes.lowering.merging import absorbable
from pipeline.plugins import ops
from pipeline.plugins.ops.norms import Norm

# FP16 has all its precision down to 2^-14, and ends at 2^16: this leaves room to grow 30 million times.
_FIRST_SPREAD = 2.0**-9
_LARGEST_MEAN = 16  # times the spread. One-pass statistics in FP32 lose the square of it, 8 bits of 24.
_SAMPLED_ROWS = 4096


@dataclass
class _Stream:
    start: gs.Tensor  # the skip of its first sum
    sums: list[gs.Tensor] = field(default_factory=list)
    norms: list[gs.Node] = field(default_factory=list)


@dataclass(frozen=True)
class _Form:
    """How one sum is held: the attributes of the node that writes it."""

    sum_scale: float
    skip_scale: float
    sum_norm: str


def _carried(node: gs.Node) -> gs.Tensor | None:
    """The tensor whose scale and shift the node's output inherits."""
    if ops.is_plugin(node, ops.Residual) and node.inputs[0] is not node.inputs[1]:
        return node.inputs[1]
    return node.inputs[0] if ops.picks_token(node) else None


def _streams(graph: gs.Graph) -> list[_Stream]:
    hidden: set[str] = set()  # the tensors that reach the outputs only through norms
    for node in reversed([node for node in graph.nodes if _carried(node) is not None]):
        y = node.outputs[0]
        if not is_output(graph, y) and all(
            ops.is_plugin(reader, ops.FinishNorm) or (_carried(reader) is y and reader.outputs[0].name in hidden)
            for reader in y.outputs
        ):
            hidden.add(y.name)

    streams, stream_of = [], dict[str, _Stream]()
    for node in (node for node in graph.nodes if node.outputs[0].name in hidden):
        source, y, is_sum = _carried(node), node.outputs[0], ops.is_plugin(node, ops.Residual)
        assert source is not None
        if (stream := stream_of.get(source.name)) is None:
            if not is_sum:
                continue
            streams.append(stream := _Stream(source))
        stream_of[y.name] = stream
        stream.sums += [y] * is_sum
        stream.norms += [reader for reader in y.outputs if ops.is_plugin(reader, ops.FinishNorm)]
    # A lone sum is a post-norm layer's. Statistics must be aligned after the rows.
    return [stream for stream in streams if len(stream.sums) > 1 and stream.sums[0].shape[-1] % 8 == 0]


def _spread_and_mean(tensor: gs.Tensor) -> tuple[float, float] | None:
    """The deviation of a typical row and the largest mean of any, where the weights tell."""
    if (maker := made_by(tensor)) is None:
        return None
    if ops.picks_token(maker):
        return _spread_and_mean(maker.inputs[0])
    if ops.of(maker).normalises:
        gamma, beta = Norm.of(maker).gamma.values, Norm.of(maker).beta.values
        return float(np.median(np.abs(gamma))), float(abs(beta.mean()) + gamma.std())
    if not ops.of(maker).embeds:
        return None
    tables = ops.operands_holding(maker, ops.Holds.WEIGHTS)
    spread = mean = 0.0
    for role, table in tables.items():
        factor = abs(maker.attrs["word_scale"]) if role == "word_embeddings" else 1
        sample = table.values[:: len(table.values) // _SAMPLED_ROWS + 1]
        spread = math.hypot(spread, factor * np.median(sample.std(1)))
        mean += factor * float(np.abs(table.values.mean(1)).max())
    return spread, mean


@rule(op.Residual(var("x"), var("skip")))
def write_sum(
    x: gs.Tensor, skip: gs.Tensor, y: gs.Variable, graph: gs.Graph, forms: dict[str, _Form], fold: FoldedWeights
) -> gs.Node | None:
    if (form := forms.get(y.name)) is None:
        return None
    if (fc := made_by(x, ops.FC)) and absorbable(fc, graph):
        linear = ops.operands(fc)
        if form.sum_norm == "layer":
            linear |= {role: fold(centred, linear[role]) for role in ("kernel", "bias")}
        return ops.FCSkip(**linear, skip=skip, **vars(form))
    if (norm := made_by(x, ops.FinishNorm)) and is_used_once(graph, x):
        return ops.NormSkip(x=norm.inputs[0], **Norm.of(norm).arguments, skip=skip, **vars(form))
    return ops.NormSkip(x=x, skip=skip, **vars(form))


def absorb(graph: gs.Graph, fold: FoldedWeights) -> None:
    forms = {}
    for stream in _streams(graph):
        spread, mean = _spread_and_mean(stream.start) or (0.0, math.inf)
        scale = 2.0 ** -max(round(math.log2(spread / _FIRST_SPREAD)), 0) if 0 < spread < 2**16 else 1.0
        centres = all(Norm.of(norm).centres for norm in stream.norms) and mean <= _LARGEST_MEAN * spread
        for index, total in enumerate(stream.sums):
            forms[total.name] = _Form(scale, 1.0 if index else scale, "layer" if centres else "rms")
        for norm in stream.norms:
            change(norm, epsilon=norm.attrs["epsilon"] * scale**2)
    rewrite(graph, [write_sum], forms=forms, fold=fold)
