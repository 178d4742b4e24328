"""Times whole encoders in FP16 on an sm_90 GPU, with the tile of one of a layer's GEMMs changed at a time.

    python -m benchmarks.time_tiles --output FILE [--seconds LIMIT]

Each line of the output compares a rival tile with the default one, in microseconds a layer. fit_tiles.py reads it.
"""

import argparse
import csv
import functools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.ir.model import Model
from pipeline.plugins.architecture import Architecture
from pipeline.plugins.codegen.compiler import compile_all, job_of
from pipeline.plugins.kernels.configs import Tile
from pipeline.plugins.launches import plan_of, tiles
from pipeline.plugins.launches.attaching import attach_kernels
from pipeline.plugins.launches.problem import Problem
from pipeline.plugins.native import host
from pipeline.runtime import cuda
from pipeline.runtime.chain import Chain
from pipeline.runtime.graphs import Graph
from tests.graphs import WORDS, Builder, lowered_for, open_library

COLUMNS = ("rows", "n", "k", "activation", "adds_skip", "default", "rival", "default_us", "rival_us")
TARGET = Architecture.named("sm_90")
HEADS = {768: 12, 384: 12, 1024: 16}  # by hidden size
LAYERS = 6  # enough that the larger models' weights do not fit in L2
SEQUENCE = 256  # too long for attention to run inside its projection, whose tile is fixed
ROWS = (64, 128, 256, 512, 768, 1024, 2048, 3072, 4096, 8192, 16384)
RIVALS = 5  # those that the model ranks next
_ROUNDS, _BURST_SECONDS = 5, 0.002

Variant = tuple[Problem | None, int]  # a GEMM, and the rank of the tile that it gets


def encoder_of(hidden: int) -> Model:
    builder = Builder()
    x, mask = builder.embedding(hidden), builder.input("attention_mask")
    for _ in range(LAYERS):
        x = builder.layer(x, HEADS[hidden], mask)
    return lowered_for(builder.model(hidden=x), "fp16")


def tile_in(variant: Variant, problem: Problem, rows: int) -> Tile:
    """Only the timed row counts get tiles of their own, which saves compiling."""
    candidates = tiles.ranked(problem, next(timed for timed in ROWS if timed >= rows))
    return candidates[variant[1] if problem == variant[0] and variant[1] < len(candidates) else 0]


def variants_of(graph: gs.Graph) -> list[Variant]:
    """The default first."""
    problems = {}

    def note(problem: Problem, rows: int) -> Tile:
        return problems.setdefault(problem, tiles.fastest(problem, rows))

    for node in graph.nodes:
        plan_of(node, TARGET, 1, 1, note)
    return [(None, 0), *((problem, rank) for rank in range(1, RIVALS + 1) for problem in problems)]


def jobs_of(graph: gs.Graph, variants: list[Variant]) -> Iterator[str]:
    for variant in variants:
        for node in [*graph.nodes[:7], *graph.nodes[-5:]]:  # the layers in between repeat these kernels
            plan = plan_of(node, TARGET, ROWS[-1] // SEQUENCE, SEQUENCE, functools.partial(tile_in, variant))
            yield from (job_of(launch, TARGET) for launch in plan.launches)


def compiled(model: Model, variant: Variant) -> gs.Graph:
    graph = model.copy().graph
    attach_kernels(graph, TARGET, ROWS[-1] // SEQUENCE, SEQUENCE, choose=functools.partial(tile_in, variant))
    return graph


class Engine:
    """One variant on the GPU, with a CUDA graph for each row count."""

    def __init__(self, graph: gs.Graph, library: host.Library, device: cuda.Device, stream: int) -> None:
        self._chain, self._device, self._stream = Chain(library, graph.nodes, graph.inputs, [], device), device, stream
        arrays = {"input_ids": np.random.default_rng(0).integers(0, WORDS, ROWS[-1]), "attention_mask": [1] * ROWS[-1]}
        self._inputs = [cuda.Memory(device, 8 * ROWS[-1]) for _ in graph.inputs]
        for memory, tensor in zip(self._inputs, graph.inputs, strict=True):
            memory.upload(0, np.array(arrays[tensor.name], np.int64))
        cuda.synchronize(0)
        self._replays, addresses = {}, [memory.address for memory in self._inputs]
        for rows in reversed(ROWS):  # the largest first, so that the buffers stay where they are
            shapes = ((max(rows // SEQUENCE, 1), min(rows, SEQUENCE)),) * 2
            enqueue = functools.partial(self._chain.enqueue, shapes, addresses, replay=False)
            enqueue(stream)
            self._replays[rows] = Graph(device, library, enqueue)

    def seconds(self, rows: int, repeats: int = 1) -> float:
        launch = functools.partial(self._replays[rows].launch, self._stream)
        launch()
        return cuda.seconds(self._device, lambda: [launch() for _ in range(repeats)], self._stream) / repeats


def timings(hidden: int, library: host.Library, device: cuda.Device) -> Iterator[tuple]:
    model, stream = encoder_of(hidden), cuda.Stream(device)
    first, *variants = variants_of(model.graph)
    compile_all(jobs_of(model.graph, [first, *variants]))
    default = Engine(compiled(model, first), library, device, stream.handle)
    for problem, rank in variants:
        rival = Engine(compiled(model, (problem, rank)), library, device, stream.handle)
        for rows in (rows for rows in ROWS if rank < len(tiles.ranked(problem, rows))):
            repeats = max(round(_BURST_SECONDS / default.seconds(rows)), 1)
            # In turns, since the GPU's clock drifts.
            rounds = [[engine.seconds(rows, repeats) for engine in (default, rival)] for _ in range(_ROUNDS)]
            labels = [tiles.label_of(tiles.ranked(problem, rows)[each]) for each in (0, rank)]
            gemm = rows, problem.n, problem.k, problem.epilogue.activation, int(problem.epilogue.adds_skip)
            yield *gemm, *labels, *(f"{each * 1e6 / LAYERS:.2f}" for each in np.median(rounds, 0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=600, help="stop after so long, and keep what is done")
    arguments = parser.parse_args()

    deadline, device = time.monotonic() + arguments.seconds, cuda.device_at(0)
    with tempfile.TemporaryDirectory() as folder, device, arguments.output.open("w", buffering=1) as file:
        library, writer = open_library(Path(folder)), csv.writer(file, lineterminator="\n")
        writer.writerow(COLUMNS)
        for line in (line for hidden in HEADS for line in timings(hidden, library, device)):
            writer.writerow(line)
            if time.monotonic() > deadline:
                break


if __name__ == "__main__":
    main()
