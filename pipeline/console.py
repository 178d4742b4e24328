"""What the stages tell the user. Names from models pass through as plain text."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

verbose = False


def printable(text: object) -> str:
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in str(text))


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int | None], None]]:
    """Gives a function that shows a label, the steps done and the steps in all, if known."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    console, hidden = Console(stderr=True), not sys.stderr.isatty()
    with Progress(console=console, transient=True, disable=hidden, redirect_stdout=False) as progress:
        task = progress.add_task("", total=None, visible=False)

        def show(label: str, done: int, total: int | None) -> None:
            progress.update(task, description=escape(printable(label)), completed=done, total=total, visible=True)

        yield show
