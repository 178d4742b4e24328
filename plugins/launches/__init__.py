"""Plans a plugin node: the shapes that it demands and gives, and its launches."""

from collections.abc import Callable
from dataclasses import replace

import onnx_graphsurgeon as gs

from pipeline.plugins import ops
from pipeline.plugins.dtypes import dtype_of
from pipeline.plugins.launches import attention, gemm, tokens
from pipeline.plugins.launches.call import Call
from pipeline.plugins.plan import Buffer, Code, Expr, Launch, Place, Plan, Size
from pipeline.plugins.target import Target

_PLANNERS: dict[str, Callable[[Call], list[Launch]]] = {
    ops.EmbLayerNorm.name: tokens.embedding,
    ops.QKVToContext.name: attention.attention,
    ops.SkipLayerNorm.name: tokens.skip_layer_norm,
    ops.FC.name: gemm.fc,
    ops.Pool.name: tokens.pool,
    ops.Normalize.name: tokens.normalize,
    ops.SpanLogits.name: tokens.span_logits,
    ops.Pack.name: tokens.pack,
    ops.Unpack.name: tokens.unpack,
    ops.FCQKVToContext.name: attention.fc_attention,
    ops.FCSkipLayerNorm.name: gemm.fc_skip_layer_norm,
}


def _dimension(index: int, axis: int) -> Expr:
    return Expr(Code.DIMENSION, (index, axis))


def _shapes(node: gs.Node, max_sequence: int) -> tuple[list[tuple[Size, ...]], tuple[Size, ...]]:
    """The shape of each input and of the output, in terms of the first input's leading dimensions."""
    operands, y = ops.operands(node), node.outputs[0]
    has_width = not ops.is_plugin(node, ops.EmbLayerNorm, ops.Pack)
    leading = tuple(_dimension(0, axis) for axis in range(len(node.inputs[0].shape) - has_width))
    layout = (*leading[:1], leading[1] * 2 + tokens.LAYOUT_HEADER) if len(leading) == 2 else ()

    def demanded(index: int, role: str, tensor: gs.Tensor) -> tuple[Size, ...]:
        if role in ("token_type_ids", "position_ids"):  # one row, or one for each sequence
            return ((leading[0] - 1) * (_dimension(index, 0) > 1) + 1, leading[1])
        if role in ("input_ids", "mask", "layout"):
            return layout if role == "layout" else leading
        return (*leading, tensor.shape[-1]) if role in ("x", "qkv", "skip") else tuple(tensor.shape)

    if ops.is_plugin(node, ops.Pack):  # its kernel holds a whole sequence, so a longer one is refused
        return [(leading[0], leading[1].min(max_sequence))], layout
    inputs = [demanded(index, role, tensor) for index, (role, tensor) in enumerate(operands.items())]
    if ops.is_plugin(node, ops.SpanLogits):
        return inputs, leading
    return inputs, (*(leading[:1] if ops.is_plugin(node, ops.Pool) else leading), y.shape[-1])


def plan_of(node: gs.Node, target: Target, max_batch: int, max_sequence: int) -> Plan:
    shapes, output_shape = _shapes(node, max_sequence)
    inputs = [
        Buffer(Place.INPUT, index, dtype_of(tensor), shape)
        for index, (tensor, shape) in enumerate(zip(node.inputs, shapes, strict=True))
    ]
    y = Buffer(Place.OUTPUT, 0, dtype_of(node.outputs[0]), output_shape)
    call = Call(dict(zip(ops.operands(node), inputs, strict=True)), y, node.attrs, target, max_batch, max_sequence)
    if len(y.shape) > 2:
        call = replace(call, max_rows=max_batch * max_sequence)
    return Plan(inputs, y, _PLANNERS[node.op](call))
