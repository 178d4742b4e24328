"""The way from a linear layer to attention's Q, K or V: a split into heads, a norm of each, a rotation, a scale.

B is the batch size, S the length, W the layer's width, H the number of heads and D their size.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.fusions.norms import RmsNorm, rms_norm_before
from pipeline.passes.fusions.rotary import NOT_A_ROTATION, Factor, Rotation, Term, rotation_of
from pipeline.passes.ir.graph import made_by, producer
from pipeline.passes.ir.rewrite import Declined, require
from pipeline.passes.ir.weights import Ledger
from pipeline.passes.probing.nodes import MOVES
from pipeline.passes.probing.paths import Path, close, longest_path_to, paths_to
from pipeline.passes.probing.probe import Overrides, Probe, Sample
from pipeline.passes.probing.thresholds import covering_samples
from pipeline.plugins import ops

_SUMS = {"Add", "Sub", "Concat"}
_LINEAR = MOVES | _SUMS | {"Mul", "Div", "Neg", "Expand", "Tile"}
_MOST_FACTORS = 4  # cos and sin, once for each half
_NOT_A_SPLIT = "its heads are not a plain split of each token"

# Views an operand of attention as [B, H, S, D], given B and S.
type AsHeads = Callable[[np.ndarray, int, int], np.ndarray]


def from_bhsd(values: np.ndarray, batch: int, sequence: int) -> np.ndarray:
    """B and H may share an axis."""
    fits = values.ndim > 2 and values.shape[-2] == sequence and math.prod(values.shape[:-2]) % batch == 0
    require(fits, "its operands are not split into heads")
    return values.reshape(batch, -1, *values.shape[-2:])


def from_bhds(values: np.ndarray, batch: int, sequence: int) -> np.ndarray:
    return from_bhsd(values.swapaxes(-1, -2), batch, sequence)


@dataclass(frozen=True)
class HeadNorm:
    gamma: gs.Constant
    order: np.ndarray  # the entry of gamma for each channel
    epsilon: float


@dataclass(frozen=True)
class Projection:
    """Q, K or V is these columns of an FC's output, normalised, rotated, and times `scale`."""

    fc: gs.Node
    columns: np.ndarray  # [H, D]
    scale: float
    norm: HeadNorm | None
    rotation: Rotation | None  # with one, channels are in its order


@dataclass(frozen=True)
class _Way:
    """From the FC to the operand, as if a norm on the way did nothing."""

    paths: list[Path]
    factors: list[Factor]
    as_heads: AsHeads

    def apply(self, sample: Sample, data: np.ndarray, overrides: Overrides | None = None) -> np.ndarray:
        for path in self.paths:
            data = path.apply(sample, data, overrides)
        return data

    def heads(self, sample: Sample, data_bsw: np.ndarray, tables: list[np.ndarray]) -> np.ndarray:
        """[B, H, S, D], if the factors had these tables."""
        overrides = {f.tensor.name: f.holding(table, sample) for f, table in zip(self.factors, tables, strict=True)}
        return self.as_heads(self.apply(sample, data_bsw, overrides), *data_bsw.shape[:2])


def _numbered(shape: tuple[int, ...]) -> np.ndarray:
    return np.ascontiguousarray(np.broadcast_to(np.arange(shape[-1], dtype=np.float32), shape))


def _terms(way: _Way, sample: Sample) -> list[Term]:
    """What passes with every factor at zero, then what each factor adds. This is a guess from the first token."""
    shape, count = sample.shape(way.paths[0].start), len(way.factors)
    ones, numbered, zero = np.ones(shape, np.float32), _numbered(shape), np.zeros(1, np.float32)

    def first_token(data: np.ndarray, index: int = -1, table: np.ndarray = zero) -> np.ndarray:
        return way.heads(sample, data, [table if each == index else zero for each in range(count)])[0, :, 0]

    def quotient(product: np.ndarray, gains: np.ndarray, size: int) -> np.ndarray:
        require(np.isfinite(product).all() and np.isfinite(gains).all(), "its Q, K or V is scaled by infinity")
        return np.rint(product / np.where(gains == 0, 1, gains)).clip(0, size - 1).astype(int)

    still_gains, still_numbers = first_token(ones), first_token(numbered)
    require(still_gains.size, _NOT_A_SPLIT)
    terms = [Term(still_gains[0], quotient(still_numbers, still_gains, shape[-1]), np.zeros(0, int))]
    for index, factor in enumerate(way.factors):
        width = factor.table_shape(sample)[1]
        gains = first_token(ones, index, zero + 1) - still_gains
        columns = quotient(first_token(numbered, index, zero + 1) - still_numbers, gains, shape[-1])
        factor_columns = quotient(first_token(ones, index, _numbered((width,))) - still_gains, gains, width)
        terms.append(Term(gains[0], columns, factor_columns[0]))
    return terms


