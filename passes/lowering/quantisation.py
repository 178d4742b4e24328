"""Runs the encoder's GEMMs in FP8 (E4M3) or INT8, with weights scaled for each output channel.

No kernel is added. The plugin that makes a GEMM's input writes it in 8 bits, as well as in 16 if it is a residual.
Weights travel as int32 words, four values each.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.ir.graph import change, is_read_only_by, is_used_once, made_by
from pipeline.passes.lowering.folded_weights import FoldedWeights
from pipeline.plugins import ops
from pipeline.plugins.dtypes import FLOAT8, FLOAT32, INT8, INT32, PRECISIONS, dtype_of

_LARGEST = {FLOAT8: 448, INT8: 127}
_HEADROOM = 2  # for values beyond the calibration's. In a float format it costs no precision.
_SMOOTHING = 0.7  # how much of the spread between an input's channels moves into the weights
_NARROWEST = 32  # outputs: anything narrower is a task's head


@dataclass(frozen=True)
class Quantisation:
    dtype: np.dtype
    # The GEMMs to quantise, each with its input's lowest and highest values: [2, channels], or [2, 1] for all alike.
    ranges: Mapping[str, np.ndarray]
    trained: bool = False  # whether the model learned to have its inputs clamped to exactly these


def _is_candidate(node: gs.Node, graph: gs.Graph) -> bool:
    x, (n, k) = node.inputs[0], ops.operands(node)["kernel"].shape
    if (maker := made_by(x)) is None or not ops.of(maker).writes_8_bits:
        return False
    spoils_no_reader = ops.of(maker).writes_residual or is_used_once(graph, x)
    return spoils_no_reader and len(x.shape) == 3 and n >= _NARROWEST and k % 16 == 0


def candidates(graph: gs.Graph) -> list[gs.Node]:
    """The GEMMs over all tokens whose input a plugin can write in 8 bits."""
    return [node for node in ops.plugins_in(graph) if ops.of(node).reads_8_bits and _is_candidate(node, graph)]


def _fp8_scale(extent: np.ndarray, trained: bool) -> np.ndarray:
    return np.array([_LARGEST[FLOAT8] / (1 if trained else _HEADROOM) / max(np.abs(extent).max(), 1e-2)], FLOAT32)


def _with_headroom(extent: np.ndarray) -> np.ndarray:
    """Only outwards: a channel may lie wholly on one side of zero."""
    lowest, highest = extent
    return np.stack([np.minimum(lowest, lowest * _HEADROOM), np.maximum(highest, highest * _HEADROOM)])


def _int8_scale_zero_point(extent: np.ndarray, kernel: np.ndarray, trained: bool, centred: bool) -> np.ndarray:
    """Each channel's scale, then each one's zero point: x * scale + zero point is what gets rounded.

    One step for all channels would have to span the few that hold outliers. A step of its own for each would give
    the weights those outliers instead. So the steps go part of the way, as in SmoothQuant.
    """
    lowest, highest = np.broadcast_to(extent, (2, kernel.shape[1])).astype(np.float64)
    if centred or (trained and lowest[0] == -highest[0]):
        centred, reach = True, np.maximum(np.maximum(-lowest, highest), 1e-3) / 127
    else:
        reach = np.maximum(highest - lowest, 2e-3) / 255
    weight = np.sqrt(np.square(kernel, dtype=FLOAT32).mean(0))
    steps = (
        reach if trained else reach**_SMOOTHING / np.maximum(weight, 1e-2 * weight.mean() + 1e-20) ** (1 - _SMOOTHING)
    )
    steps = steps * (reach / steps).max()
    # A channel's spare steps go to both its sides, but none below what any channel reached: GELU never goes there.
    start = np.maximum((lowest + highest) / 2 - 127.5 * steps, lowest.min())
    return np.concatenate([1 / steps, np.zeros_like(steps) if centred else -128 - start / steps]).astype(FLOAT32)


def _steps(kernel: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.maximum(np.abs(kernel).max(1), 1e-20) / np.float32(_LARGEST[dtype])


def _rounded(kernel: np.ndarray, steps: np.ndarray, dtype: np.dtype) -> np.ndarray:
    scaled = np.ascontiguousarray(kernel / steps[:, None]).clip(-_LARGEST[dtype], _LARGEST[dtype])
    return (scaled.round() if dtype == INT8 else scaled).astype(dtype)


def fp8(kernel: np.ndarray) -> np.ndarray:
    return _rounded(kernel, _steps(kernel, FLOAT8), FLOAT8).view(INT32)


def _to_fp8(node: gs.Node, scale: gs.Constant, fold: FoldedWeights) -> None:
    kernel = ops.operands(node)["kernel"]
    steps = gs.Constant(f"{node.name}_kernel_scale", _steps(kernel.values, FLOAT8) / scale.values)
    change(node, kernel=fold(fp8, kernel), x_scale=scale, kernel_scale=steps)


def _to_int8(node: gs.Node, scale_zero_point: gs.Constant) -> None:
    """The input's scales go into the kernel, and its zero points into the bias."""
    operands, (scales, zero_points) = ops.operands(node), scale_zero_point.values.reshape(2, -1)
    smoothed = operands["kernel"].values / scales
    steps = _steps(smoothed, INT8)
    kernel = _rounded(smoothed, steps, INT8)
    bias = operands["bias"].values - steps * (kernel @ zero_points.astype(np.float64))
    weights = {"kernel": kernel.view(INT32), "kernel_scale": steps, "bias": bias.astype(FLOAT32)}
    constants = {role: gs.Constant(f"{node.name}_{role}", values) for role, values in weights.items()}
    change(node, x_scale_zero_point=scale_zero_point, **constants)


