"""What a file's graph must be like before any library walks it. Each fault is a ValueError."""

import graphlib
import math
from collections.abc import Iterable, Iterator, Sequence

import onnx
from google.protobuf.message import Message

from pipeline.plugins import ops

MAX_NODES = 200_000  # with subgraphs, and functions inlined
MAX_PLUGINS = 4000
MAX_DEPTH = 16
MAX_ENDS = 1000  # inputs, and outputs
MAX_RANK, MAX_SIZE = 8, 2**22  # of an input or output

Nodes = Sequence[onnx.NodeProto]


def at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"it has more than {limit} {what}, which is the limit")


def _subgraphs(attributes: Iterable[onnx.AttributeProto]) -> list[onnx.GraphProto]:
    return [graph for each in attributes for graph in [*[each.g] * each.HasField("g"), *each.graphs]]


def tensors_in(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """All of them: in attributes, subgraphs and functions too."""
    graphs = [model.graph]
    attributes = [each for function in model.functions for each in function.attribute_proto]
    attributes += [each for function in model.functions for node in function.node for each in node.attribute]
    while graphs or attributes:
        if any(graph.sparse_initializer for graph in graphs) or any(
            each.HasField("sparse_tensor") or each.sparse_tensors for each in attributes
        ):
            raise ValueError("it has sparse tensors, which bertfuse does not read")
        yield from (tensor for graph in graphs for tensor in graph.initializer)
        yield from (each.t for each in attributes if each.HasField("t"))
        yield from (tensor for each in attributes for tensor in each.tensors)
        graphs, attributes = (
            _subgraphs(attributes),
            [each for graph in graphs for node in graph.node for each in node.attribute],
        )


def check_texts(message: Message) -> None:
    """Protobuf gives bytes for a string that is not UTF-8. Nothing reads a node's notes."""
    for field, value in message.ListFields():
        is_note = isinstance(message, onnx.NodeProto) and field.name in ("doc_string", "metadata_props")
        if is_note or field.type not in (field.TYPE_STRING, field.TYPE_MESSAGE):
            continue
        for each in [value] if isinstance(value, str | bytes | Message) else value:
            if isinstance(each, bytes):
                raise ValueError(f"its text {each[:60]!r} ({field.full_name}) is not UTF-8: export it again")
            if isinstance(each, Message):
                check_texts(each)


def check_tensor(tensor: onnx.TensorProto, stored_bytes: int) -> None:
    """No type takes less than a bit for each value, and an empty tensor's other axes are ordinary ones."""
    dims = tensor.dims[:64]
    fits = math.prod(dims) <= 8 * stored_bytes and math.prod(filter(None, dims)) <= max(8 * stored_bytes, MAX_SIZE)
    if not fits or len(dims) < len(tensor.dims) or min(dims, default=0) < 0:
        raise ValueError(f"the tensor '{tensor.name}' declares the shape {dims}, which its data does not fill")


def _check_inlined_size(model: onnx.ModelProto) -> None:
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    if len(functions) < len(model.functions):
        raise ValueError("it defines a function twice")
    count = size = 0

    def walk(nodes: Nodes, depth: int, is_copy: bool) -> None:
        nonlocal count, size
        at_most(depth, MAX_DEPTH, "levels of subgraphs and function calls")
        at_most(count := count + len(nodes), MAX_NODES, "nodes")
        at_most(size := size + sum(node.ByteSize() for node in nodes if is_copy), 2**28, "bytes of inlined functions")
        for node in nodes:
            graphs = _subgraphs(node.attribute)
            if function := functions.get((node.domain, node.op_type, node.overload)):
                passed = [*node.attribute, *function.attribute_proto]
                if _subgraphs(passed) or any(each.ByteSize() > 4096 for each in passed):  # each use would copy it
                    raise ValueError(f"it gives the function '{node.op_type}' a graph or a large attribute")
                walk(function.node, depth + 1, True)
            for graph in graphs:
                size += graph.ByteSize() * is_copy
                walk(graph.node, depth + 1, False)

    walk(model.graph.node, 0, False)


def _check_ends(graph: onnx.GraphProto, weights: int) -> None:
    if not graph.output:
        raise ValueError("its graph has no output")
    inputs = graph.input[: len(graph.input) - weights]
    at_most(max(len(inputs), len(graph.output)), MAX_ENDS, "inputs or outputs")
    for each in inputs:
        if not each.type.tensor_type.elem_type:
            raise ValueError(f"its input '{each.name}' is not a tensor of a stated type")
    for each in (*inputs, *graph.output):
        dims = each.type.tensor_type.shape.dim
        at_most(len(dims), MAX_RANK, f"axes in '{each.name}'")
        at_most(max((dim.dim_value for dim in dims), default=0), MAX_SIZE, f"elements along an axis of '{each.name}'")


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for graph in _subgraphs(node.attribute):
        yield from (name for inner in graph.node for name in _reads(inner))


def _put_in_order(graph: onnx.GraphProto) -> None:
    producers = {tensor.name: -1 for tensor in (*graph.input, *graph.initializer)}
    for index, node in enumerate(graph.node):
        for name in filter(None, node.output):
            if producers.setdefault(name, index) != index:
                raise ValueError(f"the tensor '{name}' is produced twice")
    wanted = [*(name for node in graph.node for name in node.input if name), *(each.name for each in graph.output)]
    if missing := [name for name in wanted if name not in producers]:
        raise ValueError(f"nothing produces the tensor '{missing[0]}'")
    needs = {index: {producers.get(name, -1) for name in _reads(node)} for index, node in enumerate(graph.node)}
    if any(max(earlier, default=-1) >= index for index, earlier in needs.items()):
        try:
            ordered = [graph.node[index] for index in graphlib.TopologicalSorter(needs).static_order() if index >= 0]
        except graphlib.CycleError:
            raise ValueError("its graph has a cycle") from None
        del graph.node[:]
        graph.node.extend(ordered)


def check(model: onnx.ModelProto, weights: int) -> None:
    """The graph's last `weights` inputs stand for weights. Its nodes end up in an order in which they can run."""
    at_most(sum(node.domain == ops.DOMAIN for node in model.graph.node), MAX_PLUGINS, "plugin nodes")
    _check_inlined_size(model)
    _check_ends(model.graph, weights)
    _put_in_order(model.graph)
