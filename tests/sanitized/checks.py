"""What test_library.py runs under ASan and UBSan, in a process where driver.cpp stands in for the CUDA driver.

python checks.py FOLDER CHECK, where the folder holds both libraries and the pickled cases.
"""

import ctypes
import gc
import pickle
import sys
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, byref, c_bool, c_char_p, c_int32, c_int64, c_uint, c_void_p
from pathlib import Path

import numpy as np

from pipeline.plugins.errors import BertfuseError
from pipeline.plugins.native import host
from pipeline.plugins.plan import Buffer, Code, Expr, Place, Tiles

PROCESSORS, STREAM = 132, 0x57
HOSTILE = [-(2**31), -1, 0, 1, 2, 7, 8, 9, 10, 11, 12, 16, 96, 200, 2**31 - 1]
OnLaunch = ctypes.CFUNCTYPE(None, c_char_p, c_uint, c_uint, c_uint, c_bool, c_void_p, POINTER(POINTER(c_int64)))


def address_of(place, index=0):
    return (16 * place + index + 1) << 32


def enqueue(library, plugin, tensors, shape_changed=True):
    inputs = len(tensors) - 1
    addresses = np.array([*(address_of(Place.INPUT, i) for i in range(inputs)), address_of(Place.OUTPUT)], np.uint64)
    pointers = plugin.runtime, tensors.ctypes.data, addresses.ctypes.data, address_of(Place.WORKSPACE)
    step = np.array([(*pointers, inputs, shape_changed)], host.STEP)
    library.enqueue(step.ctypes.data, 1, STREAM)


def build_phase(plugin, tensors):
    """Returns the output's type and shape, and the workspace's size."""
    ranks = tensors["dims"]["rank"][:-1]
    symbols = [[Expr(Code.DIMENSION, (index, axis)) for axis in range(rank)] for index, rank in enumerate(ranks)]
    dynamic = np.zeros(len(tensors), host.DYNAMIC_TENSOR)
    dynamic["tensor"] = tensors
    dynamic["tensor"]["dims"]["sizes"] = -1
    dynamic["min"] = dynamic["max"] = dynamic["opt"] = tensors["dims"]
    return plugin.output_type(tensors["type"][:-1]), plugin.output_shape(symbols), plugin.configure(dynamic)


