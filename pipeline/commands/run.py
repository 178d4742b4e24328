"""The run command: texts from arguments or a file become answers on standard output or in a file."""

import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline import files
from pipeline.artifact.loading import Artifact
from pipeline.console import progress_bar, say
from pipeline.plugins.errors import BertfuseError
from pipeline.text import writers
from pipeline.text.examples import STDIN, Example, from_values, stream_examples
from pipeline.text.model import TextModel
from pipeline.text.tasks import Answer, Task

if TYPE_CHECKING:
    from pipeline.deploy.ray_model import RayModel


class _Answers:
    """Chunks of answers with their texts. An error ends them and is kept, so that the writer finishes its file."""

    def __init__(self, model: "TextModel | RayModel", examples: Iterable[Example]) -> None:
        self._model, self._examples = model, examples
        self.count = self.cut = 0
        self.failure: BertfuseError | None = None

    def __iter__(self) -> Iterator[list[Answer]]:
        names = ["text"] if self._model.task.texts_taken == 1 else ["text", "text_pair"]
        try:
            with progress_bar() as show:
                for chunk, answers, cut in self._model.answer_chunks(self._examples):
                    self.count, self.cut = self.count + len(chunk), self.cut + sum(cut)
                    show(f"{self.count:,} texts", self.count, None)
                    texts = (dict(itertools.zip_longest(names, own)) for own in chunk)
                    yield [own | answer for own, answer in zip(texts, answers, strict=True)]
        except BertfuseError as error:
            self.failure = error


def _examples(texts: Sequence[str], pair: str | None, source: Path | None) -> Iterable[Example]:
    if texts and source:
        raise BertfuseError("give either texts or --input, not both")
    if pair is not None and not texts:
        raise BertfuseError("--query goes with texts given as arguments: in a file, use two columns")
    if texts:
        if len(texts) == 1 and os.path.isfile(texts[0]):  # noqa: PTH113 (Path raises on a long text)
            say(f"Taking '{texts[0]}' as a text. To read that file, use --input.")
        return from_values(texts if pair is None else [(pair, text) for text in texts])
    if source is None and sys.stdin is None:
        raise BertfuseError("standard input is closed: give texts, or --input")
    return stream_examples(source or STDIN, needs_header=True)


def _save(answers: _Answers, output: Path, task: Task) -> Path:
    """Incomplete results never replace a file."""
    write, chunks = writers.writer_for(output, task), iter(answers)
    if (first := next(chunks, None)) is None:
        return output

    def place() -> Path:
        others = (output.with_stem(f"{output.stem}.partial{number}") for number in itertools.count(1))
        return next(p for p in itertools.chain([output], others) if not (answers.failure and p.exists()))

    with files.whole_file(output, lambda: final) as file:
        write(file, itertools.chain([first], chunks))
        final = place()
    return final


@contextmanager
def _model_at(path: Path, on_ray: bool, workers: int | None) -> Iterator["TextModel | RayModel"]:
    if on_ray:
        from pipeline.deploy.ray_cluster import ray_cluster
        from pipeline.deploy.ray_model import RayModel

        target = Artifact.at(path)
        with ray_cluster() as ray:
            yield RayModel(ray, target, workers)
    elif workers:
        raise BertfuseError("--workers goes with --ray")
    else:
        with TextModel(path) as model:
            yield model


def run(
    path: Path,
    texts: Sequence[str],
    query: str | None,
    source: Path | None,
    output: Path | None,
    on_ray: bool = False,
    workers: int | None = None,
) -> None:
    examples, stdout = _examples(texts, query, source), sys.stdout  # Ray gets another
    if output:
        files.require_not_input(output, source or Path("/dev/stdin"))
    elif stdout is None:
        raise BertfuseError("standard output is closed: name a file with -o")
    with _model_at(path, on_ray, workers) as model:
        say(f"Running on {model.runs_on}.")
        answers = _Answers(model, examples)
        if output is None:
            writers.json_lines(stdout.buffer, answers)
        else:
            output = _save(answers, output, model.task)
    if answers.cut:
        say(f"Cut {answers.cut:,} of {answers.count:,} texts at {model.longest} tokens.")
    if output and answers.count:
        say(f"Wrote {'the first ' * bool(answers.failure)}{answers.count:,} answers to {output}.")
    if answers.failure:
        raise answers.failure
