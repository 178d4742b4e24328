"""Scores an engine or an ONNX file on labelled data, beside its float reference."""

import functools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.stats import spearmanr

from pipeline.console import progress_bar
from pipeline.passes import cpu
from pipeline.passes.lowering import as_reference
from pipeline.passes.reading import read_model
from pipeline.plugins.errors import BertfuseError
from pipeline.session import Session
from pipeline.settings import DEFAULT_SEQUENCE, LABELS
from pipeline.text import squad
from pipeline.text.batches import encode, feeds_of
from pipeline.text.examples import Example, read_examples
from pipeline.validate import why_not_runnable
from pipeline.validation.target import Target

if TYPE_CHECKING:
    from tokenizers import Encoding

Arrays = Mapping[str, np.ndarray]
Rows = list[dict[str, np.ndarray]]  # the outputs for each encoding
_BATCH = 16


@dataclass(frozen=True)
class _Task:
    encodings: list["Encoding"]
    # Predictions from the outputs, their scores, and how far two sets of predictions agree.
    predict: Callable[[Rows], Any]
    score: Callable[[Any], dict[str, float]]
    agreement: Callable[[Any, Any], dict[str, float]]


def _number(example: Example) -> float:
    try:
        if math.isfinite(value := float(str(example.target).replace(",", "."))):
            return value
    except ValueError:
        pass
    raise BertfuseError(f"{example.where} has the score {example.target!r}, which is not a number")


def _label(example: Example, names: Sequence[str], count: int) -> int:
    known = {str(index): index for index in range(count)} | {name.lower(): index for index, name in enumerate(names)}
    if (found := known.get(str(example.target).strip().lower().removesuffix(".0"))) is None:
        raise BertfuseError(f"{example.where} has the label {example.target!r}, but the model's are {', '.join(known)}")
    return found


def _same(found: Sequence[Any], wanted: Sequence[Any]) -> dict[str, float]:
    return {"same answers, %": 100 * float(np.mean([a == b for a, b in zip(found, wanted, strict=True)]))}


def _cosines(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a * b).sum(-1) / (np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1))


def _require_pairs(examples: list[Example], what: str) -> None:
    if single := next((example for example in examples if len(example.texts) != 2), None):
        raise BertfuseError(f"{single.where} has one text, but this model is scored on {what}")


