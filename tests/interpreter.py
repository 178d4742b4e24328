"""Runs a lowered graph's launch plans in Triton's interpreter, on buffers that start as garbage."""

import importlib
import math

import numpy as np
import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from pipeline.backends import direct
from pipeline.passes.ir.match import is_constant
from pipeline.plugins.launches import plan_of
from pipeline.plugins.plan import Buffer, Expr, Place, Tiles

_PROCESSORS = 3
_GARBAGE = 0xFF  # NaN in every float type, and -1 in every integer type


def run_node(node, arrays, target, batch, sequence):
    plan = plan_of(node, target, batch, sequence)
    shapes = [array.shape for array in arrays]

    def size(value):
        return Expr.of(value).evaluate(shapes, _PROCESSORS)

    def garbage(count, lead=0):
        return torch.full((lead + count,), _GARBAGE, dtype=torch.uint8)[lead:]

    values = (value for launch in plan.launches for value in launch.arguments.values())
    lead = -min([0, *(size(value.buffer.offset) for value in values if isinstance(value, Tiles))])

    for buffer, array in zip(plan.inputs, arrays, strict=True):
        assert (tuple(map(size, buffer.shape)), buffer.dtype) == (array.shape, array.dtype)
    memory = {
        Place.INPUT: [torch.from_numpy(np.array(array).reshape(-1).view(np.uint8)) for array in arrays],
        Place.OUTPUT: [garbage(size(plan.output.end))],
        Place.WORKSPACE: [garbage(size(plan.workspace), lead)],
    }

    def argument(value):
        if isinstance(value, Buffer):
            part = memory[value.place][value.index][size(value.offset) : size(value.end)]
            assert len(part) == math.prod(map(size, value.shape)) * value.dtype.itemsize
            return part.view(getattr(torch, value.dtype.name))
        if isinstance(value, Tiles):
            shape, buffer = list(map(size, value.shape)), value.buffer
            whole = memory[buffer.place][buffer.index]
            start = whole.storage_offset() + size(buffer.offset)  # one that clips starts before its tensor
            base = whole.as_strided([size(buffer.end) - size(buffer.offset)], [1], start)
            base = base.view(getattr(torch, buffer.dtype.name))
            return TensorDescriptor(base, shape, list(value.strides), list(value.block))
        return size(value) if isinstance(value, Expr) else value

    for launch in plan.launches:
        if size(launch.when):
            module, function = launch.kernel.rsplit(".", 1)
            kernel = getattr(importlib.import_module(f"pipeline.plugins.kernels.{module}"), function)
            with np.errstate(all="ignore"):
                kernel[(size(launch.grid),)](**{k: argument(v) for k, v in launch.arguments.items()}, DEPENDENT=False)
    return memory[Place.OUTPUT][0].numpy().view(plan.output.dtype).reshape(list(map(size, plan.output.shape)))


def interpret(lowered, feeds, target, batch, sequence):
    known = dict(feeds)
    for part in direct.parts_of(lowered.graph):
        if not part.on_gpu:
            known |= direct.host_stage(lowered, part)(known)
            continue
        for node in part.nodes:
            arrays = [tensor.values if is_constant(tensor) else known[tensor.name] for tensor in node.inputs]
            known[node.outputs[0].name] = run_node(node, arrays, target, batch, sequence)
    return {tensor.name: known[tensor.name] for tensor in lowered.graph.outputs}
