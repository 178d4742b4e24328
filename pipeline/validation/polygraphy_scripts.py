"""Our feeds and our mask-aware comparison, for `polygraphy run`.

Give this file to --data-loader-script and --compare-func-script, and list the runner to judge first.
BERTFUSE_TARGET names the engine folder or fused file. It defaults to artifacts/engine.
"""

import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from pipeline.artifact.loading import Artifact
from pipeline.console import printable
from pipeline.passes.limits.run_cost import read_runnable
from pipeline.settings import ENGINE
from pipeline.validation.judge import Comparison
from pipeline.validation.suite import comparison_of, feeds_of


@functools.cache
def _comparison() -> Comparison:
    target = Artifact.at(Path(os.environ.get("BERTFUSE_TARGET", ENGINE)))
    export = target.reference
    original = functools.partial(read_runnable, export) if export and export.is_file() else None
    return comparison_of(target, feeds_of(target, on_gpu=False), original)


def load_data() -> Iterator[dict[str, np.ndarray]]:
    return (feed.arrays for feed in _comparison().feeds)


def compare_outputs(found: Mapping[str, np.ndarray], wanted: Mapping[str, np.ndarray]) -> Mapping[str, bool]:
    passed = _comparison()(found, wanted)
    for verdict in _comparison().verdicts[-len(passed) :]:
        print(printable(f"{verdict.output}, {verdict.feed}: {verdict.fault or 'agrees'}"))
    return passed
