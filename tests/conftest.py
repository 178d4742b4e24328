import fcntl
import os
from pathlib import Path

# Kernels that this process imports run in Triton's interpreter. Builds compile in processes of their own.
os.environ["TRITON_INTERPRET"] = "1"

import pytest

from pipeline.runtime import cuda
from tests import models


def pytest_collection_modifyitems(items):
    if reason := cuda.why_no_gpu():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {reason}"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """GPU tests run side by side, except those marked `alone`. While one of these waits, it holds the door shut."""
    if not item.get_closest_marker("gpu"):
        return (yield)
    with Path(__file__).open() as door, Path(__file__).with_name("__init__.py").open() as room:
        fcntl.flock(door, fcntl.LOCK_EX)
        fcntl.flock(room, fcntl.LOCK_EX if item.get_closest_marker("alone") else fcntl.LOCK_SH)
        fcntl.flock(door, fcntl.LOCK_UN)
        return (yield)


@pytest.fixture
def torch():
    """For tests that pass CUDA tensors."""
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch


@pytest.fixture(scope="session")
def bert_folder(tmp_path_factory):
    return models.save(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def bert_onnx(bert_folder, tmp_path_factory):
    from pipeline.settings import Settings
    from pipeline.stages.export import export

    path = tmp_path_factory.mktemp("export") / "model.onnx"
    export(str(bert_folder), path, Settings())
    return path


@pytest.fixture(scope="session")
def bert_engine(bert_onnx, tmp_path_factory):
    from pipeline.settings import Settings
    from pipeline.stages.build import build

    folder = tmp_path_factory.mktemp("built") / "engine"
    build(bert_onnx, folder, Settings(backend="direct", batch_size=(8,)))
    return folder
