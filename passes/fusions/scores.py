"""What happens to attention's scores before the softmax: a scale, a padding mask, a bias by distance.

B is the batch size, H the number of heads, and S the length. Scores are [B, H, S queries, S keys].
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.ir.rewrite import require
from pipeline.passes.probing.masks import mask_of, trials
from pipeline.passes.probing.paths import Path
from pipeline.passes.probing.probe import Overrides, Probe, Sample, require_modest
from pipeline.passes.probing.thresholds import Trait, covering_samples, samples_to_longest, traits_of

_HIDDEN = -9000.0  # exporters fill with -1e4, the lowest float or -inf; a bias may lift the first a little
_VISIBLE = -8500.0  # a real key stays so far above a hidden one that the softmax gives that one nothing
_LEVEL = 2.0**20  # scores this large leave a bias no say in the measured scale
_LONG, _LONG_TRIALS = 64, 4  # past this length, so many masks are tried: each may take S * S values

# What is added to scores of zero, given the mask's values. It broadcasts to [B, H, S, S].
type ScoreBias = Callable[[Sample, Overrides], np.ndarray]


@dataclass(frozen=True)
class Masking:
    mask: gs.Tensor | None  # [B, S]
    relative_bias: np.ndarray | None  # [H, 2 * longest - 1], by key position minus query position


def _by_distance(table: np.ndarray, length: int) -> np.ndarray:
    positions = np.arange(length)
    return table[:, positions - positions[:, None] + table.shape[1] // 2]


def _unpadded_bias(sample: Sample, mask: gs.Tensor | None, score_bias: ScoreBias) -> np.ndarray:
    bias = score_bias(sample, trials(sample, mask)[0].overrides)
    require(bias.min() > _VISIBLE, "its mask hides real tokens from some queries: it is causal, windowed or reversed")
    return bias


def read_masking(probe: Probe, path: Path, x: gs.Tensor, heads: int, score_bias: ScoreBias) -> Masking:
    """Checks that a key's fate depends on its own mask value alone. `x` is the layer's input, [B, S, width]."""
    mask = mask_of(probe, path, hides_keys=True)

    is_biased = _unpadded_bias(probe.samples[0], mask, score_bias).any()
    require(Trait.SUMMED not in traits_of(probe, path.tensors), "its mask for one token depends on other tokens")
    samples = covering_samples(probe, path.tensors)
    if is_biased:  # the table must reach the longest distance
        samples = samples_to_longest(probe)
    longest = max(samples, key=lambda sample: sample.shape(x)[1])
    unpadded, (batch, length) = _unpadded_bias(longest, mask, score_bias), longest.shape(x)[:2]
    table = None
    if unpadded.any():
        require(longest in samples_to_longest(probe), "it adds a bias to the scores only at some lengths")
        require_modest((heads, length, length))
        bias_hss = np.broadcast_to(unpadded, (batch, heads, length, length))[0]
        table = np.concatenate([bias_hss[:, :0:-1, 0], bias_hss[:, 0]], axis=1)

    def is_plain(bias: np.ndarray, real: np.ndarray | None, length: int) -> bool:
        real_keys = np.True_ if real is None else real[:, None, None, :]
        require_modest(np.broadcast_shapes(real_keys.shape, bias.shape))
        expected = 0 if table is None else _by_distance(table, length)
        return bool(np.where(real_keys, bias == expected, bias <= _HIDDEN).all())

    for sample in samples:
        tokens = sample.shape(x)[:2]
        require(mask is None or sample.shape(mask) == tokens, "its mask is not one value for each token")
        for trial in trials(sample, mask)[: _LONG_TRIALS if tokens[1] > _LONG else None]:
            bias = score_bias(sample, trial.overrides)
            key = ("masking", id(bias), id(unpadded), *map(id, trial.overrides.values()))
            plain, *_ = probe.once(key, lambda: (is_plain(bias, trial.real, tokens[1]), bias, unpadded))  # noqa: B023
            require(plain, "what it adds to the scores is neither a padding mask nor a bias by distance")
    return Masking(mask, table)


def read_scale(probe: Probe, path: Path, adjusted: Callable[[Sample, Overrides, float], np.ndarray]) -> float:
    """The one number by which the path multiplies the scores of real keys.

    `adjusted` gives what the path makes of scores that are all at one level.
    """
    mask, slopes = mask_of(probe, path, hides_keys=True), []
    _unpadded_bias(probe.samples[0], mask, lambda at, values: adjusted(at, values, 0))  # the likeliest reason first

    def slope(zero: np.ndarray, up: np.ndarray, down: np.ndarray) -> tuple[float, float]:
        with np.errstate(invalid="ignore"):
            both = np.concatenate([((up - zero) / _LEVEL).ravel(), ((zero - down) / _LEVEL).ravel()])
        visible = both[np.tile(np.broadcast_to(zero, up.shape).ravel() > _HIDDEN, 2)]
        return (float(visible.min()), float(visible.max())) if visible.size else (np.inf, -np.inf)

    for sample in covering_samples(probe, path.tensors):
        for trial in trials(sample, mask)[: _LONG_TRIALS if sample in probe.samples else 1]:
            levels = [adjusted(sample, trial.overrides, level) for level in (0, _LEVEL, -_LEVEL)]
            lowest, highest = probe.once(("slope", *map(id, levels)), lambda: (slope(*levels), levels))[0]  # noqa: B023
            slopes += [] if lowest > highest else [lowest, highest]
    slopes = slopes or [1.0]  # read_masking refuses what hides every key
    require(np.ptp(slopes) <= 1e-5 * abs(slopes[0]), "its scores are not all scaled alike")
    return float(np.median(slopes))
