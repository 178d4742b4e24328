"""Times each task from text to answer, beside the parts that it cannot do without.

    python -m benchmarks.overhead SQUAD.json ENGINE [ENGINE ...] [--count 19200] [--files]

The texts are the file's questions and passages, repeated. The tokenizer is timed alone, at its fastest call for the
job, and so is Session.run on batches that are made beforehand.
"""

import argparse
import functools
import itertools
import json
import tempfile
import warnings
from pathlib import Path

import pipeline
from benchmarks.parts import engine_alone, seconds, tokenizer_alone
from pipeline.artifact.record import Task
from pipeline.commands.run import Answers, save
from pipeline.text.columns import Columns
from pipeline.text.readers import InputFile


def measure(engine: Path, model: pipeline.TextModel, texts: list, rounds: int) -> str:
    answer = functools.partial(model.embed if model.task is Task.EMBEDDING else model.run, texts)
    works = [answer, tokenizer_alone(engine, model, texts), engine_alone(model, texts)]
    seconds(works, max(rounds // 10, 1))
    whole, tokenising, running = (1000 * each for each in seconds(works, rounds))
    return (
        f"{model.task.value}, {len(texts):,} texts: {whole:.3f} ms; tokenizer {tokenising:.3f}, engine {running:.3f}; "
        f"x{whole / (tokenising + running):.2f} of their sum, x{whole / tokenising:.2f} of the tokenizer"
    )


def measure_files(model: pipeline.TextModel, texts: list, rounds: int) -> str:
    """What `bertfuse run` does once its model is open, from a JSON Lines file to each format."""
    formats = [".jsonl", ".parquet", *[".npy"] * (model.task is Task.EMBEDDING)]
    rows = [{"text": text[0], "text_pair": text[1]} if isinstance(text, tuple) else {"text": text} for text in texts]
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "texts.jsonl")).write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")

        def run(ending: str) -> None:
            answers = Answers(model, InputFile(source, Columns()), (), {})
            save(answers, Path(folder, f"answers{ending}"), model.task)
            if answers.failure:
                raise answers.failure

        times = seconds([functools.partial(run, ending) for ending in formats], rounds)
    return "  as files: " + ", ".join(f"{name} {1000 * each:.1f} ms" for name, each in zip(formats, times, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("squad", type=Path)
    parser.add_argument("engines", type=Path, nargs="+")
    parser.add_argument("--count", type=int, default=19_200)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--files", action="store_true", help="also time each output format")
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
            many = list(itertools.islice(itertools.cycle(many), arguments.count))
            for texts, repeats in (([one], 200), (many, 1)):
                print(measure(engine, model, texts, repeats * arguments.rounds), flush=True)
                if arguments.files:
                    print(measure_files(model, texts, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
