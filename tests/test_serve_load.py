"""Many clients at once: shared batches, the queue's limits, failures, and the command from start to stop."""

import contextlib
import dataclasses
import ipaddress
import json
import os
import signal
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import pipeline
from pipeline import BertfuseError, TextModel
from pipeline.commands.serve import serve
from pipeline.serving import compiled, cores, server
from pipeline.serving.model import GPU_PACE
from pipeline.text.modules import normalized
from tests.servers import in_process, in_thread, tiny_embedder, until

TEXTS = [f"row {number}" for number in range(40)]
_WITHOUT_BUILD_LIBRARIES = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "sentence_transformers", "triton", "ray"]))
from pipeline.commands.cli import main
main()
"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def wanted(path):
    with TextModel(path) as model:
        return dict(zip(TEXTS, normalized(model.embed(TEXTS)), strict=True))


class Stalled:
    """Keeps each of the model's threads in a request until `release`, and notes the batches that come after."""

    def __init__(self, client, poison=None):
        self.client, self.batches, self._go, self._pool = client, [], threading.Event(), ThreadPoolExecutor(64)
        answer = client.model.answer

        def stalled(inputs, options):
            self.batches.append([text for (text,) in inputs])
            assert self._go.wait(120)
            if (poison,) in inputs:
                raise ValueError(poison)
            return answer(inputs, options)

        client.model.answer = stalled
        for count in range(client.model.pace.threads):
            self.send("first")
            until(lambda count=count: len(self.batches) > count)
        self.batches.clear()

    def send(self, inputs, **fields):
        return self._pool.submit(self.client.send, "/embed", {"inputs": inputs, **fields})

    def queued(self, count):
        until(lambda: self.client.metric("te_queue_size") == count)

    def release(self):
        self._go.set()
        self._pool.shutdown()


def test_waiting_requests_share_batches_and_get_their_own_rows(path, wanted):
    with in_thread(path) as client:
        stalled, parts = Stalled(client), [TEXTS[start : start + 1 + start % 3] for start in range(20)]
        answers = [stalled.send(part) for part in parts]
        prompted = stalled.send("x", prompt_name="query")
        stalled.queued(sum(map(len, parts)) + 1)
        stalled.release()
        assert sorted(map(len, stalled.batches)) == [1, sum(map(len, parts))]
        for part, answer in zip(parts, answers, strict=True):
            np.testing.assert_allclose(answer.result().content, [wanted[text] for text in part], atol=1e-5)
        assert prompted.result().content == client.post("/embed", inputs="q x")


