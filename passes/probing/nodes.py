"""One ONNX node on its own: the shapes that it gives, by ONNX's inference, and the values, by onnxruntime."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx_graphsurgeon.exporters.onnx_exporter import OnnxExporter

from pipeline.passes.io import cpu
from pipeline.passes.ir.rewrite import Declined, require
from pipeline.plugins.dtypes import type_code

# Ops that only rearrange their first input, or pick from it.
MOVES = frozenset({"Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split", "Gather", "Identity"})
# Ops whose every output value is a value of their first input.
COPIES = MOVES | {"Expand", "Tile", "GatherElements", "GatherND"}
RESHAPES = frozenset({"Reshape", "Flatten", "Unsqueeze", "Squeeze"})

# Ops that work on each element alone, with broadcasting.
ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div", "Neg", "Sqrt", "Pow", "Reciprocal", "Sum", "Where"})
CASTS = frozenset({"Cast", "CastLike"})
LOGIC = frozenset({"And", "Or", "Xor", "Not"})
COMPARISONS = frozenset({"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"})
CLAMPS = frozenset({"Min", "Max", "Clip"})
CURVES = frozenset({"Abs", "Sign", "Relu", "Floor", "Ceil", "Round", "Mod", "Log", "Exp", "Sin", "Cos", "Tanh"})
ELEMENTWISE = ARITHMETIC | CASTS | LOGIC | COMPARISONS | CLAMPS | CURVES


class TensorType(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]


@dataclass(frozen=True)
class FrozenNode:
    """A node as it was when a probe was made. It knows its tensors by name."""

    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    serialised: bytes  # with its tensors numbered, so equal for all nodes that do the same
    opset: int
    has_subgraphs: bool

    @staticmethod
    def of(node: gs.Node, opset: int) -> "FrozenNode":
        inputs, outputs = tuple(t.name for t in node.inputs), tuple(t.name for t in node.outputs)
        proto = onnx.NodeProto(op_type=node.op, domain=node.domain or "")
        proto.input.extend(name and f"x{i}" for i, name in enumerate(inputs))
        proto.output.extend(name and f"y{i}" for i, name in enumerate(outputs))
        proto.attribute.extend(OnnxExporter.export_attributes(node.attrs))
        has_subgraphs = any(True for _ in node.subgraphs())
        return FrozenNode(node.op, inputs, outputs, proto.SerializeToString(), opset, has_subgraphs)

    def attribute(self, name: str, default: Any = None) -> Any:
        attributes = onnx.NodeProto.FromString(self.serialised).attribute
        return next((onnx.helper.get_attribute_value(each) for each in attributes if each.name == name), default)

    def infer(self, types: Sequence[TensorType | None], values: Sequence[np.ndarray | None]) -> list[TensorType | None]:
        """An output is None if its shape does not follow from the inputs' shapes and the values that are there."""
        node = onnx.NodeProto.FromString(self.serialised)
        protos = {
            f"x{i}": onnx.helper.make_tensor_type_proto(type_code(each.dtype), each.shape)
            for i, each in enumerate(types)
            if each
        }
        data = {f"x{i}": onnx.numpy_helper.from_array(v) for i, v in enumerate(values) if v is not None}
        try:
            schema = onnx.defs.get_schema(self.op, self.opset, node.domain)
            imports = [onnx.helper.make_opsetid("", self.opset)]
            inferred = onnx.shape_inference.infer_node_outputs(schema, node, protos, data, opset_imports=imports)
        except (onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            inferred = {}
        return [_type_of(inferred[name].tensor_type) if name in inferred else None for name in node.output]

    def measure(self, shape: tuple[int, ...]) -> np.ndarray:
        """What a Shape or Size node gives."""
        sizes = np.array(shape, np.int64)
        return sizes[self.attribute("start") : self.attribute("end")] if self.op == "Shape" else np.array(sizes.prod())

    def run(self, values: Sequence[np.ndarray | None]) -> list[np.ndarray]:
        require(not self.has_subgraphs, f"it depends on a {self.op} node")  # which may never end
        inputs = {f"x{i}": value for i, value in enumerate(values) if value is not None}
        dtypes = tuple((name, value.dtype) for name, value in inputs.items())
        try:
            return _session(self.serialised, self.opset, dtypes).run(None, inputs)
        except Exception as error:  # onnxruntime's errors share no narrower base
            raise Declined(f"a {self.op} node before it could not be evaluated: {error}") from error


def _type_of(tensor: onnx.TypeProto.Tensor) -> TensorType | None:
    if not tensor.elem_type or not tensor.HasField("shape"):
        return None
    if not all(dim.HasField("dim_value") for dim in tensor.shape.dim):
        return None
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return TensorType(dtype, tuple(dim.dim_value for dim in tensor.shape.dim))


@functools.lru_cache(256)
def _session(serialised: bytes, opset: int, inputs: tuple[tuple[str, np.dtype], ...]) -> cpu.InferenceSession:
    node = onnx.NodeProto.FromString(serialised)
    typed = [onnx.helper.make_tensor_value_info(name, type_code(dtype), None) for name, dtype in inputs]
    graph = onnx.helper.make_graph([node], "node", typed, [onnx.ValueInfoProto(name=n) for n in node.output if n])
    model = onnx.helper.make_model_gen_version(graph, opset_imports=[onnx.helper.make_opsetid("", opset)])
    return cpu.open_session(model.SerializeToString(), threads=1)