def planned(launches, shapes):
    """Each launch that is due, as driver.cpp reports it. An argument is a list of 64-bit words."""

    def size(value):
        return Expr.of(value).evaluate(shapes, PROCESSORS)

    def words(value, boxes):
        if isinstance(value, Buffer):
            return [[address_of(value.place, value.index) + size(value.offset)]]
        if not isinstance(value, Tiles):
            return [[size(value)]]
        strides = [stride * value.buffer.dtype.itemsize for stride in value.strides]
        box = map(min, next(boxes), value.block)
        first, *rest = list(zip(map(size, value.shape), box, strides, strict=True))[::-1]
        described = [*words(value.buffer, boxes)[0], *first[:2], *(word for axis in rest for word in axis)]
        return [described, *([size(each)] for each in (*value.shape, *value.strides))]

    for launch, binary in launches:
        if size(launch.when):
            boxes = (descriptor["box"] for descriptor in binary.descriptors)
            arguments = [each for name in binary.parameters for each in words(launch.arguments[name], boxes)]
            arguments += [[0]] * (binary.parameter_count - len(arguments))
            shared_bytes = binary.shared_bytes + -(-launch.tail // 1024) * 1024
            yield binary.entry.encode(), size(launch.grid), binary.threads, shared_bytes, True, STREAM, arguments


def recording(driver):
    """The launches that the driver sees, those that it should see, and the callback, which must be kept."""
    found, wanted = [], []

    @OnLaunch
    def record(*launch):
        lengths = map(len, wanted[len(found)][-1])
        found.append((*launch[:-1], [launch[-1][index][:length] for index, length in enumerate(lengths)]))

    c_void_p.in_dll(driver, "onLaunch").value = ctypes.cast(record, c_void_p).value
    return found, wanted, record


def shapes_of(tensors):
    return [each["sizes"][: each["rank"]].tolist() for each in tensors["dims"]]


def graph_is_a_chain_of_the_same_launches(library, driver, cases):
    """Meanwhile another thread's launches go to their stream, as do this thread's afterwards."""
    (found, wanted, _record), counts = recording(driver), np.zeros(3, np.uint64)
    with library.launching_into(counts.ctypes.data), ThreadPoolExecutor(1) as other_thread:
        for op, fields, _, launches, tensors in cases:
            plugin, due = library.create(op, fields).attached(), list(planned(launches, shapes_of(tensors)))
            wanted += [(*launch[:4], False, None, launch[-1]) for launch in due] + due
            enqueue(library, plugin, tensors)
            other_thread.submit(enqueue, library, plugin, tensors).result()
    nodes = len(wanted) // 2
    wanted += due
    enqueue(library, plugin, tensors)
    assert found == wanted
    assert counts.tolist() == [nodes, nodes - 1, nodes - 1]


def launches_follow_the_plan(library, driver, cases):
    """Also on a thread that has no CUDA context, and in a copy that has heard no onShapeChange."""
    found, wanted, _record = recording(driver)
    for op, fields, plan, launches, tensors in cases:
        shapes = shapes_of(tensors)
        plugin = library.create(op, fields).clone()
        dtype, shape, workspace = build_phase(plugin, tensors)
        assert (dtype, [size.evaluate(shapes) for size in shape]) == (tensors["type"][-1], shapes[-1])
        assert workspace == plan.workspace.evaluate(shapes)
        plugin = plugin.reloaded().attached()
        for each, shape_changed in [(plugin, True), (plugin, False), (plugin.attached(), False)]:
            wanted += planned(launches, shapes)
            with ThreadPoolExecutor(1) as new_thread:
                new_thread.submit(enqueue, library, each, tensors, shape_changed).result()
            assert found == wanted, op
    assert len(found) >= 3 * len(cases)


def damaged(fields, random):
    """Under a valid checksum, so that the reader sees the damage."""
    plan, kernels = fields["plan"].copy(), fields["kernels"]
    for _ in range(random.integers(1, 3)):
        at = random.integers(1, len(plan) + 1) - 1
        match random.integers(8):
            case 0:
                plan = plan[: at + 1]
            case 1:
                plan = np.insert(plan, at, random.choice(HOSTILE, random.integers(1, 300)))
            case 2:
                kernels = kernels[: random.integers(1, len(kernels) + 1)]
            case 3 | 4:
                plan[at : at + 1] += np.int32(random.choice([-1, 1]))
            case _:
                plan[at] = random.choice(HOSTILE)
    plan.view(np.uint32)[0] = zlib.adler32(kernels, zlib.adler32(plan[1:]))
    return {"plan": plan, "kernels": kernels}


def damaged_plans_are_refused_or_harmless(library, driver, cases):
    random, outcomes = np.random.default_rng(0), Counter()
    for _ in range(4000):
        op, fields, _, _, tensors = cases[random.integers(len(cases))]
        reached = "creation"
        try:
            plugin, reached = library.create(op, damaged(fields, random)).clone(), "build"
            build_phase(plugin, tensors)
            reached = "run"
            enqueue(library, plugin.reloaded().attached(), tensors)
            reached = "end"
        except BertfuseError as error:
            assert str(error).startswith(op)
            assert ("'plan' is malformed" in str(error)) == (reached == "creation"), error
        outcomes[reached] += 1
    assert min(outcomes[each] for each in ("creation", "build", "run", "end")) >= 20, outcomes


def wrong_tensors_are_refused(library, driver, cases):
    random = np.random.default_rng(1)
    plugins = [library.create(op, fields) for op, fields, *_ in cases]
    for _ in range(2000):
        which = random.integers(len(cases))
        right, plugin = cases[which][-1], plugins[which]
        tensors, at, kind = right.copy(), random.integers(len(right)), random.integers(4)
        if kind == 0:
            tensors["type"][at] += 1
        elif kind == 1:
            tensors["dims"]["rank"][at] = (right["dims"]["rank"][at] + random.integers(1, 9)) % 9
        elif kind == 2:
            tensors = np.delete(tensors, at) if random.random() < 0.5 else np.insert(tensors, at, tensors[at])
        else:
            at = at if right["dims"]["rank"][at] else 0
            size = random.choice([-(2**63), -1, 2**31, 2**40, 2**63 - 1])
            tensors["dims"]["sizes"][at, random.integers(right["dims"]["rank"][at])] = size
        assert refusal(build_phase, plugin, tensors) or kind == 3 or (kind == 1 and at == len(right) - 1)
        assert refusal(enqueue, library, plugin, tensors).startswith(cases[which][0])
        if kind != 2:  # enqueue is given no counts
            assert refusal(enqueue, library, plugin, tensors, False)
        enqueue(library, plugin, right)


def refusal(function, *arguments):
    try:
        function(*arguments)
    except BertfuseError as error:
        return str(error)
    return ""


def null_and_negative_fields_are_named(library, driver, cases):
    op, fields, *_ = cases[0]

    def create(collection):
        pointer = host._virtual(library._creators[op], 4, c_void_p, None, collection, c_int32(host.BUILD_PHASE))
        host.Plugin(library, op, pointer)

    for collection in (None, byref(host._Fields(2, None)), byref(host._Fields(-1, (host._Field * 1)()))):
        assert "'plan' is missing" in refusal(create, collection)
    for index, name in enumerate(fields):
        for member, value in [("name", None), ("data", None), ("length", -1), ("type", 99)]:
            items = (host._Field * 2)(
                *((key.encode(), v.ctypes.data, host._FIELD_TYPES[v.dtype], v.size) for key, v in fields.items())
            )
            setattr(items[index], member, value)
            assert f"'{name}'" in refusal(create, byref(host._Fields(2, items)))


def plugins_free_what_they_take(library, driver, cases):
    allocated = getattr(ctypes.CDLL(None), "__sanitizer_get_current_allocated_bytes")
    allocated.restype = ctypes.c_size_t

    def after_a_round():
        for op, fields, _, _, tensors in cases:
            enqueue(library, library.create(op, fields).clone().reloaded().attached(), tensors)
            assert refusal(library.create, op, fields | {"kernels": fields["kernels"][:-1]})
        gc.collect()
        return allocated()

    assert np.diff([after_a_round() for _ in range(4)])[-1] < 1024


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    driver = ctypes.CDLL(str(folder / "libcuda.so.1"))
    cases = pickle.loads((folder / "cases.pickle").read_bytes())
    globals()[sys.argv[2]](host.Library(folder / "libbertfuse.so"), driver, cases)
