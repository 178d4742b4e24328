"""Spreads texts over Ray Data actors, each with a TextModel of its own."""

import functools
import pickle
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow

from pipeline.artifact.loading import Artifact
from pipeline.console import say
from pipeline.deploy.ray_workers import fingerprint_of, require_model, workers_for
from pipeline.plugins.errors import BertfuseError, first_line
from pipeline.text.chunks import Chunk, chunks_of
from pipeline.text.examples import Example
from pipeline.text.model import Answered, TextModel
from pipeline.text.processor import longest_text

_GPU_BLOCK, _CPU_BLOCK = 16384, 512  # texts in a worker's turn: on a GPU, several chunks, so that tokenising overlaps
_MOST_ATTEMPTS = 4  # at one block

Prompts = dict[str, str | None]  # the keywords of TextModel.answer_chunks


class _Attempts:
    """Ray Data runs a block again whenever its worker dies, without end."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def begin(self, block: str) -> int:
        self._counts[block] += 1
        return self._counts[block]


class _Worker:
    """An error is a result, so that it arrives in order, after the answers before it."""

    def __init__(self, path: Path, fingerprint: str, attempts: Any, prompts: Prompts) -> None:
        self._path, self._fingerprint, self._attempts = path, fingerprint, attempts
        self._prompts = prompts
        self._model: TextModel | None = None

    def _opened(self) -> TextModel:
        if self._model is None:
            require_model(self._path, self._fingerprint)
            self._model = TextModel(self._path)
        return self._model

    def __call__(self, row: dict[str, bytes]) -> dict[str, bytes]:
        import ray

        block: Chunk = pickle.loads(row["block"])
        results: list[Answered | BertfuseError] = []
        try:
            if ray.get(self._attempts.begin.remote(block.wheres[0])) > _MOST_ATTEMPTS:
                raise BertfuseError(
                    f"{_MOST_ATTEMPTS} workers died on the texts from {block.wheres[0]} to {block.wheres[-1]}: "
                    "if memory ran out, lower --workers"
                )
            for each in self._opened().answer_chunks(map(Example, block.wheres, block.texts), **self._prompts):
                results.append(each)
        except BertfuseError as error:
            results.append(error)
        return {"results": pickle.dumps((self._model and self._model.runs_on, results))}


class RayModel:
    """One worker for each GPU of the cluster or, with none to use, for each node."""

    def __init__(self, ray: Any, target: Artifact, workers: int | None) -> None:
        self._ray, self._path = ray, target.path.resolve()
        self.task, self.longest_for = target.record().task, functools.partial(longest_text, target)
        self._workers, self._gpus = workers_for(ray, target, workers)
        self.runs_on = f"{self._workers} Ray worker{'s' * (self._workers > 1)}"

    def _results(
        self, blocks: list[Any], prompts: Prompts
    ) -> Iterator[tuple[str | None, list[Answered | BertfuseError]]]:
        data = self._ray.data
        context = data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.enable_progress_bars = context.print_on_execution_start = False
        attempts = self._ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(_Attempts).remote()
        try:
            answered = data.from_arrow_refs(blocks).map(
                _Worker,
                fn_constructor_args=(self._path, fingerprint_of(self._path), attempts, prompts),
                compute=data.ActorPoolStrategy(size=min(self._workers, len(blocks))),
                **({"num_gpus": 1} if self._gpus else {"num_cpus": 1}),
            )
            yield from (pickle.loads(row["results"]) for row in answered.iter_rows())
        except self._ray.exceptions.RayError as error:
            raise BertfuseError(f"Ray gave up, and --verbose shows its log: {first_line(error)}") from error

    def answer_chunks(
        self, examples: Iterable[Example], *, prompt_name: str | None = None, prompt: str | None = None
    ) -> Iterator[Answered]:
        """The input goes to Ray's object store first, which spills to disk, so that any block can be run again."""
        blocks, failures, told = [], [], set()
        for block in chunks_of(examples, self.task, _GPU_BLOCK if self._gpus else _CPU_BLOCK):
            if isinstance(block, BertfuseError):
                failures.append(block)
            else:
                blocks.append(self._ray.put(pyarrow.table({"block": [pickle.dumps(block)]})))
        for runs_on, results in self._results(blocks, {"prompt_name": prompt_name, "prompt": prompt}) if blocks else ():
            if runs_on and runs_on not in told:
                told.add(runs_on)
                say(f"A worker runs on {runs_on}.")
            for result in results:
                if isinstance(result, BertfuseError):
                    raise result
                yield result
        if failures:
            raise failures[0]
