"""Times a TextModel's calls, and the two parts that it cannot do without."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import pipeline
from pipeline.artifact.loading import Artifact
from pipeline.artifact.record import Task
from pipeline.text.squad import window_of

Work = Callable[[], object]


def seconds(works: Sequence[Work], rounds: int) -> list[float]:
    """Medians. The works take turns, so that a busy moment slows them all."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(rounds):
        for work, own in zip(works, times, strict=True):
            start = time.perf_counter()
            work()
            own.append(time.perf_counter() - start)
    return list(map(statistics.median, times))


def tokenizer_alone(engine: Path, model: pipeline.TextModel, texts: list) -> Work:
    """The library's fastest call for the job."""
    tokenizer = Artifact.at(engine).tokenizer()
    if model.task is Task.SPAN:
        length, overlap = window_of(model.longest)
        tokenizer.enable_truncation(length, stride=overlap, strategy="only_second")
    else:
        tokenizer.enable_truncation(model.longest)
    needs_offsets = model.task in (Task.ENTITIES, Task.SPAN)
    return functools.partial(tokenizer.encode_batch if needs_offsets else tokenizer.encode_batch_fast, texts)


def engine_alone(model: pipeline.TextModel, texts: list) -> Work:
    """Session.run, on batches that are made beforehand."""
    processor, runner = model._processor, model._runner
    rows = [text if isinstance(text, tuple) else (text,) for text in texts]
    batches = processor.prepare(rows, processor.request(), runner.profiles).batches
    every = list(map(batches.feeds, batches.groups))

    def run() -> None:
        for feeds in every:
            runner.run(feeds)

    return run
