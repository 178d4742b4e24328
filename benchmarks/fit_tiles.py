"""Fits the tile model to the timings of time_tiles.py, and says how well it predicts them. It needs no GPU.

    python -m benchmarks.fit_tiles TIMINGS

A timing says how much longer a layer takes with a rival tile than with the default, so only differences are fitted.
They need not determine every constant. The fit therefore starts from the values in plugins/launches/h100.toml, which
came from earlier timings of whole encoders that were not kept, and holds each near its value unless the data object.
A constant's spread is printed beside it: one near the prior's means that these timings say little about it.

Copy the fitted values into h100.toml only if the held-out line beats the current one, and benchmarks.speed agrees.
"""

import argparse
import csv
import dataclasses
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import optimize

from benchmarks.time_tiles import TARGET
from pipeline.plugins.dtypes import FLOAT16
from pipeline.plugins.kernels.configs import Epilogue, Tile
from pipeline.plugins.launches import tiles
from pipeline.plugins.launches.problem import Problem
from pipeline.plugins.launches.tile_model import TileModel

PRIOR_SPREAD = 0.2  # of a constant's logarithm
EXPECTED_MISS = 0.01  # of a layer's time. Far larger misses count less than their square.


@dataclass(frozen=True)
class Timing:
    problem: Problem
    rows: int
    default: Tile
    rival: Tile
    default_us: float  # for a layer
    rival_us: float

    @property
    def slowdown(self) -> float:
        """Of the layer, under the rival."""
        return self.rival_us / self.default_us - 1

    def miss(self, model: TileModel) -> float:
        rival_us, default_us = (
            model.microseconds(self.problem, tile, self.rows) for tile in (self.rival, self.default)
        )
        return (rival_us - default_us) / self.default_us - self.slowdown


def timing_of(line: dict[str, str]) -> Timing:
    adds_skip = line["adds_skip"] == "1"
    epilogue = Epilogue(
        FLOAT16, activation=line["activation"], adds_skip=adds_skip, normalizes="skip" if adds_skip else None
    )
    problem = Problem(int(line["n"]), int(line["k"]), FLOAT16.itemsize, epilogue, TARGET)
    by_label = {tiles.label_of(tile := tiles.sm90_tile(problem, shape)): tile for shape in tiles.SM90_SHAPES}
    pair = by_label[line["default"]], by_label[line["rival"]]
    return Timing(problem, int(line["rows"]), *pair, float(line["default_us"]), float(line["rival_us"]))


def read(path: Path) -> list[Timing]:
    with path.open(encoding="utf-8") as file:
        return list(map(timing_of, csv.DictReader(file)))


def fit(timings: list[Timing]) -> tuple[TileModel, np.ndarray]:
    """The model, and the spread of each constant's logarithm."""
    start = np.array(dataclasses.astuple(tiles.MODEL))

    def residuals(logarithms: np.ndarray) -> np.ndarray:
        model = TileModel(*(start * np.exp(logarithms)).tolist())
        misses = np.array([timing.miss(model) for timing in timings]) / EXPECTED_MISS
        return np.concatenate([np.arcsinh(misses), logarithms / PRIOR_SPREAD])

    result = optimize.least_squares(residuals, np.zeros_like(start), ftol=1e-4)
    spreads = np.sqrt(np.diag(np.linalg.inv(result.jac.T @ result.jac)))
    return TileModel(*(start * np.exp(result.x)).tolist()), spreads


def losses(model: TileModel, timings: list[Timing]) -> list[float]:
    """For each GEMM and row count: how much slower a layer is with the chosen tile than with the best one timed."""
    slowdowns = defaultdict(dict)
    for timing in timings:
        slowdowns[timing.problem, timing.rows] |= {timing.default: 0.0, timing.rival: timing.slowdown}
    found = []
    for (problem, rows), by_tile in slowdowns.items():
        chosen = tiles.winner_among(tiles.WINNERS, problem, rows)
        if chosen not in by_tile:
            chosen = min(by_tile, key=lambda tile: model.microseconds(problem, tile, rows))
        found.append(by_tile[chosen] - min(by_tile.values()))
    return found


def summary(name: str, cases: list[tuple[TileModel, list[Timing]]]) -> str:
    misses = np.abs([timing.miss(model) for model, timings in cases for timing in timings])
    lost = [loss for model, timings in cases for loss in losses(model, timings)]
    return (
        f"{name:9} misses by {np.median(misses):.2%} of a layer's time (median), {np.quantile(misses, 0.9):.2%} (90%)."
        f" Its tiles lose {np.mean(lost):.2%} (mean), {max(lost):.2%} (worst)."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("timings", type=Path)
    timings = read(parser.parse_args().timings)

    fitted, spreads = fit(timings)
    for (name, value), spread in zip(dataclasses.asdict(fitted).items(), spreads, strict=True):
        print(f"{name} = {value:.3g}  # now {getattr(tiles.MODEL, name)}, spread {spread:.0%}")
    by_size = defaultdict(list)
    for timing in timings:
        by_size[min(timing.problem.n, timing.problem.k)].append(timing)
    # Each hidden size is predicted by a fit to the others.
    held_out = [(fit([each for each in timings if each not in own])[0], own) for own in by_size.values()]
    print(f"\n{len(timings)} timings. A rival's median slowdown is {np.median([t.slowdown for t in timings]):.2%}.")
    print(summary("current", [(tiles.MODEL, timings)]))
    print(summary("fitted", [(fitted, timings)]))
    print(summary("held out", held_out))


if __name__ == "__main__":
    main()
