"""One ONNX node on its own: the shapes that it gives, by ONNX's inference, and the values, by onnxruntime."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx_graphsurgeon.exporters.onnx_exporter import OnnxExporter

from pipeline.passes.io import cpu
from pipeline.passes.ir.rewrite import Declined, require
from pipeline.plugins.dtypes import type_code

Kind = tuple[np.dtype, tuple[int, ...]]  # a tensor's type and shape


@dataclass(frozen=True)
class Step:
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    form: bytes  # the node with its tensors numbered: equal for all nodes that do the same
    opset: int
    has_subgraphs: bool

    @staticmethod
    def of(node: gs.Node, opset: int) -> "Step":
        inputs, outputs = tuple(t.name for t in node.inputs), tuple(t.name for t in node.outputs)
        proto = onnx.NodeProto(op_type=node.op, domain=node.domain or "")
        proto.input.extend(name and f"x{i}" for i, name in enumerate(inputs))
        proto.output.extend(name and f"y{i}" for i, name in enumerate(outputs))
        proto.attribute.extend(OnnxExporter.export_attributes(node.attrs))
        return Step(node.op, inputs, outputs, proto.SerializeToString(), opset, any(True for _ in node.subgraphs()))

    def attribute(self, name: str, default: Any = None) -> Any:
        """One that is an integer."""
        return next((each.i for each in onnx.NodeProto.FromString(self.form).attribute if each.name == name), default)

    def infer(self, kinds: Sequence[Kind | None], values: Sequence[np.ndarray | None]) -> list[Kind | None]:
        """An output is None if its shape does not follow from the inputs' shapes and the known values."""
        node = onnx.NodeProto.FromString(self.form)
        types = {f"x{i}": onnx.helper.make_tensor_type_proto(type_code(k[0]), k[1]) for i, k in enumerate(kinds) if k}
        data = {f"x{i}": onnx.numpy_helper.from_array(v) for i, v in enumerate(values) if v is not None}
        try:
            schema = onnx.defs.get_schema(self.op, self.opset, node.domain)
            imports = [onnx.helper.make_opsetid("", self.opset)]
            found = onnx.shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=imports)
        except (onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            found = {}
        return [_kind_of(found[name].tensor_type) if name in found else None for name in node.output]

    def measure(self, shape: tuple[int, ...]) -> np.ndarray:
        """What a Shape or Size node gives."""
        sizes = np.array(shape, np.int64)
        return sizes[self.attribute("start") : self.attribute("end")] if self.op == "Shape" else np.array(sizes.prod())

    def run(self, values: Sequence[np.ndarray | None]) -> list[np.ndarray]:
        require(not self.has_subgraphs, f"it depends on a {self.op} node")  # which may never end
        feeds = {f"x{i}": value for i, value in enumerate(values) if value is not None}
        try:
            return _session(self.form, self.opset, tuple((n, v.dtype) for n, v in feeds.items())).run(None, feeds)
        except Exception as error:  # onnxruntime's errors share no narrower base
            raise Declined(f"a {self.op} node before it could not be evaluated: {error}") from error


def _kind_of(tensor: onnx.TypeProto.Tensor) -> Kind | None:
    if not tensor.elem_type or not tensor.HasField("shape"):
        return None
    if not all(dim.HasField("dim_value") for dim in tensor.shape.dim):
        return None
    return onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type), tuple(dim.dim_value for dim in tensor.shape.dim)


@functools.lru_cache(256)
def _session(form: bytes, opset: int, inputs: tuple[tuple[str, np.dtype], ...]) -> cpu.InferenceSession:
    node = onnx.NodeProto.FromString(form)
    typed = [onnx.helper.make_tensor_value_info(name, type_code(dtype), None) for name, dtype in inputs]
    graph = onnx.helper.make_graph([node], "step", typed, [onnx.ValueInfoProto(name=n) for n in node.output if n])
    model = onnx.helper.make_model_gen_version(graph, opset_imports=[onnx.helper.make_opsetid("", opset)])
    return cpu.open_session(model.SerializeToString(), threads=1)
