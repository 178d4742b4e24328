"""A model file cannot read past its folder, put text where code goes, or take the machine's memory or time."""

import json
import resource
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch

from pipeline import BertfuseError, Session
from pipeline.artifact.inspection import inspect
from pipeline.artifact.saving import save_model
from pipeline.artifact.source import SOURCE
from pipeline.passes import fusion
from pipeline.passes.io import reading, structure
from pipeline.passes.io.reading import read_model
from pipeline.passes.ir import budget
from pipeline.passes.limits import run_cost
from pipeline.settings import Settings
from pipeline.stages.build import build
from pipeline.stages.export import export
from pipeline.stages.fuse import fuse
from pipeline.stages.validate import validate
from pipeline.text.model import TextModel
from tests import models, spellings

HEADER = '<ir_version: 10, opset_import: ["": 18, "f": 1]>'
ESCAPE = "\x1b]0;title\x07"


def parsed(body, functions="", x="float[batch, sequence] x"):
    return onnx.parser.parse_model(f"{HEADER} g ({x}) => (float[batch, sequence] y) {{{body}}} {functions}")


def function(name, body):
    return f'<domain: "f", opset_import: ["": 18, "f": 1]> {name} (x) => (y) {{{body}}}'


def adding(body):
    """The body makes `big`."""
    return parsed(f"{body} wide = Cast<to=1>(big) sum = ReduceSum<keepdims=0>(wide) y = Add(x, sum)")


def nested(depth):
    body = "y0 = Identity(x)"
    for level in range(depth):
        other = "e () => (float[] z) {z = Neg(x)}"
        body = f"y{level + 1} = If<then_branch = t () => (float[] y{level}) {{{body}}}, else_branch = {other}>(yes)"
    return parsed(f"yes = Constant<value=bool {{1}}>() {body} y = Identity(y{depth})")


def looping(count, result, start):
    step = "b (int64 i, bool on, float[] a) => (bool again, float[] b) {again = Identity(on) b = Neg(a)}"
    steps = f"n = Constant<value_int={count}>() yes = Constant<value=bool {{1}}>()"
    return f"{steps} {result} = Loop<body={step}>(n, yes, {start})"


def overdeclared():
    model = adding("big = Constant<value=float[1] {1}>()")
    model.graph.node[0].attribute[0].t.dims[0] = 2**40
    return model


ONE, SIZE = "one = Constant<value_floats=[1.0]>()", "size = Constant<value_ints=[100000000000]>()"
SQUARE = "size = Constant<value_ints=[8000, 8000]>() m0 = ConstantOfShape(size)"
HIDDEN_SIZE = """many = Constant<value_ints=[100000]>() ones = ConstantOfShape<value=int64[1] {1000000}>(many)
    size = ReduceSum(ones)"""
