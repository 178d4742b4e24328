"""Times embedding from text to array, beside sentence-transformers in FP16 at its best batch size, in one run.

    python -m benchmarks.text STS.csv [MODEL] [--count 100000] [--json FILE]

The sentences are the first two columns of the CSV file, repeated. Neither side caches them.
"""

import argparse
import csv
import functools
import itertools
import json
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

import pipeline
from benchmarks.parts import engine_alone, seconds, tokenizer_alone


def sentences_of(path: Path, count: int) -> list[str]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(itertools.islice(itertools.cycle([text for row in csv.reader(file) for text in row[:2]]), count))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("csv", type=Path)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or folder")
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=3, help="timed runs, of which the median counts")
    parser.add_argument("--engine", type=Path, help="an engine of this model, in place of compiling one")
    parser.add_argument("--library-batches", type=int, nargs="+", default=[256, 512, 1024, 2048, 4096])
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    texts, repeats = sentences_of(arguments.csv, arguments.count), arguments.repeats

    with tempfile.TemporaryDirectory() as work:
        engine = arguments.engine or pipeline.compile(
            arguments.model, Path(work) / "engine", config="high-throughput-embeddings"
        )
        with pipeline.TextModel(engine) as model:
            embed = functools.partial(model.embed, texts)
            (first,) = seconds([embed], 1)
            works = [embed, tokenizer_alone(engine, model, texts), engine_alone(model, texts)]
            ours, tokenising, running = seconds(works, repeats)
            found, parts = embed().astype(float), {"tokenising": tokenising, "engine": running}
    print(f"bertfuse on {model.runs_on}: {ours:.3f} s (first call {first:.3f} s), {len(texts):,} texts")
    alone = ", ".join(f"{name} {value:.3f} s" for name, value in parts.items())
    print(f"  alone: {alone}; all but tokenising: {ours - parts['tokenising']:.3f} s", flush=True)

    library = SentenceTransformer(arguments.model).half()
    wanted, tried = library.encode(texts, batch_size=arguments.library_batches[0]).astype(float), {}  # also warms it up
    for size in arguments.library_batches:
        (tried[size],) = seconds([functools.partial(library.encode, texts, batch_size=size)], 1)
        print(f"sentence-transformers on {library.device}, batch {size}: {tried[size]:.3f} s", flush=True)
    best = min(tried, key=tried.get)
    theirs = min(tried[best], *seconds([functools.partial(library.encode, texts, batch_size=best)], repeats))
    cosine = float(((found * wanted).sum(1) / np.linalg.norm(found, axis=1) / np.linalg.norm(wanted, axis=1)).min())
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    cores = len(os.sched_getaffinity(0))
    print(f"x{theirs / ours:.2f} against {theirs:.3f} s at batch {best}, least cosine {cosine:.6f}")
    print(f"{device}, {cores} cores")
    if arguments.json:
        times = {"bertfuse": ours, "first call": first, "parts": parts, "library": theirs, "library by batch": tried}
        arguments.json.write_text(json.dumps({"gpu": device, "cores": cores, "least cosine": cosine} | times, indent=1))


if __name__ == "__main__":
    main()
