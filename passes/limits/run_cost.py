"""Refuses a graph that would take too much memory or time to run on one sequence.

Shapes tell the cost of ordinary nodes. A graph with any other node, such as a loop, is tried in a process of its own.
Trying every graph would be simpler, but adds 0.5 s to opening a tiny model, and 2.7 s and 1.3 GB to BERT-base.
"""

import math
import os
import signal
import subprocess
import sys
from pathlib import Path

from pipeline.passes.io.reading import read_model
from pipeline.passes.io.writing import temporary_file
from pipeline.passes.ir import budget
from pipeline.passes.ir.model import Model, weight_count
from pipeline.passes.ir.prepare import lift_constants
from pipeline.passes.limits import trial
from pipeline.passes.probing.nodes import MOVES, FrozenNode, TensorType
from pipeline.passes.probing.probe import Probe, Sample
from pipeline.plugins.errors import BertfuseError

MAX_BYTES = 2**31  # of tensors at one time
MAX_WORK = 2**42  # multiply-adds, beyond one for each weight and token
TRIAL_SECONDS = 15
_TRIAL_BYTES, _TRIAL_SPEED = 3 * 2**30, 1e10
_WORK_A_BYTE = 16
_ORDINARY = MOVES | {
    *("Shape", "Size", "Cast", "CastLike", "Concat", "Constant", "ConstantOfShape", "Expand", "Range", "Tile", "Pad"),
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Sum", "Max", "Min", "Neg", "Abs", "Sign", "Floor", "Ceil", "Clip"),
    *("Sqrt", "Reciprocal", "Exp", "Log", "Erf", "Sin", "Cos", "Tanh", "Sigmoid", "Relu", "Gelu", "Softplus"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Not", "IsNaN", "IsInf", "Where"),
    *("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL2", "ArgMax", "ArgMin", "CumSum"),
    *("GatherElements", "GatherND", "ScatterND", "Trilu", "Dropout", "QuantizeLinear", "DequantizeLinear"),
    *("Softmax", "LogSoftmax", "LayerNormalization", "MatMul", "Gemm", "Attention"),
}
_REMEDY = "which is the limit. If its shapes are fixed, export it with dynamic axes"


def _bytes(tensor: TensorType | None) -> int:
    return tensor.dtype.itemsize * abs(math.prod(tensor.shape)) if tensor else 0


def _inner_cost(node: FrozenNode, sample: Sample) -> tuple[int, int]:
    """A product's multiply-adds, and the bytes that it needs inside."""
    shapes = [each.shape for name in (*node.inputs[:2], *node.outputs[:1]) if (each := sample.types.get(name))]
    if node.op not in ("MatMul", "Gemm", "Attention") or len(shapes) < 3:
        return 0, 0
    a, b, y = shapes
    if node.op == "Attention":
        keys = math.prod(b[-2:-1])
        return 2 * math.prod(a) * keys, 4 * math.prod(a[:-1]) * keys * node.attribute("q_num_heads", 1)
    return math.prod(y) * math.prod(a[:1] if node.attribute("transA", 0) else a[-1:]), 0


def _plain_work(probe: Probe, sample: Sample) -> int:
    """One multiply-add for each weight and token."""
    tokens = max((math.prod(sample.shape(tensor)[:2]) for tensor in probe.graph.inputs), default=1)
    return tokens * sum(values.size for values in probe.constants.values())


def _check_shapes(probe: Probe, sample: Sample) -> None:
    """Counts the tensors that have a shape. Weights are free, and so is one more copy of each in FP32."""
    most_bytes = MAX_BYTES + 4 * sum(values.size for values in probe.constants.values())
    last_read = {name: node for node in probe.nodes for name in (*node.outputs, *node.inputs)}
    kept = {*probe.constants, *(tensor.name for tensor in probe.graph.outputs)}
    live, work = sum(_bytes(sample.type(tensor)) for tensor in probe.graph.inputs), 0
    for node in probe.nodes:
        written, (products, scratch) = sum(_bytes(sample.types.get(n)) for n in node.outputs), _inner_cost(node, sample)
        if live + written + scratch > most_bytes:
            raise BertfuseError(
                f"at the {node.op} node that makes '{node.outputs[0]}', the graph needs more than "
                f"{most_bytes / 2**30:.1f} GiB for its tensors, {_REMEDY}"
            )
        done = {name for name in (*node.inputs, *node.outputs) if last_read[name] is node} - kept
        live += written - sum(_bytes(sample.types.get(name)) for name in done)
        work += products + _WORK_A_BYTE * (written + sum(_bytes(sample.types.get(name)) for name in node.inputs))
    if work > (most_work := MAX_WORK + 2 * _plain_work(probe, sample)):
        raise BertfuseError(f"one run of the graph takes more than {most_work:.1e} operations, {_REMEDY}")


def _shapes_tell_cost(probe: Probe, sample: Sample) -> bool:
    types = [sample.types.get(name) for node in probe.nodes for name in node.outputs if name]
    return all(each and not each.dtype.hasobject for each in types) and all(n.op in _ORDINARY for n in probe.nodes)


def _try(probe: Probe) -> None:
    seconds = TRIAL_SECONDS + int(_plain_work(probe, probe.at(1, trial.LENGTHS[0])) / _TRIAL_SPEED)
    size = _TRIAL_BYTES + 12 * sum(values.size for values in probe.constants.values())
    with temporary_file(Model(probe.graph)) as path:
        command = [sys.executable, "-P", trial.__file__, str(path), str(seconds), str(size)]
        environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}  # each thread's buffer would count as memory
        code = subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).returncode
    if code == -signal.SIGXCPU:
        raise BertfuseError(
            f"a trial run of the graph took more than {seconds} s, which is the limit: does a loop end?"
        )
    if code == trial.OUT_OF_MEMORY:
        raise BertfuseError(f"a trial run of the graph needed more than {size / 2**30:.1f} GiB, which is the limit")
    if code < 0:
        raise BertfuseError(f"a trial run of the graph crashed onnxruntime (signal {-code})")


def check_probed(probe: Probe) -> None:
    """The probe's graph must be as it was when the probe was made."""
    for sample in probe.samples:
        _check_shapes(probe, sample)
    for length in trial.LENGTHS:  # past the model's longest, some shapes are unknown
        _check_shapes(probe, sample := probe.at(1, length))
        if _shapes_tell_cost(probe, sample):
            return
    _try(probe)


def check(model: Model) -> None:
    """Of any model, fused or not."""
    with budget.for_weights(weight_count(model.graph)):
        graph = model.expanded().graph
        lift_constants(graph)
        check_probed(Probe(graph))


def read_runnable(path: Path) -> Model:
    check(model := read_model(path))
    return model
