"""The answer that a model's outputs give for one text."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.artifact.record import Record, Route, Task
from pipeline.text.batches import joined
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
    indices = (vector != 0).nonzero()[0]  # several times faster on booleans than on floats
    if route.max_active_dims and len(indices) > route.max_active_dims:
        indices = np.sort(indices[np.argsort(-np.abs(vector[indices]), kind="stable")[: route.max_active_dims]])
    return {"indices": indices, "values": vector[indices].astype(np.float32, copy=False)}


def weighted_tokens(ids: Sequence[int], weights: np.ndarray, route: Route) -> Answer:
    """An inference-free sparse route: each token of the text has a fixed weight."""
    vector = np.zeros_like(weights)
    vector[ids] = weights[ids]
    return sparse(vector, route)


@functools.cache
def _keeps(skipped_ids: tuple[int, ...], kept_ids: tuple[int, ...]) -> np.ndarray:
    """For each id, whether it gives a vector. The last item stands for all higher ids."""
    ids = np.arange(max([0, *skipped_ids, *kept_ids]) + 2)
    return np.isin(ids, skipped_ids, invert=True) & (np.isin(ids, kept_ids) if kept_ids else True)


def token_vectors(vectors: np.ndarray, encoding: "Encoding", route: Route, truncate_dim: int | None) -> Answer:
    ids = joined([encoding], "ids")
    kept = _keeps(route.skipped_ids, route.kept_ids).take(ids, mode="clip")
    vectors = vectors[: len(ids)][kept].astype(np.float32, copy=False)
    return {"embeddings": normalized(vectors[:, :truncate_dim]) if truncate_dim else vectors}


def entities(
    logits: np.ndarray, labels: Sequence[str], texts: Sequence[str], encodings: Sequence["Encoding"]
) -> list[Answer]:
    """For a batch. Neighbouring tokens of one type are one entity, unless a B- tag starts another.

    As in transformers' pipeline, only B- and I- are prefixes while grouping, but any prefix goes from the label.
    """
    names = [tag.split("-", 1)[-1] for tag in labels]
    kinds = [tag[2:] if tag.startswith(("B-", "I-")) else tag for tag in labels]
    kind_of, opens = np.array(list(map(kinds.index, kinds))), np.array([tag.startswith("B-") for tag in labels])

    # The batch's tokens end to end, without padding and special tokens.
    is_word = np.arange(logits.shape[1]) < np.array(list(map(len, encodings)))[:, None]
    is_word[is_word.copy()] = joined(encodings, "special_tokens_mask") == 0
    rows, tokens = is_word.nonzero()
    tags = logits.argmax(2)[is_word]
    is_first, kind = opens[tags], kind_of[tags]
    is_first[:1] = True
    is_first[1:] |= (kind[1:] != kind[:-1]) | (rows[1:] != rows[:-1])

    # Most tokens are in no entity, and need no score.
    inside = np.array([name != "O" for name in names])[tags[is_first]][is_first.cumsum() - 1]
    rows, tokens, tags, firsts = rows[inside], tokens[inside], tags[inside], is_first[inside].nonzero()[0]
    own = logits[rows, tokens].astype(float)
    scores = 1 / np.exp(own - own[np.arange(len(own)), tags, None]).sum(1)
    ends = np.append(firsts, len(rows))[1:]
    columns = (
        rows[firsts],
        tags[firsts],
        tokens[firsts],
        tokens[ends - 1],
        np.add.reduceat(scores, firsts) / (ends - firsts),
    )

    found: list[list[Answer]] = [[] for _ in texts]
    for row, tag, first, last, score in zip(*(column.tolist() for column in columns), strict=True):
        start, end = encodings[row].token_to_chars(first)[0], encodings[row].token_to_chars(last)[1]
        text = texts[row][start:end]
        found[row].append({"label": names[tag], "score": score, "start": start, "end": end, "text": text})
    return [{"entities": each} for each in found]
