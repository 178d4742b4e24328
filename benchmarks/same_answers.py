"""Compares real sparse and multi-vector models with sentence-transformers, through an export and through an engine.

    python -m benchmarks.same_answers [MODEL ...]

Without a GPU, the engine's graph and its 16-bit weights run on the CPU.
"""

import argparse
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import sentence_transformers

import pipeline
from pipeline.settings import Settings
from pipeline.stages.export import export

MODELS = {
    "colbert-ir/colbertv2.0": ("auto", "MultiVectorEncoder"),
    "google-bert/bert-base-uncased": ("sparse-embedding", "SparseEncoder"),
    "sentence-transformers/all-MiniLM-L6-v2": ("auto", "SentenceTransformer"),
}
_SENTENCES = (Path(pipeline.__file__).parent / "validation/sentences.txt").read_text(encoding="utf-8").splitlines()
_TEXTS = [*_SENTENCES, " ".join(_SENTENCES[:9])]
_LEAST_COSINES = {"export": 0.99999, "engine": 0.999}


def vectors_of(answer: dict[str, Any], wanted: Any) -> tuple[np.ndarray, np.ndarray]:
    if "indices" not in answer:
        return np.atleast_2d(*answer.values()), np.atleast_2d(np.asarray(wanted))
    dense = np.zeros((1, len(wanted)))
    dense[0, answer["indices"]] = answer["values"]
    return dense, wanted.to_dense().numpy()[None]


def compare(path: Path, wanted: dict[str, Any]) -> tuple[float, float, int]:
    """The least cosine, the largest difference, and the number of vectors."""
    with pipeline.TextModel(path) as model, warnings.catch_warnings(action="ignore"):
        pairs = [
            vectors_of(*pair)
            for name, own in wanted.items()
            for pair in zip(model.run(_TEXTS, prompt_name=name), own, strict=True)
        ]
    if any(ours.shape != theirs.shape for ours, theirs in pairs):
        sys.exit(f"{path} gives another number of vectors than the library")
    ours, theirs = (np.concatenate(side).astype(float) for side in zip(*pairs, strict=True))
    cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    return cosines.min(), np.abs(ours - theirs).max(), len(ours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(MODELS)}")
    passed = True
    for name in parser.parse_args().models or MODELS:
        task, kind = MODELS[name]
        library = getattr(sentence_transformers, kind)(name, device="cpu")
        wanted = {"query": library.encode_query(_TEXTS), "document": library.encode_document(_TEXTS)}
        with tempfile.TemporaryDirectory() as work:
            export(name, exported := Path(work) / "model.onnx", Settings(task=task))
            engine = pipeline.compile(exported, Path(work) / "engine", batch_size=4, sequence_length=192)
            for label, path in (("export", exported), ("engine", engine)):
                cosine, difference, count = compare(path, wanted)
                print(f"{name}, {label}: {count} vectors, least cosine {cosine:.7f}, off by at most {difference:.1g}")
                passed &= cosine >= _LEAST_COSINES[label]
    sys.exit(not passed)


if __name__ == "__main__":
    main()
