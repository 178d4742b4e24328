"""Rules, and the driver that applies them. A rule only looks and builds; the driver edits the graph."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_graphsurgeon as gs

from pipeline.passes.ir import budget
from pipeline.passes.ir.graph import is_output, producer, redirect
from pipeline.passes.ir.match import Pattern

_MAX_SWEEPS = 16


class Declined(Exception):
    """Why a rule leaves a match alone."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)


@dataclass(frozen=True)
class Replacement:
    """A node that takes over a tensor downstream of the match."""

    tensor: gs.Variable
    node: gs.Node


# A node without outputs takes over the matched tensor. A tensor stands in for it.
type Result = gs.Node | gs.Tensor | Replacement


@dataclass(frozen=True)
class Rule:
    pattern: Pattern
    function: Callable[..., Result | None]
    parameters: tuple[str, ...]


def rule(pattern: Pattern) -> Callable[[Callable[..., Result | None]], Rule]:
    """The function's parameters name what it gets: bindings, `y` (the matched tensor), `graph`, or the driver's tools.

    One that is bound only in another branch of the pattern is None. The function returns None if the match is no
    business of its, and raises Declined where a user would want the reason.
    """
    return lambda function: Rule(pattern, function, tuple(inspect.signature(function).parameters))


def feeding(node: gs.Node, name: str, dtype: Any = None, shape: Any = None) -> gs.Variable:
    """The output of a new node that a rule's result reads."""
    node.name, node.outputs = name, [gs.Variable(name, dtype, shape)]
    return node.outputs[0]


def _drop_unused(graph: gs.Graph, node: gs.Node | None) -> None:
    waiting = [node]
    while waiting:
        node = waiting.pop()
        if node is not None and not any(tensor.outputs or is_output(graph, tensor) for tensor in node.outputs):
            waiting += map(producer, node.inputs)
            node.inputs.clear()
            node.outputs.clear()


def _new_nodes(node: gs.Node | None, seen: set[int]) -> Iterator[gs.Node]:
    if node is not None and id(node) not in seen:
        seen.add(id(node))
        for tensor in node.inputs:
            yield from _new_nodes(producer(tensor), seen)
        yield node


def _install(graph: gs.Graph, y: gs.Variable, result: Result) -> gs.Node | None:
    if isinstance(result, Replacement):
        y, result = result.tensor, result.node
    old = y.inputs[0]
    if isinstance(result, gs.Tensor) and is_output(graph, y):
        result = gs.Node("Identity", inputs=[result])
    if isinstance(result, gs.Tensor):
        redirect(y, result)
        new = producer(result)
    else:
        old.outputs = [gs.Variable(f"{y.name}@unused") if tensor is y else tensor for tensor in old.outputs]
        result.name, result.outputs = result.name or old.name, [y]
        new = result
    _drop_unused(graph, old)
    return new


def rewrite(graph: gs.Graph, rules: Sequence[Rule], **tools: Any) -> dict[str, str]:
    """Applies the rules until none fits. Returns the first reason for declining each tensor, by name."""
    reasons: dict[str, str] = {}

    def attempt(node: gs.Node) -> Result | None:
        budget.check_time()
        y = node.outputs[0]
        for each in (each for each in rules if node.op in each.pattern.roots):
            for bindings in each.pattern.fits(y, {}):
                offered = {**tools, **bindings, "y": y, "graph": graph}
                try:
                    if (result := each.function(*map(offered.get, each.parameters))) is not None:
                        return result
                except Declined as reason:
                    reasons.setdefault(y.name, str(reason))
        return None

    for _ in range(_MAX_SWEEPS):
        seen, changed = set(map(id, graph.nodes)), False
        ordered: list[gs.Node] = []
        for node in graph.nodes:
            if node.outputs and (result := attempt(node)) is not None:
                ordered += _new_nodes(_install(graph, node.outputs[0], result), seen)
                changed = True
            ordered.append(node)
        graph.nodes = [node for node in ordered if node.outputs]
        if not changed:
            break
    return reasons
