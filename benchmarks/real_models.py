"""Takes well-known models through export, fuse and build, and compares the fused file with PyTorch on real text.

python -m benchmarks.real_models [NAME ...]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer

from pipeline import Session
from pipeline.artifact.inspection import inspect
from pipeline.settings import Settings
from pipeline.stages.build import build
from pipeline.stages.export import export
from pipeline.stages.fuse import fuse

READY_EXPORTS = {"Xenova/all-MiniLM-L6-v2": "sentence-transformers/all-MiniLM-L6-v2"}
MODELS = [
    *("google-bert/bert-base-uncased", "google-bert/bert-large-uncased", "dslim/bert-base-NER"),
    *("deepset/bert-base-cased-squad2", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"),
    *("distilbert/distilbert-base-cased-distilled-squad", "cross-encoder/ms-marco-MiniLM-L6-v2"),
    *("sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2", "sentence-transformers/all-mpnet-base-v2"),
    *READY_EXPORTS,
]
TEXTS = (Path(__file__).parent.parent / "pipeline/validation/sentences.txt").read_text(encoding="utf-8").splitlines()


@torch.no_grad()
def largest_difference(name: str, fused: Path) -> float:
    session = Session(fused)
    feeds = transformers.AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt")
    found = session.run({key: feeds[key].numpy() for key in session.input_names})
    if "sentence_embedding" in found:
        wanted = {"sentence_embedding": SentenceTransformer(name, device="cpu").encode(TEXTS)}
    else:
        architecture = transformers.AutoConfig.from_pretrained(name).architectures[0]
        kind = "AutoModel" if "last_hidden_state" in found else architecture
        wanted = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)(**feeds)
    return max(float(np.abs(found[key] - np.asarray(wanted[key])).max()) for key in found)


def main() -> None:
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as work:
            exported, fused, engine = (Path(work) / file for file in ("model.onnx", "fused.onnx", "engine"))
            if name in READY_EXPORTS:
                exported = Path(hf_hub_download(name, "onnx/model.onnx"))
            else:
                export(name, exported, Settings())
            fuse(exported, fused, Settings(strict=True))
            build(fused, engine, Settings(batch_size=(2,), sequence_length=(128,)))
            standard = sum(sum(inspect(path)["standard_nodes"].values()) for path in (fused, engine))
            difference = largest_difference(READY_EXPORTS.get(name, name), fused)
            print(f"{name:50} {standard} standard nodes, largest difference from PyTorch {difference:.1e}", flush=True)


if __name__ == "__main__":
    main()
