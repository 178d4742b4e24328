"""Time and peak memory of `fuse` beside onnxruntime's optimizer, as whole processes, and how `fuse` grows with depth.

python -m benchmarks.fuse_cost BERT_BASE.onnx
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_RUNS = 5
_DEPTHS = (12, 60, 120)
# opt_level=0 skips onnxruntime's own graph passes, which makes this its fastest and smallest setting.
_OPTIMIZER = """import sys
from onnxruntime.transformers import fusion_options, optimizer
options = fusion_options.FusionOptions("bert")
options.enable_shape_inference = {infer}
model = optimizer.optimize_model(sys.argv[1], "bert", 12, 768, options, opt_level={level})
model.save_model_to_file(sys.argv[2])"""
_DEEP_MODEL = """import sys
from transformers import BertConfig, BertModel
from benchmarks.models import sharpen
sizes = dict(vocab_size=200, hidden_size=64, num_attention_heads=2, intermediate_size=128)
sharpen(BertModel(BertConfig(num_hidden_layers=int(sys.argv[1]), **sizes))).save_pretrained(sys.argv[2])"""


def cost(label: str, output: Path, *arguments: object) -> None:
    seconds, megabytes = [], []
    for _ in range(_RUNS):
        output.unlink(missing_ok=True)
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, *map(str, arguments), output], stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds.append(time.perf_counter() - start)
        megabytes.append(usage.ru_maxrss / 1024)
        if status:
            raise SystemExit(f"{label} failed")
    print(f"{label:58}{statistics.median(seconds):6.2f} s{statistics.median(megabytes):7.0f} MiB", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        output = folder / "out.onnx"
        cost("bertfuse fuse", output, "-m", "pipeline", "fuse", sys.argv[1], "-o")
        for level, infer in ((None, True), (0, True), (0, False)):
            script = _OPTIMIZER.format(level=level, infer=infer)
            cost(f"onnxruntime, opt_level={level}, shape inference {infer}", output, "-c", script, sys.argv[1])
        for depth in _DEPTHS:
            subprocess.run(
                [sys.executable, "-c", _DEEP_MODEL, str(depth), folder / "hf"], check=True, capture_output=True
            )
            export = [sys.executable, "-m", "pipeline", "export", folder / "hf", "-o", folder / "deep.onnx"]
            subprocess.run(export, check=True, capture_output=True)
            cost(
                f"bertfuse fuse, {depth} narrow layers",
                output,
                "-m",
                "pipeline",
                "fuse",
                "--strict",
                folder / "deep.onnx",
                "-o",
            )


if __name__ == "__main__":
    main()
