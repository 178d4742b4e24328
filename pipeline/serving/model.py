"""The model behind the server. Several threads call it, so that tokenising one batch overlaps running another."""

import enum
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from pipeline.artifact import tokenizer
from pipeline.artifact.loading import Artifact
from pipeline.artifact.record import DEFAULT, KEY, Record, Refusal, Route, Task
from pipeline.console import say
from pipeline.plugins.dtypes import Arrays
from pipeline.plugins.errors import BertfuseError
from pipeline.serving import cores
from pipeline.serving.refusals import Reason, Refused
from pipeline.text.examples import Example
from pipeline.text.processor import Prepared, Processor
from pipeline.text.runner import Runner, longest_sequence, runner_of

Input = tuple[str, ...] | list[int]  # a text, a pair, or token ids


class Output(enum.Enum):
    TABLE = enum.auto()  # an embedding or a row of logits for each input
    ANSWERS = enum.auto()  # those of TextModel.run
    TOKENS = enum.auto()  # a vector for each token


class Options(NamedTuple):
    """Requests with equal options can share a batch."""

    output: Output = Output.TABLE
    prompt_name: str | None = None
    truncation_side: Literal["left", "right"] | None = None  # None is the model's own
    are_ids: bool = False
    document_tokens: int | None = None  # the most that count of a pair's second text


@dataclass(frozen=True)
class Results:
    """Each has one item for each input."""

    rows: Any
    tokens: Sequence[int]
    cut: Sequence[bool]

    def __getitem__(self, part: slice) -> "Results":
        return Results(self.rows[part], self.tokens[part], self.cut[part])


@dataclass(frozen=True)
class Pace:
    threads: int
    batch_tokens: int
    inline_tokens: int  # so few are answered sooner than a thread wakes up and hands them back


GPU_PACE, CPU_PACE = Pace(4, 65536, 128), Pace(2, 4096, 0)


def _token_output(target: Artifact) -> str | None:
    """The graph's output that has a vector for each token, if any."""
    names = [tensor.name for tensor in target.model.graph.outputs]
    return next((name for name in ("token_embeddings", "last_hidden_state") if name in names), None)


def record_of(target: Artifact) -> Record:
    """An encoder with no head gives a text no answer, but it does give each token a vector."""
    output = _token_output(target)
    if output and isinstance(target.text_record, Refusal) and KEY not in target.model.metadata:
        return Record(Task.MULTI_VECTOR, {DEFAULT: Route(output, max_length=tokenizer.limit(target.tokenizer_files()))})
    return target.record()


class ServedModel:
    def __init__(self, target: Artifact, runner: Runner, name: str, pace: Pace) -> None:
        self.name, self.runs_on, self.pace = name, runner.name, pace
        self.precision = target.manifest.precision if target.manifest else "fp32"
        self._runner, self._running, self._turns = runner, threading.Lock(), threading.Lock()
        self.record, self._token_output = record_of(target), _token_output(target)
        self._processor = Processor(target, self.record)
        self.longest = self._processor.longest

    @property
    def has_token_vectors(self) -> bool:
        task = self.record.task
        return task is Task.MULTI_VECTOR or (task is Task.EMBEDDING and self._token_output is not None)

    def _run(self, feeds: Arrays) -> Arrays:
        with self._running:
            return self._runner.start(feeds)

    def _prepare(self, inputs: Any, options: Options) -> Prepared:
        processor = self._processor
        request = processor.request(options.prompt_name, "" if options.are_ids else None)
        if options.truncation_side:
            request = replace(request, route=replace(request.route, truncation_side=options.truncation_side))
        if options.are_ids:
            return processor.prepare_ids(inputs, request, self._runner.profiles)
        if options.document_tokens:
            documents = processor.shortened([document for _, document in inputs], options.document_tokens)
            inputs = [(query, document) for (query, _), document in zip(inputs, documents, strict=True)]
        if self.record.task is Task.SPAN:
            for texts in inputs:
                processor.require_fit(Example("a pair", texts), request)
        return processor.prepare(inputs, request, self._runner.profiles)

    def _rows(self, prepared: Prepared, output: Output) -> Any:
        processor = self._processor
        if output is Output.TABLE:
            return processor.table(prepared, self._run).astype(np.float32, copy=False)
        if output is Output.ANSWERS:
            return processor.answers(prepared, self._run)
        if self.record.task is Task.MULTI_VECTOR:
            return [answer["embeddings"] for answer in processor.answers(prepared, self._run)]
        assert self._token_output
        return processor.token_outputs(prepared, self._run, self._token_output)

    def _turn(self, prepared: Prepared) -> AbstractContextManager[object]:
        """Batches go to the engine one after another, since threads that feed it at once only fight for the GIL.

        A batch of one run need not wait that long, and a very large request must not keep the others waiting.
        """
        is_usual = len(prepared.batches.groups) > 1 and sum(prepared.tokens) <= 2 * self.pace.batch_tokens
        return self._turns if is_usual else nullcontext()

    def answer(self, inputs: Sequence[Input], options: Options) -> Results:
        try:
            prepared = self._prepare(inputs, options)
        except BertfuseError as error:
            raise Refused(Reason.INVALID, str(error)) from error
        try:
            with self._turn(prepared):
                return Results(self._rows(prepared, options.output), prepared.tokens, prepared.cut)
        except BertfuseError as error:  # about tensors, so it quotes no text
            say(f"The model failed: {error}")
            raise Refused(Reason.BACKEND, str(error)) from error

    def trial(self) -> tuple[list[Input], Options]:
        """A request that any working model answers."""
        routes = [name for name, route in self.record.routes.items() if not route.token_weights] or [DEFAULT]
        texts = ("a",) * (self.record.task.texts_taken or 2)
        return [texts], Options(Output.ANSWERS, None if DEFAULT in routes else routes[0])


@contextmanager
def served_model(path: Path, name: str) -> Iterator[ServedModel]:
    """Warm, and known to answer."""
    cores.spare_some()
    target = Artifact.at(path)
    longest = max(longest_sequence(target, route.max_length) for route in record_of(target).routes.values())
    with runner_of(target, longest) as runner:
        model = ServedModel(target, runner, name, CPU_PACE if target.why_not_runnable() else GPU_PACE)
        model.answer(*model.trial())
        yield model
