"""Makes a graph's attention run on a block of queries at a time, so that its scores take memory linear in the length.

Each query's row of scores is worked out by the same nodes as before, and no row depends on another.
"""

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.ir.model import Model

ROWS = 128
_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Where", "Cast", "Tanh", "IsNaN", "Max", "Min", "Identity"}
_MOST_STEPS = 12  # from a product to the Softmax, or on to the next product


def _maker(tensor: gs.Tensor) -> gs.Node | None:
    return tensor.inputs[0] if tensor.inputs else None


def _from_product(tensor: gs.Tensor, steps: int = _MOST_STEPS) -> list[gs.Node] | None:
    """The nodes from Q K' to this tensor."""
    if (node := _maker(tensor)) is None or len(tensor.outputs) > 1 or not steps:
        return None
    if node.op == "MatMul":
        return [node]
    paths = (_from_product(each, steps - 1) for each in node.inputs if node.op in _ELEMENTWISE)
    return next(([*path, node] for path in paths if path), None)


def _to_product(softmax: gs.Node) -> list[gs.Node] | None:
    """The nodes from the Softmax to its product with V, if nothing else reads them."""
    nodes, unread = [softmax], [softmax.outputs[0]]
    while len(nodes) < _MOST_STEPS and unread and (readers := list(unread.pop(0).outputs)):
        for node in readers:
            if node.op == "MatMul" and len(readers) == 1 and not unread and node.inputs[0] is nodes[-1].outputs[0]:
                return [*nodes, node]
            if node.op not in _ELEMENTWISE:
                return None
            if not any(node is each for each in nodes):
                nodes.append(node)
                unread.append(node.outputs[0])
    return None


def _add(graph: gs.Graph, op: str, *inputs: gs.Tensor | int | list[int], **attributes: object) -> gs.Variable:
    name = f"{graph.name}/{len(graph.nodes)}"
    given = [
        each if isinstance(each, gs.Tensor) else gs.Constant(f"{name}/{index}", np.array(each, np.int64))
        for index, each in enumerate(inputs)
    ]
    graph.nodes.append(gs.Node(op, name, attributes, given, [result := gs.Variable(name)]))
    return result


def _rows_of(graph: gs.Graph, tensor: gs.Tensor) -> gs.Variable:
    return _add(graph, "Gather", _add(graph, "Shape", tensor), [-2])


def _loop(nodes: list[gs.Node], name: str, opset: int) -> list[gs.Node]:
    """Nodes that give the last one's output. Each turn of their Loop appends a block's rows to the result."""
    outer, body = gs.Graph(name=name, opset=opset), gs.Graph(name=f"{name}/block", opset=opset)
    (queries, keys), values, y = nodes[0].inputs, nodes[-1].inputs[1], nodes[-1].outputs[0]
    inner = {node.outputs[0].name for node in nodes}
    sides = {t.name: t for node in nodes[1:-1] for t in node.inputs if t.name not in inner}
    matrices = {key: t if len(t.shape or ()) > 1 else _add(outer, "Expand", t, [1, 1]) for key, t in sides.items()}

    def block(graph: gs.Graph, start: gs.Tensor, end: gs.Tensor) -> gs.Variable:
        known = {}
        for key, matrix in matrices.items():  # one row stands for all
            first = _add(graph, "Mod", start, _rows_of(graph, matrix))
            known[key] = _add(graph, "Slice", matrix, first, end, [-2])
        result = _add(graph, "MatMul", _add(graph, "Slice", queries, start, end, [-2]), keys)
        known[nodes[0].outputs[0].name] = result
        for node in nodes[1:-1]:
            result = _add(graph, node.op, *(known[tensor.name] for tensor in node.inputs), **node.attrs)
            known[node.outputs[0].name] = result
        return _add(graph, "MatMul", result, values)

    turn, going = gs.Variable(f"{name}/turn", np.int64, []), gs.Variable(f"{name}/going", np.bool_, [])
    before = gs.Variable(f"{name}/before", np.float32)
    start = _add(body, "Mul", _add(body, "Add", turn, [1]), [ROWS])
    after = _add(body, "Concat", before, block(body, start, _add(body, "Add", start, [ROWS])), axis=-2)
    body.inputs, body.outputs = [turn, going, before], [_add(body, "Identity", going), after]
    body.outputs[0].dtype, after.dtype = np.bool_, np.float32

    first_block = block(outer, _add(outer, "Identity", [0]), _add(outer, "Identity", [ROWS]))
    turns = _add(outer, "Div", _add(outer, "Sub", _rows_of(outer, queries), [1]), [ROWS])
    always = gs.Constant(f"{name}/always", np.array(True))
    y.inputs.clear()
    outer.layer(
        op="Loop",
        name=name,
        inputs=[_add(outer, "Squeeze", turns), always, first_block],
        outputs=[y],
        attrs={"body": body},
    )
    return outer.nodes


def in_blocks(model: Model) -> Model:
    """A copy in standard nodes, of a model in FP32. Attention that is spelled in any other way stays whole."""
    graph = (model := model.expanded()).graph
    outputs, nodes = {tensor.name for tensor in graph.outputs}, []
    replaced: dict[int, list[gs.Node]] = {}
    for index, softmax in enumerate(graph.nodes):
        if softmax.op != "Softmax":
            continue
        axis, rank = softmax.attrs.get("axis", -1 if graph.opset >= 13 else 1), len(softmax.inputs[0].shape or ())
        before, after = _from_product(softmax.inputs[0]), _to_product(softmax)
        if not (before and after and axis in (-1, rank - 1)):
            continue
        found = [*before, *after]
        is_free = not any(id(node) in replaced for node in found) and softmax.outputs[0].dtype in (None, np.float32)
        if is_free and not any(node.outputs[0].name in outputs for node in found[:-1]):
            replaced |= {id(node): [] for node in found}
            replaced[id(found[-1])] = _loop(found, f"query blocks {index}", graph.opset)
    for node in graph.nodes:
        nodes += replaced.get(id(node), [node])
    graph.nodes = nodes
    return model
