"""Runs the encoder's GEMMs in FP8 (E4M3): weights scaled for each output channel, and one scale for each input.

No kernel is added. The plugin that makes a GEMM's input writes it in FP8, as well as in 16 bits if it is a residual.
Weights travel as int32 words, four values each.
"""

from collections.abc import Mapping

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.graph import change, is_used_once, made_by
from pipeline.passes.lowering.folder import Folder
from pipeline.plugins import ops
from pipeline.plugins.dtypes import FLOAT8, FLOAT32, INT32

_GEMMS = (ops.FC, ops.NormFC, ops.FCSkip, ops.FCQKVToContext)
_OPSET_WITH_FP8 = 19
_LARGEST = float(ml_dtypes.finfo(FLOAT8).max)
_HEADROOM = 2  # for values beyond the calibration's. In a float format it costs no precision.
_NARROWEST = 32  # outputs: anything narrower is a task's head


def _is_candidate(node: gs.Node, graph: gs.Graph) -> bool:
    x, (n, k) = node.inputs[0], ops.operands(node)["kernel"].shape
    residual, private = made_by(x, ops.EmbLayerNorm, ops.FCSkip), made_by(x, *_GEMMS) and is_used_once(graph, x)
    return bool(residual or private) and len(x.shape) == 3 and n >= _NARROWEST and k % 16 == 0


def candidates(graph: gs.Graph) -> list[gs.Node]:
    """The GEMMs over all tokens whose input a plugin can write in FP8."""
    return [node for node in graph.nodes if ops.is_plugin(node, *_GEMMS) and _is_candidate(node, graph)]


def _steps(kernel: np.ndarray) -> np.ndarray:
    return np.maximum(np.abs(kernel).max(1), 1e-20) / np.float32(_LARGEST)


def fp8(kernel: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(kernel / _steps(kernel)[:, None]).clip(-_LARGEST, _LARGEST).astype(FLOAT8).view(INT32)


def quantise(graph: gs.Graph, peaks: Mapping[str, float]) -> None:
    """`peaks` names the GEMMs to quantise, each with the largest magnitude that its input was seen to have."""
    fold = Folder()
    for node in (node for node in candidates(graph) if node.name in peaks):
        maker, kernel = node.inputs[0].inputs[0], ops.operands(node)["kernel"]
        if "y_scale" not in ops.operands(maker):
            scale = _LARGEST / _HEADROOM / max(peaks[node.name], 1e-2)
            change(maker, y_scale=gs.Constant(f"{node.name}_x_scale", np.array([scale], FLOAT32)))
        x_scale = ops.operands(maker)["y_scale"]
        kernel_scale = gs.Constant(
            f"{node.name}_kernel_scale", (_steps(kernel.values) / x_scale.values).astype(FLOAT32)
        )
        change(node, kernel=fold(fp8, kernel), x_scale=x_scale, kernel_scale=kernel_scale)
        graph.opset = max(graph.opset, _OPSET_WITH_FP8)


def decode_weights(graph: gs.Graph) -> None:
    """For the reference bodies, which take FP8's values as FP32."""
    for operands in (ops.operands(node) for node in graph.nodes if ops.is_plugin(node)):
        if "x_scale" in operands and (kernel := operands["kernel"]).values.dtype == INT32:
            kernel.values = kernel.values.view(FLOAT8).astype(FLOAT32)
