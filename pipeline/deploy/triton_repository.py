"""The package command: an engine or an ONNX file becomes a model in a Triton Inference Server repository."""

import json
import re
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pipeline import files
from pipeline.artifact import manifest, record, tokenizer
from pipeline.artifact.loading import Artifact
from pipeline.artifact.saving import save_model
from pipeline.artifact.signature import Signature
from pipeline.artifact.source import SOURCE
from pipeline.console import say
from pipeline.deploy.triton_config import config_of, is_plan
from pipeline.passes import lowering
from pipeline.plugins.dtypes import FLOAT32
from pipeline.plugins.errors import BertfuseError, require_format
from pipeline.plugins.native import library
from pipeline.settings import Settings
from pipeline.stages.fuse import fused_from

FORMAT = 1
RECORD = "bertfuse.json"  # the checksum of each file that we wrote
TEXT_RECORD = "text.json"  # for clients, which add prompts, tokenise and read the outputs themselves
ENGINE, FUSED = "engine", "fused.onnx"  # what a Python-backend model serves, in its version's folder
_ENTRY = "from pipeline.deploy.triton_model import TritonPythonModel  # noqa: F401\n"


def _target_at(path: Path) -> Artifact:
    if path.is_dir():
        return Artifact.at(path)
    model, _ = fused_from(path, Settings())
    model.metadata.pop(SOURCE, None)
    return Artifact(path, model, None, Signature.of(model.graph), None)


def _outputs_by_token(target: Artifact) -> Sequence[str] | None:
    """None if a request may not be padded: by the backend's rules, or because its answer could change."""
    signature = target.signature if target.manifest else Signature.of(lowering.lower(target.model, FLOAT32).model.graph)
    merges = signature.takes_padding and not signature.fixed(0) and not is_plan(target)
    return signature.unpadded if merges else None


def _require_replaceable(folder: Path) -> None:
    """People edit config.pbtxt, so only files that are still as we wrote them may go."""
    try:
        fields = json.loads((folder / RECORD).read_bytes())
        require_format(folder, fields["format"], FORMAT)
        written = dict(fields["checksums"])
    except (OSError, ValueError, KeyError, TypeError):
        written = {}
    for name in files.files_in(folder):
        unchanged = name in written and manifest.checksum(folder / name) == written[name]
        if not (unchanged or (written and (name == RECORD or name.startswith("1/__pycache__/model.")))):
            raise BertfuseError(
                f"{folder / name} {'was edited' if name in written else 'is not from `package`'} and would be lost: "
                "move it away, or choose another --name"
            )
    files.require_replaceable(folder, files.files_in(folder))


def _copy(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, destination)


def _write_model(target: Artifact, folder: Path) -> None:
    (version := folder / "1").mkdir()
    if is_plan(target):
        _copy(target.path / manifest.PLAN, version / "model.plan")
        _copy(target.path / library.NAME, folder / library.NAME)
    else:
        (version / "model.py").write_text(_ENTRY)
        if target.manifest:
            for name in filter(target.manifest.checksums.__contains__, files.files_in(target.path)):
                _copy(target.path / name, version / ENGINE / name)
            replace(target.manifest, reference=None, extras=[]).save(version / ENGINE)
        else:
            save_model(target.model, version / FUSED)
    # Beside the versions, the server would take a folder for one.
    tokenizer.move_to_folder(target.tokenizer_files(), version / manifest.TOKENIZER)
    if isinstance(target.text_record, record.Record):
        (folder / TEXT_RECORD).write_text(record.as_json(target.text_record) + "\n")


def _server_command(target: Artifact, folder: Path) -> str:
    words = ["tritonserver", f"--model-repository={folder.parent.resolve()}"]
    if target.manifest and is_plan(target):
        plugins = f"plugins={folder.resolve() / library.NAME}"
        words.append(
            f"--backend-config=tensorrt,{'version-compatible=true' if target.manifest.embeds_plugins else plugins}"
        )
    return shlex.join(words)


def package(path: Path, repository: Path, name: str | None = None) -> Path:
    target = _target_at(path)
    name = name if name is not None else path.resolve().name.removesuffix(".onnx")
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise BertfuseError(f"'{name}' cannot name a model: give a --name of letters, digits, '_', '.' and '-'")
    folder = repository / name
    if path.resolve().is_relative_to(folder.resolve()) or folder.resolve().is_relative_to(path.resolve()):
        raise BertfuseError(f"{folder} and the input {path} overlap: choose another repository or --name")
    by_token = _outputs_by_token(target)
    config = config_of(target, by_token)
    _require_replaceable(folder)
    with files.whole_folder(folder) as new:
        _write_model(target, new)
        (new / "config.pbtxt").write_text(config)
        checksums = {each: manifest.checksum(new / each) for each in files.files_in(new)}
        (new / RECORD).write_text(json.dumps({"format": FORMAT, "checksums": checksums}, indent=2) + "\n")
        _require_replaceable(folder)

    say(f"Wrote {folder}: a {'tensorrt_plan' if is_plan(target) else 'Python-backend'} model.")
    if by_token is None:
        say("The server will batch only requests of equal length, so pad them to a few lengths.")
    built_with = target.manifest.tensorrt_version if target.manifest else None
    say(f"The server needs {f'TensorRT {built_with}' if is_plan(target) else 'bertfuse in its Python'}. Start it with:")
    say(f"  {_server_command(target, folder)}")
    return folder
