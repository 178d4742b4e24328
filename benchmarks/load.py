"""A load generator for a server on this machine. It checks every answer, and stops by the clock."""

import asyncio
import base64
import itertools
import random
import re
import resource
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import orjson
import uvloop

HOST = "127.0.0.1"
BASE64, FLOATS = "/v1/embeddings", "/embed"
_LEAST_COSINE = 0.999  # FP16 in batches of other shapes stays above it, and another text's vector is far below
_DRAIN_SECONDS = 15  # for the answers that are due when the time is up
_MOST_REQUESTS = 200_000
_LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class Load:
    port: int
    path: str
    requests: list[tuple[list[str], np.ndarray]]  # texts, and their embeddings
    connections: int
    warm_seconds: float
    seconds: float
    rate: float = 0  # requests a second. At 0, each connection sends as soon as it has its answer.
    start: float = 0  # by time.time(), so that processes start together


@dataclass
class Tally:
    statuses: Counter[str] = field(default_factory=Counter)
    latencies: list[float] = field(default_factory=list)
    refusals: list[float] = field(default_factory=list)
    timed_requests: int = 0  # answered or refused after the warm-up and before the end
    timed_texts: int = 0  # answered in that time
    wrong: int = 0
    least_cosine: float = 1.0

    def __add__(self, other: "Tally") -> "Tally":
        sums = {name: value + getattr(other, name) for name, value in vars(self).items()}
        return Tally(**sums | {"least_cosine": min(self.least_cosine, other.least_cosine)})


def _message(path: str, texts: list[str]) -> bytes:
    body = orjson.dumps({"inputs": texts} if path == FLOATS else {"input": texts, "encoding_format": "base64"})
    head = f"POST {path} HTTP/1.1\r\nHost: {HOST}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n".encode() + body


def _least_cosine(path: str, body: bytes, wanted: np.ndarray) -> float:
    answer = orjson.loads(body)
    if path == BASE64:
        answer = [np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in answer["data"]]
    if (found := np.array(answer, np.float32)).shape != wanted.shape:
        return -1.0
    cosines = (found * wanted).sum(1) / np.linalg.norm(found, axis=1) / np.linalg.norm(wanted, axis=1)
    return float(np.nan_to_num(cosines, nan=-1).min())


async def _connection(load: Load, messages: list[bytes], turns: Iterator[int], tally: Tally) -> None:
    """With a rate, it takes the next free turn and waits for that turn's time."""
    begin, draw, writer = load.start + load.warm_seconds, random.Random(), None
    try:
        for turn in turns:
            if (due := load.start + (turn / load.rate if load.rate else 0)) > (end := begin + load.seconds):
                return
            if (early := due - time.time()) > 0:
                await asyncio.sleep(early)
            if time.time() > end:
                return
            if writer is None:
                reader, writer = await asyncio.open_connection(HOST, load.port, limit=1 << 22)
            index, sent = draw.randrange(len(messages)), time.perf_counter()
            writer.write(messages[index])
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(_LENGTH.search(head)[1]))
            took, is_timed = time.perf_counter() - sent, begin <= time.time() <= end
            tally.statuses[status := head[9:12].decode()] += 1
            tally.timed_requests += is_timed
            if status == "200":
                texts, wanted = load.requests[index]
                cosine = _least_cosine(load.path, body, wanted)
                tally.wrong += cosine < _LEAST_COSINE
                tally.least_cosine = min(tally.least_cosine, cosine)
                tally.timed_texts += len(texts) * is_timed
                tally.latencies += [took] * is_timed
            elif status == "429":
                tally.refusals.append(took)
    except (OSError, EOFError) as error:
        tally.statuses[type(error).__name__] += 1
    finally:
        if writer:
            writer.close()


async def _run(load: Load) -> Tally:
    messages, tally = [_message(load.path, texts) for texts, _ in load.requests], Tally()
    turns = itertools.islice(itertools.count(), _MOST_REQUESTS)
    tasks = [asyncio.create_task(_connection(load, messages, turns, tally)) for _ in range(load.connections)]
    done, late = await asyncio.wait(tasks, timeout=load.warm_seconds + load.seconds + _DRAIN_SECONDS)
    for task in done:
        task.result()
    tally.statuses.update(["unanswered"] * len(late))
    return tally


def run(load: Load) -> Tally:
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    return uvloop.run(_run(load))
