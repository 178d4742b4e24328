"""`package`, and its models in the real tritonserver, on loopback."""

import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from google.protobuf import text_format

from pipeline import BertfuseError, Session, files
from pipeline.artifact import manifest
from pipeline.deploy.triton_repository import package

grpc = pytest.importorskip("tritonclient.grpc")
ROOT = Path(__file__).parent.parent
STORED = ROOT / "tests/stored/triton/format-1.tar.xz"  # never regenerate it: add one for a new format
LENGTHS = (1, 5, 17, 33, 8, 64)


def config_in(folder):
    return text_format.Parse((folder / "config.pbtxt").read_text(), grpc.model_config_pb2.ModelConfig())


@contextmanager
def serving(repository, work):
    """The wheel keeps a stub for each Python, which has to be told where this one is.

    That for 3.11 ignores Python's variables: it goes by PATH and the working directory.
    """
    if (spec := importlib.util.find_spec("pytriton")) is None:
        pytest.skip("needs the nvidia-pytriton wheel")
    root = Path(spec.origin).parent / "tritonserver"
    backend = shutil.copytree(root / "backends/python", work / "backends/python")
    shutil.copy(root / f"python_backend_stubs/{sysconfig.get_python_version()}/triton_python_backend_stub", backend)
    environment = {
        "LD_LIBRARY_PATH": f"{root.parent.parent / 'nvidia_pytriton.libs'}:{sysconfig.get_config_var('LIBDIR')}",
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
        "PYTHONHOME": sys.base_prefix,
        "PYTHONPATH": os.pathsep.join([str(ROOT), *filter(None, sys.path)]),
    }
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        *(root / "bin/tritonserver", f"--model-repository={repository}", f"--backend-directory={backend.parent}"),
        *(f"--allow-{name}=false" for name in ("http", "metrics", "sagemaker", "vertex-ai")),
        *("--grpc-address=127.0.0.1", f"--grpc-port={port}", "--exit-timeout-secs=20"),
    ]
    with (log := work / "server.log").open("w") as file:
        server = subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, stdout=file, stderr=file)
    try:
        deadline = time.monotonic() + 180
        while "Started GRPCInferenceService" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        with grpc.InferenceServerClient(f"127.0.0.1:{port}", channel_args=[("grpc.enable_http_proxy", 0)]) as client:
            yield client, log, port
    finally:
        server.terminate()
        server.wait()


@pytest.fixture(scope="module")
def unmasked_mean(bert_onnx, tmp_path_factory):
    """Padding would change this model's answer."""
    model = onnx.load(bert_onnx)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([1]), "tokens axis"))
    name = 'mean "of" all, é'
    model.graph.node.append(
        onnx.helper.make_node("ReduceMean", ["last_hidden_state", "tokens axis"], [name], keepdims=0)
    )
    model.graph.output.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", 64]))
    onnx.save(model, path := tmp_path_factory.mktemp("mean") / "mean.onnx")
    return path


@pytest.fixture(scope="module")
def server(bert_engine, bert_onnx, unmasked_mean, tmp_path_factory):
    """The queue waits for a second, so that merging does not depend on this machine's speed."""
    work = tmp_path_factory.mktemp("triton")
    for source in (bert_engine, bert_onnx, unmasked_mean):
        config = config_in(folder := package(source, work / "made"))
        config.dynamic_batching.max_queue_delay_microseconds = 1_000_000
        (folder / "config.pbtxt").write_text(str(config))
    shutil.unpack_archive(STORED, work / "made", filter="data")
    with serving((work / "made").rename(work / "moved"), work) as running:
        yield running


