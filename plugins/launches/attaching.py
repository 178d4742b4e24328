"""Gives the plugin nodes of a lowered graph their launch plans and compiled kernels."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import onnx_graphsurgeon as gs

from pipeline.plugins import ops
from pipeline.plugins.architecture import Architecture
from pipeline.plugins.codegen.compiler import compile_all, job_of
from pipeline.plugins.codegen.encoding import encode
from pipeline.plugins.kernels.configs import Tile
from pipeline.plugins.launches import plan_of, tiles
from pipeline.plugins.launches.problem import Problem
from pipeline.plugins.launches.thinning import Gemm, thinned
from pipeline.plugins.plan import Plan


def plans_of(
    nodes: Sequence[gs.Node],
    target: Architecture,
    batch: int,
    sequence: int,
    choose: tiles.Winner = lambda *_: None,
    tokens: int | None = None,
) -> list[Plan]:
    """For shapes up to these sizes. `tokens` bounds a batch's size times its length.

    Where `choose` names no tile, the nodes get few kernels that are together nearly the fastest.
    """

    def gemms_of(node: gs.Node) -> list[Gemm]:
        asked: defaultdict[Problem, set[int]] = defaultdict(set)

        def note(problem: Problem, rows: int) -> Tile:
            asked[problem].add(rows)
            return tiles.fastest(problem, 1)

        jobs = frozenset(job_of(each, target) for each in plan_of(node, target, batch, sequence, note, tokens).launches)
        return [Gemm(problem, tuple(sorted(bounds)), jobs) for problem, bounds in asked.items()]

    def planned(node: gs.Node, own: list[Gemm]) -> Plan:
        by_problem = {gemm.problem: chosen[gemm] for gemm in own}
        return plan_of(node, target, batch, sequence, lambda problem, rows: by_problem[problem][rows], tokens)

    gemms = [gemms_of(node) for node in nodes]
    chosen = thinned(Counter(itertools.chain(*gemms)), choose)
    return list(map(planned, nodes, gemms))


def attach_kernels(
    graph: gs.Graph,
    target: Architecture,
    batch: int,
    sequence: int,
    progress: Callable[[int, int], None] = lambda *_: None,
    choose: tiles.Winner = lambda *_: None,
    tokens: int | None = None,
) -> None:
    """Compiles the kernels of `plans_of` each plugin node, and stores them in its attributes."""
    nodes = list(ops.plugins_in(graph))
    plans = list(zip(nodes, plans_of(nodes, target, batch, sequence, choose, tokens), strict=True))
    binaries = compile_all((job_of(launch, target) for _, plan in plans for launch in plan.launches), progress)
    for node, plan in plans:
        node.attrs |= {name: gs.Constant(name, values) for name, values in encode(plan, binaries, target).items()}
        node.attrs |= {"plugin_version": ops.PLUGIN_VERSION, "plugin_namespace": ops.DOMAIN}
        if ops.of(node).writes_statistics or ops.eight_bits_of(node, "y") is not None:  # see launches/parts.py
            node.outputs[0].shape = [None] * len(plan.output.shape)
