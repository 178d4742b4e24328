"""Reads an ONNX file. Large weights stay on disk, mapped into memory."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter
from google.protobuf.message import DecodeError

from pipeline.passes.io import plugin_weights, structure, wire
from pipeline.passes.io.external import DataFiles, mapped
from pipeline.passes.ir.model import HEAVY_BYTES, Model, Weights, declare, initializers_of
from pipeline.plugins import ops
from pipeline.plugins.errors import BertfuseError
from pipeline.plugins.ops.stored import check, upgrade

MAX_FIELDS = 4_000_000
_DAMAGE = (
    *(ValueError, KeyError, TypeError, RuntimeError, DecodeError),
    *(onnx.checker.ValidationError, onnx.shape_inference.InferenceError, onnx.version_converter.ConvertError),
)
_MODELOPT_FP8 = {"TRT_FP8QuantizeLinear": "QuantizeLinear", "TRT_FP8DequantizeLinear": "DequantizeLinear"}


def _split(file: memoryview) -> tuple[onnx.ModelProto, list[tuple[onnx.TensorProto, memoryview]]]:
    """The model less its large initializers, and each of those with its raw data."""
    reader, heavy = wire.Reader(MAX_FIELDS), []
    outer, inner = bytearray(), bytearray()
    for number, whole, content in reader.fields(file):
        if number != wire.GRAPH:
            outer += whole
            continue
        for kind, field, tensor in reader.fields(content):
            rest, raw = bytearray(), None
            for part, entry, data in (
                reader.fields(tensor) if kind == wire.INITIALIZER and len(tensor) > HEAVY_BYTES else ()
            ):
                if part == wire.RAW_DATA:
                    raw = data
                else:
                    rest += entry
            if raw is None:
                inner += field
            else:
                heavy.append((onnx.TensorProto.FromString(bytes(rest)), raw))
    model = onnx.ModelProto()
    for message, encoded in ((model, outer), (model.graph, inner)):
        if len(encoded) > MAX_FIELDS:  # an empty message takes two bytes in the file, and hundreds once parsed
            reader.visit(memoryview(encoded), message.DESCRIPTOR)
        message.MergeFromString(bytes(encoded))
    if (not inner and not heavy) or not model.opset_import:
        raise ValueError("it holds no graph")
    return model, heavy


def _parse(path: Path) -> tuple[onnx.ModelProto, Weights]:
    """No tensor of the result names a file."""
    model, stored = _split(mapped(path))
    model.ClearField("training_info")
    for message in (model, *(tensor for tensor, _ in stored)):
        structure.check_texts(message)
    files, initializers = DataFiles(path), model.graph.initializer
    for index in reversed(range(len(initializers))):
        if initializers[index].data_location == onnx.TensorProto.EXTERNAL:
            stored.append((tensor := initializers.pop(index), files.take(tensor)))
    for tensor in structure.tensors_in(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.raw_data = bytes(files.take(tensor))
        structure.check_tensor(tensor, tensor.ByteSize())

    weights = {}
    for tensor, data in stored:
        structure.check_tensor(tensor, len(data))
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        if len(data) > (size := math.prod(tensor.dims) * dtype.itemsize):
            raise ValueError(f"the tensor '{tensor.name}' has more data than its shape takes")
        if HEAVY_BYTES < len(data) == size:
            weights[tensor.name] = np.frombuffer(data, dtype).reshape(tensor.dims)
        else:
            initializers.add(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=bytes(data))
    fixed = {*weights, *(tensor.name for tensor in initializers)}
    for index in reversed(range(len(model.graph.input))):
        if model.graph.input[index].name in fixed:
            del model.graph.input[index]
    model.ir_version = max(model.ir_version, 4)  # before that, initializers had to be inputs
    declare(model, weights)
    return model, weights


def _upgrade_plugins(model: Model, path: Path) -> None:
    for node in filter(ops.is_plugin, model.graph.nodes):
        try:
            upgrade(node)
            check(node, model.graph.opset)
        except (KeyError, ValueError, TypeError, AttributeError) as error:
            raise BertfuseError(
                f"{path}: '{node.name}' is not a {node.op} node that this release knows ({error})"
            ) from error


def _standardise_fp8(graph: onnx.GraphProto) -> bool:
    """ModelOpt spells FP8 with TensorRT's own nodes, which onnxruntime lacks. Returns whether there were any."""
    nodes = [node for node in graph.node if node.domain == "trt" and node.op_type in _MODELOPT_FP8]
    if nodes:
        zero = graph.initializer.add(name="zero@fp8", data_type=onnx.TensorProto.FLOAT8E4M3FN, raw_data=b"\0")
        for node in nodes:
            node.domain, node.op_type, node.input[2:] = "", _MODELOPT_FP8[node.op_type], [zero.name]
        del graph.value_info[:]  # it calls FP8 tensors uint8
    return bool(nodes)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    if not path.is_file():
        raise BertfuseError(f"{path} is a folder, not an ONNX file" if path.is_dir() else f"{path} does not exist")
    try:
        yield
    except _DAMAGE as error:
        raise BertfuseError(f"{path} is not a usable ONNX model: {error}") from error


def read_initializers(path: Path) -> Weights:
    """All of them by name, whether or not a node reads them."""
    with _reading(path):
        skeleton, weights = _parse(path)
        return weights | initializers_of(skeleton)


def read_model(path: Path) -> Model:
    """The model, with foreign functions inlined and an old opset raised to the one that our ops need."""
    with _reading(path):
        skeleton, weights = _parse(path)
        for index in reversed(range(len(skeleton.functions))):
            if skeleton.functions[index].domain == ops.DOMAIN:  # our ops' bodies are our own, whatever the file says
                del skeleton.functions[index]
        structure.check(skeleton, len(weights))
        if foreign := [(function.domain, function.name) for function in skeleton.functions]:
            skeleton = onnx.inliner.inline_selected_functions(skeleton, foreign)
            structure.check(skeleton, len(weights))
        opset = ops.OPSET_WITH_FP8 if _standardise_fp8(skeleton.graph) else ops.OLDEST_OPSET
        standard = [entry.version for entry in skeleton.opset_import if entry.domain in ("", "ai.onnx")]
        foreign_nodes = any(node.domain not in ("", "ai.onnx") for node in skeleton.graph.node)
        if max(standard, default=0) < opset and not foreign_nodes:
            metadata = {entry.key: entry.value for entry in skeleton.metadata_props}
            skeleton = onnx.version_converter.convert_version(skeleton, opset)
            onnx.helper.set_model_props(skeleton, metadata)
        model = Model.from_proto(skeleton, weights)
        _upgrade_plugins(model, path)
        plugin_weights.check(model.graph)
    return model