TOO_LARGE, TOO_DEEP = "needs more than 2.0 GiB", "more than 16 levels"
HOSTILE = {
    "long input": (lambda: parsed("y = Relu(x)", x="float[1, 1000000000000] x"), "elements along an axis of 'x'"),
    "large input": (lambda: parsed("y = Relu(x)", x="float[100000, 100000] x"), TOO_LARGE),
    "many free axes": (lambda: parsed("y = Relu(x)", x="float[b, s, s, s, s, s] x"), TOO_LARGE),
    "tensor without its data": (overdeclared, "which its data does not fill"),
    "ConstantOfShape": (lambda: adding(f"{SIZE} big = ConstantOfShape(size)"), TOO_LARGE),
    "Expand": (lambda: adding(f"{ONE} {SIZE} big = Expand(one, size)"), TOO_LARGE),
    "Tile": (lambda: adding(f"{ONE} {SIZE} big = Tile(one, size)"), TOO_LARGE),
    "Range": (
        lambda: adding("a = Constant<value_int=1>() b = Constant<value_int=2000000000>() big = Range(a, b, a)"),
        TOO_LARGE,
    ),
    "doubling": (
        lambda: adding(
            "c0 = Constant<value_floats=[1.0]>()"
            + "".join(f" c{i + 1} = Concat<axis=0>(c{i}, c{i})" for i in range(40))
            + " big = Neg(c40)"
        ),
        TOO_LARGE,
    ),
    "size that shapes do not show": (lambda: adding(f"{HIDDEN_SIZE} big = ConstantOfShape(size)"), "more than 3.0 GiB"),
    "many large products": (
        lambda: adding(SQUARE + "".join(f" m{i + 1} = MatMul(m{i}, m{i})" for i in range(99)) + " big = Neg(m99)"),
        "operations, which is the limit",
    ),
    "endless loop": (lambda: parsed(looping(2**62, "y", "x")), "does a loop end"),
    "endless loop of constants": (lambda: adding(f"{ONE} {looping(2**62, 'big', 'one')}"), "does a loop end"),
    "recursive functions": (
        lambda: parsed("y = f.A(x)", function("A", "y = f.B(x)") + function("B", "y = f.A(x)")),
        TOO_DEEP,
    ),
    "multiplying functions": (
        lambda: parsed(
            "y = f.F12(x)",
            function("F0", "y = Neg(x)")
            + "".join(
                function(f"F{i + 1}", f"a = f.F{i}(x) b = f.F{i}(a) c = f.F{i}(b) y = f.F{i}(c)") for i in range(12)
            ),
        ),
        "more than 200000 nodes",
    ),
    "deep nesting": (lambda: nested(20), TOO_DEEP),
    "cycle": (lambda: parsed("a = Add(x, y) y = Neg(a)"), "has a cycle"),
    "two producers": (lambda: parsed("y = Neg(x) y = Neg(y)"), "produced twice"),
}


def saved(model, folder):
    (path := folder / "model.onnx").write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize(("make", "said"), HOSTILE.values(), ids=HOSTILE)
def test_costly_graph_is_refused_within_4_gb(make, said, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (4 * 10**9, 4 * 10**9))

    shorter = "from pipeline.passes.limits import run_cost; run_cost.TRIAL_SECONDS = 2; " if "loop" in said else ""
    program = f"{shorter}from pipeline.commands.cli import main; main()"
    command = [sys.executable, "-c", program, "fuse", saved(make(), tmp_path), "-o", tmp_path / "fused.onnx"]
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=limit, timeout=300)
    assert (done.returncode, said in done.stderr) == (1, True), done.stderr


