"""The records that configure the GEMM and attention kernels.

A launch passes one as an argument. Its fields and properties are then constants of the compiled kernel, where a type
has Triton's spelling, such as "fp16".
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from pipeline.plugins.constants import FEWEST_SLOTS, ROW_BYTES, WGMMA_ROWS
from pipeline.plugins.plan import PtxName, ceil_div, next_power_of_two


@dataclass(frozen=True)
class Heads:
    """The columns of a QKV projection, and what is done to those of Q and K. ops/attention.py defines both."""

    size: int
    group: int  # query heads that share a key head
    positions: int  # in the rotary table, if there is one
    epsilon: float  # of the heads' norm, if there is one


@dataclass(frozen=True)
class Epilogue:
    """What a GEMM does with its products. The steps, in order, and the kernels' operands for each:

    rescale     times `kernel_scale`, where x and the weights have 8 bits
    normalise   times each row's gain from `statistics`, where x is the sum before a deferred norm
    bias        plus `bias`
    heads       On sm_90, Q and K pass their norm, and are turned by `rotary` at each row's entry of `positions`.
    activation  If it is `gated`, on half of the columns, which the other half multiply: y is half as wide.
    scale       times `sum_scale`
    residual    plus `skip`, times `skip_scale`. A sum may first be normalised by `statistics` and `skip_gamma`.
                The statistics of the new sum go to `y_statistics`.
    store       to `y`, and to `copy` if there is one. For 8 bits, `y_scale` holds the scale and any zero points.
    """

    y_type: np.dtype
    copy_type: np.dtype | None = None  # 8 bits, for the GEMMs that read a result which is also a residual
    rescales: bool = False
    heads: Heads | None = None
    activation: str = "none"
    gated: bool = False
    adds_skip: bool = False
    normalizes: Literal["x", "skip"] | None = None
    epsilon: float = 0.0  # of that norm
    sum_scale: float = 1.0
    skip_scale: float = 1.0
    centres: bool = True  # whether the norm of the new sum needs its mean
    slots: int = FEWEST_SLOTS  # for each row, in `statistics` and `y_statistics`

    @property
    def copies(self) -> bool:
        return self.copy_type is not None

    @property
    def plain_activation(self) -> str:
        """Of every column."""
        return "none" if self.gated else self.activation

    @property
    def products_per_result(self) -> int:
        return 2 if self.gated else 1

    @property
    def narrowest_type(self) -> np.dtype:
        return self.y_type if self.copy_type is None else self.copy_type

    @property
    def stored_bytes(self) -> int:
        """For each element of the result."""
        return self.y_type.itemsize + self.copies

    @property
    def vectors(self) -> tuple[str, ...]:
        """The operands with an FP32 value for each column. On sm_90, a tile's columns of them are in shared memory."""
        used = {
            "bias": True,
            "kernel_scale": self.rescales,
            "skip_gamma": self.normalizes == "skip",
            "head_gamma": self.heads is not None and self.heads.epsilon > 0,
            "y_scale": self.narrowest_type == np.int8,
            "y_zero_point": self.narrowest_type == np.int8,
        }
        return tuple(name for name, is_used in used.items() if is_used)


