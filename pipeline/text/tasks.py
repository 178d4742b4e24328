"""The answer that a model's outputs give for one text."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import softmax

from pipeline.artifact.record import Record, Route, Task
from pipeline.text.modules import ACTIVATIONS, normalized

if TYPE_CHECKING:
    from tokenizers import Encoding

__all__ = ["Answer", "Task", "classes", "entities", "scores", "sparse", "token_vectors", "weighted_tokens"]
Answer = dict[str, Any]


def scores(logits: np.ndarray, record: Record) -> list[Answer]:
    values = logits.astype(float)
    pairs = zip(ACTIVATIONS[record.activation](values)[:, 0].tolist(), values[:, 0].tolist(), strict=True)
    return [{"score": score, "logit": logit} for score, logit in pairs]


def classes(logits: np.ndarray, record: Record) -> list[Answer]:
    rows, labels = ACTIVATIONS[record.activation](logits.astype(float)), record.labels
    return [
        {"label": labels[best], "score": row[best], "scores": dict(zip(labels, row, strict=True))}
        for row, best in zip(rows.tolist(), logits.argmax(1).tolist(), strict=True)
    ]


def sparse(vector: np.ndarray, route: Route) -> Answer:
    indices = np.flatnonzero(vector)
    if route.max_active_dims and len(indices) > route.max_active_dims:
        indices = np.sort(indices[np.argsort(-np.abs(vector[indices]), kind="stable")[: route.max_active_dims]])
    return {"indices": indices, "values": vector[indices].astype(np.float32, copy=False)}


def weighted_tokens(ids: Sequence[int], weights: np.ndarray, route: Route) -> Answer:
    """An inference-free sparse route: each token of the text has a fixed weight."""
    vector = np.zeros_like(weights)
    vector[ids] = weights[ids]
    return sparse(vector, route)


def token_vectors(vectors: np.ndarray, ids: Sequence[int], route: Route, truncate_dim: int | None) -> Answer:
    kept = np.isin(ids, route.skipped_ids, invert=True) & (np.isin(ids, route.kept_ids) if route.kept_ids else True)
    vectors = vectors[: len(ids)][kept].astype(np.float32, copy=False)
    return {"embeddings": normalized(vectors[:, :truncate_dim]) if truncate_dim else vectors}


def entities(logits: np.ndarray, labels: Sequence[str], text: str, encoding: "Encoding") -> Answer:
    """Neighbouring tokens of one type are one entity, unless a B- tag starts another.

    As in transformers' pipeline, only B- and I- are prefixes while grouping, but any prefix goes from the label.
    """
    scores = softmax(logits[: len(encoding)].astype(float), axis=1)
    groups: list[tuple[str, list[int]]] = []
    last = None
    for token in np.flatnonzero(np.logical_not(encoding.special_tokens_mask)).tolist():
        tag = labels[scores[token].argmax()]
        kind = tag[2:] if tag.startswith(("B-", "I-")) else tag
        if tag.startswith("B-") or kind != last:
            groups.append((tag.split("-", 1)[-1], []))
        groups[-1][1].append(token)
        last = kind
    offsets, found = encoding.offsets, []
    for label, tokens in groups:
        start, end, mean = offsets[tokens[0]][0], offsets[tokens[-1]][1], float(scores[tokens].max(1).mean())
        if label != "O":
            found.append({"label": label, "score": mean, "start": start, "end": end, "text": text[start:end]})
    return {"entities": found}
