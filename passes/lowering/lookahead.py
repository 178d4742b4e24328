"""Lets a GEMM load its weights while the one before it is still running.

Under dependent launch a kernel starts early, and may read nothing until it has waited for its predecessor: even a
constant could be the output of a copy that TensorRT put there. But if the weights are an input of an earlier plugin
too, that plugin has already waited for them, and for the layout. That plugin also prefetches them to L2.
"""

import onnx_graphsurgeon as gs

from pipeline.passes.ir.graph import change
from pipeline.plugins import ops


def announce_weights(graph: gs.Graph) -> None:
    for node in ops.plugins_in(graph):
        kernel, before = ops.operands(node).get("kernel"), ops.announcer(node)
        loads_early = kernel is not None and ops.of(node).takes("upcoming")
        if loads_early and before is not None and "upcoming" not in ops.operands(before):
            change(before, upcoming=kernel)
