"""Gives the plugin nodes of a lowered graph their launch plans and compiled kernels."""

from collections.abc import Callable

import onnx_graphsurgeon as gs

from pipeline.plugins import ops
from pipeline.plugins.architecture import Architecture
from pipeline.plugins.codegen.compiler import compile_all, job_of
from pipeline.plugins.codegen.encoding import encode
from pipeline.plugins.launches import plan_of, tiles


def attach_kernels(
    graph: gs.Graph,
    target: Architecture,
    batch: int,
    sequence: int,
    progress: Callable[[int, int], None] = lambda *_: None,
    choose: tiles.Choose = tiles.fastest,
    tokens: int | None = None,
) -> None:
    """Compiles each plugin node's kernels for shapes up to these sizes, and stores them in its attributes.

    `tokens` bounds a batch's size times its length.
    """
    plans = [(node, plan_of(node, target, batch, sequence, choose, tokens)) for node in ops.plugins_in(graph)]
    binaries = compile_all((job_of(launch, target) for _, plan in plans for launch in plan.launches), progress)
    for node, plan in plans:
        node.attrs |= {name: gs.Constant(name, values) for name, values in encode(plan, binaries, target).items()}
        node.attrs |= {"plugin_version": ops.PLUGIN_VERSION, "plugin_namespace": ops.DOMAIN}
        if ops.of(node).writes_statistics or ops.eight_bits_of(node, "y") is not None:  # see launches/parts.py
            node.outputs[0].shape = [None] * len(plan.output.shape)
