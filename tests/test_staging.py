"""The buffers that carry callers' arrays, with host memory standing in for the GPU's."""

import contextlib
import ctypes
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from pipeline import BertfuseError
from pipeline.plugins.architecture import Architecture
from pipeline.plugins.kernels.common.copying import copy_rows
from pipeline.runtime import copier, cuda, results
from pipeline.runtime.executor import Executor
from pipeline.runtime.staging import Rounding, Staging


def host_memory(device, size):
    content = np.zeros(size, np.uint8)
    return SimpleNamespace(size=size, address=content.ctypes.data, bytes=content)


def no_memory(device, size):
    raise BertfuseError("out of memory")


def test_request_that_ran_out_of_gpu_memory_gets_its_room_the_next_time(monkeypatch):
    monkeypatch.setattr(cuda, "PinnedMemory", host_memory)
    monkeypatch.setattr(cuda, "garbage", host_memory)
    byte, shapes = np.dtype(np.uint8), ((1, 4 << 20),)
    staging = Staging(SimpleNamespace(inputs={"x": byte}, outputs={"y": byte}, output_shapes=tuple), None)

    monkeypatch.setattr(cuda, "garbage", no_memory)
    with pytest.raises(BertfuseError, match="out of memory"):
        staging.output_shapes(shapes)

    monkeypatch.setattr(cuda, "garbage", host_memory)
    assert staging.output_shapes(shapes) == shapes
    assert staging.memory.size >= 8 << 20


def at(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


def interpreted_copier(monkeypatch):
    def launch(kernel, *sizes_and_parameters):
        grid, pointers = sizes_and_parameters[:3], at(sizes_and_parameters[-2], 8 * 15).view(np.uint64)
        values = [ctypes.c_int64.from_address(pointer).value for pointer in pointers.tolist()]
        arguments = [torch.from_numpy(at(v, 1)) if index % 5 < 2 else v for index, v in enumerate(values)]
        copy_rows[grid](*arguments, BLOCK=copier._BLOCK, DEPENDENT=False)
        return (0,)

    calls = dict.fromkeys(["cuModuleLoadData", "cuModuleGetFunction", "cuModuleUnload"], lambda *_: (0, None))
    monkeypatch.setattr(copier, "driver", SimpleNamespace(cuLaunchKernel=launch, **calls))
    return copier.Copier(SimpleNamespace(own=lambda *_: None), b"")


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_copier_pads_and_cuts_rows_of_any_width(where, monkeypatch):
    if where == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    random, widths = np.random.default_rng(0), [(5, 3), (4112, 4096), (2049, 7000), (32, 2064)]
    sources = [random.integers(1, 256, (rows, width), np.uint8) for rows, (_, width) in enumerate(widths, 1)]
    targets = [torch.full((5, width), 0xFF, dtype=torch.uint8, device=where) for width, _ in widths]
    pairs = [(target, torch.from_numpy(source).to(where)) for target, source in zip(targets, sources, strict=True)]
    copies = [(a.data_ptr(), b.data_ptr(), a.shape[1], b.shape[1], len(b)) for a, b in pairs]
    if where == "cpu":
        interpreted_copier(monkeypatch).enqueue(copies, 0)
    else:
        with (device := cuda.device_at(0)):
            (moves := copier.Copier(device, copier.compiled(Architecture.named(device.arch)))).enqueue(copies, 0)
            cuda.synchronize(0)
            del moves

    for target, source in zip(targets, sources, strict=True):
        found, width = target.cpu().numpy(), target.shape[1]
        np.testing.assert_equal(found[: len(source)], np.pad(source, ((0, 0), (0, width)))[:, :width])
        assert (found[len(source) :] == 0xFF).all()


def test_padded_tensors_come_back_at_their_own_length(monkeypatch):
    monkeypatch.setattr(cuda, "PinnedMemory", host_memory)
    monkeypatch.setattr(cuda, "garbage", host_memory)
    word, seen = np.dtype(np.int16), []

    def enqueue(shapes, addresses, stream, replay):
        x, twice, total = (at(a, size).view(word) for a, size in zip(addresses, (96, 192, 6), strict=True))
        twice[:], total[:] = x.repeat(2), x.reshape(3, 16).sum(1)
        seen.append(shapes)

    program = SimpleNamespace(inputs={"x": word}, outputs={"twice": word, "total": word}, enqueue=enqueue)
    program.output_shapes = lambda shapes: ((*shapes[0], 2), (shapes[0][0], 1))
    staging = Staging(program, None, Rounding([(4, 64)], ["twice"], 64), interpreted_copier(monkeypatch))
    for length in (15, 7):
        x = np.arange(1, 3 * length + 1, dtype=word).reshape(3, length)
        twice, total = (np.empty(shape, word) for shape in staging.output_shapes((x.shape,)))
        staging.enqueue((x.shape,), [each.ctypes.data for each in (x, twice, total)], 0, replay=True)
        np.testing.assert_equal([twice, total], [np.stack([x, x], 2), x.sum(1, keepdims=True)])
    assert seen == [((3, 16),)] * 2


def test_pool_lends_memory_again_only_when_no_view_of_it_is_left(monkeypatch):
    monkeypatch.setattr(cuda, "RegisteredMemory", host_memory)
    monkeypatch.setattr(results, "MOST_BYTES", 2 << 20)
    pool, shape, byte = results.ResultPool(None), (4, 1 << 18), np.dtype(np.uint8)
    view, second = pool.array(shape, byte)[1:].T, pool.array(shape, byte)
    view[...], second[...] = 1, 2
    assert pool.array(shape, byte) is None
    address = second.ctypes.data
    del second
    assert pool.array((4, 250_000), byte).ctypes.data == address
    pool.array((1, 1 << 19), byte)[...] = 3  # another size takes the idle memory's place
    del pool
    assert (view == 1).all()


def test_started_runs_keep_their_own_results(monkeypatch):
    """The stand-in GPU does its work only when it is waited for."""
    queued = []

    def synchronize(stream):
        while queued:
            queued.pop(0)()

    def enqueue(shapes, addresses, stream):
        size = shapes[0][1]
        queued.append(lambda: np.add(at(addresses[0], size), 1, out=at(addresses[1], size)))

    for name in ("PinnedMemory", "RegisteredMemory", "garbage"):
        monkeypatch.setattr(cuda, name, host_memory)
    for name in ("Stream", "Event"):
        monkeypatch.setattr(cuda, name, lambda _: SimpleNamespace(handle=0))
    monkeypatch.setattr(cuda, "copy", lambda *given: queued.append(lambda: ctypes.memmove(*given[:3])))
    monkeypatch.setattr(cuda, "synchronize", synchronize)
    byte = np.dtype(np.uint8)
    program = SimpleNamespace(inputs={"x": byte}, outputs={"y": byte}, output_shapes=tuple, enqueue=enqueue)
    executor = Executor([program], ["y"], contextlib.nullcontext())

    inputs = [np.full((1, size), number, byte) for number, size in enumerate((5, 5, 1 << 18, 4 << 20, 7))]
    started = [executor.start_arrays({"x": x}) for x in inputs]
    assert queued
    np.testing.assert_equal(executor.run_arrays({"x": inputs[0]})["y"], inputs[0] + 1)
    started.append(executor.start_arrays({"x": inputs[1]}))
    np.testing.assert_equal([dict(each) for each in started[::-1]], [{"y": x + 1} for x in [inputs[1], *inputs[::-1]]])
