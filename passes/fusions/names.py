"""Names plugin nodes and their weights by their role in the graph, as NVIDIA's demoBERT builder does."""

import itertools

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.ir.graph import made_by, readers
from pipeline.passes.ir.match import is_constant
from pipeline.passes.ir.weights import Ledger, Origin
from pipeline.plugins import ops

_WEIGHT_SUFFIXES = {
    ("bert_embeddings", "gamma"): "layernorm_gamma",
    ("bert_embeddings", "beta"): "layernorm_beta",
    ("cls_squad_output", "kernel"): "weights",
}


def _block_of(residual: gs.Node) -> tuple[list[gs.Node], gs.Node | None, gs.Node | None]:
    """What adds to a residual: its FCs from the last one back, the norm before them, and a norm after them."""
    after = made_by(residual.inputs[0], ops.FinishNorm)
    dense = made_by((after or residual).inputs[0], ops.FC)
    if dense is None:
        return [], None, None
    tensor = dense.inputs[0]
    if (attention := made_by(tensor)) and ops.of(attention).attends:
        first = made_by(attention.inputs[0], ops.FC)
        return [dense], made_by(first.inputs[0], ops.FinishNorm) if first else None, after
    while tensor.inputs and not ops.is_plugin(node := tensor.inputs[0]) and node.op != "MatMul":
        tensor = next((t for t in node.inputs if not is_constant(t)), gs.Variable(""))  # an unfused activation
    up = made_by(tensor, ops.FC)
    return ([dense, up], made_by(up.inputs[0], ops.FinishNorm), after) if up else ([dense], None, after)


def _layer_roles(graph: gs.Graph) -> dict[int, tuple[int, str]]:
    """The layer and the role of each node of the encoder, by the node's id."""
    roles: dict[int, tuple[int, str]] = {}
    layer = 0
    for node in graph.nodes:
        if ops.is_plugin(node) and ops.of(node).attends:
            roles |= {id(node): (layer, "attention_self"), id(node.i()): (layer, "attention_self_qkv")}
        elif ops.is_plugin(node, ops.SkipLayerNorm, ops.Residual):
            fcs, before, after = _block_of(node)
            if not fcs:
                continue
            sources = [each.inputs[0] for each in (*fcs[1:], before) if each]
            block = "output" if len(fcs) > 1 and any(t is node.inputs[1] for t in sources) else "attention_output"
            parts = [
                *zip(fcs, (f"{block}_dense", "intermediate_dense"), strict=False),
                (before, "intermediate_layernorm" if block == "output" else "attention_layernorm"),
                (after, f"{block}_dense_layernorm"),
                (node, f"{block}_layernorm" if ops.of(node).normalises else f"{block}_residual"),
            ]
            roles |= {id(part): (layer, role) for part, role in parts if part}
            layer += block == "output"
    return roles


def _shared_name(role: str, tensor: gs.Constant, named: dict[str, gs.Constant], ends: set[str]) -> str:
    """That of an equal table, or else a free one."""
    names = (name for i in itertools.count() if (name := f"bert_{role}" + f"_{i}" * (i > 0)) not in ends)
    return next(name for name in names if name not in named or np.array_equal(named[name].values, tensor.values))


def _other_role(node: gs.Node) -> str:
    if ops.of(node).embeds:
        return "bert_embeddings"
    if ops.is_plugin(node, ops.FinishNorm):
        return "layernorm"
    if not ops.is_plugin(node, ops.FC):
        return node.op.lower()
    if any(ops.is_plugin(reader, ops.SpanLogits) for reader in readers(node.outputs[0])):
        return "cls_squad_output"
    embedded = made_by(node.inputs[0], ops.EmbLayerNorm)
    if embedded and len(readers(node.inputs[0])) == 1:
        return "bert_embeddings_project"
    return "bert_pooler_dense" if made_by(node.inputs[0], ops.Pool) and node.attrs["activation"] == "tanh" else "dense"


def assign_names(graph: gs.Graph, ledger: Ledger) -> dict[str, Origin]:
    """Returns where each named weight came from."""
    roles, plugins = _layer_roles(graph), ops.plugins_in(graph)
    ends = {tensor.name for tensor in (*graph.inputs, *graph.outputs)}
    named: dict[str, gs.Constant] = {}
    origins: dict[str, Origin] = {}
    first_use: dict[tuple[str, str], int] = {}  # of a kernel in a role: ALBERT's later layers repeat it
    repeats: dict[int, int] = {}
    node_names = {node.name for node in graph.nodes if not ops.is_plugin(node)}

    for node in plugins:
        layer, role = roles.get(id(node), (None, _other_role(node)))
        if layer is not None and ops.is_plugin(node, ops.FC):
            repeats.setdefault(layer, first_use.setdefault((role, node.inputs[1].name), layer))
        stem = role if layer is None else f"l{layer}_{role}"
        node.name = next(n for n in (stem + f"_{i}" * (i > 0) for i in itertools.count()) if n not in node_names)
        node_names.add(node.name)
        operands = ops.operands(node)
        for operand, tensor in operands.items():
            if not is_constant(tensor):
                continue
            suffix = _WEIGHT_SUFFIXES.get((role, operand), operand)
            name = f"l{repeats.get(layer or 0, layer)}_{role}_{suffix}"
            if operand in ops.attention.SHARED_TABLES:
                if (name := _shared_name(operand, tensor, named, ends)) not in named:
                    named[name], origins[name] = gs.Constant(name, tensor.values), ledger.origin(tensor)
            elif layer is None or name not in named or origins[name] != ledger.origin(tensor):
                name = f"{node.name}_{suffix}"
                name += "_weight" * (name in ends)
                named[name], origins[name] = gs.Constant(name, tensor.values), ledger.origin(tensor)
            operands[operand] = named[name]
        node.inputs = list(operands.values())

    for tensor in (tensor for node in graph.nodes for tensor in (*node.inputs, *node.outputs)):
        if named.get(tensor.name, tensor) is not tensor:
            tensor.name += "@original"
    return origins
