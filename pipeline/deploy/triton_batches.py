"""Joins the requests of one of Triton's batches into runs of the engine."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from pipeline.plugins.dtypes import Arrays


def _stacked(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Rows of different lengths are padded with zeros, which the mask hides."""
    if len({array.shape[1:] for array in arrays}) == 1:
        return np.concatenate(arrays)
    stack, row = np.zeros((sum(map(len, arrays)), max(array.shape[1] for array in arrays)), arrays[0].dtype), 0
    for array in arrays:
        stack[row : row + len(array), : array.shape[1]] = array
        row += len(array)
    return stack


def fitting(requests: Sequence[Arrays], profiles: Sequence[Sequence[int]]) -> Iterator[list[Arrays]]:
    """Triton bounds a batch's rows but not its tokens, so it is split, in order, into parts that a profile holds."""
    part: list[Arrays] = []
    rows = length = 0
    for feeds in requests:
        own_rows, own_length = max((*array.shape, 1, 1)[:2] for array in feeds.values())
        rows, length = rows + own_rows, max(length, own_length)
        if part and profiles and not any(rows <= most and length <= longest for most, longest in profiles):
            yield part
            part, rows, length = [], own_rows, own_length
        part.append(feeds)
    yield part


def run_merged(run: Callable[[Arrays], Arrays], requests: Sequence[Arrays], by_token: Sequence[str]) -> list[Arrays]:
    if len(requests) < 2:
        return list(map(run, requests))
    outputs = run({name: _stacked([feeds[name] for feeds in requests]) for name in requests[0]})
    results: list[Arrays] = []
    row = 0
    for first in (next(iter(feeds.values())) for feeds in requests):
        own = {name: array[row : row + len(first)] for name, array in outputs.items()}
        results.append(own | {name: own[name][:, : first.shape[1]] for name in by_token})
        row += len(first)
    return results
