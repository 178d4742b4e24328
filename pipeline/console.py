"""What the stages tell the user. Names from models pass through as plain text."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Show = Callable[[str, int, int | None], None]

verbose = False
_SECONDS_BETWEEN_LINES = 15


def printable(text: object) -> str:
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in str(text))


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def _steps(done: int, total: int | None) -> str:
    return f"{done:,}" if total is None else f"{done:,} of {total:,}"


def _as_lines() -> Show:
    """For a log, which cannot redraw a bar. Short steps print nothing."""
    last = time.monotonic()

    def show(label: str, done: int, total: int | None) -> None:
        nonlocal last
        if time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
            say(f"{label}: {_steps(done, total)}")
            last = time.monotonic()

    return show


@contextmanager
def progress_bar() -> Iterator[Show]:
    """Gives a function that shows a label, the steps done and the steps in all, if known."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield _as_lines()
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task("", total=None, visible=False)

        def show(label: str, done: int, total: int | None) -> None:
            description = escape(printable(f"{label}: {_steps(done, total)}"))
            progress.update(task, description=description, completed=done, total=total, visible=True)

        yield show
