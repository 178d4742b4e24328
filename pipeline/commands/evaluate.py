"""Scores an engine or an ONNX file on labelled data, beside its float reference."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import spearmanr

from pipeline.artifact.loading import Artifact
from pipeline.console import progress_bar
from pipeline.passes.limits.run_cost import read_runnable
from pipeline.plugins.dtypes import Arrays
from pipeline.plugins.errors import BertfuseError
from pipeline.text import squad
from pipeline.text.examples import Example
from pipeline.text.processor import Prepared, Processor, Run, Texts
from pipeline.text.readers import read_examples
from pipeline.text.runner import Runner, on_cpu, runner_of
from pipeline.text.tasks import Task


@dataclass(frozen=True)
class _Task:
    texts: Texts
    # Predictions from the outputs, their scores, and how far two sets of predictions agree.
    predict: Callable[[Prepared, Run], Any]
    score: Callable[[Any], dict[str, float]]
    agreement: Callable[[Any, Any], dict[str, float]]


def _number(example: Example) -> float:
    try:
        if math.isfinite(value := float(str(example.target).replace(",", "."))):
            return value
    except ValueError:
        pass
    raise BertfuseError(f"{example.where} has the score {example.target!r}, which is not a number")


def _numbers(examples: Sequence[Example]) -> list[float]:
    if len(set(scores := list(map(_number, examples)))) == 1:
        raise BertfuseError(f"every example has the score {scores[0]:g}, so there is no order to compare with")
    return scores


def _has_answers(example: Example) -> bool:
    return isinstance(example.target, list) and all(isinstance(answer, str) for answer in example.target)


def _label(example: Example, names: Sequence[str]) -> int:
    known = {str(i): i for i in range(len(names))} | {name.lower(): index for index, name in enumerate(names)}
    if (found := known.get(str(example.target).strip().lower().removesuffix(".0"))) is None:
        raise BertfuseError(f"{example.where} has the label {example.target!r}, but the model's are {', '.join(known)}")
    return found


def _same(found: Sequence[Any], wanted: Sequence[Any]) -> dict[str, float]:
    return {"same answers, %": 100 * float(np.mean([a == b for a, b in zip(found, wanted, strict=True)]))}


def _cosines(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a * b).sum(-1) / (np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1))


def _answering(processor: Processor, examples: list[Example]) -> _Task:
    if other := next((example for example in examples if not _has_answers(example)), None):
        raise BertfuseError(f"{other.where} has no list of answers: this model is scored on SQuAD's JSON")
    may_abstain = any(not example.target for example in examples)

    def predict(prepared: Prepared, run: Run) -> list[str]:
        return [squad.squad_answer(*each, may_abstain) for each in processor.span_logits(prepared, run)]

    def score(answers: list[str]) -> dict[str, float]:
        exact, f1 = 100 * np.mean([squad.exact_and_f1(a, e.target) for a, e in zip(answers, examples, strict=True)], 0)
        return {"exact match": float(exact), "F1": float(f1)}

    return _Task([example.texts for example in examples], predict, score, _same)


def _similarity(processor: Processor, examples: list[Example]) -> _Task:
    scores = _numbers(examples)
    return _Task(
        [(text,) for example in examples for text in example.texts],
        lambda prepared, run: processor.table(prepared, run).astype(float),
        lambda vectors: {"Spearman": float(spearmanr(_cosines(vectors[::2], vectors[1::2]), scores).statistic)},
        lambda a, b: {"mean cosine": float(_cosines(a, b).mean()), "least cosine": float(_cosines(a, b).min())},
    )


def _scoring(processor: Processor, examples: list[Example]) -> _Task:
    scores = _numbers(examples)
    return _Task(
        [example.texts for example in examples],
        lambda prepared, run: processor.table(prepared, run)[:, 0].astype(float),
        lambda logits: {"Spearman": float(spearmanr(logits, scores).statistic)},
        lambda a, b: {"largest difference": float(np.abs(a - b).max())},
    )


def _classifying(processor: Processor, examples: list[Example]) -> _Task:
    labels = [_label(example, processor.record.labels) for example in examples]
    return _Task(
        [example.texts for example in examples],
        lambda prepared, run: processor.table(prepared, run).argmax(1).tolist(),
        lambda found: {"accuracy, %": 100 * float(np.mean(np.equal(found, labels)))},
        _same,
    )


_TASKS = {Task.SPAN: _answering, Task.EMBEDDING: _similarity, Task.SCORE: _scoring, Task.LABEL: _classifying}


def _predictions(runner: Runner, processor: Processor, task: _Task, label: str) -> tuple[Any, int]:
    """With the number of texts that were cut."""
    prepared, done = processor.prepare(task.texts, processor.request(), runner.profiles), itertools.count()
    count = len(prepared.batches.groups)

    def run(feeds: Arrays) -> Arrays:
        show(label, next(done), count)
        return runner.run(feeds)

    with progress_bar() as show:
        return task.predict(prepared, run), sum(prepared.cut)


def evaluate(path: Path, data: Path, reference: Path | None = None, limit: int | None = None) -> dict[str, Any]:
    """An unfused export, which has no reference, is scored alone."""
    target, examples = Artifact.at(path), read_examples(data)[:limit]
    processor = Processor(target)
    kind, longest = processor.record.task, processor.longest
    if kind not in _TASKS:
        raise BertfuseError(f"there is no score for {kind.value}, only for {', '.join(each.value for each in _TASKS)}")
    for example in examples:
        example.require_texts(2 if kind in (Task.SPAN, Task.EMBEDDING) else None, f"a score for {kind.value}")
        processor.require_fit(example, processor.request())
    task = _TASKS[kind](processor, examples)
    original = read_runnable(target.find_reference(reference)) if reference or target.reference else None
    if original and (outputs := [tensor.name for tensor in original.graph.outputs]) != list(target.signature.outputs):
        raise BertfuseError(f"the reference is another model: it gives {outputs}, not {list(target.signature.outputs)}")

    with runner_of(target, longest) as runner:
        found, cut = _predictions(runner, processor, task, "Model")
    results = {"ran": runner.name, "examples": len(examples), "texts cut short": cut, "scores": task.score(found)}
    if original:
        wanted, _ = _predictions(on_cpu("the reference", original, longest), processor, task, "Reference")
        results |= {"reference": task.score(wanted), "agreement": task.agreement(found, wanted)}
    return results


def as_text(results: dict[str, Any]) -> str:
    cut = f" {results['texts cut short']} texts were cut short." if results["texts cut short"] else ""
    lines = [f"Ran {results['examples']} examples on {results['ran']}.{cut}"]
    for name, value in results["scores"].items():
        beside = f" (reference {results['reference'][name]:.4f})" if "reference" in results else ""
        lines.append(f"  {name}: {value:.4f}{beside}")
    return "\n".join([*lines, *(f"  {name}: {value:.4f}" for name, value in results.get("agreement", {}).items())])
