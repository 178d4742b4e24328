"""Runs a model on the CPU with any of its GEMMs in 8 bits, and opens nothing anew when that choice changes."""

import functools
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from pipeline.backends import direct
from pipeline.passes.io import cpu
from pipeline.passes.ir.model import Model
from pipeline.passes.lowering import quantisation
from pipeline.passes.lowering.reference import as_reference
from pipeline.plugins.dtypes import Arrays

Run = Callable[[Arrays], Arrays]


@dataclass(frozen=True)
class _Step:
    name: str
    reads: list[str]
    exact: Run
    in_8_bits: Run | None = None


def _alone(node: gs.Node, opset: int) -> Run:
    """On one thread, since the examples run side by side."""
    tensors = {tensor.name: tensor.copy() for tensor in (*node.inputs, *node.outputs)}
    inputs, outputs = ([tensors[tensor.name] for tensor in side] for side in (node.inputs, node.outputs))
    given = {tensor.name: tensor for tensor in inputs if not isinstance(tensor, gs.Constant)}
    graph = gs.Graph([node.copy(inputs, outputs)], list(given.values()), outputs, opset=opset)
    return functools.partial(cpu.run_checked, cpu.open_session(Model(graph), threads=1))


def _steps(model: Model, everything: quantisation.Quantisation) -> Iterator[_Step]:
    quantised = model.copy()
    quantisation.quantise(quantised.graph, everything)
    graph = as_reference(quantised).graph
    in_8_bits = {node.name: _alone(node, graph.opset) for node in graph.nodes if node.name in everything.ranges}
    del quantised, graph
    for part in direct.parts_of(model.graph):
        if not part.on_gpu:
            yield _Step("", [tensor.name for tensor in part.inputs], direct.host_stage(model, part))
        for node in part.nodes if part.on_gpu else ():
            reads = [tensor.name for tensor in node.inputs]
            yield _Step(node.name, reads, _alone(node, model.graph.opset), in_8_bits.get(node.name))


class Switchable:
    """Each plugin node has an onnxruntime session of its own, and each GEMM a second one for 8 bits."""

    def __init__(self, model: Model, everything: quantisation.Quantisation) -> None:
        self._steps = list(_steps(model, everything))
        self._last_reader = {name: index for index, step in enumerate(self._steps) for name in step.reads}
        self._last_reader |= {tensor.name: len(self._steps) for tensor in model.graph.outputs}

    def _advanced(self, states: Sequence[Arrays], steps: range, quantised: Collection[str]) -> list[Arrays]:
        """A state is the tensors of one example that are still needed. All take a step while its weights are cached."""
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            for index in steps:
                step = self._steps[index]
                results = pool.map(step.in_8_bits if step.in_8_bits and step.name in quantised else step.exact, states)
                states = [
                    {name: each for name, each in {**state, **result}.items() if self._last_reader.get(name, 0) > index}
                    for state, result in zip(states, results, strict=True)
                ]
        return list(states)

    def run(self, examples: Sequence[Arrays], quantised: Collection[str]) -> list[Arrays]:
        """Each example's outputs."""
        return self._advanced(examples, range(len(self._steps)), quantised)

    def each_alone(self, examples: Sequence[Arrays]) -> Iterator[tuple[str, list[Arrays]]]:
        """Each GEMM's name, and the outputs with only it in 8 bits. What comes before it runs once for all."""
        for index, step in enumerate(self._steps):
            if step.in_8_bits:
                yield step.name, self._advanced(examples, range(index, len(self._steps)), [step.name])
            examples = self._advanced(examples, range(index, index + 1), ())
