"""Drops the GEMM kernels that gain an engine too little to be worth compiling.

The fastest tile changes every few hundred rows, and each is a kernel of its own. So are those of the first and last
layers, whose neighbours differ. A kernel goes if the others of its GEMM can serve its rows almost as fast.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np

from pipeline.plugins.kernels.configs import Tile
from pipeline.plugins.launches import tiles
from pipeline.plugins.launches.problem import Problem, slots_for

# What an engine's GEMMs may lose together at any row count, as a share of their estimated time.
MOST_LOSS = 0.02
# Full batches of the usual lengths, such as 128, 384 and 512, give these counts most often.
ROUND_ROWS, MOST_LOSS_AT_ROUND_ROWS = frozenset(rows << shift for rows in (64, 192) for shift in range(10)), 0.005


@dataclass(frozen=True)
class Gemm:
    """Nodes with equal ones share their kernels."""

    problem: Problem
    bounds: tuple[int, ...]  # the most rows of each range
    rest: Hashable  # all else that is compiled into its kernels


def _times(gemm: Gemm, bounds: list[int], winner: tiles.Winner) -> dict[tuple[Tile, int], np.ndarray]:
    """Of each tile and number of slots that is some range's first choice, at each bound. Infinite where unfit."""
    problem = gemm.problem
    winners = {rows: winner(problem, rows) or tiles.shipped_winner(problem, rows) for rows in gemm.bounds}
    allowed = {rows: [tile] if tile else tiles.ranked(problem, rows) for rows, tile in winners.items()}

    def microseconds(tile: Tile, slots: int, rows: int) -> float:
        if rows not in allowed:
            return 0
        serves = slots == slots_for(rows) and tile in allowed[rows]
        return tiles.microseconds(problem, tile, rows) if serves else np.inf

    kernels = dict.fromkeys((candidates[0], slots_for(rows)) for rows, candidates in allowed.items())
    return {kernel: np.array([microseconds(*kernel, rows) for rows in bounds]) for kernel in kernels}


def _slowing_without_each(times: Mapping[tuple[Tile, int], np.ndarray]) -> np.ndarray:
    """[kernels, bounds]"""
    table = np.array([*times.values()])
    best, second = np.sort([*table, np.full(table.shape[1], np.inf)], axis=0)[:2]
    return np.where((table == best) & (best > 0), second - best, 0)


def thinned(nodes: Mapping[Gemm, int], winner: tiles.Winner) -> dict[Gemm, dict[int, Tile]]:
    """The tile of each GEMM at each of its bounds. `nodes` says how many have that GEMM. Winners stay."""
    bounds = sorted({rows for gemm in nodes for rows in gemm.bounds})
    kept = {gemm: _times(gemm, bounds, winner) for gemm in nodes}
    fastest_us = sum(count * np.min([*kept[gemm].values()], axis=0) for gemm, count in nodes.items())
    budget_us = fastest_us * np.array([MOST_LOSS_AT_ROUND_ROWS if rows in ROUND_ROWS else MOST_LOSS for rows in bounds])
    spent = np.zeros(len(bounds))  # as shares of the budget
    while drops := [
        (gemm, kernel, after)
        for gemm, times in kept.items()
        for kernel, after in zip(times, spent + nodes[gemm] * _slowing_without_each(times) / budget_us, strict=True)
        if after.max() <= 1
    ]:
        gemm, kernel, spent = min(drops, key=lambda drop: drop[2] @ drop[2])
        del kept[gemm][kernel]
    return {
        gemm: {rows: min(times, key=lambda kernel: times[kernel][bounds.index(rows)])[0] for rows in gemm.bounds}
        for gemm, times in kept.items()
    }