def _checked_terms(way: _Way, samples: list[Sample], probe: Probe) -> tuple[list[Term], float]:
    """Also the scale."""
    still, *turning = terms = _terms(way, samples[0])
    gains = np.concatenate([term.gains for term in terms])
    require(gains.any(), "its Q, K or V is scaled by zero")
    scale = float(gains[gains != 0][0] if still.gains.any() else abs(gains).max())
    require(turning or (still.gains == scale).all(), _NOT_A_SPLIT)
    generator = np.random.default_rng(0)
    for sample in samples:
        noise_bsw = probe.noise(sample.shape(way.paths[0].start))
        tables = [generator.uniform(-1, 1, factor.table_shape(sample)).astype(np.float32) for factor in way.factors]
        expected_bshd = noise_bsw[:, :, still.columns] * (still.gains / scale)
        for term, table in zip(turning, tables, strict=True):
            expected_bshd += noise_bsw[:, :, term.columns] * (term.gains / scale) * table[:, None, term.factor_columns]
        actual_bhsd = way.heads(sample, noise_bsw, tables) / np.float32(scale)
        require(close(actual_bhsd, expected_bshd.transpose(0, 2, 1, 3)), NOT_A_ROTATION if turning else _NOT_A_SPLIT)
    return terms, scale


def _norm_order(to_norm: Path, columns: np.ndarray, samples: list[Sample], probe: Probe) -> np.ndarray:
    """Where each channel lies along the norm's axis, which must hold one head of one token."""
    reason, size = "its Q or K is normalised, but not head by head", columns.shape[1]
    shape = samples[0].shape(to_norm.start)
    numbers = to_norm.apply(samples[0], _numbered(shape)).astype(int)
    require(numbers.shape[-1] == size, reason)
    rows = np.unique(numbers.reshape(-1, size), axis=0)
    require(len(np.unique(rows)) == rows.size, reason)
    row_of, place_of = np.full((2, shape[-1]), -1)
    row_of[rows], place_of[rows] = np.arange(len(rows))[:, None], np.arange(size)
    order = place_of[columns[0]]
    is_whole = (row_of[columns] == row_of[columns[:, :1]]).all() and sorted(order) == list(range(size))
    require(is_whole and (place_of[columns] == order).all(), reason)
    for sample in samples:
        noise_bsw = probe.noise(sample.shape(to_norm.start))
        heads = {row.tobytes() for row in noise_bsw[:, :, rows].reshape(-1, size)}
        require(all(row.tobytes() in heads for row in to_norm.apply(sample, noise_bsw).reshape(-1, size)), reason)
    return order


def _paths(probe: Probe, ledger: Ledger, operand: gs.Tensor) -> tuple[list[Path], RmsNorm | None]:
    for path in paths_to(probe, operand, _LINEAR, branching=True):
        if norm := rms_norm_before(path.start, probe, ledger):
            return [longest_path_to(probe, norm.x, MOVES), path], norm
    return [path], None


def _scalings(path: Path, probe: Probe) -> list[tuple[gs.Node, gs.Tensor]]:
    """The products with more than one number. Every node must be linear in the data."""
    found = []
    for node in path.nodes:
        is_data = [probe.is_activation(tensor) for tensor in node.inputs]
        is_linear = all(is_data) if node.op in _SUMS else sum(is_data) == 1 and (is_data[0] or node.op == "Mul")
        require(is_linear, f"its Q, K or V comes from {node.op}, not from a linear layer")
        if node.op == "Mul" and math.prod(probe.samples[0].shape(side := node.inputs[is_data.index(False)])) > 1:
            found.append((node, side))
    return found


def read_projection(probe: Probe, ledger: Ledger, operand: gs.Tensor, as_heads: AsHeads) -> Projection:
    paths, norm = _paths(probe, ledger, operand)
    start = paths[0].start
    fc = made_by(start, ops.FC)
    if fc is None or fc.attrs["activation"] != "none" or fc.attrs["gated"]:
        node = producer(start)
        raise Declined(f"its Q, K or V comes from {node.op if node else 'an input'}, not from a linear layer")
    scalings = _scalings(paths[-1], probe)
    if sources := probe.sources(*(tensor for path in paths for tensor in path.side_inputs)):
        raise Declined(f"its Q, K or V is scaled or rotated by the values of '{sources[0].name}'")
    require(len(probe.samples[0].shape(start)) == 3, "its input is not [batch, sequence, width]")
    factors = list({side.name: Factor.of(side, start, probe) for _, side in scalings}.values())
    require(len(factors) <= _MOST_FACTORS, NOT_A_ROTATION)
    tables = [factor.table(probe) for factor in factors]
    by_position = {tensor.name for node, side in scalings for tensor in (side, node.outputs[0])}
    samples = covering_samples(probe, [t for path in paths for t in path.tensors if t.name not in by_position])
    way = _Way(paths, factors, as_heads)

    def learn() -> tuple[np.ndarray, float, np.ndarray | None, Rotation | None]:
        (still, *turning), scale = _checked_terms(way, samples, probe)
        rotation = rotation_of(still, turning, tables, scale) if turning else None
        columns = rotation.columns if rotation else still.columns
        return columns, scale, _norm_order(paths[0], columns, samples, probe) if norm else None, rotation

    # A probe gives the same array for the same work, so these tell whether an earlier layer did just this.
    inputs = [(sample, probe.noise(sample.shape(start))) for sample in samples]
    results = [each.apply(sample, noise) for sample, noise in inputs for each in (paths[0], way)]
    key = ("projection", as_heads, norm is None, *map(id, [*results, *tables]))
    (columns, scale, order, rotation), _ = probe.once(key, lambda: (learn(), results))
    return Projection(fc, columns, scale, HeadNorm(norm.gamma, order, norm.epsilon) if norm else None, rotation)
