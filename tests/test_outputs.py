"""Every command's output is whole or absent, and the caches survive damage and builds that run at once."""

import contextlib
import json
import os
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from typer.testing import CliRunner

from pipeline import BertfuseError, files
from pipeline.commands.cli import app
from pipeline.plugins import cache
from pipeline.plugins.launches.tiles import key_of
from pipeline.settings import Settings
from pipeline.stages.build import engine_folder
from pipeline.stages.export import export
from pipeline.stages.tuning import TimingCache
from tests.test_tiles import problem_of

BUILD = "-b 2 -s 16 --backend direct -o out/engine"
COMMANDS = {
    "export": "export FOLDER -o out/model.onnx",
    "fuse": "fuse ONNX -o out/fused.onnx",
    "build": f"build ONNX {BUILD}",
    "compile": f"compile ONNX {BUILD}",
    "validate": "validate ENGINE --report out/report.html",
    **{f"run-{kind}": f"run EMBEDDER one two -o out/answers.{kind}" for kind in ("jsonl", "parquet", "npy")},
}


@pytest.fixture(scope="module")
def embedder(bert_folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("embedder") / "model.onnx"
    export(str(bert_folder), path, Settings(task="sentence-embedding"))
    return path


@pytest.fixture
def arguments(request, bert_folder, bert_onnx, bert_engine, embedder, tmp_path, monkeypatch):
    """Of a command that has written to out/ once already."""
    monkeypatch.chdir(tmp_path)
    paths = {"FOLDER": bert_folder, "ONNX": bert_onnx, "ENGINE": bert_engine, "EMBEDDER": embedder}
    words = [str(paths.get(word, word)) for word in COMMANDS[request.param].split()]
    assert (done := CliRunner().invoke(app, words)).exit_code == 0, done.output
    return words


def contents(folder="out"):
    return {name: Path(folder, name).read_bytes() for name in files.files_in(Path(folder))}


@contextlib.contextmanager
def room_for(size):
    """As on a full disk, a write past this size is cut short and the next one fails."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("arguments", COMMANDS, indirect=True)
def test_full_disk_keeps_the_earlier_output(arguments, monkeypatch):
    before, writing = contents(), files._writing

    @contextlib.contextmanager
    def on_a_full_disk(path):
        with room_for(max(map(len, before.values())) // 2), writing(path):
            yield

    monkeypatch.setattr(files, "_writing", on_a_full_disk)
    done = CliRunner().invoke(app, arguments)
    assert done.exit_code == 1
    assert done.output.splitlines()[-1].startswith(f"bertfuse {arguments[0]}: cannot write ")
    assert contents() == before


_KILLED_PAST_A_SIZE = """
import resource, signal, sys
from pipeline.commands.cli import main
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv.pop()),) * 2)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
main()
"""


@pytest.mark.parametrize("arguments", ["fuse", "build"], indirect=True)
def test_killed_stage_keeps_the_earlier_output_and_the_next_run_tidies_up(arguments):
    before = contents()
    command = [sys.executable, "-B", "-c", _KILLED_PAST_A_SIZE, *arguments, str(max(map(len, before.values())) - 99)]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent.parent)}
    assert subprocess.run(command, env=environment).returncode == -signal.SIGXFSZ
    left = contents()
    assert {name: content for name, content in left.items() if not name.startswith(".")} == before
    assert len(left) > len(before)
    assert CliRunner().invoke(app, arguments).exit_code == 0
    assert {name for name, content in contents().items() if content} == set(before)


def test_two_writers_of_one_output_leave_each_other_alone(tmp_path):
    with files.whole_folder(tmp_path / "engine") as first:
        (first / "name").write_text("first")
        with files.whole_folder(tmp_path / "engine") as second:
            (second / "other").write_text("second")
    assert contents(tmp_path) == {"engine/name": b"first"}


@pytest.mark.parametrize("can_exchange", [True, False])
def test_replaced_output_stays_private(tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(files, "_RENAME_EXCHANGE", -1)
    (tmp_path / "engine").mkdir(0o700)
    (tmp_path / "engine" / "old").touch()
    (tmp_path / "answers").touch(0o600)
    with files.whole_folder(tmp_path / "engine") as folder, files.whole_file(tmp_path / "answers") as file:
        (folder / "new").touch()
        file.write(b"new")
        assert not any(path.stat().st_mode & 0o077 for path in tmp_path.iterdir())
    assert contents(tmp_path) == {"answers": b"new", "engine/new": b""}
    assert [path.stat().st_mode & 0o777 for path in sorted(tmp_path.iterdir())] == [0o600, 0o700]


def test_nothing_but_an_engine_or_a_plain_file_is_replaced(tmp_path, monkeypatch):
    for name in ("linked", "nested/deep", "here/inner"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "linked" / "data").symlink_to(tmp_path / "here")
    (tmp_path / "nested" / "deep" / ".notes").write_text("mine")
    os.mkfifo(tmp_path / "pipe")
    monkeypatch.chdir(tmp_path / "here" / "inner")
    refusals = {"linked": "holds data", "nested": r"holds deep/\.notes", "here": "working directory", "pipe": "a file"}
    for name, said in refusals.items():
        with pytest.raises(BertfuseError, match=said), engine_folder(tmp_path / name):
            pass
    for name in ("pipe", "nested"):
        with pytest.raises(BertfuseError, match="not a plain file"), files.whole_file(tmp_path / name):
            pass
    assert files.files_in(tmp_path) == ["linked/data", "nested/deep/.notes", "pipe"]


def test_file_that_arrives_during_a_build_is_kept(tmp_path):
    (tmp_path / "engine").mkdir()
    with pytest.raises(BertfuseError, match=r"holds notes\.txt"), engine_folder(tmp_path / "engine"):
        (tmp_path / "engine" / "notes.txt").write_text("mine")
    assert contents(tmp_path) == {"engine/notes.txt": b"mine"}


def at_once(work, count=8):
    barrier = threading.Barrier(count)
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(lambda index: (barrier.wait(), work(index)), range(count)))


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BERTFUSE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_kernel_cache_under_builds_at_once(own_cache):
    def build(index):
        for _ in range(10):
            for key in ("shared", f"own{index}"):
                cache.store(key, key.encode() * 50_000)
                assert cache.fetch(key) == key.encode() * 50_000

    at_once(build)
    assert len(list(own_cache.iterdir())) == 9


def test_kernel_cache_on_a_full_disk_names_the_way_out(own_cache):
    cache.store("key", b"earlier")
    with pytest.raises(BertfuseError, match="set BERTFUSE_CACHE"), room_for(100):
        cache.store("key", bytes(1000))
    assert cache.fetch("key") == b"earlier"
    assert [path.name for path in own_cache.iterdir()] == ["key"]


def test_timing_cache_keeps_the_entries_of_builds_at_once(own_cache):
    def build(index):
        for round_ in range(10):
            timings = TimingCache(None, tuning=True)
            timings.winners[f"{index} {round_}"] = "128x256x64/1"
            timings.save()

    at_once(build)
    assert len(TimingCache(None, tuning=True).winners) == 80


@pytest.mark.parametrize("entry", ["1x1x1/9", None, [3]])
def test_damaged_timing_entry_counts_as_missing_and_spoils_no_other(tmp_path, entry):
    problem, path = problem_of(768, 768, adds_skip=True), tmp_path / "timings.json"
    winners = {key_of(problem, 128): "128x256x64/1", key_of(problem, 192): entry}
    path.write_text(json.dumps({"format": 1, "winners": winners}))
    timings = TimingCache(path, tuning=False)
    assert timings.winner(problem, 192) is None
    assert timings.winner(problem, 128).n == 256


def test_our_own_timing_cache_starts_afresh_if_damaged_but_a_newer_one_is_kept(own_cache):
    own_cache.mkdir()
    (path := own_cache / "timings.json").write_text('{"format": 1, "winn')
    TimingCache(None, tuning=True).save()
    assert json.loads(path.read_text()) == {"format": 1, "winners": {}}
    path.write_text('{"format": 2}')
    with pytest.raises(BertfuseError, match="format 2, this release reads 1: upgrade"):
        TimingCache(None, tuning=True)
