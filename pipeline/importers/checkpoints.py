"""Reads the checkpoints of NVIDIA's demoBERT builder: TensorFlow, a PyTorch state dict, or ONNX as named weights."""

import functools
import itertools
import json
import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from pipeline.console import say
from pipeline.importers.sources import require_few_layers
from pipeline.passes.io.reading import read_initializers
from pipeline.passes.quantised.qdq import Range
from pipeline.passes.quantised.trained import widest
from pipeline.plugins.errors import BertfuseError, first_line
from pipeline.settings import Settings

CONFIG = "bert_config.json"
_ENDINGS = (".index", ".pt", ".pth", ".bin", ".onnx")
# Optimiser slots, the heads of pre-training, buffers, and what quantisation and pruning tools add.
_UNUSED = re.compile(
    r"adam|lamb|global_step|loss_scale|good_steps|bad_steps|beta\d_power|^cls[./](predictions|seq_relationship)"
    r"|position_ids$|token_type_ids$|_amax$|_mask$",
    re.IGNORECASE,
)
_RENAMES = [
    (r"^(module\.)+", ""),
    (r"^cls\.squad\.output_weights$", "qa_outputs.weight"),
    (r"^cls\.squad\.output_bias$", "qa_outputs.bias"),
    (r"^(?=embeddings|encoder|pooler)", "bert."),
    (r"layer_(\d+)", r"layer.\1"),
    (r"dense_act", "dense"),
    (r"\.(kernel|gamma)$", ".weight"),
    (r"\.beta$", ".bias"),
    (r"_embeddings$", "_embeddings.weight"),
]
# The quantisers on GEMMs' inputs, after renaming, with what they serve.
_LAYER, _INPUT = r"bert\.encoder\.layer\.(\d+)\.", r"\._?input_quantizer\._amax"
_PROJECTIONS = ("query", "key", "value")
_QUANTISERS = [
    (_LAYER + rf"attention\.self\.({'|'.join(_PROJECTIONS)})" + _INPUT, r"l\1_\2"),
    (_LAYER + r"attention\.output\.dense" + _INPUT, r"l\1_attention_output_dense"),
    (_LAYER + r"(intermediate|output)\.dense" + _INPUT, r"l\1_\2_dense"),
    (r"bert\.pooler\.dense" + _INPUT, "bert_pooler_dense"),
    (r"qa_outputs" + _INPUT, "cls_squad_output"),
    (r"bert\.encoder\.final_input_quantizer\._amax", "final"),
]
# In a process of its own: TensorFlow is slow to import, noisy, and brings a second LLVM.
_NO_TENSORFLOW = 3  # an exit status
_TENSORFLOW_TO_NUMPY = f"""import sys, numpy
try:
    import tensorflow
except Exception as error:
    print(repr(error), file=sys.stderr)
    sys.exit({_NO_TENSORFLOW})
reader = tensorflow.train.load_checkpoint(sys.argv[1])
floats = [name for name, dtype in reader.get_variable_to_dtype_map().items() if dtype.is_floating]
numpy.savez(sys.argv[2], **{{name: numpy.float32(reader.get_tensor(name)) for name in floats}})"""


def find(name: str, settings: Settings) -> Path | None:
    """The checkpoint that this names, unless it is a HuggingFace model. TensorFlow's is known by its index file."""
    path = Path(name)
    if path.is_dir():
        if (path / "config.json").exists() or not (path / CONFIG).exists():
            return None
        found = sorted(file for file in path.iterdir() if file.suffix in _ENDINGS)
        if len(found) != 1:
            raise BertfuseError(f"{path} holds {len(found)} checkpoints {[file.name for file in found]}: name one file")
        return found[0]
    index = Path(re.sub(r"(\.data-\d+-of-\d+|\.meta|\.index)$", "", name) + ".index")
    if index.is_file():
        return index
    if path.is_file() and not (Path(settings.config_dir or path.parent) / CONFIG).is_file():
        raise BertfuseError(
            f"{path} is a file, and there is no {CONFIG} in {settings.config_dir or path.parent}. For a checkpoint, "
            "give that file's folder with --config-dir. For a HuggingFace model give its folder, and for a whole ONNX "
            "graph use `fuse`"
        )
    return path if path.is_file() else None


