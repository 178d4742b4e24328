"""Times what the host adds: NumPy in and out, and shapes that keep changing.

    python -m benchmarks.host ENGINE [--batch 8]

Requests have random sizes up to --batch rows of 8 to 199 tokens. The session first serves 3,000 others.
A time is the median of five windows, each of 400 new requests.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import pipeline
from benchmarks import yardstick

_WARM_UP, _TIMED, _WINDOWS, _REPEATS = 3000, 400, 5, 10


def request_for(session: pipeline.Session, random: np.random.Generator, *shape: int) -> dict[str, np.ndarray]:
    ids = random.integers(1000, 30000, shape)
    every = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return {name: every[name] for name in session.input_names}


def on_gpu(request: Mapping[str, np.ndarray]) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array).cuda() for name, array in request.items()}


def mean_microseconds(run: Callable[[Any], object], requests: Sequence[Any]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for request in requests:
        run(request)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / len(requests) * 1e6


def changing(engine: Path, most_rows: int, convert: Callable[[Any], Any]) -> str:
    with pipeline.Session(engine) as session:
        random = np.random.default_rng(0)
        shapes = random.integers((1, 8), (most_rows + 1, 200), (_WARM_UP + _WINDOWS * _TIMED, 2))
        requests = [convert(request_for(session, random, *shape)) for shape in shapes]
        cold = mean_microseconds(session.run, requests[:_WARM_UP])
        windows = [requests[first : first + _TIMED] for first in range(_WARM_UP, len(requests), _TIMED)]
        warm = statistics.median(mean_microseconds(session.run, window) for window in windows)
        repeats = ([each for each in window for _ in range(_REPEATS)] for window in windows)
        repeated = statistics.median(mean_microseconds(session.run, window) for window in repeats)
    return f"changing {warm:.0f} us, repeated {repeated:.0f} us: {warm / repeated - 1:+.0%} (first calls {cold:.0f} us)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engine", type=Path)
    parser.add_argument("--batch", type=int, default=8)
    arguments = parser.parse_args()
    with pipeline.Session(arguments.engine) as session:
        request = request_for(session, np.random.default_rng(0), 1, 128)
        tensors = on_gpu(request)
        alone = 1000 * yardstick.milliseconds(lambda: session.run(tensors))
        whole = statistics.median(mean_microseconds(session.run, [request] * 100) for _ in range(5))
    print(f"1 x 128: {whole:.0f} us with NumPy, {alone:.0f} us on the GPU alone")
    for name, convert in (("NumPy", dict), ("GPU tensors", on_gpu)):
        print(f"{name}: {changing(arguments.engine, arguments.batch, convert)}", flush=True)


if __name__ == "__main__":
    main()
