"""Engines on a GPU, through Session: shapes, callers' tensors, streams, threads and life cycle."""

import importlib.util
import json
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from pipeline import BertfuseError, Session
from pipeline.passes.lowering.reference import as_reference
from pipeline.profiling import bench_report
from pipeline.profiling.bench import bench
from pipeline.runtime import cuda
from pipeline.settings import Settings
from pipeline.stages.build import build_into, engine_folder
from tests.graphs import WORDS, assert_close, encoder, feeds_for, lowered_for, on_gpu, open_library, ragged, reference

pytestmark = pytest.mark.gpu
MASKS = ["11100", "00111", "10101"]
_NO_TENSORRT = pytest.mark.skipif(not importlib.util.find_spec("tensorrt"), reason="TensorRT is not installed")


@pytest.fixture(scope="module")
def model():
    return encoder(128, 2, layers=2)


@pytest.fixture(scope="module", params=["direct", pytest.param("tensorrt", marks=_NO_TENSORRT)])
def engine(request, model, tmp_path_factory):
    output = tmp_path_factory.mktemp("gpu") / "engine"
    with engine_folder(output) as folder:
        build_into(folder, model, None, Settings(backend=request.param, batch_size=(2, 16)))
    return output


@pytest.fixture
def session(engine):
    with Session(engine) as session:
        yield session


def assert_right(model, feeds, found):
    for name, wanted in reference(model, feeds).items():
        assert_close(found[name], wanted, feeds["attention_mask"])


def assert_same(found, wanted):
    for name in wanted:
        np.testing.assert_array_equal(found[name].cpu() if hasattr(found[name], "cpu") else found[name], wanted[name])


def to_gpu(torch, feeds):
    return {name: torch.from_numpy(array).cuda() for name, array in feeds.items()}