@dataclass(frozen=True)
class Tile:
    """How a GEMM is divided. A block computes m rows by n columns, and takes k of the depth at each step."""

    m: int
    n: int
    k: int
    stages: int  # steps whose operands are in shared memory at once
    split_k: int = 1  # blocks that each take a part of one tile's depth
    sm90: bool = False  # whether it is for the sm_90 kernel. The rest of this record concerns only that one.
    cluster_m: int = 1  # tiles above one another in a cluster, which loads their weights once
    ping_pong: bool = False  # two warpgroups take whole tiles in turn. Otherwise each has a band of every tile's rows.

    @property
    def turns(self) -> int:
        """The tiles that a block works on at once."""
        return 2 if self.ping_pong else 1

    @property
    def bands(self) -> int:
        return 1 if self.ping_pong else self.m // WGMMA_ROWS

    @property
    def consumers(self) -> int:
        """The warpgroups that multiply. One more, the producer, loads."""
        return self.bands * self.turns

    @property
    def own_rows(self) -> int:
        """The rows that one warpgroup finishes."""
        return self.m // self.bands // self.split_k

    @property
    def padded_n(self) -> int:
        return next_power_of_two(self.n)

    @property
    def pieces(self) -> int:
        """Of a product, side by side. An instruction must fit in the registers that a thread has at launch."""
        return 2 if self.bands == 3 and self.n > 192 else 1

    @property
    def cluster_size(self) -> int:
        return self.cluster_m * self.split_k

    @property
    def widest_chunk(self) -> int:
        """Of columns that divide the tile evenly, and fit one swizzled row of 16-bit results."""
        return min(self.n & -self.n, ROW_BYTES // 2)


@dataclass(frozen=True)
class Sm90Gemm:
    """A kernel around sm90/main_loop.py, which multiplies x [rows, k] by the transposed weights [n, k]."""

    n: int
    k: int
    x_type: np.dtype  # of the weights too
    tile: Tile
    epilogue: Epilogue
    consumer_registers: int  # for each thread
    producer_registers: int
    early: bool  # whether an earlier plugin has waited for the weights and the layout, so that they may be read at once
    evicts_x: bool  # whether L2 should give up x first, since nothing reads it again
    chunk: int  # columns that the epilogue finishes at a time
    staged_chunks: int = 0  # that can wait in shared memory for TMA. Without any, threads store their own values.
    overlap: int = 0  # columns that the last tile of a row shares with the one before
    backwards: bool = False  # whether the last rows come first
    grouped: bool = False  # whether a tile's rows are a group of whole sequences

    @property
    def x_map(self) -> PtxName:
        return PtxName("x")

    @property
    def weights_map(self) -> PtxName:
        return PtxName("kernel")

    @property
    def itemsize(self) -> int:
        return self.x_type.itemsize

    @property
    def y_width(self) -> int:
        return self.n // self.epilogue.products_per_result

    @property
    def y_chunk(self) -> int:
        """The columns of y that a chunk gives."""
        return self.chunk // self.epilogue.products_per_result

    @property
    def tiles_n(self) -> int:
        """Side by side."""
        return ceil_div(self.n, self.tile.n)

    @property
    def steps(self) -> int:
        """That a block takes for one tile."""
        return ceil_div(self.k, self.tile.k * self.tile.split_k)

    @property
    def slabs(self) -> int:
        """In a stage. A slab is ROW_BYTES of each of the tile's rows of x, and then of the weights."""
        return self.tile.k * self.itemsize // ROW_BYTES

    @property
    def slab_bytes(self) -> int:
        return (self.tile.m + self.tile.n) * ROW_BYTES

    @property
    def ring_bytes(self) -> int:
        return self.tile.stages * self.slabs * self.slab_bytes


@dataclass(frozen=True)
class AttentionParts:
    """What a kernel does beyond BERT's attention. ops/attention.py defines each part."""

    group: int = 1  # query heads that share a key head
    reach_back: int | None = None
    reach_ahead: int | None = None
    positions: int = 0  # in the rotary table
    epsilon: float = 0.0  # of the heads' norm
    prepares_queries: bool = False  # see common/heads.py
    prepares_keys: bool = False

    @property
    def has_reach(self) -> bool:
        return self.reach_back is not None or self.reach_ahead is not None

    @property
    def is_causal(self) -> bool:
        """Whether later queries see more keys."""
        return self.reach_back is None and self.reach_ahead is not None


@dataclass(frozen=True)
class Sm90Attention:
    """For sm90/attention.py, which explains the bands."""

    heads: int
    head_size: int
    scale: float
    clip_rows: int  # the most that its descriptors can clip a block to: no sequence is longer
    bands: int  # of a block
    keys: int  # in a chunk
    stages: int  # chunks whose K and V are in shared memory at once
    follows_own_kernel: bool  # whether an earlier kernel of the plugin has waited for all its inputs
    parts: AttentionParts

    @property
    def queries_map(self) -> PtxName:
        return PtxName("queries")

    @property
    def keys_map(self) -> PtxName:
        return PtxName("keys_and_values")

    @property
    def slots(self) -> int:
        return self.bands + 2 * self.stages

    @property
    def slot_bytes(self) -> int:
        return self.keys * self.head_size * 2

    @property
    def slab_width(self) -> int:
        return min(self.head_size, ROW_BYTES // 2)


@dataclass(frozen=True)
class TileAttention:
    """Attention within one tile of its projection, for sm90/qkv_attention.py. The GEMM's chunk is the head size."""

    heads: int  # in a tile
    scale: float
    clip_rows: int  # as in Sm90Attention
