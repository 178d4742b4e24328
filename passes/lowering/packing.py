"""Removes padding between the embeddings and the outputs, where nothing in between would notice."""

import onnx_graphsurgeon as gs

from pipeline.passes.ir.graph import READS_ONLY_SHAPE, change, is_output, redirect, reroute_output, tidy, twin
from pipeline.passes.ir.match import is_constant
from pipeline.passes.ir.rewrite import Declined, feeding, require
from pipeline.plugins import ops
from pipeline.plugins.dtypes import INT32, PRECISIONS, TENSOR_TYPES, dtype_of

_ELEMENTWISE = frozenset(
    "Abs Add Cast Clip Div Elu Erf Exp Gelu HardSigmoid HardSwish Identity LeakyRelu Log Max Min Mish Mul Neg Pow "  # noqa: SIM905
    "Reciprocal Relu Selu Sigmoid Softplus Sqrt Sub Tanh".split()
)
_ALONG_AN_AXIS = ("Softmax", "LogSoftmax", "LayerNormalization")


def _treats_tokens_alone(node: gs.Node, packed: dict[str, gs.Tensor]) -> bool:
    by_token = node.op in _ELEMENTWISE or (node.op in _ALONG_AN_AXIS and node.attrs.get("axis", -1) in (-1, 2))
    others = [tensor for tensor in node.inputs if tensor.name and tensor.name not in packed]
    return by_token and len(node.outputs) == 1 and all(is_constant(t) and t.values.ndim <= 1 for t in others)


def _ends_the_graph(tensor: gs.Tensor) -> bool:
    """Perhaps after one cast, which the plugin before it will absorb."""
    (last, *others) = tensor.outputs or [None]
    return last is None or (
        not others
        and last.op == "Cast"
        and dtype_of(last.outputs[0]) in PRECISIONS.values()
        and not last.outputs[0].outputs
    )


def _trace(graph: gs.Graph, embedding: gs.Node, mask: gs.Tensor) -> tuple[list[gs.Node], list[gs.Tensor]]:
    """The plugin nodes that would work on packed tokens, and the graph outputs that would be packed."""
    packed, nodes = {embedding.outputs[0].name: embedding.outputs[0]}, [embedding]
    for node in graph.nodes:
        if node.op in READS_ONLY_SHAPE or not any(tensor.name in packed for tensor in node.inputs):
            continue
        y = node.outputs[0]
        if ops.is_plugin(node):
            op, operands, data = ops.of(node), ops.operands(node), ops.operands_holding(node, ops.Holds.DATA)
            whole = all((t.name in packed) == (role in data) for role, t in operands.items())
            require(whole, f"'{node.name}' also reads tokens from elsewhere")
            if ops.reads(node) is ops.Reads.UNMASKED_TOKENS:
                require(operands.get("mask") is mask, f"'{node.name}' reads padded positions")
            require(not op.unpacks or _ends_the_graph(y), f"the logits of '{node.name}' are read at padded positions")
            if op.takes("layout"):
                nodes.append(node)
            else:  # it works on the unused rows too, which is harmless if it keeps to each row
                require(ops.is_token_wise(node), f"'{node.name}' cannot work on packed tokens")
            stays_packed = not op.unpacks and op.output is not ops.Output.ROW_PER_SEQUENCE
        else:
            require(_treats_tokens_alone(node, packed), f"the {node.op} node '{node.name}' may read padded positions")
            stays_packed = True
        if stays_packed:
            packed[y.name] = y
    outputs = [tensor for tensor in packed.values() if is_output(graph, tensor)]
    for tensor in outputs:
        known = dtype_of(tensor) in TENSOR_TYPES and tensor.shape and _width(tensor)
        require(known, f"the type or width of '{tensor.name}' is not one that can be unpacked")
    return nodes, outputs


def _width(tensor: gs.Tensor) -> int | None:
    """Nodes that treat tokens alone keep the width of the plugin before them."""
    if isinstance(tensor.shape[-1], int):
        return tensor.shape[-1]
    data = [t for t in tensor.inputs[0].inputs if t.name and not is_constant(t)]
    widths = [_width(t) if isinstance(t, gs.Variable) else None for t in data]
    sizes = [t.values.size for t in tensor.inputs[0].inputs if is_constant(t)]
    return None if None in widths else max([*filter(None, widths), *sizes])


def _pack(mask: gs.Tensor, nodes: list[gs.Node]) -> gs.Node:
    """Beside its real tokens, a sequence has room for one that is read even if it is padding."""
    pools = [ops.arguments(node) for node in nodes if ops.picks_token(node)]
    choices = {(each["mode"], each["padding_id"], id(each.get("input_ids"))) for each in pools}
    require(len(choices) <= 1, "its outputs pick different tokens that may be padding")
    lists = int(any("rotary" in ops.operands(node) for node in nodes))
    if not pools or pools[0]["mode"] == "first":
        return ops.Pack(mask=mask, keep_first=len(choices), lists_positions=lists)
    mode, ids, padding_id = (pools[0].get(name) for name in ("mode", "input_ids", "padding_id"))
    return ops.Pack(mask=mask, input_ids=ids, keep_chosen=mode, padding_id=padding_id, lists_positions=lists)


def _attention_masks(graph: gs.Graph) -> list[gs.Tensor]:
    attentions = (ops.operands(node) for node in ops.plugins_in(graph) if ops.of(node).attends)
    return [operands["mask"] for operands in attentions if "mask" in operands]


def simplify_padding(graph: gs.Graph) -> None:
    """Drops what only makes a fused file equal its export at padded positions. The kernels do not do it.

    Where a head picks such a position, it gives NaN instead of another answer than the export's.
    """
    masks = _attention_masks(graph)
    for node in ops.plugins_in(graph):
        if reach := ops.reach_needed_by(node, graph):
            change(node, mask=masks[0], reach_back=reach[0], reach_ahead=reach[1])
    for node in ops.plugins_in(graph):
        if ops.of(node).attends and node.attrs["padded_queries"] != "attend":
            change(node, padded_queries="attend")
        elif ops.of(node).embeds and "mask" in ops.operands(node):
            change(node, mask=None)


def remove_padding(graph: gs.Graph) -> str | None:
    """Returns what stands in the way, if there is padding and it has to stay."""
    embeddings = [node for node in ops.plugins_in(graph) if ops.of(node).embeds]
    masks = _attention_masks(graph)
    if not masks and any(ops.of(node).attends for node in ops.plugins_in(graph)):
        return None
    try:
        require(masks, "no attention is fused")
        require(len(embeddings) == 1, "the model does not have exactly one fused embedding")
        nodes, outputs = _trace(graph, embeddings[0], masks[0])
        pack = _pack(masks[0], nodes)
    except Declined as obstacle:
        return str(obstacle)

    layout = feeding(pack, "token layout", INT32, [None, None])
    graph.nodes.append(pack)
    for node in nodes:
        change(node, layout=layout, **({"mask": None} if "mask" in ops.operands(node) else {}))
    for tensor in outputs:
        tensor.shape = [*tensor.shape[:-1], _width(tensor)]
        inner = twin(tensor, "packed")
        reroute_output(tensor, inner)
        redirect(tensor, inner)
        unpack = ops.Unpack(x=inner, layout=layout)
        unpack.name, unpack.outputs = f"unpack {tensor.name}", [tensor]
        graph.nodes.append(unpack)
    tidy(graph)
    return None
