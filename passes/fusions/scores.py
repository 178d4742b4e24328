"""What happens to attention's scores before the softmax: a scale, a padding mask, a window, a bias by distance.

B is the batch size, H the number of heads, and S the length. Scores are [B, H, S queries, S keys]. A distance is the
key's position minus the query's.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.ir.graph import producer
from pipeline.passes.ir.rewrite import require
from pipeline.passes.probing.masks import Trial, mask_of, trials
from pipeline.passes.probing.nodes import RESHAPES
from pipeline.passes.probing.paths import Path
from pipeline.passes.probing.probe import Overrides, Probe, Sample, kept, require_modest
from pipeline.passes.probing.rows import SHORT, Rows, by_distance, distances_in, rows_of
from pipeline.passes.probing.thresholds import Trait, covering_samples, samples_to_longest, traits_of
from pipeline.plugins.ops.attention import UNLIMITED

NOT_SQUARE = "its scores are not one for each head, query and key"
_HIDDEN = -9000.0  # exporters fill with -1e4, the lowest float or -inf; a bias may lift the first a little
_VISIBLE = -8500.0  # a real key stays so far above a hidden one that the softmax gives that one nothing
_ABSORBING = -1e30  # added to any score, such a fill stays as it is
_LEVEL = 2.0**20  # scores this large leave a bias no say in the measured scale
_LONG_TRIALS = 4  # so many masks are tried at a length that is not short
_ZERO = np.zeros((1, 1, 1, 1), np.float32)


@dataclass(frozen=True)
class Scores:
    """The way from the products to the softmax. For the Attention op, its mask if any is the path's one side input."""

    path: Path
    x: gs.Tensor  # the layer's input, [B, S, width]
    heads: int
    is_written_out: bool
    has_table: bool  # whether the fused node gets a table by position, which limits the model's length

    def rows(self, sample: Sample, overrides: Overrides, level: float = 0, covering: bool = False) -> Rows:
        """What becomes of products that are all at one level. It broadcasts to [B, H, queries, S]."""
        probe, (batch, length) = sample.probe, sample.shape(self.x)[:2]
        if not self.is_written_out:
            return self._mask_rows(sample, overrides, covering)
        end = self.path.end
        while sample.shape(end)[-2:] != (length, length) and (node := producer(end)) and node.op in RESHAPES:
            end = node.inputs[0]  # before opset 13, a softmax flattens its input
        for shape in map(sample.shape, (self.path.start, end, self.path.end)):
            whole = math.prod(shape) == batch * self.heads * length**2 and shape[-1] == length
            require(whole and sample.shape(end)[-2:] == (length, length), NOT_SQUARE)
        shape = sample.shape(self.path.start)
        products = probe.once(("level", shape, level), lambda: np.broadcast_to(np.float32(level), shape))
        rows = rows_of(sample, end, length, {**overrides, self.path.start.name: products}, covering)
        leading = sample.shape(end)[:-2]
        if leading == (batch, self.heads):
            return rows

        def by_head() -> tuple[np.ndarray, Rows]:
            last = rows.values.shape[-2:]
            return kept(np.broadcast_to(rows.values, (*leading, *last)).reshape(batch, self.heads, *last)), rows

        return Rows(rows.queries, probe.once(("by head", id(rows.values), leading, batch), by_head)[0])

    def _mask_rows(self, sample: Sample, overrides: Overrides, covering: bool) -> Rows:
        length = sample.shape(self.x)[1]
        if not self.path.side_inputs:
            return Rows(np.array([0, length - 1]), _ZERO)
        (mask,) = self.path.side_inputs
        require(sample.shape(mask)[-1:] == (length,), "its mask does not cover the keys")
        rows = rows_of(sample, mask, length, overrides, covering)

        def as_bias() -> tuple[np.ndarray, Rows]:
            return kept(
                np.where(rows.values, _ZERO, -np.inf) if rows.values.dtype == bool else rows.values + _ZERO
            ), rows

        return Rows(rows.queries, sample.probe.once(("as bias", id(rows.values)), as_bias)[0])


@dataclass(frozen=True)
class Masking:
    mask: gs.Tensor | None  # [B, S]
    relative_bias: np.ndarray | None  # [H, 2 * longest - 1], by distance
    reach_back: int
    reach_ahead: int
    padded_queries: str = "attend"


def _reach(visible: np.ndarray) -> int:
    """From whether a key is seen at distances of 0, 1, 2 and so on."""
    require(visible[0], "its mask hides real tokens from themselves: it may be reversed")
    return UNLIMITED if visible.all() else int(visible.argmin()) - 1


def _guess(mask: gs.Tensor | None, unpadded: Rows, heads: int) -> Masking:
    """From what is added to the first and the last query's scores, without padding."""
    table = by_distance(unpadded)[0]
    visible, centre = table > _VISIBLE, table.shape[1] // 2
    bias = np.broadcast_to(np.where(visible, table, 0), (heads, table.shape[1]))
    back, ahead = _reach(visible[0, centre::-1]), _reach(visible[0, centre:])
    return Masking(mask, kept(bias.copy()) if bias.any() else None, back, ahead)


