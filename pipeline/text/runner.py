"""Runs a target on its GPU if that is here, and otherwise in onnxruntime."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from pipeline.artifact.loading import Artifact
from pipeline.artifact.manifest import by_tokens
from pipeline.passes.io import cpu
from pipeline.passes.ir.model import Model
from pipeline.passes.lowering.reference import as_reference
from pipeline.plugins.dtypes import Arrays
from pipeline.session import Session
from pipeline.settings import DEFAULT_SEQUENCE

_CPU_BATCH = 16


@dataclass(frozen=True)
class Runner:
    name: str  # what runs, for the user
    run: Callable[[Arrays], Arrays]
    start: Callable[[Arrays], Arrays]  # as `run`, but the GPU may be at work until the outputs are read
    profiles: Sequence[Sequence[int]]


def longest_sequence(target: Artifact, max_length: int | None = None) -> int:
    """In tokens: the least of the engine's limit, the model's, and this one."""
    built = [max(longest for _, longest in target.manifest.profiles)] if target.manifest else []
    limits = [*built, target.signature.fixed(1), target.positions, max_length]
    return min(filter(None, limits), default=DEFAULT_SEQUENCE)


def on_cpu(name: str, model: Model, longest: int, optimise: bool = False) -> Runner:
    run = functools.partial(cpu.run_checked, cpu.open_checked(model, optimise, longest=longest))
    return Runner(name, run, run, by_tokens(_CPU_BATCH * DEFAULT_SEQUENCE, DEFAULT_SEQUENCE, longest))


@contextmanager
def runner_of(target: Artifact, longest: int, device: int = 0) -> Iterator[Runner]:
    if target.manifest is None:
        yield on_cpu("onnxruntime on the CPU", as_reference(target.model), longest, optimise=True)
    elif obstacle := target.why_not_runnable():
        name = f"a CPU simulation of the engine, since {obstacle}"
        yield on_cpu(name, as_reference(target.model), longest)
    else:
        with Session(target, device) as session:
            yield Runner("the engine", session.run, session.start, target.manifest.profiles)
