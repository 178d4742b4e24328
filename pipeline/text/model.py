"""Text in, answers out, a chunk at a time."""

import itertools
import os
import threading
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from pipeline.artifact.loading import Artifact
from pipeline.plugins.errors import BertfuseError
from pipeline.settings import MULTI_LABEL
from pipeline.text import squad, tasks
from pipeline.text.batches import Batch, batches_of, encode, rows_of, table_of
from pipeline.text.chunks import Chunk, chunks_of
from pipeline.text.examples import Example, from_values
from pipeline.text.runner import longest_text, runner_of
from pipeline.text.tasks import Answer, Task

if TYPE_CHECKING:
    from tokenizers import Encoding

Text = str | tuple[str, str]
Answered = tuple[list[tuple[str, ...]], list[Answer], list[bool]]  # texts, their answers, and whether each was cut
_CHUNK_TEXTS = 4096
_CHUNKS_AHEAD = 2  # one is in the tokenizer's own threads while Python batches the other


@dataclass(frozen=True)
class _Prepared:
    wheres: list[str]
    texts: list[tuple[str, ...]]
    windows: list[list["Encoding"]]  # each text's encodings, if its answer needs their offsets
    batches: list[Batch]
    cut: list[bool]


class TextModel:
    """An engine folder or an ONNX file with its tokenizer."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        target = Artifact.at(Path(path))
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

    def _short_questions(self, examples: Iterable[Example]) -> Iterator[Example]:
        for example in examples:
            if len(example.texts) == 2:
                with self._tokenizing:
                    squad.require_short_question(self._tokenizer, example, self.longest)
            yield example

    def _prepare(self, chunk: Chunk | BertfuseError) -> _Prepared:
        if isinstance(chunk, BertfuseError):
            raise chunk
        with self._tokenizing:
            if self.task is Task.SPAN:
                windows = squad.windows_of(self._tokenizer, chunk.texts, self.longest)
                encodings, cut = [*itertools.chain(*windows)], [False] * len(windows)
            else:
                offsets = self.task is Task.ENTITIES
                encodings = encode(self._tokenizer, chunk.texts, self.longest, offsets=offsets)
                windows, cut = (
                    [[each] for each in encodings] if offsets else [],
                    [bool(e.overflowing) for e in encodings],
                )
        batches = batches_of(self._signature, self._runner.profiles, encodings)
        return _Prepared(chunk.wheres, chunk.texts, windows, batches, cut)

    def _prepared(self, examples: Iterable[Example]) -> Iterator[_Prepared]:
        """The next chunks are tokenised while the caller runs one."""
        jobs: deque[Future[_Prepared]] = deque()
        examples = self._short_questions(examples) if self.task is Task.SPAN else examples
        with ThreadPoolExecutor(_CHUNKS_AHEAD) as pool:
            for chunk in chunks_of(examples, self.task, _CHUNK_TEXTS):
                jobs.append(pool.submit(self._prepare, chunk))
                if len(jobs) > _CHUNKS_AHEAD:
                    yield jobs.popleft().result()
            while jobs:
                yield jobs.popleft().result()

    def _answers(self, chunk: _Prepared) -> list[Answer]:
        if self.task in (Task.SPAN, Task.ENTITIES):
            rows = iter(rows_of(self._runner.run, self._signature.outputs, chunk.batches))
            if self.task is Task.SPAN:
                return [
                    asdict(squad.best_span(context, [(window, next(rows)) for window in windows]))
                    for (_, context), windows in zip(chunk.texts, chunk.windows, strict=True)
                ]
            return [
                tasks.entities(logits, self._labels, text, encoding)
                for (logits,), (text,), (encoding,) in zip(rows, chunk.texts, chunk.windows, strict=True)
            ]
        table = table_of(self._runner.run, self._signature.outputs[0], chunk.batches, len(chunk.texts))
        if self.task is Task.EMBEDDING:
            return [{"embedding": vector} for vector in table]
        return tasks.scores(table) if self.task is Task.SCORE else tasks.classes(table, self._labels, self._multi_label)

    def answer_chunks(
        self, examples: Iterable[Example], *, prompt_name: str | None = None, prompt: str | None = None
    ) -> Iterator[Answered]:
        if prompt_name is not None or prompt is not None:
            raise BertfuseError("this model takes no prompt")
        for chunk in self._prepared(examples):
            yield chunk.texts, self._answers(chunk), chunk.cut

    def _prepared_texts(self, texts: Iterable[Text]) -> Iterator[_Prepared]:
        if isinstance(texts, str):
            raise BertfuseError("the texts must be a list or another iterable: put a single text in a list")
        for chunk in self._prepared(from_values(texts)):
            if any(chunk.cut):
                where = f"{chunk.wheres[0]} to {chunk.wheres[-1]}"
                warnings.warn(
                    f"{sum(chunk.cut)} of the texts from {where} were cut at {self.longest} tokens", stacklevel=3
                )
            yield chunk

    def stream(self, texts: Iterable[Text]) -> Iterator[Answer]:
        """One answer for each text or pair, in order."""
        for chunk in self._prepared_texts(texts):
            yield from self._answers(chunk)

    def run(self, texts: Iterable[Text]) -> list[Answer]:
        return list(self.stream(texts))

    def embed(self, texts: Iterable[str]) -> np.ndarray:
        """One row for each text."""
        if self.task is not Task.EMBEDDING:
            raise BertfuseError(f"this is a {self.task.value} model, which gives no embeddings: use run()")
        texts = texts if isinstance(texts, str | list) else list(texts)

        def batches() -> Iterator[Batch]:
            done = 0
            for chunk in self._prepared_texts(texts):
                yield from (Batch(done + batch.indices, batch.feeds) for batch in chunk.batches)
                done += len(chunk.texts)

        return table_of(self._runner.run, self._signature.outputs[0], batches(), len(texts))
