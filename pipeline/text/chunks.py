"""Groups a stream of examples into chunks of bounded size."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from pipeline.plugins.errors import BertfuseError
from pipeline.text.examples import Example
from pipeline.text.tasks import Task

MOST_CHARACTERS = 1 << 21
_FEWEST_TEXTS = 64  # the tokenizer gives each of its threads whole texts


@dataclass(frozen=True)
class Chunk:
    """Examples as columns. Kept as objects, they would set off full garbage collections that double the host's time."""

    wheres: list[str] = field(default_factory=list)
    texts: list[tuple[str, ...]] = field(default_factory=list)


def chunks_of(
    examples: Iterable[Example], task: Task, size: int, enough: int = MOST_CHARACTERS
) -> Iterator[Chunk | BertfuseError]:
    """Each has up to `size` texts, and ends sooner once they have `enough` characters.

    A bad example ends them, and its error comes last, so that those before it are still answered.
    """
    chunk, characters, failures, taken = Chunk(), 0, [], task.texts_taken
    try:
        for example in examples:
            if len(example.texts) != taken:
                example.require_texts(taken, task.value)
            chunk.wheres.append(example.where)
            chunk.texts.append(example.texts)
            characters += sum(map(len, example.texts))
            if len(chunk.texts) == size or characters > (
                enough if len(chunk.texts) >= _FEWEST_TEXTS else MOST_CHARACTERS
            ):
                yield chunk
                chunk, characters = Chunk(), 0
    except BertfuseError as error:
        failures.append(error)
    if chunk.texts:
        yield chunk
    yield from failures
