"""Times an engine as users run it: NumPy in, NumPy out, one call at a time."""

import itertools
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.artifact.manifest import LOWERED, Manifest
from pipeline.backends import direct
from pipeline.passes.io.reading import read_model
from pipeline.plugins.native import host, library
from pipeline.runtime import cuda
from pipeline.runtime.chain import Chain
from pipeline.runtime.staging import Staging
from pipeline.session import Session
from pipeline.validation.feeds import make_feed

Results = dict[str, Any]
_WARM_UP_CALLS = 12  # enough for the shape to get its CUDA graph
_FEWEST_CALLS = 20


def _latencies(session: Session, feeds: dict[str, np.ndarray], seconds: float) -> np.ndarray:
    for _ in range(_WARM_UP_CALLS):
        session.run(feeds)
    ends = [time.perf_counter()]
    while ends[-1] - ends[0] < seconds or len(ends) <= _FEWEST_CALLS:
        session.run(feeds)
        ends.append(time.perf_counter())
    return np.diff(ends)


def _milliseconds_by_plugin(
    folder: Path, feeds: list[dict[str, np.ndarray]], device: cuda.Device
) -> list[dict[str, float]]:
    """Through the direct backend, whatever the engine's: both run the same plugins."""
    if not (folder / library.NAME).exists():
        return [{} for _ in feeds]
    model = read_model(folder / LOWERED)
    totals: list[dict[str, float]] = []
    ops = {node.name: node.op for node in model.graph.nodes}
    with device:
        stages, stream = direct.stages_of(model, host.Library(folder / library.NAME), device), cuda.Stream(device)
        for known in map(dict, feeds):
            totals.append(total := defaultdict[str, float](float))
            for stage in stages:
                if not isinstance(stage, Chain):
                    known |= stage(known) if callable(stage) else {}
                    continue
                known |= (staging := Staging(stage, device)).run_arrays(known, stream.handle)
                for name, taken in stage.seconds_by_node(stream.handle).items():
                    total[ops[name]] += 1000 * taken
                del staging  # its buffers were in use until here
    return totals


def bench(folder: Path, batches: Sequence[int], lengths: Sequence[int], seconds: float) -> Results:
    """Every batch size with every length, without padding. The defaults span the engine's usual profile."""
    manifest, device = Manifest.load(folder), cuda.device_at(0)
    signature, (most, longest) = manifest.signature, manifest.usual_profile
    batches = batches or ([most] if signature.fixed(0) else sorted({1, min(8, most), most}))
    lengths = lengths or [signature.fixed(1) or min(128, longest)]
    shapes = list(itertools.product(batches, lengths))
    for shape in shapes:
        signature.require_shapes([each.shape_at(*shape) for each in signature.inputs], manifest.profiles)
    feeds = [make_feed(signature, *shape, ("none",)) for shape in shapes]

    with device:
        idle = cuda.used_memory()
    with Session(folder) as session:
        latencies = [_latencies(session, feed.arrays, seconds) for feed in feeds]
        with device:
            memory = cuda.used_memory() - idle
    by_plugin = _milliseconds_by_plugin(folder, [feed.arrays for feed in feeds], device)
    rows = [
        {
            "batch": feed.real.shape[0],
            "sequence": feed.real.shape[1],
            "calls": len(times),
            "latency_ms": {f"p{share}": float(np.percentile(times, share)) * 1000 for share in (50, 90, 99)},
            "sequences_per_second": len(feed.real) / float(times.mean()),
            "tokens_per_second": feed.real.size / float(times.mean()),
            "plugin_ms": dict(plugins),
        }
        for feed, times, plugins in zip(feeds, latencies, by_plugin, strict=True)
    ]
    engine = {"gpu": device.name, "backend": manifest.backend, "precision": manifest.precision}
    return {**engine, "gpu_memory_mib": memory / 2**20, "shapes": rows}
