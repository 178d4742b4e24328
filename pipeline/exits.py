"""How a command ends when it fails or is stopped: one message and a status, after everything has unwound."""

import contextlib
import io
import os
import select
import signal
import sys
import traceback
from collections.abc import Iterator

from pipeline import console
from pipeline.plugins.errors import BertfuseError

_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_received: list[int] = []


def _unwind(number: int, _: object) -> None:
    _received.append(number)
    raise KeyboardInterrupt


def prepare_process() -> None:
    for number in _STOPS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _unwind)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """A signal to stop takes effect at the end. Handlers that a library installs meanwhile are dropped."""
    pending: list[int] = []
    handlers = {number: signal.signal(number, lambda caught, _: pending.append(caught)) for number in _STOPS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if pending:
            signal.raise_signal(pending[0])


def _message(error: BaseException) -> str:
    if isinstance(error, MemoryError):
        return "this machine ran out of memory"
    if isinstance(error, ModuleNotFoundError):  # as in the small install for serving
        return f"this needs {error.name}, which is not installed: `pip install .` in the checkout adds everything"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error) if isinstance(error, BertfuseError | OSError) else f"unexpected {error!r}; --verbose shows where"


def _reader_left() -> bool:
    """As `head` does. A broken pipe to a process of our own is a failure to report."""
    streams = select.poll()
    for descriptor in (1, 2):
        streams.register(descriptor, select.POLLERR)
    return bool(streams.poll(0))


def _drop_unwritable_output() -> None:
    """Or Python would try again as it exits, and print that failure."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextlib.contextmanager
def explained(command: str) -> Iterator[None]:
    try:
        yield
        if sys.stdout:
            sys.stdout.flush()
    except (Exception, KeyboardInterrupt) as error:
        # Libraries turn an interrupt into errors of their own, so the signal counts and not the error's type.
        stop = _received[0] if _received else signal.SIGINT if isinstance(error, KeyboardInterrupt) else None
        stop = stop or (signal.SIGPIPE if isinstance(error, BrokenPipeError) and _reader_left() else None)
        with contextlib.suppress(OSError):
            if console.verbose:
                console.say("".join(traceback.format_exception(error)).rstrip())
            if not stop:
                console.say(f"{command}: {_message(error)}")
        _drop_unwritable_output()
        raise SystemExit(128 + stop if stop else 1) from None
