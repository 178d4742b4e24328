"""activation(x A) * (x B), from two linear layers or from two parts of one, becomes a gated FC."""

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.fusions.fc import curve_of, path_of_curve
from pipeline.passes.ir.graph import is_read_only_by, made_by, producer
from pipeline.passes.ir.match import var
from pipeline.passes.ir.rewrite import Declined, require, rule
from pipeline.passes.ir.weights import Ledger
from pipeline.passes.probing.nodes import MOVES
from pipeline.passes.probing.paths import Path, longest_path_to
from pipeline.passes.probing.probe import Probe
from pipeline.passes.probing.thresholds import covering_samples
from pipeline.plugins import ops
from pipeline.plugins.ops import gates

_NOT_A_GATE = "it is not a product of two linear layers"


def _fc_at(path: Path) -> gs.Node:
    fc = made_by(path.start, ops.FC)
    if fc is None or fc.attrs["gated"]:
        raise Declined(_NOT_A_GATE)
    return fc


def _columns(path: Path, probe: Probe) -> np.ndarray:
    """Those of its start that the path picks, the same for each token."""
    require(not probe.sources(*path.side_inputs), _NOT_A_GATE)
    samples = covering_samples(probe, path.tensors)
    noises = [probe.noise(sample.shape(path.start)) for sample in samples]
    results = [path.apply(sample, noise) for sample, noise in zip(samples, noises, strict=True)]

    def learn() -> np.ndarray:
        numbered = np.zeros_like(noises[0]) + np.arange(noises[0].shape[-1], dtype=np.float32)
        picked = path.apply(samples[0], numbered)
        require(picked.size and picked.ndim == numbered.ndim, _NOT_A_GATE)
        columns = picked.reshape(-1, picked.shape[-1])[0].astype(int)
        require(all(np.array_equal(r, n[..., columns]) for r, n in zip(results, noises, strict=True)), _NOT_A_GATE)
        return columns

    return probe.once(("columns", *map(id, results)), lambda: (learn(), results))[0]


def _is_computed(tensor: gs.Tensor) -> bool:
    return producer(tensor) is not None


@rule(var("activated", _is_computed) * var("linear", _is_computed))
def gate(
    activated: gs.Tensor, linear: gs.Tensor, y: gs.Variable, graph: gs.Graph, probe: Probe, ledger: Ledger
) -> gs.Node:
    to_linear = longest_path_to(probe, linear, MOVES)
    second, curve = _fc_at(to_linear), path_of_curve(activated, probe)
    to_curve = longest_path_to(probe, curve.start, MOVES)
    first, paths = _fc_at(to_curve), (to_curve, to_linear)
    require(first.inputs[0] is second.inputs[0] and second.attrs["activation"] == "none", _NOT_A_GATE)
    require(bool(curve.nodes) == (first.attrs["activation"] == "none"), "it has not one activation")
    name = curve_of(curve, probe) if curve.nodes else first.attrs["activation"]
    nodes = [*curve.nodes, *to_curve.nodes, *to_linear.nodes, y.inputs[0]]
    inner = [first.outputs[0], second.outputs[0], *(tensor for node in nodes[:-1] for tensor in node.outputs)]
    require(all(is_read_only_by(graph, tensor, nodes) for tensor in inner), "a part of it has another reader")
    first_rows, second_rows = (_columns(path, probe) for path in paths)
    require(len(first_rows) == len(second_rows), _NOT_A_GATE)
    require(len(first_rows) % gates.BLOCK == 0, f"its gate's width is not a multiple of {gates.BLOCK}")

    def merged(role: str) -> gs.Constant:
        return ledger.derive(
            [ops.operands(fc)[role] for fc in (first, second)],
            f"merge rows in blocks of {gates.BLOCK}, activated then linear",
            lambda one, other: gates.gated_rows(one[first_rows], other[second_rows]),
            first_rows.tobytes() + second_rows.tobytes(),
        )

    return ops.FC(x=first.inputs[0], kernel=merged("kernel"), bias=merged("bias"), activation=name, gated=1)


RULES = [gate]
