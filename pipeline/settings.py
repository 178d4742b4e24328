"""Every setting, declared once. Its flag, its TOML key and its help text come from here."""

import difflib
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from pipeline.console import say
from pipeline.plugins.errors import BertfuseError

PRESETS = Path(__file__).parent / "configs"
DEFAULT_MODEL = "google-bert/bert-base-uncased"
DEFAULT_BATCH, DEFAULT_SEQUENCE = 32, 512
ARTIFACTS = Path("artifacts")
EXPORTED, FUSED, ENGINE = ARTIFACTS / "model.onnx", ARTIFACTS / "fused.onnx", ARTIFACTS / "engine"


@dataclass(frozen=True)
class Declaration:
    stage: str
    kind: type  # bool, str, int (positive), float (a share of 1), or list (of positive integers)
    help: str
    choices: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    flag_per_choice: bool = False


def _setting(default: Any, *declaration: Any, **options: Any) -> Any:
    return field(default=default, metadata={"declaration": Declaration(*declaration, **options)})


TASKS = (
    "auto",
    "hidden-states",
    "sentence-embedding",
    "sparse-embedding",
    "multi-vector-embedding",
    "cross-encoder",
    "sequence-classification",
    "token-classification",
    "question-answering",
)


@dataclass(frozen=True)
class Settings:
    task: str = _setting("auto", "export", str, "What the model computes. auto reads its config.", TASKS)
    config_dir: str = _setting(
        "", "export", str, "A checkpoint's folder with bert_config.json. Default: its own.", aliases=("-c",)
    )
    vocab_file: str = _setting(
        "", "export", str, "A checkpoint's vocabulary. Default: vocab.txt beside its config.", aliases=("-v",)
    )
    strict: bool = _setting(False, "fuse", bool, "Fail if a Softmax or LayerNorm is left unfused.")
    precision: str = _setting(
        "",
        "build",
        str,
        "The type of weights and activations.",
        ("fp16", "bf16", "fp32", "fp8", "int8"),
        flag_per_choice=True,
    )
    batch_size: tuple[int, ...] = _setting(
        (),
        "build",
        list,
        f"The largest batch of a profile; repeatable. Default: {DEFAULT_BATCH} with -s, and otherwise as many texts as "
        f"fit in {DEFAULT_BATCH * DEFAULT_SEQUENCE:,} tokens.",
        aliases=("-b", "--max-batch-size"),
    )
    sequence_length: tuple[int, ...] = _setting(
        (),
        "build",
        list,
        "The longest sequence of a profile; repeatable. Default: the length at which the model's own library cuts.",
        aliases=("-s", "--max-sequence-length"),
    )
    backend: str = _setting(
        "auto",
        "build",
        str,
        "What runs the engine. auto takes tensorrt where it and a GPU are present, else direct.",
        ("auto", "tensorrt", "tensorrt-rtx", "direct"),
    )
    arch: str = _setting("auto", "build", str, "The GPU to compile for, such as sm_90. auto takes this machine's.")
    embedding_plugin: bool = _setting(True, "build", bool, "Run EmbLayerNorm as a plugin, not as standard nodes.")
    attention_plugin: bool = _setting(True, "build", bool, "Run QKVToContext as a plugin, not as standard nodes.")
    skip_layer_norm_plugin: bool = _setting(
        True, "build", bool, "Run SkipLayerNorm as a plugin, not as standard nodes."
    )
    gemm_plugin: bool = _setting(True, "build", bool, "Run FC as a plugin, not as standard nodes.")
    remove_input_padding: bool = _setting(True, "build", bool, "Compute only real tokens.")
    workspace_size: int | None = _setting(None, "build", int, "TensorRT's limit on workspace, in MiB.", aliases=("-w",))
    embed_plugins: bool = _setting(False, "build", bool, "Put the plugin library inside the TensorRT plan.")
    tune: bool = _setting(
        False, "build", bool, "Time GEMM tiles on this GPU, and keep the winners in the timing cache."
    )
    calib: str = _setting(
        "",
        "build",
        str,
        "Examples for 8 bits: text, CSV, JSON Lines, SQuAD JSON or an .npz of inputs.",
        aliases=("--squad-json", "-j"),
    )
    calib_num: int = _setting(128, "build", int, "How many of them to use. Default: 128.", aliases=("-n",))
    calib_path: str = _setting(
        "", "build", str, "The calibration cache: written with --calib, read without.", aliases=("-p",)
    )
    accuracy_budget: float = _setting(
        0.005,
        "build",
        float,
        "The most that 1 - cosine to the float model may be in 8 bits. Default: 0.005; 1 takes anything.",
    )
    min_cosine: float | None = _setting(
        None,
        "validate",
        float,
        "The least cosine of any token or row to the reference. The default depends on the precision.",
    )
    timing_cache_file: str = _setting(
        "", "build", str, "The timing cache to read and, with --tune, to update.", aliases=("-tcf",)
    )


