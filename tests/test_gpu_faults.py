"""An engine on a GPU under ill use: garbage in its memory and its inputs, threads, and long runs."""

import functools
import gc
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver

from pipeline import BertfuseError, Session
from pipeline.runtime import cuda, results
from pipeline.settings import Settings
from pipeline.stages.build import build_into, engine_folder
from tests.graphs import Builder, assert_close, feeds_for, ragged, reference

pytestmark = pytest.mark.gpu
BATCH, LONGEST, MIB = 16, 160, 1 << 20


@pytest.fixture(scope="module")
def model():
    b = Builder()
    types = {"token_type_ids": b.input("token_type_ids", np.int32), "token_type_embeddings": b.weight(2, 128)}
    x, mask = b.embedding(128, **types), b.input("attention_mask")
    x = b.layer(b.layer(x, 2, mask), 2, mask)
    return b.model(hidden=x, pooled=b.fc(b.pool(x, "first"), 128, "tanh"))


@pytest.fixture(scope="module")
def engine(model, tmp_path_factory):
    output = tmp_path_factory.mktemp("faults") / "engine"
    with engine_folder(output) as folder:
        build_into(folder, model, None, Settings(backend="direct", batch_size=(BATCH,), sequence_length=(LONGEST,)))
    return output


@pytest.fixture
def session(engine):
    with Session(engine) as session:
        yield session


def request_for(mask, seed=0):
    feeds = feeds_for(mask, seed)
    return feeds | {"token_type_ids": feeds["input_ids"] % 2}


def run_on_gpu(torch, session, feeds):
    found = session.run({name: torch.from_numpy(array).cuda() for name, array in feeds.items()})
    return {name: tensor.cpu().numpy() for name, tensor in found.items()}


def used_memory():
    gc.collect()
    with cuda.device_at(0):
        cuda.checked(driver.cuCtxSynchronize())
        return cuda.used_memory()


def test_each_row_of_a_square_batch_equals_its_solo_run(session):
    feeds = request_for(["1111", "1110", "0111", "1001"])
    together = session.run(feeds)
    for row in range(4):
        for name, alone in session.run({name: array[row : row + 1] for name, array in feeds.items()}).items():
            assert_close(together[name][row : row + 1], alone, tolerance=2e-3)


