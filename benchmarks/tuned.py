"""Times an encoder in FP16 on this GPU, with the default GEMM tiles and with those that `build --tune` finds.

    python -m benchmarks.tuned [--hidden 768] [--kernels-of sm_89]

With --kernels-of, this GPU runs the kernels of an older one. That tests the tuner, not the older GPU.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.time_tiles import HEADS, LAYERS, ROWS, SEQUENCE, Engine, encoder_of
from pipeline.passes.ir.model import Model
from pipeline.plugins.architecture import Architecture
from pipeline.plugins.launches import tiles
from pipeline.plugins.launches.attaching import attach_kernels
from pipeline.plugins.native import host
from pipeline.runtime import cuda
from pipeline.stages import tuning
from tests.graphs import open_library

LARGEST = ROWS[-1] // SEQUENCE, SEQUENCE
_ROUNDS, _BURST_SECONDS = 5, 0.004


def compare(model: Model, target: Architecture, choices: dict[str, tiles.Winner], library: host.Library) -> None:
    """Prints microseconds a layer for each way to choose tiles."""
    device = cuda.device_at(0)
    stream, engines = cuda.Stream(device), []
    for choose in choices.values():
        attach_kernels(graph := model.copy().graph, target, *LARGEST, choose=choose)
        engines.append(Engine(graph, library, device, stream.handle))
    print(f"{'tokens':>8}", *(f"{name + ', us':>14}" for name in choices))
    for rows in ROWS:
        repeats = max(round(_BURST_SECONDS / engines[0].seconds(rows)), 1)
        # In turns, since the GPU's clock drifts.
        rounds = [[engine.seconds(rows, repeats) for engine in engines] for _ in range(_ROUNDS)]
        print(f"{rows:8}", *(f"{each * 1e6 / LAYERS:14.1f}" for each in np.median(rounds, 0)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hidden", type=int, choices=HEADS, default=768)
    parser.add_argument("--kernels-of", metavar="ARCH")
    arguments = parser.parse_args()

    model, device = encoder_of(arguments.hidden), cuda.device_at(0)
    features = Architecture.named(arguments.kernels_of or device.arch).features
    target = replace(Architecture.named(device.arch), features=features, counted_processors=device.processors)
    with tempfile.TemporaryDirectory() as folder, device:
        library, timings = open_library(Path(folder)), tuning.TimingCache(Path(folder) / "timings.json", tuning=True)
        start = time.monotonic()
        tuning.tune(timings, model.graph, target, LARGEST, library, lambda *_: None)
        print(f"{device.name}, kernels for sm_{features}: tuned in {time.monotonic() - start:.0f} s")
        compare(model, target, {"default": lambda *_: None, "tuned": timings.winner}, library)


if __name__ == "__main__":
    main()