DECLARATIONS: dict[str, Declaration] = {each.name: each.metadata["declaration"] for each in fields(Settings)}


def say_no_checkpoint(model: str, settings: Settings) -> None:
    """Names the settings that only a checkpoint would use."""
    given = {"--config-dir": settings.config_dir, "--vocab-file": settings.vocab_file}
    if flags := [flag for flag, value in given.items() if value]:
        say(f"Ignoring {' and '.join(flags)}, since {model} is not read as a demoBERT checkpoint.")


def _nearest(word: object, known: Iterable[str]) -> str:
    near = difflib.get_close_matches(str(word), known := list(known), 1)
    return f"did you mean '{near[0]}'?" if near else f"choose from {', '.join(known)}"


def _checked(name: str, value: Any) -> Any:
    if name not in DECLARATIONS:
        raise BertfuseError(f"there is no setting '{name}': {_nearest(name, DECLARATIONS)}")
    declaration = DECLARATIONS[name]
    if declaration.kind is list:
        sizes = tuple(value) if isinstance(value, list | tuple) else (value,)
        if not all(type(size) is int and size > 0 for size in sizes):
            raise BertfuseError(f"{name} takes positive whole numbers, not {value!r}")
        return sizes
    if declaration.kind is int and (type(value) is not int or value < 1):
        raise BertfuseError(f"{name} takes a positive whole number, not {value!r}")
    if declaration.kind is float:
        if type(value) not in (int, float) or not 0 < value <= 1:
            raise BertfuseError(f"{name} takes a number above 0 and at most 1, not {value!r}")
        return value
    if not isinstance(value, declaration.kind):
        raise BertfuseError(f"{name} takes {'true or false' if declaration.kind is bool else 'text'}, not {value!r}")
    if declaration.choices and value not in declaration.choices:
        raise BertfuseError(f"{name} cannot be '{value}': {_nearest(value, declaration.choices)}")
    return value


def _read(config: str | Path) -> dict[str, Any]:
    presets = {path.stem: path for path in sorted(PRESETS.glob("*.toml"))}
    path = Path(config) if Path(config).is_file() else presets.get(str(config))
    if path is None:
        raise BertfuseError(f"the config '{config}' is neither a file nor a preset: {_nearest(config, presets)}")
    try:
        return {name: _checked(name, value) for name, value in tomllib.loads(path.read_text("utf-8-sig")).items()}
    except (ValueError, BertfuseError) as error:
        raise BertfuseError(f"{path} (TOML, UTF-8): {error}") from error


def resolve(config: str | Path | Mapping[str, Any] | None, given: Mapping[str, Any]) -> Settings:
    """What was given wins over the config, and that over the defaults."""
    chosen = {name: _checked(name, value) for name, value in given.items() if value is not None}
    if isinstance(config, Mapping):
        return resolve(None, {**config, **chosen})
    return Settings(**{**(_read(config) if config else {}), **chosen})
