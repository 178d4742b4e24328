"""A wheel, and an install from git, work from a project that has packages named like our folders."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from pipeline import TextModel
from tests import servers

ROOT = Path(__file__).parent.parent
IGNORED = shutil.ignore_patterns(".*", "artifacts", "build", "dist", "*.egg-info", "__pycache__")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_main_job_from_another_project(route, bert_folder, tmp_path):
    source, site, project = (
        shutil.copytree(ROOT, tmp_path / "source", True, IGNORED),
        tmp_path / "site",
        tmp_path / "project",
    )
    if route == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", source)
        (package,) = source.glob("dist/*.whl")
        assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(package).namelist()} == {
            "pipeline",
            "bertfuse",
        }
    else:
        for step in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "All"],
        ):
            run("git", *step, cwd=source)
        package = f"git+file://{source}"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, package)
    shutil.rmtree(source)
    for name in ("passes", "plugins", "configs"):
        (project / name).mkdir(parents=True)
        (project / name / "__init__.py").write_text("raise SystemExit('the user\\'s own package was imported')")

    empty_cache = {"BERTFUSE_CACHE": str(tmp_path / "cache")} if route == "wheel" else {}  # compiling once will do
    options = {"cwd": project, "env": {**os.environ, "PYTHONPATH": str(site), **empty_cache}}
    assert str(site) in run(sys.executable, "-c", "import pipeline.plugins.ops as ops; print(ops.__file__)", **options)
    for arguments in (
        ["export", bert_folder],
        ["fuse"],
        ["build", "--config", "low-latency-classifier", "-b", "1", "-s", "64"],
    ):
        run(sys.executable, "-m", "pipeline", *arguments, **options)
    assert "Passed" in run(site / "bin" / "bertfuse", "validate", **options)


def test_serving_group_keeps_to_the_projects_ranges():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert set(project["dependency-groups"]["serving"]) < set(project["project"]["dependencies"])


@pytest.mark.skipif(not os.environ.get("CI"), reason="it downloads packages, so it runs only where CI is set")
def test_serving_install_is_small_and_answers_as_the_whole_one(tmp_path, monkeypatch):
    source, uv, clean = shutil.copytree(ROOT, tmp_path / "source", True, IGNORED), ROOT / "scripts/uv", tmp_path / "env"
    run(uv, "venv", "--python", sys.executable, clean)
    for packages in (["--group", "serving"], ["--no-deps", "."]):
        run(uv, "pip", "install", "--python", clean, *packages, cwd=source)
    assert sum(path.stat().st_size for path in clean.rglob("*") if not path.is_symlink()) < 500e6  # without bytecode
    assert not [name for name in ("torch", "transformers", "triton") if any(clean.glob(f"lib/*/*/{name}"))]

    shutil.unpack_archive(ROOT / "tests/stored/format-3.tar.xz", tmp_path, filter="data")
    with TextModel(tmp_path / "engine") as model:
        wanted = model.run(["one"])[0]["scores"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "executable", str(clean / "bin/python"))
    with servers.in_process("engine", PYTHONPATH="") as client:
        assert {each["label"]: each["score"] for each in client.post("/predict", inputs="one")} == pytest.approx(wanted)
    alone = os.environ | {"PYTHONPATH": ""}
    printed = subprocess.check_output([clean / "bin/bertfuse", "run", "engine", "one"], env=alone)
    assert json.loads(printed)["scores"] == pytest.approx(wanted)
    refused = subprocess.run([clean / "bin/bertfuse", "export"], env=alone, capture_output=True, text=True)
    assert "needs torch, which is not installed" in refused.stderr
