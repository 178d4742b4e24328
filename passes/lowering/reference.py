"""Turns a lowered graph back into one that onnxruntime can run."""

from pipeline.passes.ir.model import Model
from pipeline.passes.ir.prepare import widen
from pipeline.passes.lowering import quantisation
from pipeline.plugins import ops
from pipeline.plugins.codegen.encoding import FIELDS


def as_reference(lowered: Model) -> Model:
    """What a lowered graph is meant to compute, in a form that onnxruntime runs: FP32, on the rounded weights."""
    model = lowered.copy()
    for node in filter(ops.is_plugin, model.graph.nodes):
        node.attrs = {name: value for name, value in node.attrs.items() if name not in FIELDS and "plugin_" not in name}
    quantisation.decode_weights(model.graph)
    widen(model.graph)
    return model
