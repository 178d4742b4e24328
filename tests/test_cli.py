"""The commands as a user types them."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

import pipeline
from pipeline import BertfuseError, console
from pipeline.artifact.manifest import Manifest
from pipeline.backends import tensorrt
from pipeline.settings import PRESETS, Settings, resolve


def bertfuse(folder, *arguments, **environment):
    command = [sys.executable, "-m", "pipeline", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, env={**os.environ, **environment})


def test_four_commands_in_a_row_then_inspect(bert_folder, tmp_path):
    for arguments in (["export", bert_folder], ["fuse"], ["build", "--fp16"], ["validate"]):
        assert (done := bertfuse(tmp_path, *arguments)).returncode == 0, done.stderr
    assert "Passed" in done.stderr
    description = json.loads(bertfuse(tmp_path, "inspect", "--json").stdout)
    assert description["plugin_nodes"] == {"EmbLayerNorm": 1, "FC": 9, "QKVToContext": 2, "SkipLayerNorm": 4, "Pool": 1}
    assert description["architecture"].items() >= {"layers": 2, "heads": 2, "activation": "gelu"}.items()
    text = bertfuse(tmp_path, "inspect", "artifacts/engine").stdout
    assert "precision: fp16" in text
    assert "l1_output_dense_bias <- model.encoder.layer.1.output.dense.bias (copy)" in text


def test_compile_from_python_twice(bert_folder, tmp_path):
    for batch in (2, 3):
        folder = pipeline.compile(
            bert_folder, precision="fp16", output=tmp_path / "engine", batch_size=batch, backend="direct"
        )
    assert Manifest.load(folder).profiles == [[3, 130]]
    assert bertfuse(tmp_path, "validate", folder.rename(tmp_path / "moved")).returncode == 0


def test_fuse_imports_neither_torch_nor_a_gpu_library(bert_onnx, tmp_path):
    done = bertfuse(tmp_path, "fuse", bert_onnx, PYTHONPROFILEIMPORTTIME="1")
    imported = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert "onnx" in imported
    assert not imported & {"torch", "triton", "transformers", "tensorrt", "cuda"}


@pytest.mark.parametrize(
    ("arguments", "environment", "said"),
    [
        (["export", "no/such/folder"], {}, "cannot load the config of 'no/such/folder'"),
        (["export", "nobody/no-such-model"], {"HF_HUB_OFFLINE": "1"}, "cannot load the config"),
        (["fuse"], {}, "artifacts/model.onnx does not exist"),
        (["fuse", __file__], {}, "not a usable ONNX model"),
        (["build", "MODEL"], {"CXX": "no-such-compiler"}, "no C++ compiler"),
        (["compile", "MODEL"], {"PATH": "", "CXX": ""}, "no C++ compiler"),
        (["build", "MODEL", "--fp16", "--bf16"], {}, "choose one of --fp16 and --bf16"),
        (["build", "MODEL", "--backend", "tensort"], {}, "did you mean 'tensorrt'?"),
        (["build", "MODEL", "-b", "0"], {}, "positive whole numbers"),
        (["build", "MODEL", "--embed-plugins", "--backend", "direct"], {}, "plan of the tensorrt backend"),
        (["validate"], {}, "does not exist"),
    ],
)
def test_mistake_gets_one_line_and_leaves_nothing(bert_onnx, tmp_path, arguments, environment, said):
    done = bertfuse(tmp_path, *(bert_onnx if word == "MODEL" else word for word in arguments), **environment)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith(f"bertfuse {arguments[0]}: ")
    assert said in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())


def test_doctor_names_each_gap_and_its_remedy(tmp_path):
    done = bertfuse(tmp_path, "doctor", CXX="no-such-compiler")
    assert done.returncode == 0
    assert all(f"{name}:" in done.stdout for name in ("GPU", "Driver", "C++ compiler", "Triton", "TensorRT"))
    assert "apt-get install g++" in done.stdout
    assert "direct        will not work without: C++ compiler" in done.stdout


@pytest.mark.parametrize(
    ("version", "driver", "said"),
    [
        ("8.6.1", (13, 0), "8.6.1 is older than 10.7"),
        ("11.1.0", (12, 8), "only CUDA 12.8"),
        ("10.16.0.72", (13, 0), "None"),
    ],
)
def test_old_tensorrt_and_cuda_mismatch_get_a_sentence(version, driver, said):
    assert said in str(tensorrt.mismatch("tensorrt", version, 13, driver))


def test_demoberts_flags_and_a_mistyped_one(bert_onnx, tmp_path):
    (tmp_path / "dev.json").write_text(json.dumps(list("abcdefgh")))
    (tmp_path / "timings").write_text(json.dumps({"format": 1, "winners": {}}))
    flags = "--fp8 -b 1 --max-batch-size 2 -s 16 -w 64 -tcf timings --squad-json dev.json -n 6 --calib-path cache"
    done = bertfuse(tmp_path, "build", bert_onnx, *flags.split(), "--no-remove-input-padding")
    assert done.returncode == 0, done.stderr
    manifest = Manifest.load(tmp_path / "artifacts/engine")
    assert (manifest.profiles, manifest.signature.unpadded) == ([[1, 16], [2, 16]], [])
    assert (tmp_path / "cache").exists()
    assert "--workspace-size" in bertfuse(tmp_path, "build", "--workspace-sise", "9").stderr


def test_onnxruntime_keeps_no_telemetry(bert_onnx, tmp_path, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    (home := tmp_path / "home").mkdir()
    assert bertfuse(tmp_path, "fuse", bert_onnx, HOME=str(home), XDG_CACHE_HOME=str(home)).returncode == 0
    assert not list(home.iterdir())


@pytest.mark.parametrize(
    ("command", "topics"),
    [
        ([], {"Make an engine": "compile", "Use it": "run", "Check it": "doctor", "The steps of compile": "fuse"}),
        (
            ["compile"],
            {"Arguments": "bert-base-uncased", "Precision": "--fp8", "Plugins": "--no-gemm", "General": "--help"},
        ),
        (["run"], {"Input": "--text-column", "Prompts": "--prompt-name", "Output": "--keep"}),
    ],
)
def test_help_is_grouped_by_topic(command, topics, tmp_path):
    sections = dict(part.partition(":\n")[::2] for part in bertfuse(tmp_path, *command, "--help").stdout.split("\n\n"))
    assert all(word in sections[topic] for topic, word in topics.items())


def test_long_step_prints_a_few_plain_lines_without_a_terminal(monkeypatch, capsys):
    now = 0
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=lambda: now))
    with console.progress_bar() as show:
        for now in range(40):
            show("Compiling kernels", now, 40)
    assert capsys.readouterr().err == "Compiling kernels: 15 of 40\nCompiling kernels: 30 of 40\n"


def test_verbose_shows_the_traceback(tmp_path):
    assert "Traceback" in bertfuse(tmp_path, "fuse", "--verbose").stderr


def test_flags_win_over_a_config_as_windows_saves_it(tmp_path):
    (path := tmp_path / "mine.toml").write_bytes(b'\xef\xbb\xbfprecision = "bf16"\r\nbatch_size = [1, 8]\r\n')
    assert resolve(path, {"batch_size": [4], "arch": None}) == Settings(precision="bf16", batch_size=(4,))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("batchsize = 4", "did you mean 'batch_size'"),
        ('strict = "yes"', "true or false"),
        ("precision = fp16", "line 1"),
    ],
)
def test_bad_config_is_explained(tmp_path, text, said):
    (path := tmp_path / "mine.toml").write_text(text)
    with pytest.raises(BertfuseError, match=said):
        resolve(path, {})


def test_every_preset_loads():
    presets = [resolve(path.stem, {}) for path in PRESETS.glob("*.toml")]
    assert len(set(presets)) == 4
