"""How commands end: on a closed pipe, a full disk, a signal or a fault of our own."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from pipeline import exits
from tests import models
from tests.test_evaluate import fused_file


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return fused_file(models.save(tmp_path_factory.mktemp("classifier"), "bert", "ForSequenceClassification"))


def _heed_signals():
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def started(folder, *arguments, **options):
    """As an interactive shell starts it, even if the tests run in the background or under nohup."""
    options = {"stderr": subprocess.PIPE, "text": True, "process_group": 0, "preexec_fn": _heed_signals} | options
    options["env"] = os.environ | {"PYTHONPATH": str(Path(__file__).parent.parent)} | options.get("env", {})
    return psutil.Popen([sys.executable, "-m", "pipeline", *arguments], cwd=folder, **options)


def wait_until(condition, process):
    deadline = time.monotonic() + 600  # Ray takes minutes to start on two busy cores
    while not (found := condition()):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)
    return found


@pytest.mark.parametrize("arguments", [["run", "MODEL", "a text"], ["inspect", "MODEL"], ["doctor"], ["--help"]])
def test_closed_pipe_is_quiet(arguments, classifier, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    process = started(tmp_path, *(classifier if word == "MODEL" else word for word in arguments), stdout=writer)
    os.close(writer)
    assert process.communicate()[1] in ("", "Running on onnxruntime on the CPU.\n")
    assert process.returncode == (1 if arguments == ["--help"] else 141)


@pytest.mark.parametrize(("descriptor", "said"), [(0, "input is closed"), (1, "output is closed")])
def test_run_names_a_closed_stream(descriptor, said, classifier, tmp_path):
    assert said in started(tmp_path, "run", classifier, preexec_fn=lambda: os.close(descriptor)).communicate()[1]


def test_run_does_not_replace_its_standard_input(classifier, tmp_path):
    (path := tmp_path / "x.jsonl").write_text('"a text"\n')
    with path.open() as texts:
        process = started(tmp_path, "run", classifier, "-o", path.name, stdin=texts)
    assert "x.jsonl is the input too" in process.communicate()[1]
    assert process.returncode == 1
    assert path.read_text() == '"a text"\n'


def test_full_disk_under_standard_output_gets_one_line(classifier, tmp_path):
    with Path("/dev/full").open("w") as full:
        process = started(tmp_path, "inspect", classifier, stdout=full)
    assert process.communicate()[1] == "bertfuse inspect: [Errno 28] No space left on device\n"
    assert process.returncode == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signal_while_run_writes_keeps_the_earlier_file(number, classifier, tmp_path):
    (output := tmp_path / "out.parquet").write_text("earlier")
    process = started(tmp_path, "run", classifier, "-o", output, stdin=subprocess.PIPE)
    print("a\n" * 13000, file=process.stdin, flush=True)
    wait_until(lambda: list(tmp_path.glob(".*.partial")), process)
    os.killpg(process.pid, number)
    assert process.stderr.read() == "Running on onnxruntime on the CPU.\n"
    assert process.wait() == 128 + number
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out.parquet", "earlier")]


def test_ctrl_c_while_kernels_compile_leaves_no_file_or_process(classifier, tmp_path, tmp_path_factory):
    def compilers():
        try:
            return [
                child for child in process.children() if "pipeline.plugins.codegen.compiler_worker" in child.cmdline()
            ]
        except psutil.NoSuchProcess:
            return []

    environment = {"BERTFUSE_CACHE": str(tmp_path_factory.mktemp("cache"))}
    process = started(tmp_path, "build", classifier, "--backend", "direct", env=environment)
    children = wait_until(compilers, process)
    os.killpg(process.pid, signal.SIGINT)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 130
    assert not any(child.is_running() for child in children)
    assert not list(tmp_path.iterdir())


def test_interrupt_that_a_library_wraps_is_still_an_interrupt(monkeypatch, capsys):
    monkeypatch.setattr(exits, "_received", [])
    with pytest.raises(SystemExit, match="130"), exits.explained("bertfuse export"):
        try:
            exits._unwind(signal.SIGINT, None)
        except KeyboardInterrupt as error:
            raise ImportError("initialization failed") from error
    assert not capsys.readouterr().err


def test_broken_pipe_of_our_own_is_reported(capsys):
    with pytest.raises(SystemExit, match=r"^1$"), exits.explained("bertfuse build"):
        raise BrokenPipeError(32, "Broken pipe")
    assert "Broken pipe" in capsys.readouterr().err