def test_lengths_in_any_order_with_and_without_graphs(model, session):
    for length in [512, 1, 129, 2, 384, 31, 511, 33, 128, 127]:
        feeds = feeds_for(ragged(length, max(length // 2, 1), length)[:, ::-1], length)
        first = session.run(feeds)
        assert_right(model, feeds, first)
        for _ in range(10):
            assert_same(session.run(feeds), first)


def test_started_runs_are_read_later_in_any_order_by_any_thread(session):
    masks = [ragged(7), np.ones((16, 512)), ragged(33, 5), np.ones((16, 500)), ragged(7)]
    every = [feeds_for(mask, seed) for seed, mask in enumerate(masks)]
    wanted = list(map(session.run, every))

    def start_and_read(_):
        started = list(map(session.start, every))
        for found, right in zip(started[::-1], wanted[::-1], strict=True):
            assert_same(found, right)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(start_and_read, range(12)))
    last = session.start(every[1])
    session.close()
    assert_same(last, wanted[1])


@pytest.mark.parametrize(
    ("width", "heads", "precision"),
    [
        *((*size, "fp16") for size in [(128, 2), (384, 12), (312, 12), (768, 12), (1024, 16)]),
        (384, 12, "fp8"),
        (768, 12, "fp8"),
        (768, 12, "int8"),
    ],
)
def test_real_sizes_across_the_kernel_variants(width, heads, precision, tmp_path):
    model = encoder(width, heads, layers=2)
    executor = on_gpu(model, open_library(tmp_path), 130, 384, precision, feeds=feeds_for(np.ones((4, 50))))
    random = np.random.default_rng(0)
    shapes = [
        (1, 7),
        (1, 64),
        (1, 128),
        (1, 200),
        (1, 384),
        (3, 129),
        (8, 100),
        (17, 77),
        (40, 31),
        (9, 384),
        (130, 128),
    ]
    for batch, sequence in shapes:
        rows = min(batch, 5)
        mask = random.random((rows, sequence)) < np.array([1, 0.9, 0.5, 0.2, 0.7])[:rows, None]
        mask[:, 3] = True
        feeds, repeated = feeds_for(mask), np.arange(batch) % rows
        found = executor.run_arrays({name: array[repeated] for name, array in feeds.items()})
        for name, wanted in reference(model, feeds).items():
            assert_close(found[name], wanted[repeated], mask[repeated], 6e-3 if precision == "fp16" else 0.2)


@pytest.mark.parametrize("precision", ["fp8", "int8"])
@pytest.mark.parametrize("batch", [7, 130])
def test_8_bit_kernels_lose_just_what_their_bodies_lose(precision, batch, tmp_path):
    """Their roundings part ways layer by layer, so it is the size of the error that must agree."""
    model, examples = encoder(768, 12, layers=2), feeds_for(np.ones((4, 50)))
    executor = on_gpu(model, open_library(tmp_path), 130, 384, precision, feeds=examples)
    feeds, repeated = feeds_for(np.ones((7, 128)), 1), np.arange(batch) % 7
    found = executor.run_arrays({name: array[repeated] for name, array in feeds.items()})["hidden"][:7]
    meant, exact = (
        reference(each, feeds)["hidden"] for each in (as_reference(lowered_for(model, precision, examples)), model)
    )
    assert np.linalg.norm(found - exact) == pytest.approx(np.linalg.norm(meant - exact), rel=0.03)


def test_each_row_equals_its_solo_run(session):
    feeds = feeds_for(ragged(7, 3, 1))
    together = session.run(feeds)["hidden"]
    for row, length in enumerate((7, 3, 1)):
        alone = session.run({name: array[row : row + 1, :length] for name, array in feeds.items()})["hidden"]
        assert_close(together[row, :length], alone[0], tolerance=2e-3)


def test_results_belong_to_the_caller(session, torch):
    feeds = [feeds_for(MASKS, seed) for seed in range(6)]
    wanted = [{name: array.copy() for name, array in session.run(each).items()} for each in feeds]
    for convert in (dict, lambda each: to_gpu(torch, each)):
        for found, expected in zip([session.run(convert(each)) for each in feeds], wanted, strict=True):
            assert_same(found, expected)


def test_torch_tensors_of_any_type_and_stride(session, torch):
    feeds = feeds_for(MASKS)
    ids, mask = to_gpu(torch, feeds).values()
    unaligned = torch.cat([ids.flatten()[:1], ids.flatten()])[1:].view(3, 5)
    for given_ids, given_mask in [(ids.int(), mask.bool()), (ids.T.contiguous().T, mask.float()), (unaligned, mask)]:
        found = session.run({"attention_mask": given_mask, "input_ids": given_ids})
        assert found["hidden"].is_cuda
        assert_same(found, session.run(feeds))
    with pytest.raises(BertfuseError, match=r"'input_ids' holds torch\.float32"):
        session.run({"input_ids": ids.float(), "attention_mask": mask})
    with pytest.raises(BertfuseError, match="all be CUDA tensors"):
        session.run({"input_ids": ids, "attention_mask": mask.cpu()})


def test_cupy_arrays_on_their_own_stream(session):
    cupy = pytest.importorskip("cupy")
    feeds = feeds_for(MASKS)
    with cupy.cuda.Stream(non_blocking=True):
        ids, mask = cupy.asarray(feeds["input_ids"].T.copy()).T, cupy.asarray(feeds["attention_mask"], bool)
        found = session.run({"input_ids": ids, "attention_mask": mask})
        assert_same({name: array.get() for name, array in found.items()}, session.run(feeds))


def test_call_is_ordered_on_the_stream_and_does_not_block(session, torch):
    feeds = feeds_for(MASKS)
    wanted, given, stream = session.run(feeds), to_gpu(torch, feeds), torch.cuda.Stream()
    late = {name: torch.zeros_like(tensor) for name, tensor in given.items()}
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(4):
            session.run(late)
        torch.cuda._sleep(10**9)
        for name in late:
            late[name].copy_(given[name])
        found = session.run(late)
        assert not stream.query()
    assert_same(session.run(feeds), wanted)
    stream.synchronize()
    assert_same(found, wanted)


@pytest.mark.parametrize("bad", [-1, WORDS, 2**32 + 5])
def test_bad_ids_on_the_gpu_give_nan_and_harm_nothing(session, torch, bad):
    feeds = feeds_for(MASKS)
    wanted, given = session.run(feeds), to_gpu(torch, feeds)
    given["input_ids"][1, 3] = bad
    found = session.run(given)
    assert found["pooled"][1].isnan().all()
    assert_same({name: tensor[::2] for name, tensor in found.items()}, {n: a[::2] for n, a in wanted.items()})
    assert_same(session.run(feeds), wanted)


def test_callers_graph_replays_after_inputs_change_in_place(session, torch):
    given, graph = to_gpu(torch, feeds_for(MASKS)), torch.cuda.CUDAGraph()
    session.run(given)
    with torch.cuda.graph(graph):
        found = session.run(given)
    changed = feeds_for(["11111", "01000", "11011"], seed=1)
    for name, tensor in to_gpu(torch, changed).items():
        given[name].copy_(tensor)
    graph.replay()
    torch.cuda.synchronize()
    assert_same(found, session.run(changed))


def test_one_session_from_eight_threads(session):
    feeds = [feeds_for(ragged(3 + seed % 7, 2), seed) for seed in range(200)]
    with ThreadPoolExecutor(8) as pool:
        for found, each in zip(list(pool.map(session.run, feeds)), feeds, strict=True):
            assert_same(found, session.run(each))


def test_one_session_closes_while_another_runs(engine, session):
    feeds = feeds_for(MASKS)
    wanted, other = session.run(feeds), Session(engine)
    closer = threading.Thread(target=lambda: ([other.run(feeds) for _ in range(20)], other.close()))
    closer.start()
    while closer.is_alive():
        assert_same(session.run(feeds), wanted)
    with pytest.raises(BertfuseError, match="closed"):
        other.run(feeds)


def test_copied_folder_gives_the_same_bits_in_a_new_process_without_torch(engine, session, tmp_path):
    shutil.copytree(engine, tmp_path / "copy")
    np.savez(tmp_path / "in.npz", **feeds_for(MASKS))
    script = """import sys, numpy, pipeline
folder = sys.argv[1]
numpy.savez(folder + "/out.npz", **pipeline.Session(folder + "/copy").run(dict(numpy.load(folder + "/in.npz"))))
assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, cwd=Path(__file__).parent.parent)
    assert_same(np.load(tmp_path / "out.npz"), session.run(feeds_for(MASKS)))


def test_memory_levels_off_over_changing_shapes(session):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    def churn(calls):
        for batch, sequence in zip(random.integers(1, 5, calls), random.integers(1, 100, calls), strict=True):
            session.run(feeds_for(np.ones((batch, sequence))))

    random = np.random.default_rng(0)
    churn(3000)
    before = resident()
    churn(7000)
    assert resident() - before < 32 << 20


def test_engine_for_another_gpu_is_refused(model, tmp_path):
    here = cuda.device_at(0).arch
    other = "sm_80" if here != "sm_80" else "sm_86"
    with engine_folder(tmp_path / "engine") as folder:
        build_into(folder, model, None, Settings(backend="direct", arch=other, batch_size=(1,), sequence_length=(8,)))
    with pytest.raises(BertfuseError, match=f"built for {other}.* is {here}.*--arch {here}"):
        Session(tmp_path / "engine")


def test_tuned_build_is_right_and_its_cache_is_reused(model, tmp_path):
    chosen = {
        "backend": "direct",
        "batch_size": (4,),
        "sequence_length": (64,),
        "timing_cache_file": str(tmp_path / "t.json"),
    }
    for name, tune in (("tuned", True), ("reused", False)):
        with engine_folder(tmp_path / name) as folder:
            build_into(folder, model, None, Settings(tune=tune, **chosen))
    assert len(json.loads((tmp_path / "t.json").read_text())["winners"]) == 16
    assert (tmp_path / "tuned/lowered.onnx").read_bytes() == (tmp_path / "reused/lowered.onnx").read_bytes()
    assert_right(model, feeds := feeds_for(ragged(64, 50, 64, 9)), Session(tmp_path / "tuned").run(feeds))


def test_bench_reports_and_plots(engine, tmp_path):
    results = bench(engine, [1, 16], [64], 0.05)
    for shape in results["shapes"]:
        assert 0 < shape["latency_ms"]["p50"] <= shape["latency_ms"]["p99"]
        assert shape["tokens_per_second"] == pytest.approx(64 * shape["sequences_per_second"])
        assert shape["plugin_ms"]["FCSkip"] > 0
    assert "16 x 64" in bench_report.as_text(results)
    bench_report.draw(results, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("width", "heads", "batch", "sequence"), [(128, 4, 700, 20), (64, 4, 101, 128), (384, 12, 200, 77)]
)
def test_many_short_sequences_share_tiles_and_stay_apart(width, heads, batch, sequence, tmp_path):
    model, random = encoder(width, heads, layers=2), np.random.default_rng(0)
    mask = random.random((batch, sequence)) < random.choice([0.02, 0.3, 0.6, 1], (batch, 1))
    mask[:, 1], mask[7] = True, False
    feeds, good = feeds_for(mask), ~np.isin(np.arange(batch), (7, 11))
    wanted = reference(model, feeds)
    feeds["input_ids"][11, 1] = WORDS
    found = on_gpu(model, open_library(tmp_path), batch, sequence).run_arrays(feeds)
    assert np.isfinite(found["pooled"][7]).all()
    assert np.isnan(found["hidden"][11][mask[11]]).all()
    for name in wanted:
        assert_close(found[name][good], wanted[name][good], mask[good], 6e-3)


@_NO_TENSORRT
def test_plan_with_embedded_plugins_runs_without_the_library(model, tmp_path):
    with engine_folder(tmp_path / "engine") as folder:
        build_into(folder, model, None, Settings(backend="tensorrt", embed_plugins=True))
    script = """import sys, tensorrt
runtime = tensorrt.Runtime(tensorrt.Logger())
runtime.engine_host_code_allowed = True
assert runtime.deserialize_cuda_engine(open(sys.argv[1], "rb").read())"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "engine" / "model.engine"], check=True)
    assert_right(model, feeds := feeds_for(MASKS), Session(tmp_path / "engine").run(feeds))
