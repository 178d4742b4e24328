"""Measures what 8 bits lose, and chooses the GEMMs that stay in FP16 so that the loss meets the budget."""

import bisect
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.calibration.measuring import Show, work_of
from pipeline.calibration.switching import Switchable
from pipeline.passes.ir.model import Model
from pipeline.passes.lowering.quantisation import Quantisation
from pipeline.plugins.dtypes import Arrays
from pipeline.plugins.errors import BertfuseError
from pipeline.validation.feeds import Feed
from pipeline.validation.judge import SHORTEST_DIRECTION

_UNUSUAL_BUDGETS = 4  # what any one unusual text may lose
_MENDED_BUDGETS = 3  # and if layers are chosen for those very texts, since others like them then fare a little worse
_RANKING_TOKENS = 512  # each GEMM is tried alone on about so many, of each kind of example that is over the budget


@dataclass(frozen=True)
class Loss:
    """1 - cosine to the float model."""

    usual: float  # the mean, over the user's held-back examples
    unusual: float  # the most, on any unusual text

    @property
    def least_budget(self) -> float:
        return max(self.usual, self.unusual / _UNUSUAL_BUDGETS)

    def __str__(self) -> str:
        unusual = f", at most {self.unusual:.2g} on unusual texts" if self.unusual else ""
        return f"{self.usual:.2g} on held-out examples{unusual}"


def _loss(found: np.ndarray, wanted: np.ndarray, shortest: int) -> float:
    """A vector that is too short to have a direction is set beside a constant 1."""
    found, wanted = (np.append(each.astype(np.float64), [1] * (each.size < shortest)) for each in (found, wanted))
    lengths = np.linalg.norm(found) * np.linalg.norm(wanted)
    if not (np.isfinite(lengths) and lengths):
        return float(found.any() or wanted.any())
    return min(1 - float(found @ wanted / lengths), 1)


class Guard:
    """Examples are known by their index: the user's, and then the unusual ones."""

    def __init__(
        self, model: Model, everything: Quantisation, examples: Sequence[Arrays], unusual: Sequence[Feed] = ()
    ) -> None:
        self._model, self._work, self._names = Switchable(model, everything), work_of(model), list(everything.ranges)
        self._examples, self._usual = [*examples, *(feed.arrays for feed in unusual)], len(examples)
        self._real = {index: feed.real for index, feed in enumerate(unusual, self._usual)}
        self._wanted = self._model.run(self._examples, ())

    def _example_loss(self, index: int, found: Arrays) -> float:
        """The mean over the outputs. On an unusual text, a classifier is rightly unsure, and its logits near zero."""
        losses, real = [], self._real.get(index)
        for name, wanted in self._wanted[index].items():
            kept = real if real is not None and wanted.shape[:2] == real.shape else ...
            losses.append(_loss(found[name][kept], wanted[kept], 2 if real is None else SHORTEST_DIRECTION))
        return float(np.mean(losses))

    def _losses(self, quantised: Collection[str], indices: Sequence[int] | None = None) -> np.ndarray:
        """Of these examples, or of all."""
        indices = range(len(self._examples)) if indices is None else indices
        outputs = self._model.run([self._examples[index] for index in indices], quantised)
        return np.array(list(map(self._example_loss, indices, outputs)))

    def _summary(self, losses: np.ndarray) -> Loss:
        return Loss(float(losses[: self._usual].mean()), float(losses[self._usual :].max(initial=0)))

    def _first_few(self, indices: Iterable[int]) -> list[int]:
        indices = list(indices)
        tokens = np.cumsum([max(array.size for array in self._examples[index].values()) for index in indices])
        return indices[: int(np.searchsorted(tokens, _RANKING_TOKENS)) + 1]

    def ranking(self, groups: Sequence[Sequence[int]], show: Show) -> list[str]:
        """The GEMMs, those first that do the most harm to these groups of examples, for their share of the work."""
        indices, harm = [index for group in groups for index in group], {}
        weights = [1 / len(group) / (_UNUSUAL_BUDGETS if i in self._real else 1) for group in groups for i in group]
        for done, (name, outputs) in enumerate(self._model.each_alone([self._examples[i] for i in indices])):
            show("Finding the layers that 8 bits harm most", done, len(self._names))
            harm[name] = np.dot(weights, list(map(self._example_loss, indices, outputs))) / self._work[name]
        return sorted(harm, key=lambda name: -harm[name])

    def choose(self, budget: float, show: Show) -> tuple[list[str], Loss]:
        """The GEMMs to keep in FP16, and the loss that remains."""
        losses = self._losses(self._names)
        if (loss := self._summary(losses)).least_budget <= budget:
            return [], loss
        spoilt = [index for index in self._real if losses[index] > _UNUSUAL_BUDGETS * budget]
        groups = range(self._usual * (loss.usual > budget)), sorted(spoilt, key=lambda index: -losses[index])
        ranking = self.ranking([self._first_few(group) for group in groups if group], show)

        most_unusual = (_MENDED_BUDGETS if spoilt else _UNUSUAL_BUDGETS) * budget
        tried = {0: losses}  # every example's loss, by the count of GEMMs kept in FP16

        def loss_without(count: int) -> Loss:
            if count not in tried:
                show("Choosing the layers to keep in FP16", count, len(ranking))
                tried[count] = self._losses(ranking[count:])
            return self._summary(tried[count])

        def is_enough(count: int) -> bool:
            left = loss_without(count)
            return left.usual <= budget and left.unusual <= most_unusual

        def is_worth_trying(count: int) -> bool:
            """The usual texts' mean falls steadily enough to rule counts out. The hardest others get a quick look."""
            if count in tried or any(loss_without(more).usual > budget for more in tried if more > count):
                return False
            failed = (each for other, each in tried.items() if loss_without(other).unusual > most_unusual)
            hardest = sorted({max(self._real, key=each.__getitem__) for each in failed})
            return self._losses(ranking[count:], hardest).max(initial=0) <= most_unusual

        most = 1  # a few layers are most often to blame
        while most < len(ranking) and not is_enough(most):
            most *= 2
        count = bisect.bisect_left(range(min(most, len(ranking))), True, most // 2 + 1, key=is_enough)
        # One text's loss goes up and down by chance as layers change, so the bisection may have passed a smaller count.
        count = next((fewer for fewer in range(1, count) if is_worth_trying(fewer) and is_enough(fewer)), count)
        if count >= len(ranking):
            raise BertfuseError(
                f"8 bits cannot meet --accuracy-budget {budget:g}: 1 - cosine is {loss} with every linear layer, and "
                f"{loss_without(len(ranking) - 1)} with only one. Raise the budget, or build with --fp16"
            )
        return ranking[:count], loss_without(count)