@pytest.mark.parametrize("lengths", [(1,), (7, 3, 1), (129, 64, 65), (LONGEST, 1) * (BATCH // 2)])
def test_garbage_in_activations_and_workspace_changes_no_bit(model, session, lengths):
    """Enough runs that the later ones replay a graph."""
    feeds, memory = request_for(ragged(*lengths)), session._engine.program._memory
    first = session.run(feeds)
    for name, wanted in reference(model, feeds | {"token_type_ids": feeds["token_type_ids"].astype(np.int32)}).items():
        assert_close(first[name], wanted, feeds["attention_mask"])
    for byte in (0xFF, 0x7B, 0x80, 0x00) * 3:
        with cuda.device_at(0):
            cuda.checked(driver.cuMemsetD8(memory.address, byte, memory.size))
            cuda.checked(driver.cuCtxSynchronize())
        np.testing.assert_equal(session.run(feeds), first)


@pytest.mark.parametrize("name", ["input_ids", "token_type_ids"])
def test_garbage_ids_on_the_gpu_give_nan_in_their_rows_alone(session, torch, name):
    """The engine takes its types as int32, where a multiple of 2^32 must not wrap to type 0."""
    feeds = request_for(ragged(129, 70, 3, 128, 64))
    wanted, damaged = run_on_gpu(torch, session, feeds), feeds[name].copy()
    damaged[1], damaged[3, 127] = np.random.default_rng(0).integers(-(2**63), 2**63, 129), 2**32
    found = run_on_gpu(torch, session, feeds | {name: damaged})
    assert np.isnan(found["pooled"][1::2]).all()
    assert np.isnan(found["hidden"][1::2][feeds["attention_mask"][1::2] != 0]).all()
    np.testing.assert_equal({n: each[::2] for n, each in found.items()}, {n: each[::2] for n, each in wanted.items()})
    np.testing.assert_equal(run_on_gpu(torch, session, feeds), wanted)


@pytest.mark.parametrize("shape", [(BATCH + 1, 4), (1, LONGEST + 1)])
def test_gpu_tensors_past_the_profile_are_refused(session, torch, shape):
    with pytest.raises(BertfuseError, match=f"{shape[0]} x {shape[1]} .* at most {BATCH} x {LONGEST}"):
        run_on_gpu(torch, session, request_for(np.ones(shape)))


def test_two_sessions_on_two_threads_equal_serial_runs(engine, session):
    requests = [request_for(ragged(3 + seed % 40, 2, 9), seed) for seed in range(100)]
    wanted = list(map(session.run, requests))

    def serve(count):
        with Session(engine) as own:
            return list(map(own.run, requests[:count]))

    with ThreadPoolExecutor(2) as pool:
        for found, count in zip(pool.map(serve, (100, 30)), (100, 30), strict=True):
            np.testing.assert_equal(found, wanted[:count])


def test_one_session_from_eight_threads_on_their_own_streams(session, torch):
    requests = [request_for(ragged(3 + seed % 7, 2), seed) for seed in range(160)]
    wanted = [run_on_gpu(torch, session, each) for each in requests]

    def serve(first):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [run_on_gpu(torch, session, each) for each in requests[first::8]]

    with ThreadPoolExecutor(8) as pool:
        for first, found in enumerate(pool.map(serve, range(8))):
            np.testing.assert_equal(found, wanted[first::8])


def test_plugins_run_on_a_thread_with_no_cuda_context(session, torch):
    """As under TensorRT, whose callers need not have used CUDA on that thread."""
    feeds, program = request_for(ragged(70, 3)), session._engine.program
    wanted = run_on_gpu(torch, session, feeds)
    inputs = [torch.from_numpy(feeds[name].astype(dtype)).cuda() for name, dtype in program.inputs.items()]
    outputs = {name: torch.zeros(wanted[name].shape, device="cuda") for name in program.outputs}
    addresses, stream = [each.data_ptr() for each in (*inputs, *outputs.values())], torch.cuda.Stream()
    torch.cuda.synchronize()
    with ThreadPoolExecutor(1) as new_thread:
        new_thread.submit(program.enqueue, ((2, 70),) * 3, addresses, stream.cuda_stream, replay=False).result()
    stream.synchronize()
    np.testing.assert_equal({name: tensor.cpu().numpy() for name, tensor in outputs.items()}, wanted)


@pytest.mark.alone
def test_gpu_memory_levels_off_over_changing_shapes(session, torch):
    random = np.random.default_rng(0)
    arrays = [request_for(np.ones((batch, length))) for batch in (1, 2, 3, 4) for length in range(1, 100, 7)]
    requests = arrays + [{name: torch.from_numpy(array).cuda() for name, array in each.items()} for each in arrays]

    def after(calls):
        for index in random.integers(len(requests), size=calls):
            session.run(requests[index])
        return used_memory()

    before = after(5000)
    assert after(5000) - before < 32 * MIB


@pytest.mark.alone
def test_closed_sessions_give_their_memory_back(engine):
    """Each takes several MiB."""

    def after(count):
        for _ in range(count):
            with Session(engine) as session:
                kept.append(session)
                session.run(request_for(ragged(5, 2)))
        return used_memory()

    kept = []
    before = after(2)
    assert after(20) - before < 16 * MIB


@pytest.mark.parametrize("bad", [0.5, -1e4, np.nan])
def test_float_mask_that_is_not_ones_and_zeros_gives_nan_in_its_row(session, torch, bad):
    feeds = request_for(ragged(9, 4, 7))
    wanted, mask = run_on_gpu(torch, session, feeds)["pooled"], feeds["attention_mask"].astype(np.float32)
    mask[1, 6] = bad
    found = run_on_gpu(torch, session, feeds | {"attention_mask": mask})["pooled"]
    assert np.isnan(found[1]).all()
    np.testing.assert_equal(found[::2], wanted[::2])


def test_gpu_tensors_of_changing_lengths_equal_arrays(session, torch):
    for length in [*range(1, LONGEST + 1, 13), 16, LONGEST - 1, LONGEST]:
        feeds = request_for(ragged(length, max(length // 3, 1), length)[: length % 3 + 1], length)
        np.testing.assert_equal(run_on_gpu(torch, session, feeds), session.run(feeds))


def test_callers_graph_takes_turns_with_other_calls_and_outlives_the_session(engine, torch):
    feeds, other, graph = request_for(ragged(70, 3)), request_for(ragged(90, 80), 1), torch.cuda.CUDAGraph()
    given = {name: torch.from_numpy(array).cuda() for name, array in feeds.items()}
    with Session(engine) as session:
        wanted, others = run_on_gpu(torch, session, feeds), session.run(other)
        with torch.cuda.graph(graph):
            found = session.run(given)
        for _ in range(50):
            graph.replay()
            np.testing.assert_equal(session.run(other), others)
            np.testing.assert_equal({name: tensor.cpu().numpy() for name, tensor in found.items()}, wanted)
    used_memory()
    found["pooled"].zero_()
    graph.replay()
    np.testing.assert_equal(found["pooled"].cpu().numpy(), wanted["pooled"])


def test_bad_gpu_id_is_refused_where_the_embedding_runs_on_the_host(model, torch, tmp_path):
    settings = Settings(backend="direct", batch_size=(2,), sequence_length=(16,), embedding_plugin=False)
    with engine_folder(tmp_path / "engine") as folder:
        build_into(folder, model, None, settings)
    with Session(tmp_path / "engine") as session:
        feeds = request_for(ragged(5, 3))
        np.testing.assert_equal(run_on_gpu(torch, session, feeds), session.run(feeds))
        with pytest.raises(BertfuseError, match="'input_ids' holds -1"):
            run_on_gpu(torch, session, feeds | {"input_ids": feeds["input_ids"] * 0 - 1})


@pytest.mark.parametrize("convert", ["arrays", "tensors"])
def test_another_thread_synchronises_the_device_while_graphs_are_built(session, torch, convert):
    requests = [request_for(np.ones((batch, length))) for batch in range(1, 9) for length in range(16, LONGEST, 16)]
    run = session.run if convert == "arrays" else functools.partial(run_on_gpu, torch, session)
    wanted, program = list(map(run, requests)), session._engine.program
    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(lambda: [list(map(run, requests)) for _ in range(12)])
        while not serving.done():
            torch.cuda.synchronize()
    np.testing.assert_equal(serving.result(), [wanted] * 12)
    assert len(program._whole_graphs._kept) + len(program._inner_graphs._kept) >= len(requests)


@pytest.mark.parametrize("length", [LONGEST, 77])
def test_large_results_stay_the_callers_past_the_pools_limit_and_the_sessions_end(engine, torch, length, monkeypatch):
    monkeypatch.setattr(results, "MOST_BYTES", 4 * MIB)
    requests = [request_for(ragged(*[length, 5] * (BATCH // 2)), seed) for seed in range(8)]
    with Session(engine) as session:
        wanted = [run_on_gpu(torch, session, each) for each in requests]
        for each, expected in zip(requests, wanted, strict=True):
            np.testing.assert_equal(session.run(each), expected)
        kept = [session.run(each)["hidden"][1:] for each in requests]
    used_memory()
    np.testing.assert_equal(kept, [each["hidden"][1:] for each in wanted])
    assert {view.base.flags.owndata for view in kept} == {False, True}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_keeps_a_large_result_and_cannot_open_a_session(engine, session):
    def child():
        overwritten.wait(60)
        with pytest.raises(BertfuseError, match="forked"):
            Session(engine)
        said.put(np.array_equal(found, wanted))

    fork, mask = multiprocessing.get_context("fork"), np.ones((BATCH, LONGEST))
    overwritten, said, found = fork.Event(), fork.Queue(), session.run(request_for(mask))["hidden"]
    wanted, other = found.copy(), session.run(request_for(mask, 1))["hidden"].copy()
    fork.Process(target=child, daemon=True).start()
    found = None
    for _ in range(2):
        later = session.run(request_for(mask, 1))["hidden"]
        np.testing.assert_equal(later, other)
    overwritten.set()
    assert said.get(timeout=60) is True
