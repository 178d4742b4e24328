"""Times each task from text to answer, beside the parts that it cannot do without.

    python -m benchmarks.overhead SQUAD.json ENGINE [ENGINE ...] [--count 19200]

The texts are the file's questions and passages, repeated. The tokenizer is timed alone, at its fastest call for the
job, and so is Session.run on the very batches that the model makes.
"""

import argparse
import functools
import itertools
import json
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path

from tokenizers import Tokenizer

import pipeline
from pipeline.artifact.record import Task


def seconds(works: list[Callable[[], object]], rounds: int) -> list[float]:
    """Medians. The works take turns, so that a busy moment slows them all."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(rounds):
        for work, own in zip(works, times, strict=True):
            start = time.perf_counter()
            work()
            own.append(time.perf_counter() - start)
    return list(map(statistics.median, times))


def batches_for(model: pipeline.TextModel, texts: list) -> list[dict]:
    processor = model._processor
    rows = [text if isinstance(text, tuple) else (text,) for text in texts]
    return [batch.feeds for batch in processor.prepare(rows, processor.request(), model._runner.profiles).batches]


def measure(engine: Path, model: pipeline.TextModel, texts: list, rounds: int) -> str:
    tokenizer = Tokenizer.from_file(str(engine / "tokenizer/tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(model.longest)
    tokenise = tokenizer.encode_batch if model.task in (Task.ENTITIES, Task.SPAN) else tokenizer.encode_batch_fast
    answer, batches = model.embed if model.task is Task.EMBEDDING else model.run, batches_for(model, texts)

    def run_engine() -> None:
        for feeds in batches:
            model._runner.run(feeds)

    works = [functools.partial(answer, texts), functools.partial(tokenise, texts), run_engine]
    seconds(works, max(rounds // 10, 1))
    whole, tokenising, running = (1000 * each for each in seconds(works, rounds))
    return (
        f"{model.task.value}, {len(texts):,} texts: {whole:.3f} ms; tokenizer {tokenising:.3f}, engine {running:.3f}; "
        f"x{whole / (tokenising + running):.2f} of their sum, x{whole / tokenising:.2f} of the tokenizer"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("squad", type=Path)
    parser.add_argument("engines", type=Path, nargs="+")
    parser.add_argument("--count", type=int, default=19_200)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", ".*were cut at")
    paragraphs = [
        each for article in json.loads(arguments.squad.read_bytes())["data"] for each in article["paragraphs"]
    ]
    pairs = [(each["qas"][0]["question"], each["context"]) for each in paragraphs]
    for engine in arguments.engines:
        with pipeline.TextModel(engine) as model:
            takes_pairs = model.task in (Task.SCORE, Task.SPAN)
            one, many = (pairs[0], pairs) if takes_pairs else (pairs[0][0], [passage for _, passage in pairs])
            print(measure(engine, model, [one], 200 * arguments.rounds), flush=True)
            many = list(itertools.islice(itertools.cycle(many), arguments.count))
            print(measure(engine, model, many, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
