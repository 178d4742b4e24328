"""Holds each node of an FP8 engine against the quantised reference, on the very inputs that its kernels read.

A whole model cannot be compared tightly. A value that the two round differently moves by a whole step, that moves more
values in the next GEMM, and after a layer they differ as much as either does from FP32.
"""

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.lowering.reference import as_reference
from pipeline.plugins import ops
from pipeline.plugins.constants import LAYOUT_HEADER
from pipeline.plugins.dtypes import FLOAT8, FLOAT32, dtype_of
from pipeline.plugins.launches.parts import parts_of
from pipeline.plugins.plan import Buffer, Expr, Place
from tests.graphs import reference

_LARGEST, _SMALLEST_NORMAL, _FRACTION_BITS = 448, 2**-6, 3


def _in_fp8(values):
    return values.clip(-_LARGEST, _LARGEST).astype(FLOAT8).astype(FLOAT32)


def _worst(differences, wanted):
    """Of the vectors, each against its length."""
    return float(np.max(np.linalg.norm(differences, axis=-1) / np.maximum(np.linalg.norm(wanted, axis=-1), 1)))


def _worst_beyond_rounding(found, wanted):
    wanted = wanted.clip(-_LARGEST, _LARGEST)
    step = np.exp2(np.floor(np.log2(np.maximum(np.abs(wanted), _SMALLEST_NORMAL))) - _FRACTION_BITS)
    return _worst(np.maximum(np.abs(found - wanted) - step / 2, 0), wanted)


class Stepwise:
    """`traced` is the lowered model with every node's result as an output. The caller runs it."""

    def __init__(self, lowered):
        self._pack, *self._nodes = lowered.graph.nodes
        self._apart = as_reference(lowered)
        graph = self._apart.graph
        graph.outputs = [node.outputs[0] for node in graph.nodes[1:]]
        for node in graph.nodes[1:]:
            for index, (role, tensor) in enumerate(ops.operands(node).items()):
                if tensor.inputs and role != "layout":
                    node.inputs[index] = gs.Variable(f"{node.outputs[0].name}:{role}", FLOAT32, tensor.shape)
                    graph.inputs.append(node.inputs[index])
        self.traced = lowered.copy()
        self.traced.graph.outputs = [node.outputs[0] for node in self.traced.graph.nodes]

    def _decoded(self, node, results, kept):
        """What the node stored, in padded places: by whether it is in FP8."""
        tensor, layout = node.outputs[0], results[self._pack.outputs[0].name]
        stored = results[tensor.name]
        layout = layout[: len(stored)]
        parts = parts_of(tensor, Buffer(Place.OUTPUT, 0, dtype_of(tensor), (*stored.shape[:-1], tensor.shape[-1])))
        decoded = {}
        for part in filter(None, (parts.values, parts.copy)):
            first, end = (Expr.of(size).evaluate(()) for size in (part.offset, part.end))
            values = stored.reshape(-1).view(np.uint8)[first:end].view(part.dtype).astype(FLOAT32).reshape(part.shape)
            if values.ndim == 3 and not ops.of(node).unpacks:
                slots = layout[:, LAYOUT_HEADER:][:, : values.shape[1]]
                packed = values.reshape(-1, part.width)[layout[:, :1] + slots]
                values = np.where(slots[..., None] >= 0, packed, 0)
            decoded[part.dtype == FLOAT8] = values[kept]
        return decoded

    def errors(self, feeds, results, kept=slice(None)):
        """Each node's worst relative error in the `kept` sequences, apart from the rounding of a result in FP8."""
        stored = {node.outputs[0].name: self._decoded(node, results, kept) for node in self._nodes}
        inputs = {name: array[kept] for name, array in feeds.items()}
        for node in self._nodes:
            operands = ops.operands(node)
            for role, tensor in ((role, tensor) for role, tensor in operands.items() if tensor.name in stored):
                values = stored[tensor.name].get(False)
                if role == "x" and "x_scale" in operands:
                    # The reference rounds x itself. Where the 16-bit value would round differently, it gets the other.
                    narrow, scale = stored[tensor.name][True], operands["x_scale"].values
                    agrees = values is not None and _in_fp8(values * scale) == narrow
                    values = np.where(agrees, 0 if values is None else values, narrow / scale)
                inputs[f"{node.outputs[0].name}:{role}"] = values
        references, errors = reference(self._apart, inputs), {}
        for node in self._nodes:
            name = node.outputs[0].name
            real = inputs["attention_mask"] != 0 if references[name].ndim == 3 else slice(None)
            wanted = references[name][real]
            for is_fp8, values in stored[name].items():
                if is_fp8:
                    error = _worst_beyond_rounding(values[real], wanted * ops.operands(node)["y_scale"].values)
                else:
                    error = _worst(values[real] - wanted, wanted)
                errors[f"{name} ({node.op}{' in FP8' * is_fp8})"] = np.nan_to_num(error, nan=np.inf)
        return errors
