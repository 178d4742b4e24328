"""Skips the last layer's work on tokens that no output needs."""

import onnx_graphsurgeon as gs

from pipeline.passes.ir.graph import is_output, made_by, readers
from pipeline.passes.ir.match import op
from pipeline.passes.ir.rewrite import feeding, require, rule
from pipeline.plugins import ops


def _pooled(tensor: gs.Tensor, like: gs.Node) -> gs.Variable:
    node = ops.Pool(**{**ops.arguments(like), "x": tensor})
    return feeding(node, f"pooled {tensor.name} for {like.name}", tensor.dtype, [None, tensor.shape[-1]])


def _on_pooled(node: gs.Node, pool: gs.Node, known: dict[str, gs.Tensor], graph: gs.Graph) -> gs.Node:
    """The node again, on the one token that the pooling picks."""
    given = ops.arguments(node)
    for role in {"x", "skip"} & set(given):
        tensor = given[role]
        if tensor.name not in known:
            maker = made_by(tensor, ops.FC, ops.SkipLayerNorm)
            if maker is not None and _only_feeds(graph, tensor, pool):
                moved = _on_pooled(maker, pool, known, graph)
                known[tensor.name] = feeding(moved, f"pooled {maker.name}", tensor.dtype, [None, tensor.shape[-1]])
            else:
                known[tensor.name] = _pooled(tensor, pool)
        given[role] = known[tensor.name]
    return ops.OPS[node.op](**given)


def _only_feeds(graph: gs.Graph, tensor: gs.Tensor, pool: gs.Node, depth: int = 8) -> bool:
    """Whether all that is made from the tensor treats tokens alone and ends in the pooling."""
    if depth == 0 or is_output(graph, tensor) or len(readers(tensor)) < len(tensor.outputs):
        return False
    return all(
        node is pool
        or (ops.is_plugin(node, ops.FC, ops.SkipLayerNorm) and _only_feeds(graph, node.outputs[0], pool, depth - 1))
        for node in readers(tensor)
    )


@rule(op.Pool(op.SkipLayerNorm().named("last")).named("pool"))
def pick_token_early(last: gs.Node, pool: gs.Node, graph: gs.Graph) -> gs.Node:
    """Under a classifier, the last layer needs the other tokens only as keys and values."""
    require(pool.attrs["mode"] == "first" and _only_feeds(graph, last.outputs[0], pool), "other tokens are read")
    node = _on_pooled(last, pool, {}, graph)
    node.name = f"pooled {last.name}"
    return node


RULES = [pick_token_early]
