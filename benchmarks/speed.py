"""Times engines beside the alternatives, on one GPU in one run.

    python -m benchmarks.speed [CASE | SIZE ...] [--torch-compile] [--precision bf16]... [--prepare] [--json FILE]

A case is SIZE-BATCHxSEQUENCE. With `-squad`, rows have the lengths in squad-lengths.txt.
A size alone stands for its sixteen odd shapes.

With --prepare it builds the engines and fills torch.compile's cache in parallel processes, and times nothing.
The same command without that flag then takes seconds a case.
"""

import argparse
import functools
import itertools
import json
import multiprocessing
import os
import time
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from contextlib import ExitStack
from pathlib import Path

import torch
from transformers import AutoModel

import pipeline
from benchmarks import engines, models, pre_norm, pre_norm_yardstick, rivals, yardstick

CASES = [
    *("mini-1x32", "mini-256x128", "base-1x128", "base-1x384", "base-8x128", "base-32x128", "base-128x128"),
    *("base-32x384", "base-64x384-squad", "large-1x128", "large-256x384-squad"),
    *("modern-1x128", "modern-32x512", "modern-64x384-squad", "modern-4x8192"),
    *("qwen-1x32", "qwen-32x512", "qwen-64x384-squad", "qwen-2x8192"),
    *("m3-8x2048", "m3-2x8192", "gemma-1x128", "gemma-32x512", "deberta-1x128", "deberta-32x512"),
]
_ODD_SHAPES = [f"{batch}x{sequence}" for batch in (2, 3, 17, 50) for sequence in (20, 77, 200, 512)]
_ONLY_COMPILED = ("gemma", "deberta")  # their yardstick is torch.compile
_LENGTHS = Path(__file__).with_name("squad-lengths.txt")


def cases_of(name: str) -> list[str]:
    return [f"{name}-{shape}" for shape in _ODD_SHAPES] if name in engines.SIZES else [name]


def size_of(case: str) -> str:
    return case.split("-")[0]


def shape_of(case: str) -> tuple[int, ...]:
    return tuple(map(int, case.split("-")[1].split("x")))


def feeds_of(case: str, device: str = "cuda") -> dict[str, torch.Tensor]:
    batch, sequence = shape_of(case)
    squad = [int(n) for line in _LENGTHS.read_text().splitlines() if not line.startswith("#") for n in line.split()]
    lengths = torch.tensor(squad[:batch] if case.endswith("-squad") else [sequence] * batch)
    ids = torch.randint(1000, 30000, (batch, sequence), generator=torch.Generator().manual_seed(0))
    feeds = {"input_ids": ids, "attention_mask": torch.arange(sequence) < lengths[:, None], "token_type_ids": ids * 0}
    return {name: tensor.long().to(device) for name, tensor in feeds.items()}


@functools.lru_cache(1)
def _library_model(size: str, dtype: torch.dtype) -> torch.nn.Module:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return models.sharpen(AutoModel.from_config(models.config_of(size), dtype=dtype))


def _has_compiled_parts(size: str, arguments: argparse.Namespace) -> bool:
    return arguments.torch_compile or size in pre_norm.SIZES or size in _ONLY_COMPILED


def _library_times(case: str, arguments: argparse.Namespace) -> dict[str, float]:
    """The yardstick comes first."""
    size, feeds = size_of(case), feeds_of(case)
    dtype = torch.bfloat16 if arguments.precision[0] == "bf16" else torch.float16
    if size in pre_norm.SIZES and size not in _ONLY_COMPILED:
        return {"library": pre_norm_yardstick.library(pre_norm.SIZES[size], feeds["attention_mask"], dtype)}
    given, times = (_library_model(size, dtype), feeds["input_ids"], feeds["attention_mask"]), {}
    if size not in _ONLY_COMPILED:
        times["library"] = yardstick.library(*given)
        times |= {"library in FP8": yardstick.library(*given, fp8=True)} if "fp8" in arguments.precision else {}
    return times | ({"torch.compile": yardstick.compiled(*given)} if _has_compiled_parts(size, arguments) else {})


def _times(size: str, cases: list[str], arguments: argparse.Namespace) -> Iterator[tuple[str, dict[str, float]]]:
    names = ["bertfuse", *(f"bertfuse in {precision.upper()}" for precision in arguments.precision[1:])]
    with ExitStack() as stack:
        folders = (engines.engine_of(size, arguments.work, precision) for precision in arguments.precision)
        sessions = [stack.enter_context(pipeline.Session(folder)) for folder in folders]
        for case in cases:
            times = _library_times(case, arguments)
            feeds = {name: tensor for name, tensor in feeds_of(case).items() if name in sessions[0].input_names}
            for name, session in zip(names, sessions, strict=True):
                times[name] = yardstick.milliseconds(functools.partial(session.run, feeds))
            for name, time_it in rivals.installed().items() if size in models.SIZES else ():
                times[name] = time_it(engines.export_of(size, arguments.work), feeds)
            yield case, times


def _prepare(cases: list[str], arguments: argparse.Namespace) -> None:
    """A job that fails stops no other."""
    start, sizes = time.perf_counter(), dict.fromkeys(map(size_of, cases))
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        jobs: dict[Future, str] = {}
        for size, precision in itertools.product(sizes, arguments.precision):
            jobs[pool.submit(engines.engine_of, size, arguments.work, precision)] = f"{size} in {precision}"
        for case in cases:
            if _has_compiled_parts(size_of(case), arguments):
                jobs[pool.submit(_library_times, case, arguments)] = f"torch.compile for {case}"
        for job in as_completed(jobs):
            outcome = f"failed: {job.exception()!r}" if job.exception() else "ready"
            print(f"{time.perf_counter() - start:4.0f} s  {jobs[job]}: {outcome}", flush=True)
    for choice in Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).rglob("*.best_config"):
        choice.unlink()  # it was timed on a busy GPU
    if any(job.exception() for job in jobs):
        raise SystemExit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--torch-compile", action="store_true", help="also time torch.compile, which is slow to start")
    parser.add_argument("--precision", choices=("fp16", "bf16", "fp8", "int8"), action="append", help="repeatable")
    parser.add_argument("--prepare", action="store_true", help="do the slow part, and time nothing")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="processes for --prepare")
    parser.add_argument("--work", type=Path, default=Path("artifacts/benchmarks"))
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    arguments.precision = arguments.precision or ["fp16"]
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(arguments.work.resolve() / "torch.compile")

    results, cases = {}, [case for name in arguments.cases for case in cases_of(name)]
    if arguments.prepare:
        _prepare(cases, arguments)
        return
    for size in dict.fromkeys(map(size_of, cases)):
        for case, times in _times(size, [case for case in cases if size_of(case) == size], arguments):
            results[case], measure = times, next(iter(times.values()))
            ratios = " ".join(f"x{measure / ms:.2f}" for name, ms in times.items() if name.startswith("bertfuse"))
            listed = "  ".join(f"{name} {ms:.4f} ms" for name, ms in times.items())
            print(f"{case:20} {ratios}  {listed}", flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps({"gpu": torch.cuda.get_device_name(), "cases": results}, indent=1))


if __name__ == "__main__":
    main()
