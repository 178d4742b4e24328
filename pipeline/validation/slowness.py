"""Finds the one gap in fusion that makes an engine slower than the model it came from."""

from collections.abc import Collection

import onnx_graphsurgeon as gs

from pipeline.plugins import ops

SLOWER_THAN_PYTORCH = "the engine will be slower than PyTorch, because its attention runs on the CPU"
_PRODUCTS = ("MatMul", "Einsum")
_MOST_STEPS = 6  # casts, masks and reshapes between attention's Softmax and its product with the values


def _weighs_values(softmax: gs.Node) -> bool:
    """A classifier's Softmax does not."""
    nodes = [softmax]
    for _ in range(_MOST_STEPS):
        readers = (reader for node in nodes for tensor in node.outputs for reader in tensor.outputs)
        nodes = list({id(reader): reader for reader in readers}.values())
        if any(node.op in _PRODUCTS for node in nodes):
            return True
    return False


def has_unfused_attention(graph: gs.Graph, disabled: Collection[str] = ()) -> bool:
    """Whether any attention of a fused or lowered graph gets no kernel. `disabled` names plugins that are off."""

    def is_unfused(node: gs.Node) -> bool:
        if ops.is_plugin(node):
            return ops.of(node).attends and (node.op in disabled or bool(ops.of(node).limit(node)))
        return node.op == "Attention" or (node.op == "Softmax" and _weighs_values(node))

    return any(map(is_unfused, graph.nodes))