READERS = {
    "inspect": lambda path, _: inspect(path),
    "build": lambda path, _: build(path, path.with_name("engine"), Settings()),
    "validate": lambda path, good: validate(path, good),
    "reference": lambda path, good: validate(good, path),
    "Session": lambda path, _: Session(path),
    "TextModel": lambda path, _: TextModel(path),
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
@pytest.mark.parametrize("says_it_is_fused", [False, True])
def test_every_reader_has_the_limits(read, says_it_is_fused, bert_onnx, tmp_path):
    model = HOSTILE["Expand"][0]()
    if says_it_is_fused:
        onnx.helper.set_model_props(model, {fusion.RECORD: json.dumps({"format": 1, "leftovers": [], "weights": {}})})
    with pytest.raises(BertfuseError, match=TOO_LARGE):
        read(saved(model, tmp_path), bert_onnx)


@pytest.mark.parametrize(
    "model", [parsed(looping(3, "y", "x")), parsed("y = f.A(x)", function("A", "y = Neg(x)")), nested(3)], ids=range(3)
)
def test_modest_control_flow_runs(model, tmp_path):
    fuse(saved(model, tmp_path), tmp_path / "fused.onnx", Settings())
    assert abs(Session(tmp_path / "fused.onnx").run({"x": [[2.0]]})["y"]) == 2


@pytest.mark.parametrize("name", [b"batch", b"inner", b"Relu"])
def test_name_that_is_not_utf8_is_refused(name, tmp_path):
    encoded = parsed("inner = Relu(x) y = Neg(inner)").SerializeToString()
    (path := tmp_path / "model.onnx").write_bytes(encoded.replace(name, b"\xff" + name[1:]))
    with pytest.raises(BertfuseError, match="is not UTF-8"):
        read_model(path)


def test_nodes_in_any_order_are_read(tmp_path):
    model = parsed(
        "y = Neg(a3000) " + " ".join(f"a{i + 1} = Abs(a{i})" for i in reversed(range(3000))) + " a0 = Neg(x)"
    )
    assert Session(saved(model, tmp_path)).run({"x": [[2.0]]})["y"] == -2


@pytest.mark.parametrize(
    ("module", "limit", "value", "said"),
    [
        (budget, "SECONDS", -1, "s to analyse"),
        (reading, "MAX_FIELDS", 2000, "2000 protobuf fields"),
        (structure, "MAX_NODES", 20, "20 nodes"),
        (fusion, "MAX_PLUGINS", 5, "5 plugin nodes"),
        (run_cost, "MAX_BYTES", 0, "GiB for its tensors"),
    ],
)
def test_lowered_limit_refuses(module, limit, value, said, bert_onnx, monkeypatch):
    monkeypatch.setattr(module, limit, value)
    with pytest.raises(BertfuseError, match=f"{said}.*which is the limit"):
        inspect(bert_onnx)


def test_check_that_would_take_too_much_memory_leaves_its_part_unfused(tmp_path, monkeypatch):
    path = spellings.export(tmp_path / "model.onnx")
    monkeypatch.setattr(budget, "most_bytes", lambda weights: 5 * weights)
    fuse(path, tmp_path / "fused.onnx", Settings())
    assert budget.SPENT in [each["reason"] for each in inspect(tmp_path / "fused.onnx")["leftovers"]]
    assert validate(tmp_path / "fused.onnx").verdicts


CONSTANT = "c = Constant<value=float[1] {0}>() y = Add(x, c)"
BRANCH = f"b () => (float[batch, sequence] z) {{{CONSTANT.replace('y =', 'z =')}}}"
PLACES = {
    "initializer": lambda: onnx.parser.parse_model(
        f"{HEADER} g (float[batch, sequence] x) => (float[batch, sequence] y) <float[1] c = {{0}}> {{y = Add(x, c)}}"
    ),
    "attribute": lambda: parsed(CONSTANT),
    "subgraph": lambda: parsed(
        f"yes = Constant<value=bool {{1}}>() y = If<then_branch={BRANCH}, else_branch={BRANCH}>(yes)"
    ),
    "function": lambda: parsed("y = f.A(x)", function("A", CONSTANT)),
}


def with_external_data(place, folder, **entries):
    model = PLACES[place]()
    for tensor in [tensor for tensor in structure.tensors_in(model) if tensor.float_data]:
        tensor.ClearField("float_data")
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in entries.items():
            tensor.external_data.add(key=key, value=str(value))
    return saved(model, folder)


@pytest.mark.parametrize("place", PLACES)
def test_external_data_anywhere_stays_inside_the_folder(place, tmp_path):
    (folder := tmp_path / "model").mkdir()
    for path in (tmp_path / "private", tmp_path / "other", folder / "own"):
        path.write_bytes(np.float32(5).tobytes())
    (folder / "soft").symlink_to(tmp_path / "private")
    (folder / "up").symlink_to(tmp_path)
    (folder / "hard").hardlink_to(tmp_path / "other")
    assert Session(with_external_data(place, folder, location="own")).run({"x": [[2.0]]})["y"] == 7
    for location in ("../private", tmp_path / "private", folder / "own", "soft", "up/private", "hard"):
        with pytest.raises(BertfuseError, match="outside the model's folder"):
            read_model(with_external_data(place, folder, location=location))
    for entries in ({"offset": 5}, {"offset": -4, "length": 4}, {"length": 2**62}, {"offset": 4, "length": -4}):
        with pytest.raises(BertfuseError, match="cut short"):
            read_model(with_external_data(place, folder, location="own", **entries))


def test_hub_cache_links_are_followed(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshot").mkdir()
    (blobs / "1f").write_bytes(np.float32(5).tobytes())
    (snapshot / "data").symlink_to(blobs / "1f")
    (snapshot / "model.onnx").symlink_to(with_external_data("attribute", blobs, location="data"))
    assert Session(snapshot / "model.onnx").run({"x": [[2.0]]})["y"] == 7


def test_one_data_file_cannot_stand_for_endless_weights(tmp_path):
    (tmp_path / "own").write_bytes(bytes(4))
    model = onnx.load(with_external_data("initializer", tmp_path, location="own"), load_external_data=False)
    model.graph.initializer.extend([model.graph.initializer[0]] * 9)
    with pytest.raises(BertfuseError, match="more than 4 times over"):
        read_model(saved(model, tmp_path))


@pytest.fixture
def fused(bert_onnx, tmp_path):
    fuse(bert_onnx, path := tmp_path / "fused.onnx", Settings())
    return onnx.load(path)


@pytest.mark.parametrize(
    ("op", "name", "value"),
    [
        ("FC", "operands", "x,kernel,bias) => (y) { y = Identity(x) } #"),
        ("FC", "operands", "x,kernel,weights"),
        ("FC", "activation", "exp"),
        ("FC", "activation", "silu2"),
        ("Pool", "mode", "median"),
        ("EmbLayerNorm", "positions", "reversed"),
        ("EmbLayerNorm", "positions", "import os"),
        ("EmbLayerNorm", "epsilon", "1e-5"),
        ("QKVToContext", "num_heads", 0),
    ],
)
def test_plugin_attribute_cannot_carry_code(op, name, value, fused, tmp_path):
    node = next(node for node in fused.graph.node if node.op_type == op)
    next(each for each in node.attribute if each.name == name).CopyFrom(onnx.helper.make_attribute(name, value))
    with pytest.raises(BertfuseError, match=f"is not a {op} node that this release knows"):
        read_model(saved(fused, tmp_path))


def replaced(change):
    def damage(tensor):
        tensor.CopyFrom(onnx.numpy_helper.from_array(change(onnx.numpy_helper.to_array(tensor)), tensor.name))

    return damage


DAMAGE = {
    "a column short": replaced(lambda values: values[..., :-1]),
    "one column": replaced(lambda values: values[..., :1]),
    "another rank": replaced(lambda values: values[None]),
    "float16": replaced(lambda values: values.astype(np.float16)),
    "int32": replaced(lambda values: values.astype(np.int32)),
    "data cut short": lambda tensor: setattr(tensor, "raw_data", tensor.raw_data[:-4]),
    "type changed under its data": lambda tensor: setattr(tensor, "data_type", onnx.TensorProto.DOUBLE),
}


def with_damaged(name, damage, model, folder):
    (copy := onnx.ModelProto()).CopyFrom(model)
    damage(next(tensor for tensor in copy.graph.initializer if tensor.name == name))
    return saved(copy, folder)


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_any_damaged_weight_of_a_fused_file_is_named(damage, fused, tmp_path):
    names = [tensor.name for tensor in fused.graph.initializer]
    assert len(names) > 30
    for name in names:
        with pytest.raises(BertfuseError, match=f"'{name}'"):
            read_model(with_damaged(name, damage, fused, tmp_path))


@pytest.mark.parametrize("reader", [*READERS, "fuse"])
def test_every_reader_names_a_damaged_weight(reader, fused, bert_onnx, tmp_path):
    read = READERS.get(reader, lambda path, _: fuse(path, tmp_path / "again.onnx", Settings()))
    for name, damage in (("l1_output_dense_bias", "a column short"), ("l0_intermediate_dense_kernel", "int32")):
        with pytest.raises(BertfuseError, match=f"the weight '{name}'.*fuse the export again"):
            read(with_damaged(name, DAMAGE[damage], fused, tmp_path), bert_onnx)


def test_short_relative_bias_is_named(tmp_path):
    def by_distance(scores, ids, mask):
        position = torch.arange(ids.shape[1])
        return scores - (position - position[:, None]).abs() / 8

    fuse(spellings.export(tmp_path / "plain.onnx", mask=by_distance), tmp_path / "fused.onnx", Settings())
    name, model = "l0_attention_self_relative_bias", onnx.load(tmp_path / "fused.onnx")
    with pytest.raises(BertfuseError, match=f"'{name}'.* has 197 columns"):
        read_model(with_damaged(name, replaced(lambda table: table[:, 1:-1]), model, tmp_path))


def test_a_files_own_plugin_bodies_never_run(fused, tmp_path):
    feeds = {name: [[1, 1]] for name in ("input_ids", "attention_mask", "token_type_ids")}
    wanted = Session(tmp_path / "fused.onnx").run(feeds)
    next(each for each in fused.functions if each.name == "SkipLayerNorm").node[0].op_type = "Sub"
    np.testing.assert_equal(Session(saved(fused, tmp_path)).run(feeds), wanted)


@pytest.mark.parametrize(
    "record", ["", "[]", '{"format": "1"}', '{"format": 1, "leftovers": [1]}', "[" * 10**5], ids=range(5)
)
def test_damaged_record_is_refused(record, fused, tmp_path):
    onnx.helper.set_model_props(fused, {fusion.RECORD: record})
    with pytest.raises(BertfuseError, match="record is damaged"):
        inspect(saved(fused, tmp_path))


def test_recorded_reference_is_a_relative_path(fused, bert_onnx, tmp_path):
    for source in (str(bert_onnx), "a\0b"):
        next(entry for entry in fused.metadata_props if entry.key == SOURCE).value = source
        with pytest.raises(BertfuseError, match="names no reference"):
            validate(saved(fused, tmp_path))


def test_names_reach_no_path_and_no_terminal(bert_onnx, tmp_path, capfd):
    model, name = read_model(bert_onnx), f"../../$(touch ran);{ESCAPE}"
    for thing in [*model.graph.nodes, *model.graph.tensors().values()]:
        thing.name += name
    model.metadata |= {f"bertfuse.tokenizer/{file}": "text" for file in ("../../ran", str(tmp_path / "ran"))}
    save_model(model, path := tmp_path / "model.onnx")
    build(path, tmp_path / "engine", Settings(backend="direct", batch_size=(8,)))
    validate(tmp_path / "engine")
    shown = "".join(capfd.readouterr())
    assert "\x1b" not in shown
    assert "\\x1b]0;title" in shown
    assert not [each for each in tmp_path.parent.rglob("*") if each.name == "ran" or "touch ran" in each.name]


@pytest.mark.parametrize(
    ("sizes", "checkpoint_says", "folder_says"),
    [
        ({"vocab_size": 10**10}, r"has shape \[200, 64\]", "asks for 64\\d+ weights"),
        ({"num_hidden_layers": 10**9}, "more than 256 layers", "more than 256 layers"),
    ],
)
def test_config_cannot_ask_for_more_than_the_weights_hold(sizes, checkpoint_says, folder_says, bert_folder, tmp_path):
    config = json.dumps(json.loads((bert_folder / "config.json").read_text()) | sizes)
    (shutil.copytree(bert_folder, tmp_path / "hf") / "config.json").write_text(config)
    (tmp_path / "bert_config.json").write_text(config)
    torch.save(models.make().state_dict(), tmp_path / "bert.pt")
    for source, said in (("bert.pt", checkpoint_says), ("hf", folder_says)):
        with pytest.raises(BertfuseError, match=said):
            export(str(tmp_path / source), tmp_path / "model.onnx", Settings())


def test_shards_stay_inside_the_folder(bert_folder, tmp_path):
    folder = shutil.copytree(bert_folder, tmp_path / "hf")
    (folder / "model.safetensors").rename(tmp_path / "private.safetensors")
    index = {"metadata": {}, "weight_map": {"pooler.dense.bias": "../private.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(BertfuseError, match="not a file of its folder"):
        export(str(folder), tmp_path / "model.onnx", Settings())


@pytest.mark.parametrize(
    ("kind", "path", "said"),
    [("custom.Module", "", "its own Python code"), ("sentence_transformers.models.Dense", "../x", "outside its")],
)
def test_sentence_modules_name_no_code_and_no_other_folder(kind, path, said, bert_folder, tmp_path):
    folder = shutil.copytree(bert_folder, tmp_path / "hf")
    (folder / "modules.json").write_text(json.dumps([{"idx": 0, "name": "0", "path": path, "type": kind}]))
    with pytest.raises(BertfuseError, match=said):
        export(str(folder), tmp_path / "model.onnx", Settings())
