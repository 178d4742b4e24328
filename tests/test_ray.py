"""`run --ray`, on the private cluster that it starts."""

import contextlib
import ipaddress
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import pipeline
from pipeline import TextModel
from tests import models
from tests.test_evaluate import fused_file

pytest.importorskip("ray.data")
TEXTS = [f"row {number} " + "filler " * (number % 13) for number in range(8000)]


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    return fused_file(models.save(tmp_path_factory.mktemp("scorer"), "bert", "ForSequenceClassification", num_labels=1))


@contextlib.contextmanager
def running(model, lines, folder, *flags):
    (folder / "in.jsonl").write_text("\n".join(lines))
    command = [sys.executable, "-m", "pipeline", "run", model, "-i", folder / "in.jsonl", "--ray", *flags]
    with tempfile.TemporaryDirectory() as scratch:  # a short path, for Ray's sockets
        environment = os.environ | {"RAY_ADDRESS": "", "RAY_TMPDIR": scratch}
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "process_group": 0}
        with psutil.Popen(command, env=environment, **options) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    process.terminate()
        assert not list(Path(scratch).iterdir())


def workers_of(process):
    found = []
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if "MapWorker" in " ".join(child.cmdline()):
                found.append(child)
    return found


def two_busy_workers(process):
    """A worker has loaded the model once it has imported the tokenizer's library, so its first block is under way."""
    deadline = time.monotonic() + 240
    while process.poll() is None and time.monotonic() < deadline:
        workers = workers_of(process)
        if len(workers) == 2 and any("tokenizers" in each.path for w in workers for each in w.memory_maps()):
            return sorted(workers, key=lambda w: not any("tokenizers" in each.path for each in w.memory_maps()))
        time.sleep(0.05)
    pytest.fail("the workers did not start")


def assert_all_gone(processes):
    _, alive = psutil.wait_procs(processes, timeout=10)
    assert not [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]


def test_killed_worker_loses_no_row_and_a_bad_line_keeps_them(scorer, tmp_path):
    with running(scorer, [*map(json.dumps, TEXTS), "{"], tmp_path, "--workers", "2") as process:
        victim, _ = two_busy_workers(process)
        first = process.stdout.readline()
        victim.kill()
        family = process.children(recursive=True)
        addresses, commands = [], []
        for each in (process, *family):
            with contextlib.suppress(psutil.NoSuchProcess):
                addresses += [end.ip for link in each.net_connections() for end in (link.laddr, link.raddr) if end]
                commands += each.cmdline()
        rows = [json.loads(line) for line in (first, *process.stdout)]
        said = process.stderr.read()
        assert process.wait() == 1
    assert [row["text"] for row in rows] == TEXTS
    with TextModel(scorer) as model:
        np.testing.assert_allclose([r["logit"] for r in rows], [r["logit"] for r in model.run(TEXTS)], atol=1e-4)
    assert "line 8001 is not JSON" in said.splitlines()[-1]
    assert "Traceback" not in said
    assert addresses
    assert all(ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses)
    assert not any(word.endswith("dashboard.py") for word in commands)  # it would ask the clouds' metadata services
    assert_all_gone(family)


def test_ctrl_c_stops_the_cluster_and_leaves_no_file(scorer, tmp_path):
    with running(scorer, map(json.dumps, TEXTS), tmp_path, "--workers", "2", "-o", tmp_path / "out.jsonl") as process:
        two_busy_workers(process)
        family = process.children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        _, said = process.communicate()
    assert (process.returncode, "Traceback" in said) == (130, False)
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]
    assert_all_gone(family)


@pytest.mark.gpu
def test_engine_runs_on_each_gpu(scorer, tmp_path):
    engine = pipeline.compile(scorer, tmp_path / "engine", batch_size=64)
    with running(engine, map(json.dumps, TEXTS * 5), tmp_path) as process:
        output, said = process.communicate()
    assert "A worker runs on the engine." in said
    with TextModel(scorer) as model:
        wanted = [row["logit"] for row in model.run(TEXTS)] * 5
    np.testing.assert_allclose([json.loads(line)["logit"] for line in output.splitlines()], wanted, atol=3e-2)
