"""Reads an ONNX file. Large weights stay on disk, mapped into memory."""

import functools
import math
import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter
from google.protobuf.message import DecodeError

from pipeline.passes import wire
from pipeline.passes.model import HEAVY_BYTES, Model, Weights, declare
from pipeline.plugins import ops
from pipeline.plugins.errors import BertfuseError

MAX_NODES = 200_000
_MAX_FIELDS = 5 * MAX_NODES
_OPSET_WITH_FP8 = 19
_MODELOPT_FP8 = {"TRT_FP8QuantizeLinear": "QuantizeLinear", "TRT_FP8DequantizeLinear": "DequantizeLinear"}


def _map(path: Path) -> memoryview:
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b"")


def _split(file: memoryview) -> tuple[onnx.ModelProto, list[tuple[onnx.TensorProto, memoryview]]]:
    """The model less its large initializers, and each of those with its raw data."""
    model, heavy = onnx.ModelProto(), []
    for number, whole, content in wire.fields(file):
        if number != wire.GRAPH:
            model.MergeFromString(bytes(whole))
            continue
        kept = []
        for count, (inner, field, tensor) in enumerate(wire.fields(content)):
            if count > _MAX_FIELDS:
                raise ValueError(f"its graph has more than {_MAX_FIELDS} entries, which is the limit")
            parts = list(wire.fields(tensor)) if inner == wire.INITIALIZER and len(tensor) > HEAVY_BYTES else []
            if raw := [data for part, _, data in parts if part == wire.RAW_DATA]:
                rest = b"".join(entry for part, entry, _ in parts if part != wire.RAW_DATA)
                heavy.append((onnx.TensorProto.FromString(rest), raw[-1]))
            else:
                kept.append(field)
        model.graph.MergeFromString(b"".join(kept))
    if not model.HasField("graph") or not model.opset_import:
        raise ValueError("it holds no graph")
    return model, heavy


def _external(tensor: onnx.TensorProto, path: Path, open_file: Callable[[Path], memoryview]) -> memoryview:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    data = path.parent / location
    # The Hub's cache links a model and its data into one other folder.
    inside = any(data.resolve().is_relative_to(folder) for folder in (path.parent.resolve(), path.resolve().parent))
    if not inside or os.pardir in Path(location).parts:
        raise BertfuseError(f"{path}: the data of '{tensor.name}' is at '{location}', outside the model's folder")
    if not data.is_file():
        raise BertfuseError(f"{path} keeps its weights in {data}, which is missing: copy it beside the model")
    start = int(entries.get("offset", 0))
    size = int(entries.get("length", len(open_file(data)) - start))
    if not 0 <= start <= start + size <= len(open_file(data)):
        raise BertfuseError(f"{data} is cut short: it lacks the data of '{tensor.name}'")
    return open_file(data)[start : start + size]


def _parse(path: Path) -> tuple[onnx.ModelProto, Weights]:
    model, stored = _split(_map(path))
    open_file = functools.cache(_map)
    initializers = model.graph.initializer
    for index in reversed(range(len(initializers))):
        if initializers[index].data_location == onnx.TensorProto.EXTERNAL:
            tensor = initializers.pop(index)
            stored.append((tensor, _external(tensor, path, open_file)))
    onnx.load_external_data_for_model(model, str(path.parent))  # of node attributes

    weights = {}
    for tensor, data in stored:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        if len(data) > HEAVY_BYTES and len(data) == math.prod(tensor.dims) * dtype.itemsize:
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


def _check_plugins(model: Model, path: Path) -> None:
    for node in filter(ops.is_plugin, model.graph.nodes):
        try:
            ops.OPS[node.op].function(node.attrs, model.graph.opset)
            ops.arguments(node)
        except (KeyError, ValueError) as error:
            raise BertfuseError(f"{path}: '{node.name}' is not a {node.op} node that this release knows") from error


def _check_order(skeleton: onnx.ModelProto) -> None:
    if not skeleton.graph.output:
        raise ValueError("its graph has no output")
    if len(skeleton.graph.node) > MAX_NODES:
        raise ValueError(f"it has more than {MAX_NODES} nodes, which is the limit")
    graph = skeleton.graph
    made = {"", *(t.name for t in graph.input), *(t.name for t in graph.initializer)}
    made |= {name for node in graph.node for name in node.output}
    wanted = [*(name for node in graph.node for name in node.input), *(tensor.name for tensor in graph.output)]
    if missing := [name for name in wanted if name not in made]:
        raise ValueError(f"nothing produces the tensor '{missing[0]}'")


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
    except (ValueError, KeyError, RuntimeError, DecodeError, onnx.checker.ValidationError) as error:
        raise BertfuseError(f"{path} is not a usable ONNX model: {error}") from error


def read_initializers(path: Path) -> Weights:
    """All of them by name, whether or not a node reads them."""
    with _reading(path):
        skeleton, weights = _parse(path)
        return weights | {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in skeleton.graph.initializer}


def read_model(path: Path) -> Model:
    """The model, with foreign functions inlined and an old opset raised to the one that our ops need."""
    with _reading(path):
        skeleton, weights = _parse(path)
        _check_order(skeleton)
        foreign = [(function.domain, function.name) for function in skeleton.functions if function.domain != ops.DOMAIN]
        if foreign:
            skeleton = onnx.inliner.inline_selected_functions(skeleton, foreign)
        opset = _OPSET_WITH_FP8 if _standardise_fp8(skeleton.graph) else ops.OLDEST_OPSET
        standard = [entry.version for entry in skeleton.opset_import if entry.domain in ("", "ai.onnx")]
        foreign_nodes = any(node.domain not in ("", "ai.onnx") for node in skeleton.graph.node)
        if max(standard, default=0) < opset and not foreign_nodes:
            metadata = {entry.key: entry.value for entry in skeleton.metadata_props}
            skeleton = onnx.version_converter.convert_version(skeleton, opset)
            onnx.helper.set_model_props(skeleton, metadata)
        model = Model.from_proto(skeleton, weights)
    _check_plugins(model, path)
    return model