def _answering(target: Target, examples: list[Example], longest: int) -> _Task:
    _require_pairs(examples, "SQuAD's JSON")
    if other := next((example for example in examples if not isinstance(example.target, list)), None):
        raise BertfuseError(f"{other.where} has no list of answers: this model is scored on SQuAD's JSON")
    length = min(longest, squad.WINDOW)
    firsts = encode(target.tokenizer(), [e.texts for e in examples], length, length * squad.OVERLAP // squad.WINDOW)
    windows = [[first, *first.overflowing] for first in firsts]
    may_abstain = any(not example.target for example in examples)

    def predict(rows: Rows) -> list[str]:
        start, end = target.signature.outputs
        logits = ((row[start], row[end]) for row in rows)
        return [
            squad.best_answer(example.texts[1], [(window, *next(logits)) for window in own], may_abstain)
            for example, own in zip(examples, windows, strict=True)
        ]

    def score(answers: list[str]) -> dict[str, float]:
        exact, f1 = 100 * np.mean([squad.exact_and_f1(a, e.target) for a, e in zip(answers, examples, strict=True)], 0)
        return {"exact match": float(exact), "F1": float(f1)}

    return _Task([window for own in windows for window in own], predict, score, _same)


def _similarity(target: Target, examples: list[Example], longest: int) -> _Task:
    _require_pairs(examples, "pairs of sentences with a score")
    scores = list(map(_number, examples))
    return _Task(
        encode(target.tokenizer(), [(text,) for example in examples for text in example.texts], longest),
        lambda rows: np.array([next(iter(row.values())) for row in rows], float),
        lambda vectors: {"Spearman": float(spearmanr(_cosines(vectors[::2], vectors[1::2]), scores).statistic)},
        lambda a, b: {"mean cosine": float(_cosines(a, b).mean()), "least cosine": float(_cosines(a, b).min())},
    )


def _classifying(target: Target, examples: list[Example], longest: int, count: int) -> _Task:
    encodings = encode(target.tokenizer(), [example.texts for example in examples], longest)
    if count == 1:  # a reranker
        scores = list(map(_number, examples))
        return _Task(
            encodings,
            lambda rows: np.array([next(iter(row.values()))[0] for row in rows], float),
            lambda logits: {"Spearman": float(spearmanr(logits, scores).statistic)},
            lambda a, b: {"largest difference": float(np.abs(a - b).max())},
        )
    labels = [_label(example, json.loads(target.model.metadata.get(LABELS, "[]")), count) for example in examples]
    return _Task(
        encodings,
        lambda rows: [int(next(iter(row.values())).argmax()) for row in rows],
        lambda found: {"accuracy, %": 100 * float(np.mean(np.equal(found, labels)))},
        _same,
    )


def _task_of(target: Target, examples: list[Example], longest: int) -> _Task:
    outputs = target.model.graph.outputs
    if len(outputs) == 2 and all("start" in t.name or "end" in t.name for t in outputs) and "start" in outputs[0].name:
        return _answering(target, examples, longest)
    if len(outputs) == 1 and len(outputs[0].shape) == 2 and isinstance(width := outputs[0].shape[1], int):
        is_vector = "embedding" in outputs[0].name
        return _similarity(target, examples, longest) if is_vector else _classifying(target, examples, longest, width)
    raise BertfuseError(
        f"the outputs {target.signature.outputs} have no score: `evaluate` takes question answering, sentence "
        "embedding and sequence classification models"
    )


def _run_all(run: Callable[[Arrays], Arrays], target: Target, task: _Task, batch: int, label: str) -> Any:
    order = sorted(range(len(task.encodings)), key=lambda index: len(task.encodings[index].ids))
    rows: dict[int, dict[str, np.ndarray]] = {}
    with progress_bar() as show:
        for start in range(0, len(order), batch):
            show(label, start, len(order))
            indices = order[start : start + batch]
            outputs = run(feeds_of(target.signature, [task.encodings[index] for index in indices]))
            rows |= {
                i: {name: outputs[name][row] for name in target.signature.outputs} for row, i in enumerate(indices)
            }
    return task.predict([rows[index] for index in range(len(order))])


def evaluate(path: Path, data: Path, reference: Path | None = None, limit: int | None = None) -> dict[str, Any]:
    """An unfused export, which has no reference, is scored alone."""
    target, examples = Target.at(path), read_examples(data)[:limit]
    batch, longest = _BATCH, min(target.signature.longest or DEFAULT_SEQUENCE, DEFAULT_SEQUENCE)
    if target.manifest:
        batch, longest = max(target.manifest.profiles, key=lambda profile: (profile[1], profile[0]))
    batch = target.signature.fixed(0) or min(batch, _BATCH)
    task = _task_of(target, examples, target.signature.fixed(1) or longest)
    reference = target.find_reference(reference) if reference or target.reference else None

    if (obstacle := why_not_runnable(target)) is None:
        with Session(path) as session:
            ran, found = "the engine", _run_all(session.run, target, task, batch, "Engine")
    else:
        ran = f"the engine's reference bodies on the CPU, since {obstacle}" if target.manifest else "onnxruntime"
        opened = cpu.open_checked(as_reference(target.model), optimise=not target.manifest)
        found = _run_all(functools.partial(cpu.run_checked, opened), target, task, batch, "Model")
    cut = 0 if "start" in target.signature.outputs[0] else sum(bool(each.overflowing) for each in task.encodings)
    results = {"ran": ran, "examples": len(examples), "texts cut short": cut, "scores": task.score(found)}
    if reference:
        opened = cpu.open_checked(read_model(reference))
        wanted = _run_all(functools.partial(cpu.run_checked, opened), target, task, batch, "Reference")
        results |= {"reference": task.score(wanted), "agreement": task.agreement(found, wanted)}
    return results


def as_text(results: dict[str, Any]) -> str:
    cut = f" {results['texts cut short']} texts were cut short." if results["texts cut short"] else ""
    lines = [f"Ran {results['examples']} examples on {results['ran']}.{cut}"]
    for name, value in results["scores"].items():
        beside = f" (reference {results['reference'][name]:.4f})" if "reference" in results else ""
        lines.append(f"  {name}: {value:.4f}{beside}")
    return "\n".join([*lines, *(f"  {name}: {value:.4f}" for name, value in results.get("agreement", {}).items())])
