"""The steps of an epilogue that the GEMM and the QKV projection share. GEMM is a configs.Sm90Gemm.

`vectors` is a tile's columns of each of Epilogue.vectors, in shared memory.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from pipeline.plugins.kernels.common.statistics import load_statistics, mean_and_gain
from pipeline.plugins.kernels.sm90.hopper import result_layout


@gluon.constexpr_function
def _vector_count(gemm: Any) -> int:
    return len(gemm.epilogue.value.vectors.value)


@gluon.constexpr_function
def _vector_index(gemm: Any, name: str) -> int:
    """Past the end, for one that the epilogue does not use."""
    names = gemm.epilogue.value.vectors.value
    return names.index(name) if name in names else len(names)


@gluon.jit
def vector_sources(
    bias: gl.tensor,
    kernel_scale: gl.tensor,
    skip_gamma: gl.tensor,
    head_gammas: gl.tuple,
    y_scale: gl.tensor,
    GEMM: gl.constexpr,
) -> gl.tuple:
    """The address of each vector. The heads' gamma has two: that of the queries, and that of the keys."""
    sources = ()
    for index in gl.static_range(_vector_count(GEMM)):
        if index == _vector_index(GEMM, "bias"):
            sources += (bias,)
        elif index == _vector_index(GEMM, "kernel_scale"):
            sources += (kernel_scale,)
        elif index == _vector_index(GEMM, "skip_gamma"):
            sources += (skip_gamma,)
        elif index == _vector_index(GEMM, "head_gamma"):
            sources += (head_gammas,)
        elif index == _vector_index(GEMM, "y_scale"):
            sources += (y_scale,)
        else:
            gl.static_assert(index == _vector_index(GEMM, "y_zero_point"), "unknown vector")
            sources += (y_scale + GEMM.y_width,)
    return sources


@gluon.jit
def allocate_vectors(GEMM: gl.constexpr) -> gl.tuple:
    vectors = ()
    for _ in gl.static_range(_vector_count(GEMM)):
        vectors += (gl.allocate_shared_memory(gl.float32, [GEMM.tile.padded_n], gl.SwizzledSharedLayout(1, 1, 1, [0])),)
    return vectors


@gluon.jit
def place_in_group(column: gl.tensor, GEMM: gl.constexpr) -> gl.tensor:
    """Of a column's head, in a QKV projection: the queries come first, then the key, then the value."""
    return column // GEMM.epilogue.heads.size % (GEMM.epilogue.heads.group + 2)


@gluon.jit
def fetch_vectors(sources: gl.tuple, n: gl.tensor, GEMM: gl.constexpr) -> gl.tuple:
    """Asks for a tile's columns of each. `store_vectors` waits for them."""
    column = n + gl.arange(0, GEMM.tile.padded_n, gl.BlockedLayout([1], [32], [4], [0]))
    values = ()
    for index in gl.static_range(len(sources)):
        if index == _vector_index(GEMM, "head_gamma"):
            is_query = place_in_group(column, GEMM) < GEMM.epilogue.heads.group
            values += (gl.load(gl.where(is_query, *sources[index]) + column % GEMM.epilogue.heads.size),)
        elif GEMM.epilogue.gated and index >= _vector_index(GEMM, "y_scale"):  # these go by the columns of y
            values += (gl.load(sources[index] + (column - n // 2), column - n // 2 < GEMM.y_width, 0.0),)
        else:
            values += (gl.load(sources[index] + column, column < GEMM.n, 0.0),)
    return values


@gluon.jit
def store_vectors(vectors: gl.tuple, values: gl.tuple) -> None:
    for index in gl.static_range(len(vectors)):
        vectors[index].store(values[index])


@gluon.jit
def slots_of(m: gl.tensor, GEMM: gl.constexpr) -> tuple:
    """The rows that a warpgroup finishes, from m on, and their slots of statistics."""
    LAYOUT: gl.constexpr = result_layout(8, GEMM.tile.split_k)
    row = m + gl.arange(0, GEMM.tile.own_rows, gl.SliceLayout(1, LAYOUT))[:, None]
    return row, gl.arange(0, GEMM.epilogue.slots, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def fetch_statistics(statistics: gl.tensor, m: gl.tensor, end: gl.tensor, rows: gl.tensor, GEMM: gl.constexpr) -> tuple:
    """Asks for those of the rows before `end`. `row_norms` waits for them."""
    row, slot = slots_of(m, GEMM)
    return load_statistics(statistics, row, slot, rows, row < end)


@gluon.jit
def row_norms(fetched: gl.tuple, WIDTH: gl.constexpr, GEMM: gl.constexpr) -> tuple:
    """Each row's mean and gain, as columns that fit a chunk."""
    BY_ROW: gl.constexpr = gl.SliceLayout(1, result_layout(GEMM.chunk, GEMM.tile.split_k))
    mean, gain = mean_and_gain(fetched[0], fetched[1], WIDTH, GEMM.epilogue.epsilon)
    return gl.convert_layout(gl.sum(mean, 1), BY_ROW)[:, None], gl.convert_layout(gl.sum(gain, 1), BY_ROW)[:, None]


@gluon.jit
def columns_of(vectors: gl.tuple, NAME: gl.constexpr, CHUNK: gl.constexpr, GEMM: gl.constexpr) -> gl.tensor:
    """A chunk's values of the named vector, as a row that fits the chunk."""
    WIDTH: gl.constexpr = GEMM.y_chunk if NAME == "y_scale" or NAME == "y_zero_point" else GEMM.chunk
    BY_COLUMN: gl.constexpr = gl.SliceLayout(0, result_layout(WIDTH, GEMM.tile.split_k))
    return vectors[_vector_index(GEMM, NAME)].slice(CHUNK * WIDTH, WIDTH).load(BY_COLUMN)[None, :]


@gluon.jit
def linear(total: gl.tensor, gain: gl.tensor, vectors: gl.tuple, CHUNK: gl.constexpr, GEMM: gl.constexpr) -> gl.tensor:
    """A chunk of products, scaled and with its bias."""
    if GEMM.epilogue.rescales:
        total *= columns_of(vectors, "kernel_scale", CHUNK, GEMM)
    return total * gain + columns_of(vectors, "bias", CHUNK, GEMM)
