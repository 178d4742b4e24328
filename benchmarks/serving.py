"""Times the server over loopback, beside `TextModel.embed` and sentence-transformers behind the same server.

    python -m benchmarks.serving ENGINE MODEL SQUAD.json [--json FILE]

ENGINE is an engine folder of the sentence-transformers folder MODEL. Queries are the file's questions, and passages its
contexts. The load comes from other processes, which check every answer against `embed`. Each phase ends by the clock.
"""

import argparse
import contextlib
import functools
import itertools
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import threading
import time
import urllib.request
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import pipeline
from benchmarks import load
from benchmarks.load import BASE64, FLOATS, HOST, Load, Tally
from benchmarks.parts import seconds
from pipeline.serving import server
from pipeline.serving.app import Service
from pipeline.serving.limits import Limits
from pipeline.serving.model import Results, served_model

_PER_REQUEST = 32
_OVERLOAD = 10.5  # times what the server carries: a little over ten, since the count is of requests that came back
_LARGER = 4  # one event loop may not even refuse so many requests, so the same load also comes in larger ones
_START_SECONDS = 180
_LIBRARY_SETTINGS = [(64, 1), (256, 1), (256, 2)]  # its batch size, and how many threads may call it at once


def serve_library(engine: Path, folder: Path, listener: socket.socket, setting: Any) -> None:
    """Our server, queue and batches, with `encode` in FP16 in place of our tokenising and engine."""
    import torch
    from sentence_transformers import SentenceTransformer

    library = SentenceTransformer(str(folder))
    library = library.half() if torch.cuda.is_available() else library
    turns = {threads: threading.Semaphore(threads) for _, threads in _LIBRARY_SETTINGS}

    def answer(inputs: Sequence[tuple[str]], _: object) -> Results:
        size, threads = _LIBRARY_SETTINGS[setting.value]
        with turns[threads]:
            vectors = library.encode([text for (text,) in inputs], batch_size=size, convert_to_tensor=True)
            return Results(vectors.float().cpu().numpy(), [1] * len(inputs), [False] * len(inputs))

    with served_model(engine, str(folder)) as model:
        library.max_seq_length = model.longest
        answer([("a warm start " * words,) for words in (1, 100)], None)
        model.answer = answer
        server.run(Service(model, Limits()), listener)


def wait_for_health(port: int) -> None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.open(f"http://{HOST}:{port}/health", timeout=_START_SECONDS).close()


@contextlib.contextmanager
def our_server(engine: Path) -> Iterator[subprocess.Popen]:
    command = [sys.executable, "-m", "pipeline", "serve", str(engine), "--port", "0"]
    keyless = {name: value for name, value in os.environ.items() if not name.endswith("API_KEY")}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=keyless) as process:
        try:
            yield process
        finally:
            process.kill()


def port_of(process: subprocess.Popen) -> int:
    for line in process.stderr:
        print(line, end="")
        if line.startswith("Serving "):
            threading.Thread(target=sys.stderr.writelines, args=[process.stderr], daemon=True).start()
            return int(line.rpartition(":")[2])
    raise SystemExit("the server did not start")


def requests_of(texts: list[str], vectors: np.ndarray, size: int) -> list[tuple[list[str], np.ndarray]]:
    """Up to 64 requests, no two alike, each with its right answer."""
    draw = np.random.default_rng(0)
    rows = [draw.choice(len(texts), size, replace=size > len(texts)) for _ in range(64)]
    return [([texts[row] for row in each], vectors[each]) for each in rows]


def embed_rate(model: pipeline.TextModel, texts: list[str]) -> float:
    """The best of three calls, in passages a second."""
    return len(texts) / min(seconds([functools.partial(model.embed, texts)] * 3, 1))


