"""What we ask of NVIDIA's driver and of TensorRT, as far as that can be checked without them."""

from types import SimpleNamespace

import pytest

from pipeline import BertfuseError
from pipeline.backends import tensorrt
from pipeline.backends.tensorrt_program import Contexts
from pipeline.runtime import cuda


@pytest.mark.parametrize(("version", "said"), [(12060, "only CUDA 12.6, and 12.8"), (12080, "None"), (13000, "None")])
def test_driver_must_support_cuda_12_8(version, said, monkeypatch):
    monkeypatch.setattr(cuda, "driver", SimpleNamespace(cuInit=lambda _: (0,), cuDriverGetVersion=lambda: (0, version)))
    assert said in str(cuda.why_no_gpu.__wrapped__())


def test_advice_for_a_cuda_12_driver_removes_the_cuda_13_packages_first():
    removed, added = tensorrt.mismatch("tensorrt", "11.1.0", 13, (12, 8)).split("`")[1::2]
    assert removed.split()[:2] == ["pip", "uninstall"]
    assert {"tensorrt-cu13", "tensorrt-cu13-libs", "tensorrt-cu13-bindings"} <= set(removed.split())
    assert added == "pip install tensorrt-cu12 tensorrt-lean-cu12-libs"


def test_each_captured_graph_gets_a_context_of_its_own_that_has_run_its_shapes():
    contexts, short, long, taken = Contexts(object()), ((1, 8),), ((1, 64),), []
    for shapes in (short, short, long):
        warmed = contexts.for_run(shapes, object)
        assert warmed not in taken
        assert contexts.for_capture(shapes) is warmed
        taken.append(warmed)
        with pytest.raises(BertfuseError, match="one plain call"):
            contexts.for_capture(shapes)
    contexts.for_run(short, object)
    with pytest.raises(BertfuseError, match="same shapes"):
        contexts.for_capture(long)
