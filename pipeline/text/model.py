"""Text in, answers out, a chunk at a time."""

import itertools
import os
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from pipeline.artifact.loading import Artifact
from pipeline.artifact.record import DEFAULT
from pipeline.console import say
from pipeline.plugins.errors import BertfuseError
from pipeline.text.chunks import MOST_CHARACTERS, Chunk, chunks_of
from pipeline.text.examples import Example, from_values, is_plain
from pipeline.text.library_calls import LibraryCalls, introduce_to_langchain
from pipeline.text.processor import Prepared, Processor, Request
from pipeline.text.runner import runner_of
from pipeline.text.tasks import Answer, Task

Text = str | tuple[str, str]
Answered = tuple[list[tuple[str, ...]], list[Answer], list[bool]]  # texts, their answers, and whether each was cut
_CHUNK_TEXTS = 4096
_TOKENISING = 2  # chunks at once, so that the tokenizer's own threads always have the next one
_NO_ROWS = np.empty((0, 0), np.float32)
_PACKAGE = (f"{Path(__file__).parent}{os.sep}",)


class _Pace(NamedTuple):
    characters: int  # at which a chunk may end
    ahead: int  # chunks that are read before an earlier one is answered


# The GPU idles during the first chunk, and the tokenizer during the last, so a call's chunks are short.
# A file may be a pipe, whose answers should not wait long for later lines.
_CALL, _FILE = _Pace(1 << 19, 4), _Pace(MOST_CHARACTERS, 2)


def _iterable(texts: Iterable[Text]) -> Iterable[Text]:
    if isinstance(texts, str | bytes):
        raise BertfuseError("the texts must be a list or another iterable: put a single text in a list")
    if isinstance(texts, Mapping) or hasattr(texts, "columns"):
        raise BertfuseError(f"the texts are a {type(texts).__name__}: pass its column of texts, such as table['text']")
    if not hasattr(texts, "__iter__") and not hasattr(texts, "__getitem__"):
        raise BertfuseError(f"the texts must be a list or another iterable, not {texts!r:.60}")
    return texts


def _warn_of_cuts(cut: list[bool], longest: int, before: int = 0, more: str = "") -> None:
    if any(cut):
        first = before + cut.index(True) + 1
        message = f"{sum(cut)} of the texts (the first is text {first}) were cut at {longest} tokens{more}"
        warnings.warn(message, skip_file_prefixes=_PACKAGE)


class TextModel(LibraryCalls):
    """An engine folder or an ONNX file with its tokenizer."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        target = Artifact.at(Path(path))
        self._processor = Processor(target)
        self._record, self._widths = self._processor.record, {}
        self.task, self.prompts = self._record.task, dict(self._record.prompts)
        self.longest = self.longest_for(None) if DEFAULT in self._record.routes else self._processor.longest
        self._opened = ExitStack()
        self._runner = self._opened.enter_context(runner_of(target, self._processor.longest))
        self.runs_on = self._runner.name
        introduce_to_langchain(TextModel)

    def close(self) -> None:
        self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def longest_for(self, prompt_name: str | None) -> int:
        """The tokens at which texts are cut. Queries and documents may each have their own limit."""
        return self._processor.request(prompt_name).longest

    def _fitting(self, examples: Iterable[Example], request: Request) -> Iterator[Example]:
        for example in examples:
            self._processor.require_fit(example, request)
            yield example

    def _prepare(self, chunk: Chunk | BertfuseError, request: Request) -> Prepared:
        if isinstance(chunk, BertfuseError):
            raise chunk
        return self._processor.prepare(chunk.texts, request, self._runner.profiles)

    def _prepared(self, examples: Iterable[Example], request: Request, pace: _Pace) -> Iterator[Prepared]:
        """The next chunks are tokenised while the caller runs one. A single chunk needs no thread."""
        examples = examples if self.task.texts_taken == 1 else self._fitting(examples, request)
        chunks = chunks_of(examples, self.task, _CHUNK_TEXTS, pace.characters)
        if len(first := list(itertools.islice(chunks, 2))) < 2:
            yield from (self._prepare(chunk, request) for chunk in first)
            return
        jobs: deque[Future[Prepared]] = deque()
        pool = ThreadPoolExecutor(_TOKENISING)
        try:
            for chunk in itertools.chain(first, chunks):
                jobs.append(pool.submit(self._prepare, chunk, request))
                if len(jobs) > pace.ahead:
                    yield jobs.popleft().result()
            while jobs:
                yield jobs.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _prepared_texts(self, texts: Iterable[Text], request: Request) -> Iterable[Prepared]:
        if type(texts) is list and len(texts) == 1 and self.task.texts_taken == 1 and is_plain(texts[0]):
            return [self._processor.prepare([(texts[0],)], request, self._runner.profiles)]  # a query, in a hurry
        return self._prepared(from_values(_iterable(texts)), request, _CALL)

    def answer_chunks(
        self, examples: Iterable[Example], *, prompt_name: str | None = None, prompt: str | None = None
    ) -> Iterator[Answered]:
        may_rerank = self.task is Task.SCORE and self._record.activation == "sigmoid"
        for chunk in self._prepared(examples, self._processor.request(prompt_name, prompt), _FILE):
            if may_rerank and any(len(text) == 1 for text in chunk.texts):
                may_rerank = False
                say("Scoring texts alone. If this model is a reranker, it needs a query: use --query or --pair-column.")
            yield list(chunk.texts), self._processor.answers(chunk, self._runner.start), chunk.cut

    def stream(
        self, texts: Iterable[Text], *, prompt_name: str | None = None, prompt: str | None = None
    ) -> Iterator[Answer]:
        """One answer for each text or pair, in order."""
        request, done, warned = self._processor.request(prompt_name, prompt), 0, False
        for chunk in self._prepared_texts(texts, request):
            if not warned:
                _warn_of_cuts(chunk.cut, request.longest, done, ", and later ones may be")
            done, warned = done + len(chunk.texts), warned or any(chunk.cut)
            yield from self._processor.answers(chunk, self._runner.start)

    def run(self, texts: Iterable[Text], *, prompt_name: str | None = None, prompt: str | None = None) -> list[Answer]:
        return self._answers(texts, self._processor.request(prompt_name, prompt))

    def embed(self, texts: Iterable[str], *, prompt_name: str | None = None, prompt: str | None = None) -> np.ndarray:
        """One row for each text."""
        if self.task is not Task.EMBEDDING:
            raise BertfuseError(f"this is a {self.task.value} model, which gives no single dense vector: use run()")
        return self._table(texts, self._processor.request(prompt_name, prompt))

    def _answers(self, texts: Iterable[Text], request: Request) -> list[Answer]:
        answers, cut = [], []
        for chunk in self._prepared_texts(texts, request):
            answers += self._processor.answers(chunk, self._runner.start)
            cut += chunk.cut
        _warn_of_cuts(cut, request.longest)
        return answers

    def _table(self, texts: Iterable[Text], request: Request) -> np.ndarray:
        """The graph's vector for each text."""
        if not isinstance(texts, list):  # the table is made once, so its size must be known
            texts = list(_iterable(texts))
        table, cut = _NO_ROWS, list[bool]()
        for chunk in self._prepared_texts(texts, request):
            for indices, rows in self._processor.outputs(chunk, self._runner.start):
                if len(texts) == 1:
                    table = np.ascontiguousarray(rows)
                    continue
                if not len(table):
                    table = np.empty((len(texts), rows.shape[1]), rows.dtype)
                table[len(cut) :][indices] = rows
            cut += chunk.cut
        _warn_of_cuts(cut, request.longest)
        return table
