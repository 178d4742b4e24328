"""Estimates what a tile of the sm_90 GEMM adds to an encoder's time, in order to rank tiles.

A GEMM's own time would mislead: its tile also decides how early the next kernel starts.
"""

from dataclasses import dataclass

from pipeline.plugins.constants import WGMMA_ROWS
from pipeline.plugins.kernels.configs import Tile
from pipeline.plugins.launches.problem import H100_PROCESSORS, Problem, slots_for
from pipeline.plugins.plan import ceil_div

_US_PER_PS = 1e-6


@dataclass(frozen=True)
class TileModel:
    """Times are those of one multiprocessor, in picoseconds (ps) or microseconds (us). An `mb` is a megabyte of the
    GEMM's weights, and `busy` the share of multiprocessors that have a block. h100.toml has the values."""

    # The main loop, for operands of 16 bits. The slowest of tensor cores, intake and L2 sets the pace.
    multiply_add_ps: float
    intake_ps_per_element: float  # into shared memory
    l2_x_ps_per_element: float  # only in a cluster: other neighbours that ask for the same rows are served at once
    l2_weights_ps_per_element: float
    l2_slowdown_per_mb: float  # large weights are less often in L2
    busy_slowdown: float  # when all are busy
    # The epilogue, for each element of the result.
    plain_epilogue_ps_per_element: float
    activation_epilogue_ps_per_element: float
    skip_epilogue_ps_per_element: float
    one_band_epilogue_factor: float  # where one warpgroup finishes a whole tile
    ping_pong_exposed_share: float  # of an epilogue: the other warpgroup's products hide the rest
    # Waves after the first reach the power limit. Their time is multiplied by the sum of these.
    later_wave_factor: float
    power_factor_per_load: float  # times the elements loaded for each multiply-add
    third_band_power_factor: float
    # Split-K.
    split_k_ps_per_element: float  # adding up the partial sums
    split_k_us_per_mb: float  # it leaves the next weights unfetched
    split_k_us: float  # when all are busy
    four_way_split_k_us: float  # on top of that
    # A second kernel that adds the skip.
    second_kernel_us: float
    second_kernel_ps_per_element: float  # of the whole result, on the whole GPU
    # The start.
    head_start_us_per_mb: float  # saved on the weights that fill the ring early, where the kernel before leaves room
    start_us: float  # when all are busy
    tall_tile_start_us: float  # with more than one product instruction's rows
    # Under an odd number of tiles, the last cluster does one twice. In a single wave, that costs only some power.
    spare_tile_share: float
    two_piece_factor: float  # each piece of a product reads x again

    def _main_loop_us(self, problem: Problem, tile: Tile, steps: int, busy: float, megabytes: float) -> float:
        weights_ps = self.l2_weights_ps_per_element * (1 + self.l2_slowdown_per_mb * megabytes)
        l2_ps = self.l2_x_ps_per_element * tile.m * (tile.cluster_m > 1) + weights_ps * tile.n / tile.cluster_m
        limits_ps = self.multiply_add_ps * tile.m * tile.n, self.intake_ps_per_element * (tile.m + tile.n), busy * l2_ps
        soft_maximum_ps = sum(limit**4 for limit in limits_ps) ** (1 / 4)
        depth = steps * tile.k * problem.itemsize / 2  # 8 bits go twice as fast
        return soft_maximum_ps * depth * _US_PER_PS * (1 + self.busy_slowdown * busy)

    def _epilogue_us(self, problem: Problem, tile: Tile, in_one_kernel: bool) -> float:
        if problem.epilogue.adds_skip and in_one_kernel:
            element_ps = self.skip_epilogue_ps_per_element
        elif problem.epilogue.activation == "none" and not problem.epilogue.heads:
            element_ps = self.plain_epilogue_ps_per_element
        else:
            element_ps = self.activation_epilogue_ps_per_element
        factor = self.one_band_epilogue_factor if tile.bands == 1 else 1
        return tile.m * tile.n / tile.split_k * element_ps * _US_PER_PS * factor

    def _later_wave_us(self, problem: Problem, tile: Tile, main_loop_us: float, epilogue_us: float) -> float:
        exposed = self.ping_pong_exposed_share if tile.ping_pong and not problem.epilogue.adds_skip else 1
        loads = (tile.m + tile.n / tile.cluster_m) / (tile.m * tile.n)
        power = self.power_factor_per_load * loads + self.third_band_power_factor * (tile.bands == 3)
        wave_us = max(main_loop_us + exposed * epilogue_us, (main_loop_us + epilogue_us) / 2)
        return wave_us * (self.later_wave_factor + power)

    def _split_k_us(self, tile: Tile, busy: float, megabytes: float) -> float:
        adding_us = self.split_k_ps_per_element * tile.m * tile.n * _US_PER_PS
        crowding_us = busy * (self.split_k_us + self.four_way_split_k_us * (tile.split_k == 4))
        return adding_us + self.split_k_us_per_mb * megabytes + crowding_us

    def microseconds(self, problem: Problem, tile: Tile, rows: int) -> float:
        blocks, steps = problem.blocks(tile, rows), ceil_div(problem.k, tile.split_k * tile.k)
        busy, waves = min(blocks / H100_PROCESSORS, 1), ceil_div(blocks, H100_PROCESSORS)
        megabytes, is_tall = problem.n * problem.k * problem.itemsize / 1e6, tile.m > WGMMA_ROWS
        in_one_kernel = problem.takes_one_kernel(tile, slots_for(rows))

        main_loop_us = self._main_loop_us(problem, tile, steps, busy, megabytes)
        epilogue_us = self._epilogue_us(problem, tile, in_one_kernel)
        total_us = self.start_us * busy + self.tall_tile_start_us * is_tall
        total_us -= self.head_start_us_per_mb * megabytes * min(tile.stages / steps, 1) * (1 - busy)
        total_us += main_loop_us + epilogue_us
        total_us += (waves - 1) * self._later_wave_us(problem, tile, main_loop_us, epilogue_us)
        if tile.split_k > 1:
            total_us += self._split_k_us(tile, busy, megabytes)
        if not in_one_kernel:
            total_us += self.second_kernel_us + self.second_kernel_ps_per_element * rows * problem.n * _US_PER_PS

        tiles_m = ceil_div(rows, tile.m)
        spare = tiles_m % tile.cluster_m / tiles_m * (1 if waves > 1 else self.spare_tile_share * is_tall)
        return total_us * (1 + spare) * (self.two_piece_factor if tile.pieces > 1 else 1)
