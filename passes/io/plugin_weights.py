"""Checks the weights of a fused file's plugin nodes: a kernel would read past the end of a short one."""

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.ir.graph import longest_sequence
from pipeline.passes.ir.match import is_constant
from pipeline.plugins import ops
from pipeline.plugins.dtypes import FLOAT32
from pipeline.plugins.ops.traits import Holds

type Shape = tuple[int | None, ...]  # None is any size
_RANKS = {
    "query_gamma": 1,
    "key_gamma": 1,
    "rotary": 2,
    "distance_buckets": 1,
    "position_keys": 3,
    "position_queries": 3,
}


def _width(tensor: gs.Tensor) -> int | None:
    width = tensor.shape[-1] if tensor.shape else None
    return width if isinstance(width, int) else None


def _expected_shape(node: gs.Node, role: str) -> Shape | None:
    width = _width(node.outputs[0])
    if width and node.attrs.get("gated"):
        width *= 2
    if role in _RANKS:  # attention's own check knows their sizes
        return (None,) * _RANKS[role]
    if role == "kernel":
        return width, _width(ops.operands(node)["x"])
    if role == "relative_bias":
        return node.attrs["num_heads"], None
    if role.endswith("_embeddings"):
        return None, width
    return (width,) if role in ("bias", "gamma", "beta") else None


def _longest_input(graph: gs.Graph) -> int:
    fixed = [
        size for tensor in graph.inputs for size in (tensor.shape or ())[1:2] if isinstance(size, int) and size > 0
    ]
    return min(filter(None, [*fixed, longest_sequence(graph)]), default=1)


def _fault(graph: gs.Graph, node: gs.Node, role: str, tensor: gs.Tensor) -> str | None:
    if not is_constant(tensor):
        return "is not a constant"
    shape, expected = tensor.values.shape, _expected_shape(node, role)
    if tensor.values.dtype != (dtype := np.dtype(np.int32) if role == "distance_buckets" else FLOAT32):
        return f"is {tensor.values.dtype}, not {dtype}"
    if expected is None:
        return None
    if len(shape) != len(expected) or any(
        not n or size not in (None, n) for n, size in zip(shape, expected, strict=True)
    ):
        return f"has shape {list(shape)}, not [{', '.join(str(size or 'any') for size in expected)}]"
    if role == "relative_bias" and (shape[1] % 2 == 0 or shape[1] < 2 * _longest_input(graph) - 1):
        return f"has {shape[1]} columns, not one for each distance between {_longest_input(graph)} tokens"
    return None


def check(graph: gs.Graph) -> None:
    """Each fault is a ValueError. An engine's own graph has narrowed weights, and its folder's checksums guard it."""
    plugins = list(filter(ops.is_plugin, graph.nodes))
    if any("plugin_version" in node.attrs for node in plugins):
        return
    for node in plugins:
        for role, tensor in ops.operands(node).items():
            if role in ops.of(node).roles(Holds.WEIGHTS) and (fault := _fault(graph, node, role, tensor)):
                raise ValueError(f"the weight '{tensor.name}' of '{node.name}' {fault}: fuse the export again")