def quantise(graph: gs.Graph, chosen: Quantisation) -> None:
    fold, nodes = FoldedWeights(), [node for node in candidates(graph) if node.name in chosen.ranges]
    for node in nodes:
        maker, extent = node.inputs[0].inputs[0], chosen.ranges[node.name]
        if chosen.dtype == FLOAT8:
            if "y_scale" not in ops.operands(maker):
                change(maker, y_scale=gs.Constant(f"{node.name}_x_scale", _fp8_scale(extent, chosen.trained)))
            _to_fp8(node, ops.operands(maker)["y_scale"], fold)
            graph.opset = max(graph.opset, ops.OPSET_WITH_FP8)
            continue
        if "y_scale_zero_point" not in ops.operands(maker):
            # The readers of a sum multiply by its gain, which would also multiply a zero point.
            kernel, is_sum = ops.operands(node)["kernel"].values, ops.of(maker).writes_statistics
            if ops.of(maker).attends and not chosen.trained:
                extent = _with_headroom(extent)  # a mean over fewer tokens than in the examples is larger
            values = _int8_scale_zero_point(extent, kernel, chosen.trained, is_sum)
            change(maker, y_scale_zero_point=gs.Constant(f"{node.name}_x_scale_zero_point", values))
        _to_int8(node, ops.operands(maker)["y_scale_zero_point"])


def _gives_padded_tokens(node: gs.Node, graph: gs.Graph, is_packed: bool) -> bool:
    """To the caller or to standard nodes."""
    y = node.outputs[0]
    if is_packed:
        leaves = ops.of(node).unpacks and "layout" in ops.operands(node)
    else:
        leaves = not is_read_only_by(graph, y, filter(ops.is_plugin, y.outputs))
    return leaves and len(node.inputs[0].shape) == 3 and dtype_of(y) in PRECISIONS.values()


def spread_nan(graph: gs.Graph) -> None:
    """In INT8, a sequence's results must all be NaN if one token's are: see kernels/common/spreading.py."""
    plugins = ops.plugins_in(graph)
    if not any(ops.eight_bits_of(node, "x") == INT8 for node in plugins):
        return
    is_packed = ops.layout_of(graph) is not None
    for node in (node for node in plugins if ops.of(node).gives_results):
        if ops.of(node).output is ops.Output.ROW_PER_SEQUENCE or _gives_padded_tokens(node, graph, is_packed):
            change(node, spreads_nan=1)


def decode_weights(graph: gs.Graph) -> None:
    """For the reference bodies, which take the 8-bit values as FP32."""
    for node in ops.plugins_in(graph):
        dtype = ops.eight_bits_of(node, "x")
        if dtype is not None and (kernel := ops.operands(node)["kernel"]).values.dtype == INT32:
            kernel.values = kernel.values.view(dtype).astype(FLOAT32)
