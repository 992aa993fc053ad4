"""A progress bar on standard error, shown only to a person."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(
    title: str, total: Callable[[], int] | None = None, *, wanted: bool = True
) -> Iterator[Callable[[int], None] | None]:
    """Yields a function that takes the amount done. `total` may cost a query, so it is called only for a terminal."""
    if not (wanted and sys.stderr.isatty()):
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False, refresh_per_second=4) as bar:
        task = bar.add_task(title, total=None)
        bar.update(task, total=total() if total else None)
        yield lambda done: bar.update(task, completed=done)
