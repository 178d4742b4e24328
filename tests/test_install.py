"""A wheel, and an install from git, work from a project that has packages named like our folders."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_main_job_from_another_project(route, bert_folder, tmp_path):
    ignored = shutil.ignore_patterns(".*", "artifacts", "build", "dist", "*.egg-info", "__pycache__")
    source, site, project = (
        shutil.copytree(ROOT, tmp_path / "source", True, ignored),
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

    options = {
        "cwd": project,
        "env": {**os.environ, "PYTHONPATH": str(site), "BERTFUSE_CACHE": str(tmp_path / "cache")},
    }
    assert str(site) in run(sys.executable, "-c", "import pipeline.plugins.ops as ops; print(ops.__file__)", **options)
    for arguments in (
        ["export", bert_folder],
        ["fuse"],
        ["build", "--config", "low-latency-classifier", "-b", "1", "-s", "64"],
    ):
        run(sys.executable, "-m", "pipeline", *arguments, **options)
    assert "Passed" in run(site / "bin" / "bertfuse", "validate", **options)
