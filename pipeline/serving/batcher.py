"""Joins the requests that are waiting into batches of a bounded number of tokens. None waits while a thread is free."""

import asyncio
import functools
import itertools
import time
import traceback
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from pipeline.console import say
from pipeline.serving.metrics import Metrics
from pipeline.serving.model import Input, Options, Results, ServedModel
from pipeline.serving.refusals import Reason, Refused

_CHARACTERS_A_TOKEN = 4  # in English. Counting the tokens is most of a batch's work, so it is done within the batch.


@dataclass(frozen=True)
class _Job:
    inputs: Sequence[Input]
    options: Options
    tokens: int  # estimated
    since: float
    future: asyncio.Future[Results]


def unexpected(error: BaseException) -> Refused:
    """The log gets the place and the type. The message could quote a text."""
    say(f"Unexpected {type(error).__name__}:\n{''.join(traceback.format_tb(error.__traceback__)).rstrip()}")
    return Refused(Reason.INTERNAL, f"unexpected {type(error).__name__}: the server's log shows where")


class Batcher:
    """Its methods are for one event loop. Only the model runs in other threads."""

    def __init__(self, model: ServedModel, metrics: Metrics) -> None:
        self._model, self._metrics = model, metrics
        self._waiting: deque[_Job] = deque()
        self._threads, self._busy = ThreadPoolExecutor(model.pace.threads, "batch"), 0
        self.failing = False  # whether the model itself failed on the last batch that reached it
        metrics.queue_size.set_function(lambda: sum(len(job.inputs) for job in self._waiting))

    def submit(self, inputs: Sequence[Input], options: Options, characters: int) -> asyncio.Future[Results]:
        loop = asyncio.get_running_loop()
        tokens = 2 * len(inputs) + characters // (1 if options.are_ids else _CHARACTERS_A_TOKEN)
        self._waiting.append(job := _Job(inputs, options, tokens, time.perf_counter(), loop.create_future()))
        if self._busy < self._model.pace.threads:
            loop.call_soon(self._dispatch)  # after the other requests that have arrived with this one
        return job.future

    def forget_abandoned(self) -> None:
        self._waiting = deque(job for job in self._waiting if not job.future.done())

    def close(self) -> None:
        self._threads.shutdown()

    def _next_batch(self) -> list[_Job]:
        """The oldest request, and those after it that have its options, until the batch is full."""
        batch, others = [first := self._waiting.popleft()], []
        room = self._model.pace.batch_tokens - first.tokens
        while self._waiting and self._waiting[0].tokens <= room:
            if (job := self._waiting.popleft()).options == first.options:
                batch.append(job)
                room -= job.tokens
            else:
                others.append(job)
        self._waiting.extendleft(reversed(others))
        return batch

    def _dispatch(self) -> None:
        pace = self._model.pace
        while self._waiting and self._busy < pace.threads:
            batch, now = self._next_batch(), time.perf_counter()
            for job in batch:
                self._metrics.queue_duration.observe(now - job.since)
            if not self._busy and not self._waiting and sum(job.tokens for job in batch) <= pace.inline_tokens:
                self._settle(batch, self._outcomes(batch))
            else:
                self._busy += 1
                running = asyncio.get_running_loop().run_in_executor(self._threads, self._outcomes, batch)
                running.add_done_callback(functools.partial(self._finished, batch))

    def _outcomes(self, batch: list[_Job]) -> list[Results | Refused]:
        """If the batch fails, each half is tried apart, until the request at fault is alone."""
        try:
            results = self._model.answer([each for job in batch for each in job.inputs], batch[0].options)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in the tokenizer's Rust is no Exception
            if len(batch) == 1:  # a copy, since the traceback holds the batch's memory
                return [Refused(error.reason, str(error)) if isinstance(error, Refused) else unexpected(error)]
        else:
            self._metrics.batch_size.observe(len(results.tokens))
            self._metrics.batch_tokens.observe(sum(results.tokens))
            ends = itertools.accumulate((len(job.inputs) for job in batch), initial=0)
            return [results[start:end] for start, end in itertools.pairwise(ends)]
        return self._outcomes(batch[: len(batch) // 2]) + self._outcomes(batch[len(batch) // 2 :])

    def _finished(self, batch: list[_Job], running: asyncio.Future[list[Results | Refused]]) -> None:
        self._busy -= 1
        self._settle(batch, running.result())
        if self._waiting:
            self._dispatch()

    def _settle(self, batch: list[_Job], outcomes: list[Results | Refused]) -> None:
        for job, outcome in zip(batch, outcomes, strict=True):
            if isinstance(outcome, Results) or outcome.reason in (Reason.BACKEND, Reason.INTERNAL):
                self.failing = isinstance(outcome, Refused)
            if job.future.done():
                continue
            if isinstance(outcome, Refused):
                job.future.set_exception(outcome)
            else:
                job.future.set_result(outcome)
