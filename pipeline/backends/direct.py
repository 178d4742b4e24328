"""The direct backend: the plugin library over lowered.onnx, without TensorRT. Standard nodes run in onnxruntime."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from pipeline.passes.io import cpu
from pipeline.passes.ir.graph import tidy
from pipeline.passes.ir.match import is_constant
from pipeline.passes.ir.model import Model
from pipeline.plugins import ops
from pipeline.plugins.dtypes import Arrays
from pipeline.plugins.native import host
from pipeline.runtime import cuda
from pipeline.runtime.blueprint import Blueprint
from pipeline.runtime.chain import Chain
from pipeline.runtime.executor import Stage
from pipeline.runtime.program import Shape


@dataclass(frozen=True)
class Part:
    nodes: list[gs.Node]
    inputs: list[gs.Tensor]
    outputs: list[gs.Tensor]

    @property
    def on_gpu(self) -> bool:
        return ops.is_plugin(self.nodes[0])


def _reads(node: gs.Node) -> list[gs.Tensor]:
    """A node's inputs, and what its subgraphs take from outside."""
    inner = [tensor for graph in node.subgraphs() for each in graph.nodes for tensor in _reads(each)]
    local = {
        t.name for graph in node.subgraphs() for t in (*graph.inputs, *(y for n in graph.nodes for y in n.outputs))
    }
    return [tensor for tensor in (*node.inputs, *inner) if tensor.name and tensor.name not in local]


def parts_of(graph: gs.Graph) -> Iterator[Part]:
    """Plugin nodes and standard nodes in turn, with as few turns as their order allows."""
    turns: dict[str, int] = {}
    groups: dict[int, list[gs.Node]] = {}
    for node in graph.nodes:
        turn = max((turns.get(tensor.name, 0) for tensor in _reads(node)), default=0)
        turn += (turn + ops.is_plugin(node)) % 2
        turns |= {tensor.name: turn for tensor in node.outputs}
        groups.setdefault(turn, []).append(node)
    crossing = {t.name for turn, nodes in groups.items() for n in nodes for t in _reads(n) if turns.get(t.name) != turn}
    order = {tensor.name: index for index, tensor in enumerate(graph.outputs)}
    for turn, nodes in sorted(groups.items()):
        inputs = {t.name: t for n in nodes for t in _reads(n) if turns.get(t.name) != turn and not is_constant(t)}
        outputs = [t for node in nodes for t in node.outputs if t.name in crossing or t.name in order]
        yield Part(nodes, list(inputs.values()), sorted(outputs, key=lambda t: order.get(t.name, len(order))))


def host_stage(model: Model, part: Part) -> Callable[[Arrays], Arrays]:
    alone = model.copy()
    tensors = alone.graph.tensors()
    alone.graph.inputs, alone.graph.outputs = ([tensors[t.name] for t in side] for side in (part.inputs, part.outputs))
    for tensor in alone.graph.inputs:
        tensor.inputs.clear()
    tidy(alone.graph)
    return functools.partial(cpu.run_checked, cpu.open_checked(Model(alone.graph), optimise=True))


def stages_of(
    model: Model, library: host.Library, device: cuda.Device, largest: Sequence[Mapping[str, Shape]] = ()
) -> list[Stage]:
    """`largest` has the inputs' shapes in each profile."""
    stages: list[Stage] = []
    for part in parts_of(model.graph):
        if not part.on_gpu:
            stages.append(host_stage(model, part))
            continue
        stages.append(chain := Chain(library, part.nodes, part.inputs, part.outputs, device))
        if largest and all(name in largest[0] for name in chain.inputs):
            chain.reserve(*(tuple(shapes[name] for name in chain.inputs) for shapes in largest))
    return stages


def rehearse(model: Model, library: host.Library) -> int:
    """Takes every plugin through its life up to the first run, which needs no GPU. Returns how many there are."""
    count = 0
    for part in (part for part in parts_of(model.graph) if part.on_gpu):
        blueprint = Blueprint(library, part.nodes, part.inputs)
        blueprint.configure(tuple(tuple(n if isinstance(n, int) else 2 for n in t.shape) for t in part.inputs))
        count += len([plugin.reloaded().attached() for plugin in blueprint.plugins])
    return count
