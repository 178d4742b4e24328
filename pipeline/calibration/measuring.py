"""Measures the range of each GEMM's input, on the CPU."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.io import cpu
from pipeline.passes.ir.model import Model
from pipeline.passes.lowering import quantisation
from pipeline.plugins import ops
from pipeline.plugins.dtypes import FLOAT32, Arrays
from pipeline.plugins.errors import BertfuseError

Show = Callable[[str, int, int], None]


def measure_ranges(model: Model, examples: Sequence[Arrays], show: Show = lambda *_: None) -> dict[str, np.ndarray]:
    """For each GEMM of a restructured model that can be quantised: the lowest and highest of each input channel."""
    graph = (model := model.copy()).graph
    nodes, tokens = quantisation.candidates(graph), gs.Constant("token axes", np.array([0, 1]))
    graph.outputs = []
    for node in nodes:
        for reduction in ("ReduceMin", "ReduceMax"):
            graph.outputs.append(gs.Variable(f"{reduction} for {node.name}", FLOAT32))
            graph.layer(
                op=reduction, attrs={"keepdims": 0}, inputs=[node.inputs[0], tokens], outputs=graph.outputs[-1:]
            )
    session = cpu.open_checked(model)
    ranges: dict[str, np.ndarray] = {}
    for done, example in enumerate(examples):
        show("Calibrating", done, len(examples))
        found = iter(cpu.run_checked(session, example).values())
        for node, lowest, highest in zip(nodes, found, found, strict=True):
            before = ranges.get(node.name, (lowest, highest))
            ranges[node.name] = np.stack([np.minimum(lowest, before[0]), np.maximum(highest, before[1])])
    if not all(np.isfinite(extent).all() for extent in ranges.values()):
        raise BertfuseError("the model gives NaN or infinity on the calibration examples")
    return ranges


def work_of(model: Model) -> dict[str, int]:
    """Each quantisable GEMM's multiplications for a token."""
    return {node.name: math.prod(ops.operands(node)["kernel"].shape) for node in quantisation.candidates(model.graph)}
