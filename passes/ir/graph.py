"""Small questions about a graph, and small edits of it."""

from collections.abc import Iterable

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.ir import budget
from pipeline.plugins import ops
from pipeline.plugins.dtypes import type_code

READS_ONLY_SHAPE = ("Shape", "Size")


def producer(tensor: gs.Tensor) -> gs.Node | None:
    return tensor.inputs[0] if tensor.inputs else None


def made_by(tensor: gs.Tensor, *kinds: ops.Op) -> gs.Node | None:
    node = producer(tensor)
    return node if node is not None and ops.is_plugin(node, *kinds) else None


def readers(tensor: gs.Tensor) -> list[gs.Node]:
    """The nodes that read a tensor's values, each once."""
    return list({id(node): node for node in tensor.outputs if node.op not in READS_ONLY_SHAPE}.values())


def is_output(graph: gs.Graph, tensor: gs.Tensor) -> bool:
    return any(tensor is output for output in graph.outputs)


def is_read_only_by(graph: gs.Graph, tensor: gs.Tensor, nodes: Iterable[gs.Node]) -> bool:
    allowed = set(map(id, nodes))
    return not is_output(graph, tensor) and all(id(node) in allowed for node in readers(tensor))


def has_one_reader(graph: gs.Graph, tensor: gs.Tensor) -> bool:
    return is_read_only_by(graph, tensor, readers(tensor)[:1])


def is_used_once(graph: gs.Graph, tensor: gs.Tensor) -> bool:
    """Not even its shape is read elsewhere, so it may change its form."""
    return has_one_reader(graph, tensor) and len(tensor.outputs) == 1


def constants_behind(tensors: Iterable[gs.Tensor]) -> list[gs.Constant]:
    """The tables of floats that these tensors' values come from."""
    seen, waiting = {}, list(tensors)
    while waiting:
        tensor = waiting.pop()
        if tensor.name not in seen and (node := producer(tensor)) is not None and node.op != "Shape":
            waiting += node.inputs
        seen[tensor.name] = tensor
    return [t for t in seen.values() if isinstance(t, gs.Constant) and t.values.dtype.kind == "f" and t.values.size > 1]


def redirect(old: gs.Tensor, new: gs.Tensor, nodes: Iterable[gs.Node] | None = None) -> None:
    """Makes these nodes, or all, read `new` in place of `old`."""
    for node in list(old.outputs if nodes is None else nodes):
        budget.check_time()
        node.inputs = [new if tensor is old else tensor for tensor in node.inputs]


def change(node: gs.Node, **arguments: object) -> None:
    """Sets operands or attributes of a plugin node. An operand of None is removed."""
    changed = ops.of(node)(**{**ops.arguments(node), **arguments})
    inputs, changed.inputs = list(changed.inputs), []
    node.inputs, node.attrs = inputs, changed.attrs


def cast(x: gs.Tensor, y: gs.Variable, dtype: np.dtype) -> gs.Node:
    return gs.Node("Cast", f"cast to {y.name}", {"to": type_code(dtype)}, [x], [y])


def twin(tensor: gs.Tensor, label: str, dtype: np.dtype | int | None = None) -> gs.Variable:
    """A new tensor for the same values in another form. `original_name` undoes its name."""
    return gs.Variable(f"{tensor.name}@{label}", tensor.dtype if dtype is None else dtype, tensor.shape)


def original_name(tensor: gs.Tensor) -> str:
    return tensor.name.split("@")[0]


def reroute_output(tensor: gs.Variable, inner: gs.Variable) -> None:
    """Makes the producer of `tensor` write `inner` instead."""
    node = tensor.inputs[0]
    node.outputs = [inner if output is tensor else output for output in node.outputs]


def tidy(graph: gs.Graph) -> None:
    graph.cleanup(recurse_subgraphs=False).toposort(recurse_subgraphs=False)


def longest_sequence(graph: gs.Graph) -> int | None:
    """The length that the fused nodes' tables by position allow or, if they have none, attention's relative bias."""
    lengths, reaches = [], []
    for node in (node for node in graph.nodes if node.outputs and ops.is_plugin(node)):
        if (bias := ops.operands(node).get("relative_bias")) is not None and bias.shape:
            reaches.append((bias.shape[-1] + 1) // 2)
        if "position_embeddings" in ops.operands(node):
            skipped = node.attrs["position_offset"] + (node.attrs["positions"] == "ids")
            lengths.append(ops.operands(node)["position_embeddings"].shape[0] - skipped)
        elif ops.of(node).attends and (most := ops.attention.longest(node)):
            lengths.append(most)
    return min(lengths or reaches, default=None)