def _padded_queries(masking: Masking, scores: Scores, longest: Sample, may_blind_padding: bool) -> str:
    """Told from the two queries that are farthest from a lone real token, and from one that is next to real tokens."""
    if masking.mask is None:
        return "attend"

    def blind_rows(sample: Sample, trial: Trial, query: int) -> list[np.ndarray]:
        rows = [scores.rows(sample, trial.overrides, level).values[0, :, query] for level in (0, _LEVEL)]
        return rows if (rows[0] <= _HIDDEN).all() else []

    def are_level(rows: list[np.ndarray]) -> bool:
        """Whether the fill leaves nothing of the products, so that the softmax shares evenly."""
        fill = rows[0].flat[0] if rows else -np.inf
        is_large = scores.is_written_out or fill < _ABSORBING
        return bool(np.isfinite(fill) and is_large and all((row == fill).all() for row in rows))

    short = longest.probe.samples[0]
    if may_blind_padding and are_level(blind_rows(short, trials(short, masking.mask)[1], -1)):
        return "mean"
    if masking.reach_back == masking.reach_ahead == UNLIMITED:
        return "attend"
    first_alone, last_alone = trials(longest, masking.mask)[-2:]
    rows = [*blind_rows(longest, first_alone, -1), *blind_rows(longest, last_alone, 0)]
    # A weak fill gives some other mixture of padding's values, which an engine lacks just the same.
    return "attend_or_mean" if any(np.isfinite(row).any() for row in rows) else "attend"


def _explains(masking: Masking, rows: Rows, real: np.ndarray | None) -> bool:
    distances, bias = distances_in(rows), rows.values
    seen = np.ones((1, 1, 1, 1), bool) if real is None else real[:, None, None, :]
    require_modest(np.broadcast_shapes(seen.shape, bias.shape, distances.shape))
    if masking.padded_queries == "mean" and real is not None:
        seen = seen & real[:, None, rows.queries, None]
    if masking.reach_back != UNLIMITED:
        seen = seen & (distances >= -masking.reach_back)
    if masking.reach_ahead != UNLIMITED:
        seen = seen & (distances <= masking.reach_ahead)
    table = masking.relative_bias
    expected = 0 if table is None else table[:, distances + table.shape[1] // 2]
    return bool(np.where(seen, bias == expected, bias <= _HIDDEN).all())


def read_masking(probe: Probe, scores: Scores, may_blind_padding: bool = False) -> Masking:
    """Checks that a key's fate depends on its own mask value and its distance alone.

    With `may_blind_padding`, the mask may also hide every key from a padded query. An engine does not, so only a model
    that always does so, DeBERTa with its position terms, gives up its outputs at padding for the speed.
    """
    path, x = scores.path, scores.x
    mask = mask_of(probe, path, hides_keys=True)

    def guess_at(sample: Sample) -> Masking:
        rows = scores.rows(sample, trials(sample, mask)[0].overrides, covering=True)
        key = ("guess", id(rows.values), sample.shape(x)[1], scores.heads, mask is not None and mask.name)
        return probe.once(key, lambda: (_guess(mask, rows, scores.heads), rows))[0]

    is_biased = guess_at(probe.samples[0]).relative_bias is not None
    require(
        Trait.SUMMED not in traits_of(probe, path.tensors), "its mask or scale for one token depends on other tokens"
    )
    samples = covering_samples(probe, path.tensors, has_table=scores.has_table or is_biased)
    if is_biased:  # the table must reach the longest distance
        samples = samples_to_longest(probe, has_table=True)
    longest = max(samples, key=lambda sample: sample.shape(x)[1])
    masking = guess_at(longest)
    if masking.relative_bias is not None:
        reaches = longest in samples_to_longest(probe, has_table=True)
        require(reaches, "it adds a bias to the scores only at some lengths")
    guess = masking
    masking = replace(guess, padded_queries=_padded_queries(guess, scores, longest, may_blind_padding))

    for sample in samples:
        tokens = sample.shape(x)[:2]
        require(mask is None or sample.shape(mask) == tokens, "its mask is not one value for each token")
        for index, trial in enumerate(trials(sample, mask)[: _LONG_TRIALS if tokens[1] > SHORT else None]):
            rows = scores.rows(sample, trial.overrides, covering=index == 0)
            key = ("masking", id(rows.values), id(guess), tokens, index, masking.padded_queries)
            plain, _ = probe.once(key, lambda: (_explains(masking, rows, trial.real), rows))  # noqa: B023
            require(plain, "what it adds to the scores is neither a padding mask, a window nor a bias by distance")
    return masking


def read_scale(probe: Probe, scores: Scores) -> float:
    """The one number by which the path multiplies the scores of visible keys. Call it after `read_masking`."""
    mask, slopes = mask_of(probe, scores.path, hides_keys=True), []

    def slope(zero: np.ndarray, up: np.ndarray, down: np.ndarray) -> tuple[float, float]:
        with np.errstate(invalid="ignore"):
            both = np.concatenate([((up - zero) / _LEVEL).ravel(), ((zero - down) / _LEVEL).ravel()])
        visible = both[np.tile(np.broadcast_to(zero, up.shape).ravel() > _HIDDEN, 2)]
        return (float(visible.min()), float(visible.max())) if visible.size else (np.inf, -np.inf)

    for sample in covering_samples(probe, scores.path.tensors, has_table=scores.has_table):
        for trial in trials(sample, mask)[: _LONG_TRIALS if sample in probe.samples else 1]:
            covering = trial.real is None or bool(trial.real.all())
            levels = [scores.rows(sample, trial.overrides, level, covering).values for level in (0, _LEVEL, -_LEVEL)]
            require(len({each.shape for each in levels}) == 1, "its scores are not all scaled alike")
            lowest, highest = probe.once(("slope", *map(id, levels)), lambda: (slope(*levels), levels))[0]  # noqa: B023
            slopes += [] if lowest > highest else [lowest, highest]
    require(np.ptp(slopes) <= 1e-5 * abs(slopes[0]), "its scores are not all scaled alike")
    return float(np.median(slopes))
