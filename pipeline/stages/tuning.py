"""`build --tune`: times the most promising GEMM tiles on the GPU, and keeps the winners in a timing cache."""

import functools
import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_graphsurgeon as gs

from pipeline import files
from pipeline.passes.ir.rewrite import feeding
from pipeline.plugins import cache, ops
from pipeline.plugins.architecture import Architecture
from pipeline.plugins.codegen.compiler import compile_all, job_of
from pipeline.plugins.dtypes import FLOAT16, FLOAT32
from pipeline.plugins.errors import BertfuseError, require_format
from pipeline.plugins.kernels.configs import Tile
from pipeline.plugins.launches import plan_of, tiles
from pipeline.plugins.launches.attaching import attach_kernels
from pipeline.plugins.launches.problem import Problem
from pipeline.plugins.native import host
from pipeline.runtime import cuda
from pipeline.runtime.chain import Chain
from pipeline.runtime.graphs import Graph

FORMAT = 1
_COPIES = 8  # in a row, each with its own weights, as in a model
_ROUNDS = 3


@dataclass(frozen=True)
class _Contest:
    candidates: int
    margin: float  # a rival must take less than this share of the default's time


# Timed alone, an sm_90 kernel lacks its true neighbours, which the default's model knows. A rival must win clearly.
# The portable kernel's estimate is rougher, so more of its tiles are timed.
_SM90_CONTEST, _PORTABLE_CONTEST = _Contest(4, 0.96), _Contest(6, 0.98)


class TimingCache:
    """The winning tile of each GEMM and row count. A build with neither --tune nor a file has none."""

    def __init__(self, path: Path | None, tuning: bool) -> None:
        self._path = path or cache.folder() / "timings.json"
        if path and not tuning and not path.exists():
            raise BertfuseError(f"the timing cache {path} does not exist: add --tune to make it")
        self._is_ours = path is None
        self.winners: dict[str, str] = self._read() if path or tuning else {}

    def _read(self) -> dict[str, str]:
        try:
            content = json.loads(self._path.read_bytes())
            require_format(self._path, content["format"], FORMAT)
            return dict(content["winners"])
        except FileNotFoundError:
            return {}
        except (ValueError, KeyError, TypeError) as error:
            if self._is_ours:
                return {}
            raise BertfuseError(f"{self._path} is not a bertfuse timing cache ({error}): name another file") from error

    def save(self) -> None:
        """What another build saved meanwhile stays."""
        with files.turn_at(self._path), files.whole_file(self._path) as file:
            file.write(json.dumps({"format": FORMAT, "winners": self._read() | self.winners}, indent=1).encode())

    def winner(self, problem: Problem, rows: int) -> Tile | None:
        return tiles.winner_among(self.winners, problem, rows)


def _row_of_gemms(problem: Problem, weights: np.ndarray) -> gs.Graph:
    x, skip = (
        gs.Variable(name, FLOAT16, [None, None, width]) for name, width in (("x", problem.k), ("skip", problem.n))
    )
    nodes = []
    for copy in range(_COPIES):
        given = {
            "x": x,
            "kernel": gs.Constant(f"kernel{copy}", weights),
            "bias": gs.Constant("bias", np.zeros(problem.n, FLOAT32)),
        }
        nodes.append(
            ops.FCSkip(**given, skip=skip)
            if problem.epilogue.adds_skip
            else ops.FC(**given, activation=problem.epilogue.activation, gated=int(problem.epilogue.gated))
        )
        feeding(nodes[-1], f"y{copy}", FLOAT16, [None, None, problem.y_width])
    return gs.Graph(nodes, [x, skip])


def _timed(
    problem: Problem, rivals: Mapping[int, list[Tile]], library: host.Library, device: cuda.Device
) -> dict[int, np.ndarray]:
    """The seconds that each row count's tiles take."""
    noise = np.random.default_rng(0).standard_normal(1 << 20, FLOAT32)
    weights = np.resize((noise * problem.k**-0.5).astype(FLOAT16), (problem.n, problem.k))
    most: defaultdict[Tile, int] = defaultdict(int)
    for rows, candidates in rivals.items():
        most.update({tile: max(most[tile], rows) for tile in candidates})
    graphs = {tile: _row_of_gemms(problem, weights) for tile in most}
    forced = {tile: functools.partial(lambda tile, *_: tile, tile) for tile in most}
    plans = [plan_of(graphs[tile].nodes[0], problem.target, 1, rows, forced[tile]) for tile, rows in most.items()]
    compile_all(job_of(launch, problem.target) for plan in plans for launch in plan.launches)

    data = np.resize(noise.astype(FLOAT16), max(rivals) * max(problem.n, problem.k))
    memory, stream, chains = cuda.Memory(device, data.nbytes), cuda.Stream(device), {}
    memory.upload(0, data)
    for tile, graph in graphs.items():
        attach_kernels(graph, problem.target, 1, most[tile], choose=forced[tile])
        chains[tile] = Chain(library, graph.nodes, graph.inputs, [], device)

    times = {}
    for rows in sorted(rivals, reverse=True):
        shapes, replays = ((1, rows, problem.k), (1, rows, problem.n)), {}
        for tile in rivals[rows]:
            enqueue = functools.partial(chains[tile].enqueue, shapes, [memory.address] * 2, replay=False)
            enqueue(stream.handle)
            replays[tile] = Graph(device, library, enqueue)
        rounds = [[replay.seconds(stream.handle) for replay in replays.values()] for _ in range(_ROUNDS)]
        times[rows] = np.median(rounds, 0) / _COPIES
    return times


def _winners(problem: Problem, counts: set[int], library: host.Library, device: cuda.Device) -> dict[int, Tile]:
    contest = _SM90_CONTEST if problem.suits_sm90 else _PORTABLE_CONTEST
    rivals = {rows: tiles.ranked(problem, rows)[: contest.candidates] for rows in counts}
    times = _timed(problem, rivals, library, device)
    return {rows: rivals[rows][np.argmin([each[0] * contest.margin, *each[1:]])] for rows, each in times.items()}


def tune(
    timings: TimingCache,
    graph: gs.Graph,
    target: Architecture,
    largest: tuple[int, int],
    library: host.Library,
    show: Callable[[str, int, int], None],
) -> None:
    """Times what the cache lacks for this lowered graph, and saves the cache."""
    if reason := cuda.why_no_gpu():
        raise BertfuseError(f"--tune needs a GPU, and {reason}. Without --tune, a timing cache is only read")
    if (device := cuda.device_at(0)).arch != target.name:
        raise BertfuseError(f"--tune times this machine's {device.arch}, so it cannot tune for {target.name}")
    wanted: defaultdict[Problem, set[int]] = defaultdict(set)

    def note(problem: Problem, rows: int) -> Tile:
        if problem.suits_tma_store and problem.in_16_bits and timings.winner(problem, rows) is None:
            wanted[problem].add(rows)
        return tiles.fastest(problem, rows)

    for node in filter(ops.is_plugin, graph.nodes):
        plan_of(node, target, *largest, note)
    for done, (problem, counts) in enumerate(wanted.items()):
        show("Timing tiles", done, len(wanted))
        with device:
            winners = _winners(problem, counts, library, device)
        timings.winners |= {tiles.key_of(problem, rows): tiles.label_of(tile) for rows, tile in winners.items()}
    timings.save()
