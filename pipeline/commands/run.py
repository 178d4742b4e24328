"""The run command: texts from arguments or a file become answers on standard output or in a file."""

import itertools
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline import files
from pipeline.artifact.loading import Artifact
from pipeline.console import progress_bar, say
from pipeline.plugins.errors import BertfuseError
from pipeline.text import writers
from pipeline.text.columns import Columns
from pipeline.text.examples import Example, from_values
from pipeline.text.lines import STDIN, is_text, not_text
from pipeline.text.model import Answered, TextModel
from pipeline.text.readers import InputFile
from pipeline.text.tasks import Task
from pipeline.text.writers import Records

if TYPE_CHECKING:
    from pipeline.deploy.ray_model import RayModel


class Answers:
    """Answers joined to their input rows. An error ends them and is kept, so that the writer finishes its file."""

    def __init__(
        self,
        model: "TextModel | RayModel",
        examples: Iterable[Example],
        keep: Sequence[str],
        prompts: dict[str, str | None],
    ) -> None:
        self._model, self._examples, self._keep, self._prompts = model, examples, keep, prompts
        self._kept_types = examples.kept_types if isinstance(examples, InputFile) else {}
        self._rows: deque[int] = deque()  # of the examples that the model has taken and not yet answered
        self._kept: deque[tuple[Any, ...]] = deque()
        self.count = self.cut = 0
        self.renamed: dict[str, str] = {}
        self.failure: BertfuseError | None = None

    def _taken(self) -> Iterator[Example]:
        for example in self._examples:
            self._rows.append(example.row)
            self._kept.append(example.kept)
            yield example

    def _records(self, answered: Answered) -> Records:
        texts, answers, cut = answered
        own: dict[str, Sequence[Any]] = {"text": [each[0] for each in texts]}
        if self._model.task.texts_taken != 1:
            own["text_pair"] = [each[1] if len(each) == 2 else None for each in texts]
        own |= {"cut": cut} | {name: [answer[name] for answer in answers] for name in answers[0]}
        columns: dict[str, Sequence[Any]] = {"row": [self._rows.popleft() for _ in texts]}
        types = {}
        for asked, values in zip(self._keep, zip(*[self._kept.popleft() for _ in texts], strict=True), strict=True):
            name = asked
            while name in own or name in columns or (name != asked and name in self._keep):
                name = self.renamed[asked] = f"input_{name}"
            columns[name], types[name] = values, self._kept_types.get(asked)
        return Records(columns | own, types)

    def __iter__(self) -> Iterator[Records]:
        try:
            with progress_bar() as show:
                for answered in self._model.answer_chunks(self._taken(), **self._prompts):
                    yield self._records(answered)
                    self.count, self.cut = self.count + len(answered[0]), self.cut + sum(answered[2])
                    show("Texts answered", self.count, None)
        except BertfuseError as error:
            self.failure = error


def _examples(texts: Sequence[str], pair: str | None, source: Path | None, columns: Columns) -> Iterable[Example]:
    if texts and source:
        raise BertfuseError("give either texts or --input, not both")
    if pair is not None and not texts:
        raise BertfuseError("--query goes with texts given as arguments: in a file, use two columns")
    if columns.given and source is None:
        raise BertfuseError("--text-column, --pair-column and --keep name columns of a file: give it with --input")
    if texts:
        if len(texts) == 1 and os.path.isfile(texts[0]):  # noqa: PTH113 (Path raises on a long text)
            say(f"Taking '{texts[0]}' as a text. To read that file, use --input.")
        return from_values(texts if pair is None else [(pair, text) for text in texts])
    if source is None and sys.stdin is None:
        raise BertfuseError("standard input is closed: give texts, or --input")
    return InputFile(source or STDIN, columns)


def save(answers: Answers, output: Path, task: Task) -> Path:
    """Incomplete results never replace a file."""
    write, chunks = writers.writer_for(output, task), iter(answers)
    if (first := next(chunks, None)) is None:
        return output

    def place() -> Path:
        others = (output.with_stem(f"{output.stem}.partial{number}") for number in itertools.count(1))
        return next(p for p in itertools.chain([output], others) if not (answers.failure and p.exists()))

    with files.whole_file(output, lambda: final) as file:
        try:
            write(file, itertools.chain([first], chunks))
        except BertfuseError as error:
            if not answers.count:
                raise
            answers.failure = error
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
    *,
    columns: Columns = Columns(),  # noqa: B008 (it is frozen)
    prompt_name: str | None = None,
    prompt: str | None = None,
) -> None:
    examples, stdout = _examples(texts, query, source, columns), sys.stdout  # Ray gets another
    if prompt_name is not None and prompt is not None:
        raise BertfuseError("give either --prompt-name or --prompt, not both")
    if prompt and not is_text(prompt):
        raise not_text("--prompt")
    if columns.keep and output and output.suffix.lower() == ".npy":
        raise BertfuseError("an .npy file holds only the vectors: for --keep, write a .parquet or .jsonl file")
    if output:
        files.require_not_input(output, source or Path("/dev/stdin"))
    elif stdout is None:
        raise BertfuseError("standard output is closed: name a file with -o")
    with _model_at(path, on_ray, workers) as model:
        say(f"Running on {model.runs_on}.")
        answers = Answers(model, examples, columns.keep, {"prompt_name": prompt_name, "prompt": prompt})
        if output is None:
            writers.json_lines(stdout.buffer, answers)
        else:
            output = save(answers, output, model.task)
    for note in examples.notes() if isinstance(examples, InputFile) else []:
        say(note)
    for asked, name in answers.renamed.items():
        say(f"The kept column '{asked}' is written as '{name}', since the output has a '{asked}' of its own.")
    if answers.cut:
        say(f"Cut {answers.cut:,} of {answers.count:,} texts at {model.longest_for(prompt_name)} tokens.")
    if output and answers.count:
        say(f"Wrote {'the first ' * bool(answers.failure)}{answers.count:,} answers to {output}.")
    if answers.failure:
        raise answers.failure
