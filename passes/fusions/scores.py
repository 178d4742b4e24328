"""What happens to attention's scores before the softmax: a scale, a padding mask, a bias by distance."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.ir.rewrite import require
from pipeline.passes.probing.paths import Path, mask_of, trials
from pipeline.passes.probing.probe import Probe, Sample, require_modest

_MASKED = -9000.0  # exporters fill with -1e4, the lowest float or -inf; a bias may lift the first a little
_LEVEL = 2.0**20  # scores this large leave a bias no say in the measured scale

# What is added to scores of zero, given the mask's values. It broadcasts to [batch, head, query, key].
Additive = Callable[[Sample, Mapping[str, np.ndarray]], np.ndarray]


@dataclass(frozen=True)
class Masking:
    mask: gs.Tensor | None
    relative_bias: np.ndarray | None  # [head, 2 * longest - 1], by key position minus query position


def _by_distance(table: np.ndarray, length: int) -> np.ndarray:
    positions = np.arange(length)
    return table[:, positions - positions[:, None] + table.shape[1] // 2]


def read_masking(
    probe: Probe, samples: list[Sample], x: gs.Tensor, heads: int, mask: gs.Tensor | None, additive: Additive
) -> Masking:
    """Checks that, for every test mask and size, a key's fate depends on its own mask value alone."""
    longest = max(samples, key=lambda sample: sample.shape(x)[1])
    length = longest.shape(x)[1]
    unpadded = additive(longest, next(trials(probe, longest, mask))[1])
    require(
        unpadded.min() > _MASKED, "its mask hides real tokens from some queries: it is causal, windowed or reversed"
    )
    table = None
    if unpadded.any():
        require_modest((heads, length, length))
        full = np.broadcast_to(unpadded, (longest.shape(x)[0], heads, length, length))[0]
        table = np.concatenate([full[:, :0:-1, 0], full[:, 0]], axis=1)

    def is_plain(found: np.ndarray, real: np.ndarray | None, length: int) -> bool:
        keys = np.True_ if real is None else real[:, None, None, :]
        require_modest(np.broadcast_shapes(keys.shape, found.shape))
        wanted = 0 if table is None else _by_distance(table, length)
        return bool(np.where(keys, found == wanted, found <= _MASKED).all())

    for sample in samples:
        require(mask is None or sample.shape(mask) == sample.shape(x)[:2], "its mask is not one value for each token")
        for real, given in trials(probe, sample, mask):
            found = additive(sample, given)
            key = ("masking", id(found), id(unpadded), *map(id, given.values()))
            plain, *_ = probe.once(key, lambda: (is_plain(found, real, sample.shape(x)[1]), found, unpadded))  # noqa: B023
            require(plain, "what it adds to the scores is neither a padding mask nor a bias by distance")
    return Masking(mask, table)


def read_scale(probe: Probe, path: Path, adjusted: Callable[..., np.ndarray]) -> float:
    """The one number by which the path multiplies the scores of real keys. `adjusted` takes their level last."""
    mask, slopes = mask_of(probe, path), []

    def slope(zero: np.ndarray, up: np.ndarray, down: np.ndarray) -> tuple[float, float]:
        with np.errstate(invalid="ignore"):
            both = np.concatenate([((up - zero) / _LEVEL).ravel(), ((zero - down) / _LEVEL).ravel()])
        visible = both[np.tile(np.broadcast_to(zero, up.shape).ravel() > _MASKED, 2)]
        return (float(visible.min()), float(visible.max())) if visible.size else (np.nan, np.nan)

    for sample in probe.with_longest(path.end):
        for _, given in list(trials(probe, sample, mask))[: None if sample in probe.samples else 1]:
            found = [adjusted(sample, given, level) for level in (0, _LEVEL, -_LEVEL)]
            slopes += probe.once(("slope", *map(id, found)), lambda: (slope(*found), found))[0]  # noqa: B023
    slopes = [value for value in slopes if not np.isnan(value)] or [1.0]  # read_masking refuses what hides every key
    require(np.ptp(slopes) <= 1e-5 * abs(slopes[0]), "its scores are not all scaled alike")
    return float(np.median(slopes))
