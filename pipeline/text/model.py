"""Text in, answers out, a chunk at a time."""

import itertools
import os
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from pipeline.plugins.errors import BertfuseError
from pipeline.settings import MULTI_LABEL
from pipeline.text import squad, tasks
from pipeline.text.batches import Batch, Row, batches_of, encode, rows_of
from pipeline.text.examples import Example, from_values
from pipeline.text.runner import longest_text, runner_of
from pipeline.text.tasks import Answer, Task
from pipeline.validation.target import Target

if TYPE_CHECKING:
    from tokenizers import Encoding

Text = str | tuple[str, str]
_CHUNK_TEXTS, _CHUNK_CHARACTERS = 4096, 1 << 21


class TextModel:
    """An engine folder or an ONNX file with its tokenizer."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        target = Target.at(Path(path))
        self.task, self.longest = tasks.task_of(target.model), longest_text(target)
        self._labels = tasks.labels_of(target.model) if self.task in (Task.LABEL, Task.ENTITIES) else []
        self._multi_label = MULTI_LABEL in target.model.metadata
        self._signature, self._tokenizer, self._tokenizing = target.signature, target.tokenizer(), threading.Lock()
        self._opened = ExitStack()
        self._runner = self._opened.enter_context(runner_of(target, self.longest))
        self.runs_on = self._runner.name

    def close(self) -> None:
        self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _chunks(self, examples: Iterable[Example]) -> Iterator[list[Example] | BertfuseError]:
        """A bad example ends them, and its error comes last, so that those before it are still answered."""
        chunk: list[Example] = []
        characters, failures = 0, []
        taken, use = self.task.texts_taken, self.task.value
        try:
            for example in examples:
                example.require_texts(taken, use)
                chunk.append(example)
                characters += sum(map(len, example.texts))
                if len(chunk) == _CHUNK_TEXTS or characters > _CHUNK_CHARACTERS:
                    yield chunk
                    chunk, characters = [], 0
        except BertfuseError as error:
            failures.append(error)
        yield from filter(None, [chunk, *failures])

    def _prepare(
        self, chunk: list[Example] | BertfuseError
    ) -> tuple[list[Example], list[list["Encoding"]], list[Batch]]:
        """The examples, each one's windows, and the batches of those."""
        if isinstance(chunk, BertfuseError):
            raise chunk
        with self._tokenizing:
            if self.task is Task.SPAN:
                windows = squad.windows_of(self._tokenizer, chunk, self.longest)
            else:
                texts = [example.texts for example in chunk]
                windows = [
                    [e] for e in encode(self._tokenizer, texts, self.longest, offsets=self.task is Task.ENTITIES)
                ]
        return chunk, windows, batches_of(self._signature, self._runner.profiles, [*itertools.chain(*windows)])

    def _answer(self, example: Example, windows: Sequence["Encoding"], rows: Iterator[Row]) -> Answer:
        if self.task is Task.SPAN:
            return asdict(squad.best_span(example.texts[1], [(window, next(rows)) for window in windows]))
        (values,) = next(rows)
        if self.task is Task.EMBEDDING:
            return {"embedding": values}
        if self.task is Task.ENTITIES:
            return tasks.entities(values, self._labels, example.texts[0], windows[0])
        return tasks.score(values) if self.task is Task.SCORE else tasks.label(values, self._labels, self._multi_label)

    def answer_chunks(self, examples: Iterable[Example]) -> Iterator[tuple[list[Example], list[Answer], int]]:
        """Examples, their answers, and how many of them were cut. The next chunk is tokenised while one runs."""
        with ThreadPoolExecutor(1) as pool:
            jobs = (pool.submit(self._prepare, chunk) for chunk in self._chunks(examples))
            for job, _ in itertools.pairwise(itertools.chain(jobs, [None])):
                assert job
                chunk, windows, batches = job.result()
                rows = iter(rows_of(self._runner.run, self._signature.outputs, batches))
                cut = 0 if self.task is Task.SPAN else sum(bool(own[0].overflowing) for own in windows)
                yield chunk, [self._answer(*each, rows) for each in zip(chunk, windows, strict=True)], cut

    def stream(self, texts: Iterable[Text]) -> Iterator[Answer]:
        """One answer for each text or pair, in order."""
        if isinstance(texts, str):
            raise BertfuseError("the texts must be a list or another iterable: put a single text in a list")
        for chunk, answers, cut in self.answer_chunks(from_values(texts)):
            if cut:
                where = f"{chunk[0].where} to {chunk[-1].where}"
                warnings.warn(f"{cut} of the texts from {where} were cut at {self.longest} tokens", stacklevel=2)
            yield from answers

    def run(self, texts: Iterable[Text]) -> list[Answer]:
        return list(self.stream(texts))

    def embed(self, texts: Iterable[str]) -> np.ndarray:
        """One row for each text."""
        if self.task is not Task.EMBEDDING:
            raise BertfuseError(f"this is a {self.task.value} model, which gives no embeddings: use run()")
        return np.array([answer["embedding"] for answer in self.stream(texts)])
