import os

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
    from pipeline.export import export
    from pipeline.settings import Settings

    path = tmp_path_factory.mktemp("export") / "model.onnx"
    export(str(bert_folder), path, Settings())
    return path


@pytest.fixture(scope="session")
def bert_engine(bert_onnx, tmp_path_factory):
    from pipeline.build import build
    from pipeline.settings import Settings

    folder = tmp_path_factory.mktemp("built") / "engine"
    build(bert_onnx, folder, Settings(backend="direct", batch_size=(8,)))
    return folder
