"""Writes a model as an ONNX file, one weight at a time."""

import io
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx

from pipeline.passes.io import wire
from pipeline.passes.ir.model import Model, Weights
from pipeline.plugins.codegen.encoding import FIELDS
from pipeline.plugins.dtypes import type_code

MAX_FILE_BYTES = 2**31 - 2**20  # protobuf's limit, less room for the weights' headers
_STRIPE = 64
_PAGE = 4096


def _dense(values: np.ndarray) -> memoryview:
    if values.ndim == 2 and not values.flags.c_contiguous:
        dense = np.empty(values.shape, values.dtype)
        for start in range(0, values.shape[1], _STRIPE):  # a transpose is much faster in stripes that stay in cache
            dense[:, start : start + _STRIPE] = values[:, start : start + _STRIPE]
        values = dense
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


def _skeleton(model: Model) -> tuple[onnx.ModelProto, Weights]:
    # A node with a plan is for the plugin library. TensorRT could prefer a function to it, silently.
    skeleton, weights = model.to_proto(lambda node: FIELDS[0] not in node.attrs)
    del skeleton.graph.input[len(model.graph.inputs) :]
    return skeleton, weights


def write_model(model: Model, file: BinaryIO, open_data: Callable[[], tuple[str, BinaryIO]] | None = None) -> None:
    """Past protobuf's limit, weights go to the file that `open_data` gives, with its name."""
    skeleton, weights = _skeleton(model)
    tensors = [onnx.TensorProto(name=name, dims=v.shape, data_type=type_code(v.dtype)) for name, v in weights.items()]
    if open_data and skeleton.ByteSize() + sum(values.nbytes for values in weights.values()) > MAX_FILE_BYTES:
        location, data = open_data()
        for tensor, values in zip(tensors, weights.values(), strict=True):
            data.write(bytes(-data.tell() % _PAGE))
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in (("location", location), ("offset", data.tell()), ("length", values.nbytes)):
                tensor.external_data.add(key=key, value=str(value))
            data.write(_dense(values))
        skeleton.graph.initializer.extend(tensors)
        file.write(skeleton.SerializeToString())
        return

    graph = skeleton.graph.SerializeToString()
    skeleton.ClearField("graph")
    heads = []
    for tensor, values in zip(tensors, weights.values(), strict=True):
        head = tensor.SerializeToString() + wire.header(wire.RAW_DATA, values.nbytes)
        heads.append(wire.header(wire.INITIALIZER, len(head) + values.nbytes) + head)
    size = len(graph) + sum(map(len, heads)) + sum(values.nbytes for values in weights.values())
    file.write(skeleton.SerializeToString() + wire.header(wire.GRAPH, size) + graph)
    for head, values in zip(heads, weights.values(), strict=True):
        file.write(head)
        file.write(_dense(values))


def model_bytes(model: Model) -> bytes:
    buffer = io.BytesIO()
    write_model(model, buffer)
    return buffer.getvalue()


@contextmanager
def temporary_file(model: Model) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        path = Path(name) / "model.onnx"
        with path.open("wb") as file, ExitStack() as files:
            write_model(model, file, lambda: ("data", files.enter_context(path.with_name("data").open("wb"))))
        yield path
