"""Skips the last layer's work on tokens that no output needs."""

import onnx_graphsurgeon as gs

from pipeline.passes.ir.graph import is_output, made_by, readers
from pipeline.passes.ir.match import op, var
from pipeline.passes.ir.rewrite import feeding, require, rule
from pipeline.plugins import ops


def _pooled(tensor: gs.Tensor, like: gs.Node) -> gs.Variable:
    node = ops.Pool(**{**ops.arguments(like), "x": tensor})
    return feeding(node, f"pooled {tensor.name} for {like.name}", tensor.dtype, [None, tensor.shape[-1]])


def _on_pooled(node: gs.Node, pool: gs.Node, pooled: dict[str, gs.Tensor], graph: gs.Graph) -> gs.Node:
    """The node again, on the one token that the pooling picks."""
    arguments = ops.arguments(node)
    for role, tensor in ops.operands_holding(node, ops.Holds.DATA).items():
        if tensor.name not in pooled:
            maker = made_by(tensor)
            if maker is not None and ops.is_token_wise(maker) and _only_feeds(graph, tensor, pool):
                moved = _on_pooled(maker, pool, pooled, graph)
                pooled[tensor.name] = feeding(moved, f"pooled {maker.name}", tensor.dtype, [None, tensor.shape[-1]])
            else:
                pooled[tensor.name] = _pooled(tensor, pool)
        arguments[role] = pooled[tensor.name]
    return ops.of(node)(**arguments)


def _only_feeds(graph: gs.Graph, tensor: gs.Tensor, pool: gs.Node, depth: int = 12) -> bool:
    """Whether all that is made from the tensor treats tokens alone and ends in the pooling."""
    if depth == 0 or is_output(graph, tensor) or len(readers(tensor)) < len(tensor.outputs):
        return False
    return all(
        node is pool or (ops.is_token_wise(node) and _only_feeds(graph, node.outputs[0], pool, depth - 1))
        for node in readers(tensor)
    )


@rule(op.Pool(var("x")).named("pool"))
def pick_token_early(x: gs.Tensor, pool: gs.Node, graph: gs.Graph) -> gs.Node | None:
    """Under a classifier, the last layer needs the other tokens only as keys and values."""
    if (last := made_by(x)) is None or not ops.is_token_wise(last):
        return None
    if not ops.of(last).normalises and ops.reads(pool) is not ops.Reads.CHOSEN_TOKEN:  # such heads pick after their FC
        return None
    require(ops.picks_token(pool) and _only_feeds(graph, x, pool), "other tokens are read")
    node = _on_pooled(last, pool, {}, graph)
    node.name = f"pooled {last.name}"
    return node


RULES = [pick_token_early]