def _from_tensorflow(index: Path) -> dict[str, np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder) / "weights.npz"
        command = [sys.executable, "-P", "-c", _TENSORFLOW_TO_NUMPY, str(index.with_suffix("")), str(archive)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode == _NO_TENSORFLOW:
            raise BertfuseError(
                f"{index} needs TensorFlow, which does not import here ({done.stderr.strip().splitlines()[-1]}): "
                "`pip install '.[tensorflow]'` in the checkout adds it, with a NumPy that suits it"
            )
        if done.returncode:
            raise BertfuseError(f"TensorFlow cannot read {index}: {done.stderr.strip().splitlines()[-1]}")
        with np.load(archive) as arrays:
            return {name: arrays[name].T if name.endswith("/kernel") else arrays[name] for name in arrays}


def _from_pytorch(path: Path) -> dict[str, np.ndarray]:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        state = next((state[key] for key in ("model", "state_dict") if key in state), state)
        if sum(tensor.numel() for tensor in state.values()) > path.stat().st_size:
            raise ValueError("its tensors have more values than the file has bytes")
        return {name: tensor.float().numpy() for name, tensor in state.items()}
    except Exception as error:  # unpickling has no narrower errors
        reason = first_line(error)
        raise BertfuseError(f"{path} is not a state dict of plain tensors: {reason}") from error


def _from_onnx(path: Path) -> dict[str, np.ndarray]:
    return {name: values.astype(np.float32) for name, values in read_initializers(path).items()}


def _renamed(name: str) -> str:
    name = name.replace("/", ".")
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _read_config(path: Path) -> transformers.BertConfig:
    try:
        # It could otherwise name an attention kernel on the Hub, which is code.
        fields = {name: value for name, value in json.loads(path.read_bytes()).items() if "_implementation" not in name}
        return transformers.BertConfig(**fields)
    except Exception as error:  # transformers validates with error types of its own
        raise BertfuseError(f"{path} is not a BERT config: {error}") from error


def _fill(path: Path, config: transformers.BertConfig, found: dict[str, np.ndarray]) -> torch.nn.Module:
    sources = {_renamed(name): name for name in found if not _UNUSED.search(name)}
    # NVIDIA's training scripts round the vocabulary up to a multiple of 8.
    words = found.get(sources.get("bert.embeddings.word_embeddings.weight", ""), ())
    if len(words) == -(-config.vocab_size // 8) * 8:
        config.vocab_size = len(words)
    with torch.device("meta"):  # the config may ask for any size
        if any(name.startswith("qa_outputs") for name in sources):
            make = transformers.BertForQuestionAnswering
            sources = {name: source for name, source in sources.items() if ".pooler." not in name}
        else:
            sources = {name.removeprefix("bert."): source for name, source in sources.items()}
            has_pooler = any(name.startswith("pooler") for name in sources)
            make = functools.partial(transformers.BertModel, add_pooling_layer=has_pooler)
        wanted = {name: tuple(tensor.shape) for name, tensor in make(config).state_dict().items()}

    problems = [f"{name} is missing" for name in wanted if name not in sources]
    problems += [f"{source} is extra" for name, source in sources.items() if name not in wanted]
    problems += [
        f"{source} has shape {list(found[source].shape)}, not {list(wanted[name])}"
        for name, source in sources.items()
        if name in wanted and found[source].shape != wanted[name]
    ]
    if problems:
        more = f", and {len(problems) - 6} more" * (len(problems) > 6)
        raise BertfuseError(f"{path} does not fit its {CONFIG}: {'; '.join(problems[:6])}{more}")
    model = make(config)
    model.load_state_dict({name: torch.tensor(found[source]) for name, source in sources.items()})
    return model


def _take_ranges(path: Path, found: dict[str, np.ndarray], layers: int) -> dict[str, Range | None]:
    """Moves the GEMM inputs' `_amax` tensors out of `found`, and gives their ranges by the name of the FC node."""
    ranges: dict[str, Range | None] = {}
    for name, (pattern, served) in itertools.product(list(found), _QUANTISERS):
        if name.endswith("_amax") and (match := re.fullmatch(pattern, _renamed(name))):
            peak = float(found.pop(name).max(initial=0))
            if not math.isfinite(peak):
                raise BertfuseError(f"{path}: {name} is {peak}. Calibrate the model again, or delete that tensor")
            ranges[match.expand(served)] = widest([(-peak, peak)])
    for layer in range(layers):
        ranges[f"l{layer}_attention_self_qkv"] = widest(ranges.pop(f"l{layer}_{part}", None) for part in _PROJECTIONS)
    return dict.fromkeys(["bert_pooler_dense", "cls_squad_output"], ranges.pop("final", None)) | ranges


def convert(path: Path, folder: Path, settings: Settings) -> dict[str, Range | None]:
    """Saves the checkpoint in `folder` as a HuggingFace model, with any tokenizer. Returns its trained ranges."""
    beside = Path(settings.config_dir or path.parent)
    config = _read_config(beside / CONFIG)
    require_few_layers(str(path), config)
    found = {".index": _from_tensorflow, ".onnx": _from_onnx}.get(path.suffix, _from_pytorch)(path)
    ranges = _take_ranges(path, found, config.num_hidden_layers)
    if unused := sorted(filter(_UNUSED.search, found)):
        say(f"Ignoring {len(unused)} tensors that inference does not use, such as {unused[0]}.")
    _fill(path, config, found).save_pretrained(folder)
    vocabulary = Path(settings.vocab_file or beside / "vocab.txt")
    if settings.vocab_file or vocabulary.is_file():
        words = vocabulary.read_text(encoding="utf-8-sig").rstrip("\n").split("\n")
        (folder / "vocab.txt").write_text("\n".join(words), encoding="utf-8")
        is_cased = any(word != word.lower() for word in words if not word.startswith("["))
        transformers.BertTokenizer.from_pretrained(folder, do_lower_case=not is_cased).save_pretrained(folder)
    return ranges