def request_of(length, rows=1, words=200):
    ids = np.random.default_rng(length).integers(5, words, (rows, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids % 2}


def ask_at_once(client, model, requests):
    def ask(feeds):
        inputs = [grpc.InferInput(name, a.shape, "INT64").set_data_from_numpy(a) for name, a in feeds.items()]
        return client.infer(model, inputs)

    with ThreadPoolExecutor(len(requests)) as pool:
        return [pool.submit(ask, feeds) for feeds in requests]


def executions(client, model):
    return client.get_inference_statistics(model).model_stats[0].execution_count


def assert_equal_to_solo_runs(answers, requests, reference, tolerance):
    session = Session(reference)
    for answer, feeds in zip(answers, requests, strict=True):
        for name, wanted in session.run(feeds).items():
            np.testing.assert_allclose(answer.result().as_numpy(name), wanted, atol=tolerance, strict=True)


@pytest.mark.parametrize(("model", "tolerance"), [("engine", 3e-2), ("model", 1e-4)])
def test_requests_of_different_lengths_run_as_one_batch(model, tolerance, server, bert_onnx):
    client, before = server[0], executions(server[0], model)
    requests = [*map(request_of, LENGTHS), request_of(12, rows=2)]
    assert_equal_to_solo_runs(ask_at_once(client, model, requests), requests, bert_onnx, tolerance)
    assert executions(client, model) == before + 1


def test_stored_model_is_served(server, tmp_path):
    shutil.unpack_archive(STORED, tmp_path, filter="data")
    requests = [request_of(length, words=112) for length in (4, 9)]
    assert_equal_to_solo_runs(
        ask_at_once(server[0], "stored", requests), requests, tmp_path / "stored/1/fused.onnx", 1e-4
    )


def test_stored_model_is_known_as_untouched(bert_onnx, tmp_path):
    shutil.unpack_archive(STORED, tmp_path, filter="data")
    assert config_in(package(bert_onnx, tmp_path, "stored")).output[0].name == "last_hidden_state"


@pytest.mark.gpu
def test_engine_has_an_instance_on_the_gpu(server):
    assert 'runs on the engine"' in server[1].read_text()


def test_no_request_is_padded_if_that_would_change_its_answer(server, unmasked_mean):
    requests = list(map(request_of, (4, 4, 30)))
    assert_equal_to_solo_runs(ask_at_once(server[0], "mean", requests), requests, unmasked_mean, 1e-4)


def test_bad_requests_fail_alone(server, bert_onnx):
    bad = {
        "holds 200: it takes 0 to 199": request_of(3) | {"input_ids": np.array([[2, 200, 3]])},
        "has sequence size 2": request_of(3) | {"attention_mask": np.array([[1, 1]])},
        "at most 8 x 130": request_of(131),
    }
    good, *answers = ask_at_once(server[0], "engine", [request_of(9), *bad.values()])
    assert_equal_to_solo_runs([good], [request_of(9)], bert_onnx, 3e-2)
    for said, answer in zip(bad, answers, strict=True):
        assert said in str(answer.exception())


@pytest.mark.parametrize("embedded", [False, True])
def test_plans_config_fits_the_schema(embedded, bert_engine, tmp_path, capsys):
    """Only the layout and the config: the plan is a placeholder, since building one needs TensorRT and a GPU."""
    engine = shutil.copytree(bert_engine, tmp_path / "ranker")
    (engine / manifest.PLAN).write_bytes(b"plan")
    changes = {"backend": "tensorrt", "tensorrt_version": "11.1", "profiles": [[1, 130], [8, 130]]}
    replace(manifest.Manifest.load(engine), embeds_plugins=embedded, **changes).save(engine)
    config = config_in(folder := package(engine, tmp_path / "repository"))
    assert (config.platform, config.max_batch_size, config.HasField("dynamic_batching")) == ("tensorrt_plan", 8, True)
    (group,) = config.instance_group
    assert (group.kind, group.count, group.gpus, group.profile) == (group.KIND_GPU, 1, [], ["1"])
    assert [(each.dims, each.allow_ragged_batch) for each in config.input] == [([-1], False)] * 3
    assert [(each.name, each.dims) for each in config.output] == [
        ("last_hidden_state", [-1, 64]),
        ("pooler_output", [64]),
    ]
    assert (folder / "1/model.plan").read_bytes() == b"plan"
    assert (folder / "libbertfuse.so").read_bytes() == (engine / "libbertfuse.so").read_bytes()
    flag = "version-compatible=true" if embedded else f"plugins={folder / 'libbertfuse.so'}"
    assert f"--backend-config=tensorrt,{flag}" in capsys.readouterr().err


def contents(folder):
    return {name: (folder / name).read_bytes() for name in files.files_in(folder)}


@pytest.mark.parametrize(("name", "said"), [("config.pbtxt", "was edited"), ("2/model.py", "is not from `package`")])
def test_only_an_untouched_model_is_replaced(name, said, bert_engine, bert_onnx, tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/config.pbtxt").write_text("mine")
    folder = package(bert_onnx, tmp_path, "bert")
    subprocess.run([sys.executable, "-m", "py_compile", folder / "1/model.py"], check=True)  # as the server does
    package(bert_engine, tmp_path, "bert")
    assert sorted(path.name for path in (folder / "1").iterdir()) == ["engine", "model.py", "tokenizer"]
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(BertfuseError, match=said):
        package(bert_engine, tmp_path, "bert")
    assert contents(tmp_path) == before
    assert before["other/config.pbtxt"] == b"mine"


def test_bad_name_overlap_and_full_disk_write_nothing(bert_engine, tmp_path, monkeypatch):
    with pytest.raises(BertfuseError, match="cannot name a model"):
        package(bert_engine, tmp_path / "repository", "../up")
    for repository in (bert_engine.parent, bert_engine / "models"):
        with pytest.raises(BertfuseError, match="overlap"):
            package(bert_engine, repository)
    monkeypatch.setattr(shutil, "copyfile", lambda *_: Path("/dev/full").write_text("more"))
    with pytest.raises(BertfuseError, match="No space left"):
        package(bert_engine, tmp_path / "repository")
    assert not list(tmp_path.iterdir())
