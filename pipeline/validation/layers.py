"""Compares each plugin node's output with the reference's."""

import math
from collections.abc import Callable, Iterator

import numpy as np
from polygraphy.logger import G_LOGGER

from pipeline.passes.ir.graph import is_output, made_by, original_name
from pipeline.passes.ir.model import Model
from pipeline.plugins import ops
from pipeline.plugins.dtypes import Arrays
from pipeline.plugins.kernels.constants import LAYOUT_HEADER
from pipeline.validation.feeds import Feed
from pipeline.validation.judge import Verdict, judge
from pipeline.validation.runners import ModelRunner

Run = Callable[[Model, Arrays], Arrays]


def on_cpu(model: Model, feeds: Arrays) -> Arrays:
    with G_LOGGER.verbosity(G_LOGGER.CRITICAL), ModelRunner(model) as runner:
        return runner.infer(dict(feeds))


def _unpacked(tokens: np.ndarray, layout: np.ndarray) -> np.ndarray:
    """kernels/common/packing.py describes the layout. In a reference body it is the mask, and nothing has moved."""
    sequence = tokens.shape[1]
    if layout.shape[1] == sequence:
        return tokens
    slots = layout[:, LAYOUT_HEADER : LAYOUT_HEADER + sequence]
    rows = tokens.reshape(-1, tokens.shape[-1])[layout[:, :1] + np.maximum(slots, 0)]
    return np.where(slots[..., None] < 0, np.zeros_like(rows), rows)


def _finished(total: np.ndarray, norm: np.ndarray) -> np.ndarray:
    """A deferred LayerNorm's output. On the GPU, the sum's dense values come before its statistics."""
    (gamma, beta), shape = norm, (*total.shape[:-1], norm.shape[1])
    values = total.reshape(-1)[: math.prod(shape)].reshape(shape).astype(np.float32)
    with np.errstate(all="ignore"):  # unused rows hold anything
        return (values - values.mean(-1, keepdims=True)) / values.std(-1, keepdims=True) * gamma + beta


def by_layer(model: Model, run: Run, reference: Model, feed: Feed, least_cosine: float | None) -> Iterator[Verdict]:
    """Both models are run with their inner tensors as outputs. Fusion and lowering keep those tensors' names."""
    model, reference = model.copy(), reference.copy()
    theirs = reference.graph.tensors()
    ours = [y for node in model.graph.nodes for y in node.outputs if made_by(y) and original_name(y) in theirs]
    layout = ops.layout_of(model.graph)
    model.graph.outputs += [tensor for tensor in (*ours, layout) if tensor and not is_output(model.graph, tensor)]
    reference.graph.outputs = [theirs[name] for name in dict.fromkeys(map(original_name, ours))]
    for tensor in reference.graph.outputs:
        tensor.dtype = tensor.dtype or np.float32
    found, wanted = run(model, feed.arrays), on_cpu(reference, feed.arrays)
    for tensor in ours:
        node, values = tensor.inputs[0], found[tensor.name]
        op, own_layout = ops.of(node), ops.operands(node).get("layout")
        masked = own_layout is not None and op.output is not ops.Output.ROW_PER_SEQUENCE
        if op.writes_statistics:
            values = _finished(values, node.attrs["own_norm"].values)
        if own_layout is not None and masked and not op.unpacks:
            values = _unpacked(values, found[own_layout.name])
        yield judge(node.name, feed, values, wanted[original_name(tensor)], least_cosine, masked)
