"""`run --ray`, on the private cluster that it starts."""

import contextlib
import ipaddress
import json
import os
import signal
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest

import pipeline
from pipeline import TextModel
from tests import models
from tests.test_evaluate import fused_file
from tests.test_exits import started, wait_until

pytest.importorskip("ray.data")
TEXTS = [f"row {number} " + "filler " * (number % 13) for number in range(8000)]


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    return fused_file(models.save(tmp_path_factory.mktemp("scorer"), "bert", "ForSequenceClassification", num_labels=1))


@contextlib.contextmanager
def running(model, lines, folder, *flags):
    (folder / "in.jsonl").write_text("\n".join(lines))
    arguments = ["run", model, "-i", "in.jsonl", "--ray", *flags]
    with tempfile.TemporaryDirectory() as scratch:  # a short path, for Ray's sockets
        environment = {"RAY_ADDRESS": "", "RAY_TMPDIR": scratch}
        with started(folder, *arguments, env=environment, stdout=subprocess.PIPE) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    process.terminate()
        assert not list(Path(scratch).iterdir())


def children_named(process, word):
    found = []
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if word in " ".join(child.cmdline()):
                found.append(child)
    return found


def busy_worker_of_two(process):
    """One that has the tokenizer's library has begun a block."""
    workers = children_named(process, "MapWorker")
    busy = (worker for worker in workers if any("tokenizers" in each.path for each in worker.memory_maps()))
    return next(busy, None) if len(workers) == 2 else None


def test_killed_worker_loses_no_row_and_a_bad_line_keeps_them(scorer, tmp_path):
    records = [json.dumps({"id": -number, "text": text}) for number, text in enumerate(TEXTS)]
    with running(scorer, [*records, "{"], tmp_path, "--workers", "2", "--keep", "id") as process:
        victim = wait_until(lambda: busy_worker_of_two(process), process)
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
    assert [(row["row"], row["id"], row["text"]) for row in rows] == [(n, -n, text) for n, text in enumerate(TEXTS)]
    with TextModel(scorer) as model:
        np.testing.assert_allclose([r["logit"] for r in rows], [r["logit"] for r in model.run(TEXTS)], atol=1e-4)
    assert "line 8001 is not JSON" in said.splitlines()[-1]
    assert "Traceback" not in said
    assert addresses
    assert all(ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses)
    assert not any(word.endswith("dashboard.py") for word in commands)  # it would ask the clouds' metadata services
    assert not any(each.is_running() for each in family)


def agent_of(process):
    """The raylet starts it, and it outlives a raylet that is killed early."""
    return children_named(process, "agent.py")


@pytest.mark.parametrize("moment", [agent_of, busy_worker_of_two])
def test_ctrl_c_stops_the_cluster_and_leaves_no_file(moment, scorer, tmp_path):
    with running(scorer, map(json.dumps, TEXTS), tmp_path, "--workers", "2", "-o", tmp_path / "out.jsonl") as process:
        wait_until(lambda: moment(process), process)
        family = process.children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        _, said = process.communicate()
    assert (process.returncode, "Traceback" in said) == (130, False)
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]
    assert not any(each.is_running() for each in family)


@pytest.mark.gpu
def test_engine_runs_on_each_gpu(scorer, tmp_path):
    engine = pipeline.compile(scorer, tmp_path / "engine", batch_size=64)
    with running(engine, map(json.dumps, TEXTS * 5), tmp_path) as process:
        output, said = process.communicate()
    assert "A worker runs on the engine." in said
    with TextModel(scorer) as model:
        wanted = [row["logit"] for row in model.run(TEXTS)] * 5
    np.testing.assert_allclose([json.loads(line)["logit"] for line in output.splitlines()], wanted, atol=3e-2)
