"""What happens to a graph before it is probed: refusals, constants, identities and FP16 files."""

from collections import Counter

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.ir.graph import cast, is_output, producer, redirect, reroute_output, tidy, twin
from pipeline.passes.ir.model import constants
from pipeline.plugins.dtypes import BFLOAT16, FLOAT16, FLOAT32, dtype_of, type_code
from pipeline.plugins.errors import BertfuseError

_DYNAMICALLY_QUANTISED = ("DynamicQuantizeLinear", "MatMulInteger", "ConvInteger")
_NARROW = (FLOAT16, BFLOAT16)
_LITERAL_TYPES = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}


def refuse_optimised(graph: gs.Graph) -> None:
    foreign = Counter(
        f"{node.domain}.{node.op}" if node.domain else node.op
        for node in graph.nodes
        if node.domain not in (None, "", "ai.onnx") or node.op in _DYNAMICALLY_QUANTISED
    )
    if foreign:
        listed = ", ".join(f"{count} {name}" for name, count in foreign.items())
        raise BertfuseError(
            f"the model was already optimised or quantised for another runtime: it has {listed}. "
            "Give the plain export instead, or make one with `bertfuse export`"
        )


def lift_constants(graph: gs.Graph) -> None:
    for node in graph.nodes:
        if node.op == "Constant" and not is_output(graph, node.outputs[0]):
            try:
                ((name, value),) = node.attrs.items()
                if name == "value" or name in _LITERAL_TYPES:
                    values = value.values if name == "value" else np.array(value, _LITERAL_TYPES[name])
                    node.outputs.pop().to_constant(values)
            except (ValueError, AttributeError, TypeError) as error:
                raise BertfuseError(f"the model's constant '{node.outputs[0].name}' is damaged: {error}") from error
    graph.nodes = [node for node in graph.nodes if node.outputs]


def drop_identities(graph: gs.Graph) -> None:
    for node in graph.nodes:
        inactive = node.op == "Dropout" and len(node.inputs) < 3 and not any(t.outputs for t in node.outputs[1:])
        if node.op != "Identity" and not inactive:
            continue
        x, y = node.inputs[0], node.outputs[0]
        if not is_output(graph, y):
            redirect(y, x)
        elif producer(x) is not None and not is_output(graph, x):
            node.inputs, node.outputs = [], []
            reroute_output(x, y)
            redirect(x, y)
    tidy(graph)


def merge_equal_matrices(graph: gs.Graph) -> None:
    """An exporter may give each use of a shared weight its own copy."""
    seen: dict[tuple, gs.Constant] = {}
    for tensor in [tensor for tensor in constants(graph) if tensor.values.ndim == 2 and not is_output(graph, tensor)]:
        first = seen.setdefault((tensor.values.dtype, tensor.values.shape, tensor.values[:1].tobytes()), tensor)
        if first is not tensor and np.array_equal(first.values, tensor.values):
            redirect(tensor, first)


def has_narrow_weights(graph: gs.Graph) -> bool:
    weights = [tensor for tensor in constants(graph) if min(tensor.shape, default=0) > 1]
    scales = [tensor for node in graph.nodes if node.op == "DequantizeLinear" for tensor in node.inputs[1:2]]
    return any(dtype_of(tensor) in _NARROW for tensor in (*weights, *scales))


def widen(graph: gs.Graph, others: tuple[np.dtype, ...] = _NARROW) -> None:
    """Makes the inside of a 16-bit graph FP32, exactly. Its inputs and outputs keep their types."""
    narrow_codes = list(map(type_code, others))
    attributes = [value for node in graph.nodes for value in node.attrs.values() if isinstance(value, gs.Constant)]
    for tensor in [*constants(graph), *attributes]:
        if tensor.values.dtype in others:
            tensor.values = tensor.values.astype(FLOAT32)
    for node in graph.nodes:
        if node.op == "Cast" and node.attrs["to"] in narrow_codes:
            node.attrs["to"] = type_code(FLOAT32)
    for tensor in list(graph.tensors().values()):
        if isinstance(tensor, gs.Constant) or (dtype := dtype_of(tensor)) not in others:
            continue
        if producer(tensor) is not None and not is_output(graph, tensor):
            tensor.dtype = FLOAT32
            continue
        wide = twin(tensor, "wide", FLOAT32)
        redirect(tensor, wide)
        if producer(tensor) is None:
            graph.nodes.insert(0, cast(tensor, wide, FLOAT32))
        else:
            reroute_output(tensor, wide)
            graph.nodes.append(cast(wide, tensor, dtype))


def prepare(graph: gs.Graph) -> None:
    refuse_optimised(graph)
    for node in graph.nodes:
        node.domain = None
    tidy(graph)
    lift_constants(graph)
    drop_identities(graph)
    merge_equal_matrices(graph)
    if has_narrow_weights(graph) and not any(True for node in graph.nodes for _ in node.subgraphs()):
        widen(graph, (*_NARROW, np.dtype(np.float64)))  # for FP16, PyTorch spells LayerNorm in doubles
