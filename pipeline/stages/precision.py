"""Whether a model's activations fit in FP16, measured on real text, and the precision that follows from that."""

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.artifact import tokenizer
from pipeline.artifact.manifest import RTX
from pipeline.artifact.signature import Signature
from pipeline.console import say
from pipeline.passes import lowering
from pipeline.passes.io import cpu
from pipeline.passes.ir.model import Model
from pipeline.plugins import ops
from pipeline.plugins.dtypes import FLOAT32, dtype_of
from pipeline.plugins.errors import BertfuseError
from pipeline.validation.feeds import make_feed

_FP16_END = float(np.finfo(np.float16).max)
_HEADROOM = 4  # for texts that drive the model further than ours
_SHAPES = ((1, 2), (2, 16), (2, 96))  # a model piles its largest values on a few tokens, most often the first


def _may_grow(fused: Model) -> bool:
    """A post-norm model normalises every sum, and multiplies no activation by another."""
    return any(node.op == ops.Residual.name or node.attrs.get("gated") for node in ops.plugins_in(fused.graph))


def _largest(model: Model, fused: Model) -> tuple[float, str]:
    """The largest size of any value that a plugin node reads or writes, and that node's name."""
    graph, signature, texts = model.graph, Signature.of(fused.graph), tokenizer.load(fused.metadata)
    nodes = ops.plugins_in(graph)
    owners = {t.name: (t, node.name) for node in nodes for t in ops.operands_holding(node, ops.Holds.DATA).values()}
    owners |= {node.outputs[0].name: (node.outputs[0], node.name) for node in nodes}
    tapped = [(tensor, name) for tensor, name in owners.values() if dtype_of(tensor) == FLOAT32]
    graph.outputs = [gs.Variable(f"largest of {tensor.name}", FLOAT32) for tensor, _ in tapped]
    for (tensor, _), output in zip(tapped, graph.outputs, strict=True):
        sizes = gs.Variable(f"sizes of {tensor.name}")
        graph.nodes.append(gs.Node("Abs", sizes.name, {}, [tensor], [sizes]))
        graph.nodes.append(gs.Node("ReduceMax", output.name, {"keepdims": 0}, [sizes], [output]))
    session, found = cpu.open_checked(model), [(0.0, "")]
    for batch, length in _SHAPES:
        feed = make_feed(signature, batch, min(length, signature.longest or length), ("none",), texts)
        results = cpu.run_checked(session, feed.arrays).values()
        found += [(float(size), name) for size, (_, name) in zip(results, tapped, strict=True)]
    return max(found)


def choose(fused: Model, wanted: str, backend: str, config: lowering.PluginConfig) -> str:
    """`wanted` is empty if the choice is ours. Engines in 8 bits keep their other values in FP16."""
    if wanted in ("bf16", "fp32") or not _may_grow(fused):
        return wanted or "fp16"
    model = fused.copy() if backend == RTX else lowering.restructure(fused, config).model
    is_scaled = any(node.attrs.get("sum_scale", 1) < 1 for node in ops.plugins_in(model.graph))
    size, name = _largest(model, fused)
    reach = f"on sample text, values in '{name}' reach {size:,.0f}, and FP16 ends at {_FP16_END:,.0f}"
    if wanted and size > _FP16_END:
        raise BertfuseError(f"--{wanted} would overflow: {reach}. Build with --bf16, or with no precision flag")
    if size * _HEADROOM > _FP16_END:
        say(f"Warning: {reach}. Other texts may overflow: --bf16 is safe." if wanted else f"Choosing BF16: {reach}.")
        return wanted or "bf16"
    held = " The residual, which grows through the model, is held scaled down." * is_scaled
    say(f"FP16 has room for this model: on sample text, its values reach {size:,.0f} of {_FP16_END:,.0f}.{held}")
    return wanted or "fp16"