class Phases:
    def __init__(self, pool: ProcessPoolExecutor, processes: int) -> None:
        self._pool, self._processes = pool, processes
        self.results: dict[str, Any] = {}

    def run(self, name: str, plan: Load, watched: psutil.Process | None = None) -> dict[str, Any]:
        """The connections and the rate are divided among the processes."""
        count = min(self._processes, plan.connections)
        share = replace(plan, connections=plan.connections // count, rate=plan.rate / count, start=time.time() + 0.3)
        jobs, memory = [self._pool.submit(load.run, share) for _ in range(count)], []
        while wait(jobs, timeout=0.25).not_done:
            if watched and time.time() < share.start + plan.warm_seconds + plan.seconds:
                memory.append(round(watched.memory_info().rss / 2**20))
        tally = sum((job.result() for job in jobs), Tally())
        found = {
            "texts a second": round(tally.timed_texts / plan.seconds, 1),
            "median ms": _milliseconds(tally.latencies, 50),
            "p99 ms": _milliseconds(tally.latencies, 99),
            "statuses": dict(tally.statuses),
            "wrong": tally.wrong,
            "least cosine": round(tally.least_cosine, 6),
        }
        if plan.rate:
            offered = round(tally.timed_requests / plan.seconds, 1)
            found |= {"requests a second": offered, "429 median ms": _milliseconds(tally.refusals, 50), "MiB": memory}
        print(f"{name}: {json.dumps(found)}")
        self.results[name] = found
        return found


def _milliseconds(times: list[float], percentile: int) -> float | None:
    return round(float(np.percentile(times, percentile)) * 1e3, 3) if times else None


def overload(phases: Phases, plan: Load, carried: float, watched: psutil.Process) -> None:
    """`carried` is in passages a second."""
    size = len(plan.requests[0][0])
    found = phases.run(f"overload, {size} passages a request", replace(plan, rate=_OVERLOAD * carried / size), watched)
    thirds = [f"{np.median(part):.0f}" for part in np.array_split(found["MiB"], 3) if len(part)]
    times = found["requests a second"] * size / carried
    print(f"At {times:.1f} times the load: {', then '.join(thirds)} MiB; {found['wrong']} wrong answers.")


def measure(arguments: argparse.Namespace, phases: Phases, ours: subprocess.Popen, theirs: int, setting: Any) -> None:
    articles = json.loads(arguments.squad.read_text(encoding="utf-8-sig"))["data"]
    paragraphs = [each for article in articles for each in article["paragraphs"]][: arguments.count]
    passages = [each["context"] for each in paragraphs]
    queries = [qa["question"] for each in paragraphs for qa in each["qas"]][:256]
    with warnings.catch_warnings(action="ignore"), pipeline.TextModel(arguments.engine) as model:
        lone = requests_of(queries, model.embed(queries), 1)
        vectors = model.embed(passages)
        bulk, larger = (requests_of(passages, vectors, times * arguments.per_request) for times in (1, _LARGER))
        wait_for_health(port := port_of(ours))
        with contextlib.suppress(OSError):  # its phases then fail, after ours
            wait_for_health(theirs)
        embed = embed_rate(model, list(itertools.islice(itertools.cycle(passages), arguments.count)))
    phases.results["embed"] = {"texts a second": round(embed, 1), "runs on": model.runs_on}
    print(f"embed on {model.runs_on}: {embed:,.0f} passages a second")

    unit, many = arguments.seconds, arguments.connections
    query, batches = Load(port, BASE64, lone, 1, unit / 4, unit / 2), Load(port, BASE64, bulk, many, unit / 2, unit)
    median = phases.run("one query, base64", query)["median ms"]
    phases.run("one query, floats", replace(query, path=FLOATS))
    rate = phases.run("passages, base64", batches)["texts a second"]
    floats = phases.run("passages, floats", replace(batches, path=FLOATS, warm_seconds=unit / 4))["texts a second"]
    phases.run("concurrent queries", replace(query, connections=many))
    print(f"One query: {median} ms. Passages: {rate / embed:.0%} of embed in base64, {floats / embed:.0%} as floats.")

    for requests, units in ((bulk, 1), (larger, 6)):
        flood = Load(port, BASE64, requests, 2 * Limits().requests, unit / 2, units * unit)
        overload(phases, flood, max(rate, 1), psutil.Process(ours.pid))
    ours.kill()

    rates = []
    for setting.value, (size, threads) in enumerate(_LIBRARY_SETTINGS):
        plan = replace(batches, port=theirs, warm_seconds=unit / 3)
        rates.append(phases.run(f"sentence-transformers, batch {size}, {threads} at once", plan)["texts a second"])
    setting.value = 0
    phases.run("sentence-transformers, one query", replace(query, port=theirs))
    if not max(rates):
        raise SystemExit("sentence-transformers answered nothing in time")
    print(f"x{rate / max(rates):.2f} against sentence-transformers at its best.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engine", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("squad", type=Path)
    parser.add_argument(
        "--seconds", type=float, default=1.8, help="of a throughput phase; the others are in proportion"
    )
    parser.add_argument("--count", type=int, default=19_200, help="passages in the timed call of embed")
    parser.add_argument("--per-request", type=int, default=_PER_REQUEST)
    parser.add_argument("--connections", type=int, default=64)
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    cores, spawn = len(os.sched_getaffinity(0)), multiprocessing.get_context("spawn")
    processes, setting = max(1, min(4, cores // 4)), spawn.RawValue("i", 0)
    with contextlib.ExitStack() as stack:
        with server.listening(HOST, 0) as listener:
            theirs = listener.getsockname()[1]
            library = spawn.Process(target=serve_library, args=(arguments.engine, arguments.model, listener, setting))
            library.start()
            stack.callback(library.kill)
        ours = stack.enter_context(our_server(arguments.engine))
        phases = Phases(pool := stack.enter_context(ProcessPoolExecutor(processes, spawn)), processes)
        wait([pool.submit(time.sleep, 0.2) for _ in range(processes)])  # starts them
        try:
            measure(arguments, phases, ours, theirs, setting)
        finally:
            if arguments.json:
                arguments.json.write_text(json.dumps({"cores": cores} | phases.results, indent=1))


if __name__ == "__main__":
    main()
