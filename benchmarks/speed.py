"""Times engines beside the alternatives, on one GPU in one run.

    python -m benchmarks.speed [CASE | SIZE ...] [--torch-compile] [--precision bf16] [--json FILE]

A case is SIZE-BATCHxSEQUENCE. With `-squad`, rows have the lengths in squad-lengths.txt.
A size alone stands for its sixteen odd shapes.
"""

import argparse
import functools
import itertools
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from transformers import BertModel

import pipeline
from benchmarks import models, pre_norm, pre_norm_yardstick, rivals, yardstick

CASES = [
    *("mini-1x32", "mini-256x128", "base-1x128", "base-1x384", "base-8x128", "base-32x128", "base-128x128"),
    *("base-32x384", "base-64x384-squad", "large-1x128", "large-256x384-squad"),
    *("modern-1x128", "modern-32x512", "modern-64x384-squad", "modern-4x8192"),
    *("qwen-1x32", "qwen-32x512", "qwen-64x384-squad", "qwen-2x8192"),
]
_ODD_SHAPES = [f"{batch}x{sequence}" for batch in (2, 3, 17, 50) for sequence in (20, 77, 200, 512)]
_LENGTHS = Path(__file__).with_name("squad-lengths.txt")


def cases_of(name: str) -> list[str]:
    return [f"{name}-{shape}" for shape in _ODD_SHAPES] if name in models.SIZES | pre_norm.SIZES else [name]


def shape_of(case: str) -> tuple[int, ...]:
    return tuple(map(int, case.split("-")[1].split("x")))


def feeds_of(case: str, device: str = "cuda") -> dict[str, torch.Tensor]:
    batch, sequence = shape_of(case)
    squad = [int(n) for line in _LENGTHS.read_text().splitlines() if not line.startswith("#") for n in line.split()]
    lengths = torch.tensor(squad[:batch] if case.endswith("-squad") else [sequence] * batch)
    ids = torch.randint(1000, 30000, (batch, sequence), generator=torch.Generator().manual_seed(0))
    feeds = {"input_ids": ids, "attention_mask": torch.arange(sequence) < lengths[:, None], "token_type_ids": ids * 0}
    return {name: tensor.long().to(device) for name, tensor in feeds.items()}


def prepare(size: str, work: Path, precision: str) -> tuple[Path, Path]:
    """The export and the engine, made by the commands that a user runs. What is in `work` already is kept."""
    folder, export, engine = work / size, work / size / "model.onnx", work / size / precision
    if not export.exists():
        models.save(size, folder)
        subprocess.run([sys.executable, "-m", "pipeline", "export", folder, "-o", export], check=True)
    if not engine.exists():
        options = [f"--{precision}", "-b", "256", "-o", engine]
        if precision in ("fp8", "int8"):
            examples = {name: tensor.numpy() for name, tensor in feeds_of(f"{size}-8x64", "cpu").items()}
            np.savez(folder / "examples.npz", **examples)
            options += ["--calib", folder / "examples.npz", "--accuracy-budget", "1"]
        subprocess.run([sys.executable, "-m", "pipeline", "build", export, *options], check=True)
    return export, engine


def _library_type(arguments: argparse.Namespace) -> torch.dtype:
    return torch.bfloat16 if arguments.precision == "bf16" else torch.float16


def _bert_times(size: str, cases: list[str], arguments: argparse.Namespace) -> Iterator[tuple[str, dict[str, float]]]:
    export, engine = prepare(size, arguments.work, arguments.precision)
    model = BertModel.from_pretrained(export.parent).to("cuda", _library_type(arguments))
    with pipeline.Session(engine) as session:
        for case in cases:
            feeds = feeds_of(case)
            given = model, feeds["input_ids"], feeds["attention_mask"]
            times = {"library": yardstick.library(*given)}
            times["bertfuse"] = yardstick.milliseconds(functools.partial(session.run, feeds))
            times |= {"library in FP8": yardstick.library(*given, fp8=True)} if arguments.precision == "fp8" else {}
            times |= {"torch.compile": yardstick.compiled(*given)} if arguments.torch_compile else {}
            yield case, times | {name: time_it(export, feeds) for name, time_it in rivals.installed().items()}


def _pre_norm_times(
    size: str, cases: list[str], arguments: argparse.Namespace
) -> Iterator[tuple[str, dict[str, float]]]:
    def engine_of(case: str) -> Path:
        return pre_norm.engine_for(size, shape_of(case)[1], arguments.work, arguments.precision)

    for engine, alike in itertools.groupby(cases, engine_of):
        with pipeline.Session(engine) as session:
            for case in alike:
                feeds = {name: tensor for name, tensor in feeds_of(case).items() if name != "token_type_ids"}
                ms = pre_norm_yardstick.library(pre_norm.SIZES[size], feeds["attention_mask"], _library_type(arguments))
                yield case, {"library": ms, "bertfuse": yardstick.milliseconds(functools.partial(session.run, feeds))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--torch-compile", action="store_true", help="also time torch.compile, which is slow to start")
    parser.add_argument("--precision", choices=("fp16", "bf16", "fp8", "int8"), default="fp16")
    parser.add_argument("--work", type=Path, default=Path("artifacts/benchmarks"))
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()

    results, cases = {}, [case for name in arguments.cases for case in cases_of(name)]
    for size in dict.fromkeys(case.split("-")[0] for case in cases):
        timed = _pre_norm_times if size in pre_norm.SIZES else _bert_times
        for case, times in timed(size, [case for case in cases if case.split("-")[0] == size], arguments):
            results[case] = times
            listed = "  ".join(f"{name} {ms:.4f} ms" for name, ms in times.items())
            print(f"{case:20} x{times['library'] / times['bertfuse']:.2f}  {listed}", flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps({"gpu": torch.cuda.get_device_name(), "cases": results}, indent=1))


if __name__ == "__main__":
    main()
