"""Compares each plugin node's output with the reference's."""

from collections.abc import Callable, Collection, Iterator

import numpy as np
import onnx_graphsurgeon as gs
from polygraphy.logger import G_LOGGER

from pipeline.passes.ir.graph import is_output, made_by, original_name
from pipeline.passes.ir.model import Model
from pipeline.plugins import ops
from pipeline.plugins.constants import LAYOUT_HEADER
from pipeline.plugins.dtypes import Arrays
from pipeline.plugins.ops.norms import KINDS
from pipeline.validation.feeds import Feed
from pipeline.validation.judge import Verdict, judge
from pipeline.validation.runners import ModelRunner

Run = Callable[[Model, Arrays], Arrays]


def on_cpu(model: Model, feeds: Arrays) -> Arrays:
    longest = max(max(array.shape, default=0) for array in feeds.values())
    with G_LOGGER.verbosity(G_LOGGER.CRITICAL), ModelRunner(model, longest=longest) as runner:
        return runner.infer(dict(feeds))


def _unpacked(tokens: np.ndarray, layout: np.ndarray) -> np.ndarray:
    """kernels/common/packing.py describes the layout. In a reference body it is the mask, and nothing has moved."""
    sequence = tokens.shape[1]
    if layout.shape[1] == sequence:
        return tokens
    layout = layout[: len(tokens)]
    slots = layout[:, LAYOUT_HEADER : LAYOUT_HEADER + sequence]
    rows = tokens.reshape(-1, tokens.shape[-1])[layout[:, :1] + np.maximum(slots, 0)]
    return np.where(slots[..., None] < 0, np.zeros_like(rows), rows)


def _centred(values: np.ndarray) -> np.ndarray:
    return values - values.mean(-1, keepdims=True)


def _comparable(node: gs.Node, total: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A sum with statistics and its reference, in one form. On the GPU, its dense values come before the statistics."""
    values = total.reshape(-1)[: wanted.size].reshape(wanted.shape).astype(np.float32)
    with np.errstate(all="ignore"):  # unused rows hold anything
        if "own_norm" in node.attrs:  # the reference is the norm's output
            gamma, beta = node.attrs["own_norm"].values
            return _centred(values) / values.std(-1, keepdims=True) * gamma + beta, wanted
        values /= node.attrs["sum_scale"]
        return (_centred(values), _centred(wanted)) if KINDS[node.attrs["sum_norm"]].centres else (values, wanted)


def _has_counterpart(y: gs.Tensor, theirs: Collection[str]) -> bool:
    """A stream's last sum may lie inside a node of the reference."""
    if (node := made_by(y)) is None:
        return False
    is_bare_sum = ops.of(node).writes_statistics and "own_norm" not in node.attrs
    return (y.name if is_bare_sum else original_name(y)) in theirs


def by_layer(model: Model, run: Run, reference: Model, feed: Feed, least_cosine: float | None) -> Iterator[Verdict]:
    """Both models are run with their inner tensors as outputs. Fusion and lowering keep those tensors' names."""
    model, reference = model.copy(), reference.copy()
    theirs = reference.graph.tensors()
    ours = [y for node in model.graph.nodes for y in node.outputs if _has_counterpart(y, theirs)]
    layout = ops.layout_of(model.graph)
    model.graph.outputs += [tensor for tensor in (*ours, layout) if tensor and not is_output(model.graph, tensor)]
    reference.graph.outputs = [theirs[name] for name in dict.fromkeys(map(original_name, ours))]
    for tensor in reference.graph.outputs:
        tensor.dtype = tensor.dtype or np.float32
    found, wanted = run(model, feed.arrays), on_cpu(reference, feed.arrays)
    for tensor in ours:
        node, values, right = tensor.inputs[0], found[tensor.name], wanted[original_name(tensor)]
        op, own_layout = ops.of(node), ops.operands(node).get("layout")
        masked = own_layout is not None and op.output is not ops.Output.ROW_PER_SEQUENCE
        if op.writes_statistics:
            values, right = _comparable(node, values, right)
        if own_layout is not None and masked and not op.unpacks:
            values = _unpacked(values, found[own_layout.name])
        yield judge(node.name, feed, values, right, least_cosine, masked)
