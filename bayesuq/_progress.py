"""Progress bars that any layer can open, switched on or off by the caller of `fit`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm import tqdm

_label: ContextVar[str | None] = ContextVar("progress_label", default=None)


@contextmanager
def showing(progress: bool | None, label: str) -> Iterator[None]:
    """Show the bars opened inside under `label`; `None` shows them to a terminal or notebook."""
    if progress is None:
        progress = "ipykernel" in sys.modules or sys.stderr.isatty()
    token = _label.set(label if progress else None)
    try:
        yield
    finally:
        _label.reset(token)


@contextmanager
def bar(stage: str, total: int | None = None) -> Iterator[Callable[[int], object]]:
    """Open a bar on the calling thread and yield `advance(steps)`, which any thread may call."""
    label = _label.get()
    # Text bars redraw in every notebook front end; widget bars need an extension.
    with tqdm(total=total, desc=f"{label}: {stage}", disable=label is None, leave=False) as shown:
        yield shown.update
