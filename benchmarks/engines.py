"""The engines that benchmarks.speed times. What is in the work folder already is kept.

BERT's sizes go through the commands that a user runs. The others start as fused graphs, to save the time of an export.
"""

import fcntl
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

from benchmarks import models, pre_norm
from pipeline.artifact import tokenizer
from pipeline.calibration.calibration_cache import digest_of
from pipeline.passes.ir.model import Model
from pipeline.plugins.dtypes import EIGHT_BITS
from pipeline.settings import Settings
from pipeline.stages.build import build_into, engine_folder
from tests.graphs import Builder

SIZES = (*models.SIZES, *pre_norm.SIZES, "m3", "deberta")
_EXTENT = [[-8.0], [8.0]]  # of a GEMM's input, with these random weights


def _post_norm(size: str) -> Model:
    """It ends in a mean, so that the last layer must compute every token, as the library's does."""
    b, config = Builder(), models.config_of(size)
    hidden, heads, longest = config.hidden_size, config.num_attention_heads, config.max_position_embeddings
    if buckets := getattr(config, "position_buckets", None):
        x = b.words(hidden, pre_norm.WORDS, "layer")
        rows = buckets - make_log_bucket_position(torch.arange(1 - longest, longest), buckets, longest)
        bucket_of_distance = rows.clamp(0, 2 * buckets - 1).int().numpy()
    else:
        x = b.embedding(hidden, longest, pre_norm.WORDS, positions="ids", position_offset=1)
    mask = b.input("attention_mask")
    for _ in range(config.num_hidden_layers):
        terms = b.position_terms(heads, hidden // heads, longest, 2 * buckets) if buckets else {}
        if terms:
            terms["distance_buckets"].values = bucket_of_distance
        x = b.layer(x, heads, mask, **terms)
    return b.model(pooled=b.pool(x, "mean", mask))


def _write_calibration(fused: Model, precision: str, path: Path) -> None:
    """Every GEMM gets the same range, which takes no time to measure. Only the engine's speed means anything."""
    ranges = {node.name: _EXTENT for node in fused.graph.nodes}
    cache = {"format": 2, "model": digest_of(fused), "precision": precision, "ranges": ranges, "in_fp16": [], "loss": 0}
    path.write_text(json.dumps(cache))


def _build_from_graph(size: str, engine: Path, precision: str) -> None:
    """For 32,768 tokens at a time, in sequences as long as the model takes."""
    if recipe := pre_norm.SIZES.get(size):
        fused = pre_norm.fused(recipe)
        fused.metadata[tokenizer.CONFIG_KEY] = json.dumps({"model_max_length": recipe.longest})
    else:
        fused = _post_norm(size)
    settings = Settings(precision=precision, batch_size=(64,))
    if precision in EIGHT_BITS:
        _write_calibration(fused, precision, cache := engine.with_suffix(".json"))
        settings = Settings(precision=precision, batch_size=(64,), calib_path=str(cache), min_cosine=0.5)
    with engine_folder(engine) as folder:
        build_into(folder, fused, None, settings)


def export_of(size: str, work: Path) -> Path:
    """Engines of several precisions may ask for it at once."""
    export = work / size / "model.onnx"
    with export.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not export.exists():
            models.save(size, export.parent)
            subprocess.run([sys.executable, "-m", "pipeline", "export", export.parent, "-o", export], check=True)
    return export


def _build_from_export(export: Path, engine: Path, precision: str) -> None:
    options = [f"--{precision}", "-b", "256", "-o", engine]
    if precision in EIGHT_BITS:
        ids, examples = np.random.default_rng(0).integers(1000, pre_norm.WORDS, (8, 64)), engine.with_suffix(".npz")
        np.savez(examples, input_ids=ids, attention_mask=np.ones_like(ids), token_type_ids=np.zeros_like(ids))
        options += ["--calib", examples, "--accuracy-budget", "1"]
    subprocess.run([sys.executable, "-m", "pipeline", "build", export, *options], check=True)


def engine_of(size: str, work: Path, precision: str) -> Path:
    engine = work / size / precision
    engine.parent.mkdir(parents=True, exist_ok=True)
    if engine.exists():
        return engine
    if size in models.SIZES:
        _build_from_export(export_of(size, work), engine, precision)
    else:
        _build_from_graph(size, engine, precision)
    return engine
