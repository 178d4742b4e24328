"""A model in memory, and its passage to and from protobuf with the large weights left out."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx.inliner
import onnx_graphsurgeon as gs
from onnx_graphsurgeon.logger import G_LOGGER

from pipeline.plugins import ops
from pipeline.plugins.dtypes import type_code
from pipeline.plugins.errors import BertfuseError

HEAVY_BYTES = 4096
_IR_WITH_OVERLOADS = 10

G_LOGGER.severity = G_LOGGER.CRITICAL + 1  # it prints a model's names raw, and warns of BF16, which stays as it is

Weights = dict[str, np.ndarray]


@dataclass
class Model:
    graph: gs.Graph
    metadata: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def from_proto(skeleton: onnx.ModelProto, weights: Mapping[str, np.ndarray]) -> "Model":
        """The reverse of `to_proto`."""
        del skeleton.functions[:]
        small = initializers_of(skeleton)
        del skeleton.graph.initializer[:]
        declare(skeleton, small)
        weights = {**weights, **small}
        graph = gs.import_onnx(skeleton)
        for tensor in graph.inputs:
            if tensor.name in weights:
                tensor.to_constant(weights[tensor.name])
        graph.inputs = [tensor for tensor in graph.inputs if not isinstance(tensor, gs.Constant)]
        return Model(graph, {entry.key: entry.value for entry in skeleton.metadata_props})

    def to_proto(self, with_body: Callable[[gs.Node], bool] = lambda node: True) -> tuple[onnx.ModelProto, Weights]:
        """A skeleton whose large weights are graph inputs, and their values. Plugin nodes get their functions."""
        heavy = [
            tensor
            for tensor in constants(self.graph)
            if tensor.values.nbytes > HEAVY_BYTES or _is_packed(tensor.values)
        ]
        weights = {tensor.name: tensor.values for tensor in heavy}
        try:
            for tensor in heavy:
                tensor.values = np.empty(0, tensor.values.dtype)
            versions = {entry.domain: entry.version for entry in self.graph.import_domains or []}
            versions = {**versions, "": self.graph.opset}
            if any(map(ops.is_plugin, self.graph.nodes)):
                versions[ops.DOMAIN] = 1
            imports = [onnx.helper.make_opsetid(*entry) for entry in versions.items()]
            skeleton = gs.export_onnx(self.graph, opset_imports=imports)
        finally:
            for tensor in heavy:
                tensor.values = weights[tensor.name]
        for index in reversed(range(len(skeleton.graph.initializer))):
            if skeleton.graph.initializer[index].name in weights:
                del skeleton.graph.initializer[index]
        for name in [name for name, values in weights.items() if _is_packed(values)]:
            skeleton.graph.initializer.append(onnx.numpy_helper.from_array(weights.pop(name), name))
        declare(skeleton, weights)
        skeleton.ir_version = max(_IR_WITH_OVERLOADS, onnx.helper.find_min_ir_version_for(imports, True))
        onnx.helper.set_model_props(skeleton, self.metadata)

        functions = {}
        for node, proto in zip(self.graph.nodes, skeleton.graph.node, strict=True):
            if ops.is_plugin(node) and with_body(node):
                function = ops.of(node).function(node.attrs, self.graph.opset)
                functions[node.op, function.overload] = function
                proto.overload = function.overload
        skeleton.functions.extend(functions.values())
        return skeleton, weights

    def expanded(self, chosen: Callable[[gs.Node], bool] = lambda node: True) -> "Model":
        """A copy in which the chosen plugin nodes are replaced by the standard nodes that define them."""
        skeleton, weights = self.to_proto(chosen)
        if skeleton.functions:
            try:
                skeleton = onnx.shape_inference.infer_shapes(onnx.inliner.inline_local_functions(skeleton))
            except onnx.shape_inference.InferenceError as error:
                raise BertfuseError(f"the fused graph is damaged: {error}") from error
        return Model.from_proto(skeleton, weights)

    def copy(self) -> "Model":
        """A graph to edit freely. The weights' memory is shared."""
        return Model.from_proto(*self.to_proto(lambda node: False))


def _is_packed(values: np.ndarray) -> bool:
    """A file holds several such values in a byte, and an array one."""
    return values.dtype.name.removeprefix("u").split("_")[0] in ("int2", "int4", "float4")


def initializers_of(skeleton: onnx.ModelProto) -> Weights:
    weights = {}
    for tensor in skeleton.graph.initializer:
        try:
            weights[tensor.name] = onnx.numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(f"the data of the tensor '{tensor.name}' does not fit its shape and type") from error
    return weights


def declare(skeleton: onnx.ModelProto, weights: Mapping[str, np.ndarray]) -> None:
    for name, values in weights.items():
        skeleton.graph.input.append(onnx.helper.make_tensor_value_info(name, type_code(values.dtype), values.shape))


def constants(graph: gs.Graph) -> Iterator[gs.Constant]:
    return (tensor for tensor in graph.tensors().values() if isinstance(tensor, gs.Constant))


def weight_count(graph: gs.Graph) -> int:
    """In elements, with the values of Constant nodes."""
    attributes = [value for node in graph.nodes for value in node.attrs.values() if isinstance(value, gs.Constant)]
    return sum(math.prod(tensor.shape) for tensor in (*constants(graph), *attributes))
