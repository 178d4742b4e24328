"""What a model's outputs mean, and the answer that they give for one text."""

import enum
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import expit, softmax

from pipeline.passes.ir.model import Model
from pipeline.plugins.errors import BertfuseError
from pipeline.settings import LABELS

if TYPE_CHECKING:
    from tokenizers import Encoding

Answer = dict[str, Any]


class Task(enum.Enum):
    EMBEDDING = "sentence embedding"
    SPARSE = "sparse embedding"
    MULTI_VECTOR = "multi-vector embedding"
    SCORE = "scoring"
    LABEL = "sequence classification"
    ENTITIES = "token classification"
    SPAN = "question answering"

    @property
    def texts_taken(self) -> int | None:
        """None is either one text or a pair."""
        return {Task.EMBEDDING: 1, Task.SPARSE: 1, Task.MULTI_VECTOR: 1, Task.ENTITIES: 1, Task.SPAN: 2}.get(self)


def task_of(model: Model) -> Task:
    names, shape = [tensor.name for tensor in model.graph.outputs], model.graph.outputs[0].shape or []
    if len(names) == 2 and "start" in names[0] and "end" in names[1]:
        return Task.SPAN
    if len(names) == 1 and len(shape) == 2 and "embedding" in names[0]:
        return Task.EMBEDDING
    if len(names) == 1 and len(shape) in (2, 3) and "logits" in names[0] and isinstance(shape[-1], int):
        return Task.ENTITIES if len(shape) == 3 else Task.SCORE if shape[1] == 1 else Task.LABEL
    raise BertfuseError(
        f"the outputs {names} are no answer to a text: export the model with a task head or with "
        "--task sentence-embedding, or read its tensors through Session"
    )


def labels_of(model: Model) -> list[str]:
    """A classifier's label names, or transformers' defaults for a file that has none."""
    count = model.graph.outputs[0].shape[-1]
    try:
        given = json.loads(model.metadata.get(LABELS, "[]"))
        if not isinstance(given, list) or not all(isinstance(label, str) for label in given):
            raise ValueError("they are not a list of names")
        if given and len(given) != count:
            raise ValueError(f"there are {len(given)} for {count} logits")
    except (ValueError, RecursionError) as error:
        raise BertfuseError(f"the model's labels are damaged ({error}): export it again") from error
    return given or [f"LABEL_{index}" for index in range(count)]


def scores(logits: np.ndarray) -> list[Answer]:
    values = logits[:, 0].astype(float)
    return [{"score": a, "logit": b} for a, b in zip(expit(values).tolist(), values.tolist(), strict=True)]


def classes(logits: np.ndarray, labels: Sequence[str], independent: bool) -> list[Answer]:
    rows = expit(logits.astype(float)) if independent else softmax(logits.astype(float), axis=1)
    return [
        {"label": labels[best], "score": row[best], "scores": dict(zip(labels, row, strict=True))}
        for row, best in zip(rows.tolist(), logits.argmax(1).tolist(), strict=True)
    ]


def entities(logits: np.ndarray, labels: Sequence[str], text: str, encoding: "Encoding") -> Answer:
    """Neighbouring tokens of one type are one entity, unless a B- tag starts another."""
    scores = softmax(logits[: len(encoding)].astype(float), axis=1)
    groups: list[tuple[str, list[int]]] = []
    for token in np.flatnonzero(np.logical_not(encoding.special_tokens_mask)).tolist():
        tag = labels[scores[token].argmax()]
        kind = tag[2:] if tag.startswith(("B-", "I-")) else tag
        if tag.startswith("B-") or not groups or groups[-1][0] != kind:
            groups.append((kind, []))
        groups[-1][1].append(token)
    offsets, found = encoding.offsets, []
    for kind, tokens in groups:
        start, end, mean = offsets[tokens[0]][0], offsets[tokens[-1]][1], float(scores[tokens].max(1).mean())
        if kind != "O":
            found.append({"label": kind, "score": mean, "start": start, "end": end, "text": text[start:end]})
    return {"entities": found}