def test_batches_end_at_their_count_of_tokens(path):
    with in_thread(path) as client:
        stalled, text = Stalled(client), "a" * (4 * client.model.pace.batch_tokens // 3 - 20)
        answers = [stalled.send(text) for _ in range(7)]
        stalled.queued(7)
        stalled.release()
        assert sorted(map(len, stalled.batches)) == [1, 3, 3]
        assert {each.result().status for each in answers} == {200}


def test_short_lone_query_needs_no_thread_at_a_gpus_pace(path, wanted):
    with in_thread(path) as client:
        threads, answer = [], client.model.answer
        client.model.pace = dataclasses.replace(client.model.pace, inline_tokens=GPU_PACE.inline_tokens)
        client.model.answer = lambda *given: threads.append(threading.current_thread().name) or answer(*given)
        for texts in (TEXTS[:1], TEXTS * 2):
            np.testing.assert_allclose(client.post("/embed", inputs=texts), [wanted[t] for t in texts], atol=1e-5)
        assert [name.startswith("batch") for name in threads] == [False, True]


@pytest.mark.parametrize(
    ("count", "files", "given", "threads"),
    [
        (2, {}, None, None),
        (16, {"cpu.max": "max 100000"}, None, "12"),
        (16, {"cpu.max": "1600000 100000"}, None, "12"),
        (16, {}, "3", "3"),
        (64, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None, "60"),
        (64, {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, None, None),
        (64, {"cpu.max": "400000 100000"}, None, None),
    ],
)
def test_tokenizer_spares_cores_unless_it_has_few_or_is_told(count, files, given, threads, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(f"{content}\n")
    environment = {"RAYON_NUM_THREADS": given} if given else {}
    monkeypatch.setattr(cores, "_CGROUP", tmp_path)
    monkeypatch.setattr(cores, "os", SimpleNamespace(environ=environment, sched_getaffinity=lambda _: range(count)))
    cores.spare_some()
    assert environment.get("RAYON_NUM_THREADS") == threads


def test_bad_request_fails_alone_and_its_text_is_not_logged(path, wanted, capfd):
    with in_thread(path) as client:
        stalled = Stalled(client, poison="my secret")
        answers = {text: stalled.send(text) for text in (*TEXTS[:4], "my secret", *TEXTS[4:9])}
        stalled.queued(10)
        stalled.release()
        assert answers.pop("my secret").result().status == 500
        for text, answer in answers.items():
            np.testing.assert_allclose(answer.result().content, [wanted[text]], atol=1e-5)
        assert client.send("/health").status == 200
    assert "Unexpected ValueError" in (logged := "".join(capfd.readouterr()))
    assert "my secret" not in logged


def test_health_follows_the_model_and_no_answer_holds_nan(path):
    def broken(_):
        raise BertfuseError("the GPU fell over")

    with in_thread(path) as client:
        client.model._run = broken
        assert client.send("/embed", {"inputs": "a"}).content == {"error": "the GPU fell over", "error_type": "Backend"}
        assert client.send("/health").status == 503
        client.model._run = lambda _: {"sentence_embedding": np.full((1, 4), np.nan)}
        assert client.send("/embed", {"inputs": "a"}).status == 424
        del client.model._run
        assert client.send("/health").status == 200


@pytest.mark.parametrize("limit", [{"requests": 5}, {"held_bytes": 100}], ids=str)
def test_full_queue_refuses_at_once_and_recovers(limit, path):
    with in_thread(path, **limit) as client:
        stalled = Stalled(client)
        answers = [stalled.send("later") for _ in range(3)]
        stalled.queued(3)
        refused = client.send("/embed", {"inputs": "a"})
        assert (refused.status, refused.content["error_type"]) == (429, "Overloaded")
        assert refused.getheader("retry-after") == "1"
        assert client.send("/health").status == 200
        stalled.release()
        assert {each.result().status for each in answers} == {200}
        assert client.post("/embed", inputs="a")


def test_request_leaves_the_queue_with_its_client(path):
    with in_thread(path) as client:
        stalled = Stalled(client)
        with client.connect() as connection:
            connection.request("POST", "/embed", '{"inputs": "gone"}')
            stalled.queued(1)
        stalled.queued(0)
        stalled.release()
        assert not stalled.batches


def test_bodies_that_are_endless_or_never_arrive(path):
    with in_thread(path, body_bytes=1000, held_bytes=1500, body_seconds=0.5) as client:
        for declared, status in ((10**12, 413), (900, 408), (900, 408), (900, 408)):
            with client.connect() as connection:
                connection.request("POST", "/embed", b" " * 500, {"Content-Length": str(declared)})
                assert connection.getresponse().status == status
        assert client.send("/embed", iter([b" " * 600] * 2)).status == 413


def test_command_finishes_what_it_accepted(path, wanted):
    with in_process(path, python=("-c", _WITHOUT_BUILD_LIBRARIES), BERTFUSE_API_KEY="key") as client:
        assert "CPU" in client.said
        assert [link.laddr.ip for link in client.process.net_connections()] == ["127.0.0.1"]
        assert client.send("/info").status == 401
        body = json.dumps({"inputs": TEXTS}).encode()
        with client.connect() as connection:
            headers = {"Authorization": "Bearer key", "Content-Length": str(len(body)), "Expect": "100-continue"}
            connection.request("POST", "/embed", headers=headers)
            assert connection.sock.recv(100).startswith(b"HTTP/1.1 100")
            client.process.send_signal(signal.SIGTERM)
            until(lambda: all(link.status != "LISTEN" for link in client.process.net_connections()))
            connection.send(body)
            np.testing.assert_allclose(json.load(connection.getresponse()), [*wanted.values()], atol=1e-5)
        assert (client.process.communicate()[0], client.process.returncode) == ("", 0)


def test_command_refuses_a_taken_port_and_an_empty_key(path):
    with server.listening("127.0.0.1", 0) as taken:
        for key, said in (("key", "change --host or --port"), ("", "API key .* is empty")):
            with pytest.raises(BertfuseError, match=said):
                serve(str(path), *taken.getsockname(), key, None, False, None)


def test_model_is_prepared_once_and_again_when_its_folder_changes(tmp_path, monkeypatch):
    """The manual's example runs the real stage."""

    def stage(_, model, output):
        prepared.append(model)
        output.parent.mkdir()
        output.with_name("manifest.json").touch()
        output.touch()

    prepared, folder = [], str(tmp_path)
    (weights := tmp_path / "model.safetensors").touch()
    monkeypatch.setenv("BERTFUSE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(compiled, "_run_stage", stage)
    first = [compiled.runnable(model) for model in (folder, "owner/name")]
    (tmp_path / "server.log").touch()
    assert [compiled.runnable(model) for model in (folder, "owner/name")] == first
    os.utime(weights, (0, 0))
    assert compiled.runnable(folder) not in first
    assert prepared == [folder, "owner/name", folder]


@pytest.mark.gpu
def test_engine_answers_many_clients(bert_onnx, tmp_path):
    with in_process(pipeline.compile(bert_onnx, tmp_path / "engine")) as client, ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda text: client.post("/embed_all", inputs=text)[0], TEXTS))
        assert "CPU" not in client.said
    with in_thread(bert_onnx) as on_cpu:
        for ours, right in zip(found, on_cpu.post("/embed_all", inputs=TEXTS[:32]), strict=False):
            assert (normalized(np.array(ours)) * normalized(np.array(right))).sum(1).min() > 0.999


def replicas_of(process):
    found = []
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [child] * ("ServeReplica" in " ".join(child.cmdline()))
    return found


def test_ray_serve_outlives_a_killed_replica(path, wanted):
    openai = pytest.importorskip("openai")
    pytest.importorskip("ray.serve")
    with (
        tempfile.TemporaryDirectory() as scratch,  # a short path, for Ray's sockets
        in_process(path, "--ray", "--workers", 2, "--api-key", "key", RAY_ADDRESS="", RAY_TMPDIR=scratch) as served,
        openai.OpenAI(base_url=f"{served.url}/v1", api_key="key", max_retries=5) as client,
        ThreadPoolExecutor(4) as pool,
    ):

        def ask(text):
            return client.embeddings.create(model="any", input=text).data[0].embedding

        assert served.send("/embed", {"inputs": "a"}).status == 401
        victim, _ = replicas_of(served.process)
        answers = [pool.submit(ask, text) for text in TEXTS * 3]
        answers[10].result()
        victim.kill()
        np.testing.assert_allclose([each.result() for each in answers], [*wanted.values()] * 3, atol=1e-5)
        until(lambda: len(set(replicas_of(served.process)) - {victim}) == 2)
        family, addresses = served.process.children(recursive=True), []
        for each in (served.process, *family):
            with contextlib.suppress(psutil.NoSuchProcess):
                addresses += [end.ip for link in each.net_connections() for end in (link.laddr, link.raddr) if end]
        body = json.dumps({"inputs": TEXTS}).encode()
        with served.connect() as connection:
            headers = {"Authorization": "Bearer key", "Content-Length": str(len(body)), "Expect": "100-continue"}
            connection.request("POST", "/embed", headers=headers)
            assert connection.sock.recv(100).startswith(b"HTTP/1.1 100")
            served.process.terminate()
            until(lambda: served.send("/info").status != 401)
            connection.send(body)
            np.testing.assert_allclose(json.load(connection.getresponse()), [*wanted.values()], atol=1e-5)
        said = served.process.communicate()[0]
        assert (served.process.returncode, "Traceback" in said, "row 1" in said) == (0, False, False)
        assert addresses
        assert all(ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses)
        assert not any(each.is_running() for each in family)
        assert not list(Path(scratch).iterdir())
