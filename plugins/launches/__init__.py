"""Plans a plugin node: the shapes that it demands and gives, and its launches."""

import pkgutil
from collections.abc import Callable
from dataclasses import replace

import onnx_graphsurgeon as gs

from pipeline.plugins import ops
from pipeline.plugins.architecture import Architecture
from pipeline.plugins.constants import LAYOUT_HEADER
from pipeline.plugins.dtypes import dtype_of
from pipeline.plugins.launches import tiles, tokens
from pipeline.plugins.launches.call import Call
from pipeline.plugins.launches.parts import parts_of
from pipeline.plugins.ops.traits import Holds, Op, Output
from pipeline.plugins.plan import Buffer, Code, Expr, Launch, Place, Plan, Size


def _planner(op: Op) -> Callable[[Call], list[Launch]]:
    return pkgutil.resolve_name(f"{__name__}.{op.launch}")


def _dimension(index: int, axis: int) -> Expr:
    return Expr(Code.DIMENSION, (index, axis))


def _shapes(node: gs.Node, max_sequence: int) -> tuple[list[tuple[Size, ...]], tuple[Size, ...]]:
    """The shape of each input and of the output, in terms of the first input's leading dimensions."""
    op, y = ops.of(node), node.outputs[0]
    has_width = op.operands[0].holds is Holds.DATA
    leading = tuple(_dimension(0, axis) for axis in range(len(node.inputs[0].shape) - has_width))
    layout = (leading[0] + leading[0].ceil_div(2), leading[1] * 2 + LAYOUT_HEADER) if len(leading) == 2 else ()
    holds = {operand.role: operand.holds for operand in op.operands}

    def demanded(index: int, role: str, tensor: gs.Tensor) -> tuple[Size, ...]:
        match holds[role]:
            case Holds.DATA:
                return (*leading, tensor.shape[-1])
            case Holds.IDS | Holds.MASK:
                return leading
            case Holds.BROADCAST_IDS:
                return ((leading[0] - 1) * (_dimension(index, 0) > 1) + 1, leading[1])
            case Holds.LAYOUT:
                return layout
            case Holds.WEIGHTS:
                return tuple(tensor.shape)

    inputs = [demanded(index, role, tensor) for index, (role, tensor) in enumerate(ops.operands(node).items())]
    match op.output:
        case Output.ROW_PER_TOKEN:
            return inputs, (*leading, y.shape[-1])
        case Output.ROW_PER_SEQUENCE:
            return inputs, (leading[0], y.shape[-1])
        case Output.VALUE_PER_TOKEN:
            return inputs, leading
        case Output.LAYOUT:  # its kernel holds a whole sequence, so a longer one is refused
            return [(leading[0], leading[1].min(max_sequence)), *inputs[1:]], layout


def _announced(node: gs.Node) -> bool:
    kernel = ops.operands(node).get("kernel")
    before = ops.announcer(node)
    return kernel is not None and before is not None and ops.operands(before).get("upcoming") is kernel


def plan_of(
    node: gs.Node,
    target: Architecture,
    max_batch: int,
    max_sequence: int,
    choose: tiles.Choose = tiles.fastest,
    max_tokens: int | None = None,
) -> Plan:
    shapes, output_shape = _shapes(node, max_sequence)
    tensors = {**ops.operands(node), "y": node.outputs[0]}
    buffers = {"y": Buffer(Place.OUTPUT, 0, dtype_of(tensors["y"]), output_shape)}
    for index, ((role, tensor), shape) in enumerate(zip(tensors.items(), shapes, strict=False)):
        buffers[role] = Buffer(Place.INPUT, index, dtype_of(tensor), shape)
    parts = {role: parts_of(tensors[role], buffer) for role, buffer in buffers.items()}
    given = {role: part.values for role, part in parts.items() if role != "y"}
    if (narrow := ops.eight_bits_of(node, "x")) is not None:
        (n, words), x = given["kernel"].shape, parts["x"]
        given |= {"x": x.copy or x.values, "kernel": replace(given["kernel"], dtype=narrow, shape=(n, words * 4))}
    statistics = {role: part.statistics for role, part in parts.items() if part.statistics}
    y = parts.pop("y")
    max_rows = max_batch * (max_sequence if len(output_shape) > 2 else 1)
    max_rows = min(max_rows, max_tokens or max_rows)
    call = Call(
        given, y.values, y.copy, node.attrs, target, max_rows, max_sequence, statistics, choose, _announced(node)
    )
    launches = _planner(op := ops.of(node))(call)
    if node.attrs.get("spreads_nan") and op.output is not Output.ROW_PER_SEQUENCE:  # pooling does it itself
        launches += tokens.spread_nan(call)
    return Plan([part.whole for part in parts.values()], y.whole, launches)
