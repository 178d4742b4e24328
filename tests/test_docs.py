"""Runs the manual's commands and programs that need no GPU, as written and in one folder.

A Hub name is a valid relative path, so a tiny model in a folder of that name stands in for each real one.
"""

import contextlib
import importlib.util
import re
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
import warnings
from pathlib import Path

import huggingface_hub
import pytest
import torch
from sentence_transformers import SentenceTransformer

import pipeline
from pipeline.commands.cli import app
from pipeline.runtime import cuda
from pipeline.session import Session
from pipeline.settings import DEFAULT_MODEL
from tests import models, servers

ROOT = Path(__file__).parent.parent
# Later pages use what the first two make.
PAGES = list(dict.fromkeys([ROOT / "README.md", ROOT / "docs/python.md", *sorted(ROOT.glob("docs/*.md"))]))
SENTENCES = (ROOT / "pipeline/validation/sentences.txt").read_text(encoding="utf-8")
# Installers, what needs a GPU or TensorRT, NVIDIA's own builder, and the server, which the client's example starts.
NOT_RUN = re.compile(r"^(scripts/|pip |trtexec |tritonserver |python builder\.py|python -m benchmarks\.)| --tune\b")
NEVER = "it installs, or needs a GPU or TensorRT"
OURS = re.compile(r"(bertfuse|python -m pipeline) ")
HUB_NAME = re.compile(r"""(?:compile|serve)[ (]"?([\w-]+/[\w.-]+)(?<!\.ckpt)(?<!\.onnx)["\s]""")
SERVE = re.compile(r"^bertfuse serve (.*)\n", re.MULTILINE)
HEADS = {
    "NER": ("ForTokenClassification", {}),
    "squad": ("ForQuestionAnswering", {}),
    "cross-encoder": ("ForSequenceClassification", {"num_labels": 1}),
}


def blocks_of(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def stand_in_for(name):
    head, config = next((head for word, head in HEADS.items() if word in name), ("", {}))
    Path(name).mkdir(parents=True)
    models.save(Path(name), "bert", head, **config)
    if name.startswith("sentence-transformers/"):
        SentenceTransformer(name, device="cpu").save("saved")
        shutil.rmtree(name)
        Path("saved").rename(name)


def write_users_files():
    for name in ("texts.txt", "my-sentences.txt"):
        Path(name).write_text(SENTENCES, encoding="utf-8")
    Path("texts.csv").write_text("id,text\n1,A ferry\n2,Two ferries\n")
    Path("tickets.csv").write_text("id,category,message\n17,complaint,It broke\n18,question,How?\n")
    Path("hits.csv").write_text("id,search,hit\n1,a ferry,a boat\n2,a ferry,a poem\n")
    Path("my-scored-pairs.csv").write_text("a ferry,a boat,4\na ferry,a poem,0\nseven,eight,2\n")
    (squad := Path("squad")).mkdir()
    models.save(squad, "bert", "ForQuestionAnswering", max_position_embeddings=384)
    (squad / "config.json").rename(squad / "bert_config.json")
    torch.save(
        models.make("bert", "ForQuestionAnswering", max_position_embeddings=384).state_dict(), "squad/model.ckpt"
    )


def reason_to_skip(example):
    """None if the example can run here from start to end."""
    if " --trt " in example or NOT_RUN.search(example):
        return NEVER
    needs = ["ray"] * ("--ray" in example) + ["tritonclient", "pytriton"] * ("tritonclient" in example)
    return next((f"no {name}" for name in needs if importlib.util.find_spec(name) is None), None)


def run_shell(block):
    """Our commands run in this process, which saves importing PyTorch for each. A shell gets the others together."""
    if " --trt " in block:
        return {block: NEVER}
    lines = [line for line in block.replace("\\\n", "").splitlines() if line.strip() and not line.startswith("#")]
    outcomes = {command.strip(): reason_to_skip(line) for line in lines for command in line.split("&&")}
    commands = [command for command, skipped in outcomes.items() if not skipped]
    if all(OURS.match(command) and "--ray" not in command for command in commands):
        for command in commands:
            assert not app(shlex.split(OURS.sub("", command, 1), comments=True), standalone_mode=False), command
    else:
        ours = f'bertfuse() {{ {shlex.quote(sys.executable)} -m pipeline "$@"; }}'
        subprocess.run(["bash", "-euo", "pipefail", "-c", "\n".join([ours, *commands])], check=True)
    return outcomes


def run_python(block):
    if skipped := reason_to_skip(block):
        return {block: skipped}
    if "tritonclient" in block:
        from tests.test_triton_server import serving

        with serving(Path("models").resolve(), Path.cwd()) as (_, _, port):
            exec(block.replace("127.0.0.1:8001", f"127.0.0.1:{port}"), {})
    else:
        exec(block, {})
    return {block: None}


def session_on_the_export(path):
    """With no GPU, the export that `compile` left in the folder stands in for the engine."""
    return Session(Path(path) / "model.onnx" if Path(path).is_dir() else path)


class LatestServer(contextlib.ExitStack):
    """A `serve` line starts a server on a free port, which the examples after it reach in place of port 8080."""

    port = None

    def started_for(self, code):
        for arguments in SERVE.findall(code):
            self.close()
            self.port = self.enter_context(servers.in_process(*shlex.split(arguments, comments=True))).port
        return re.sub(r"(127\.0\.0\.1|localhost):8080", f"127.0.0.1:{self.port}", SERVE.sub("", code))


def test_commands_and_programs_run(tmp_path, monkeypatch):
    def connect(self, address, original=socket.socket.connect):
        if address != ("127.0.0.1", server.port):
            pytest.fail(f"it connected to {address}")
        original(self, address)

    server = LatestServer()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=":")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(socket.socket, "connect", connect)
    blocks = [block for page in PAGES for block in blocks_of(page)]
    for name in {DEFAULT_MODEL, *(name for _, code in blocks for name in HUB_NAME.findall(code))}:
        stand_in_for(name)
    write_users_files()
    if cuda.why_no_gpu():
        monkeypatch.setattr(pipeline, "Session", session_on_the_export)
    outcomes = {}
    with server:
        for language, code in blocks:
            print(code, file=sys.stderr)
            # That client honours offline mode even for loopback. `connect` still refuses every other address.
            monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", "InferenceClient" not in code)
            outcomes |= (run_shell if language == "sh" else run_python)(server.started_for(code))
    assert sum(skipped is None for skipped in outcomes.values()) >= 26
    never = [example for example, skipped in outcomes.items() if skipped == NEVER]
    assert not [
        example for example in never if (OURS.match(example) or "import " in example) and "--tune" not in example
    ]
    for example, skipped in outcomes.items():
        if skipped not in (None, NEVER):
            warnings.warn(f"not run, as there is {skipped}: {example.splitlines()[0]}", stacklevel=1)
    assert all(Path(made).exists() for made in ("vectors.npy", "reference.json", "models/minilm/config.pbtxt"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, _, anchor in re.findall(r"\]\((?!http)([^)#]*)(#([^)]*))?\)", page.read_text(encoding="utf-8")):
        linked = page.parent / path if path else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
