"""Gives the plugins' tensors and weights the engine's type. Standard nodes, inputs and outputs keep theirs."""

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.ir.graph import cast, is_output, made_by, original_name, redirect, reroute_output, tidy, twin
from pipeline.passes.ir.match import is_constant, op, var
from pipeline.passes.ir.rewrite import require, rule
from pipeline.plugins import ops
from pipeline.plugins.dtypes import FLOAT32, INT32, PRECISIONS, TENSOR_TYPES, dtype_of, type_code
from pipeline.plugins.errors import BertfuseError


def _narrowed(tensor: gs.Constant, dtype: np.dtype) -> np.ndarray:
    values = tensor.values
    largest = max(-float(values.min(initial=0)), float(values.max(initial=0)))
    if not np.isfinite(largest) or np.isnan(values.max(initial=0)):
        raise BertfuseError(f"the weight '{original_name(tensor)}' holds NaN or infinity: the model file is damaged")
    if largest > (most := float(ml_dtypes.finfo(dtype).max)):
        raise BertfuseError(
            f"the weight '{original_name(tensor)}' holds {largest:g}, but {dtype} ends at {most:g}: "
            "build with --bf16 or --fp32"
        )
    return values.astype(dtype, copy=False)


def narrow(graph: gs.Graph, dtype: np.dtype, keep_vectors: bool = False) -> None:
    """Casts stand wherever a plugin meets anything else. Kernels take biases and norms' weights in FP32."""
    if dtype == FLOAT32:
        return
    plugins = ops.plugins_in(graph)
    tensors = {tensor.name: tensor for node in plugins for tensor in (*node.inputs, *node.outputs)}
    for tensor in tensors.values():
        users = [node for node in tensor.outputs if ops.is_plugin(node) and not _is_mask(tensor, node)]
        if dtype_of(tensor) != FLOAT32 or not (users or made_by(tensor)):
            continue
        private = len(users) == len(tensor.outputs) and not is_output(graph, tensor)
        if is_constant(tensor):
            values = _narrowed(tensor, dtype)
            if values.ndim > 1 or not keep_vectors:
                redirect(tensor, gs.Constant(tensor.name + "@narrow" * (not private), values), users)
        elif made_by(tensor) and private:
            tensor.dtype = type_code(dtype)
        else:
            inner = twin(tensor, "narrow", type_code(dtype))
            redirect(tensor, inner, users)
            if made_by(tensor):
                reroute_output(tensor, inner)
                graph.nodes.append(cast(inner, tensor, FLOAT32))
            else:
                graph.nodes.append(cast(tensor, inner, dtype))
    tidy(graph)


def _is_mask(tensor: gs.Tensor, node: gs.Node) -> bool:
    return any(mask is tensor for mask in ops.operands_holding(node, ops.Holds.MASK).values())


def cast_unsupported_inputs(graph: gs.Graph) -> None:
    """TensorRT gives a plugin no bool or uint8 tensor, and takes an int8 one for a quantised float."""
    for tensor in {t.name: t for node in graph.nodes if ops.is_plugin(node) for t in node.inputs}.values():
        if dtype_of(tensor) not in TENSOR_TYPES:
            wide = twin(tensor, "int32", INT32)
            redirect(tensor, wide, list(filter(ops.is_plugin, tensor.outputs)))
            graph.nodes.append(cast(tensor, wide, INT32))
    tidy(graph)


@rule(op.Cast(var("x")))
def cast_on_plugin(x: gs.Variable, y: gs.Variable, graph: gs.Graph) -> gs.Node:
    """The plugin before the cast writes the type itself, or else an Unpack without a layout converts."""
    floats = PRECISIONS.values()
    maker = made_by(x)
    between_floats = all(dtype_of(t) in floats for t in (x, y))
    require(
        between_floats and (maker or (y.outputs and all(map(ops.is_plugin, y.outputs)))), "it is not next to a plugin"
    )
    if maker is None or not ops.of(maker).gives_results or len(x.outputs) > 1 or is_output(graph, x):
        y.shape = x.shape = [*y.shape[:-1], x.shape[-1] or y.shape[-1]]
        require(isinstance(x.shape[-1], int), "its width is not fixed")
        return ops.Unpack(x=x)
    arguments = ops.arguments(maker)
    if "fill" in arguments:
        arguments["fill"] = float(ml_dtypes.finfo(dtype_of(y)).min)
    y.shape = [*y.shape[:-1], x.shape[-1] if isinstance(x.shape[-1], int) else y.shape[-1]]
    node = ops.of(maker)(**arguments)
    node.name = maker.name
    return node


CASTS_ON_PLUGINS = [cast_on_plugin]
