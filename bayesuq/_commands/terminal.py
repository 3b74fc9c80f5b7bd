"""All printing. Names and cells from a file stay text: never markup, never escape codes."""

import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_VERDICT_STYLES = {"ok": "green", "unchecked": "yellow", "bad": "red", "failed": "red"}


def _plain(text: str) -> str:
    """One line that the terminal can show."""
    line = "".join(c if c.isprintable() else repr(c)[1:-1] for c in " ".join(text.split()))
    encoding = sys.stdout.encoding or "utf-8"
    return line.encode(encoding, "backslashreplace").decode(encoding)


def say(text: str = "", style: str = "") -> None:
    Console().print(Text(_plain(text), style), soft_wrap=True)


def complain(text: str) -> None:
    _to_standard_error("Error", "bold red", text)


def warn(text: str) -> None:
    _to_standard_error("Warning", "yellow", text)


def _to_standard_error(label: str, style: str, text: str) -> None:
    line = Text.assemble((f"{label}: ", style), _plain(text))
    Console(stderr=True).print(line, soft_wrap=True)


def show_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print every cell whole, however narrow the terminal."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for position, heading in enumerate(headings):
        table.add_column(Text(_plain(heading)), justify="right" if position else "left")
    for name, *cells in rows:
        texts = (Text(_plain(cell), _VERDICT_STYLES.get(cell, "")) for cell in cells)
        table.add_row(Text(_plain(name)), *texts)
    Console(width=10_000).print("", table, "")


@contextmanager
def reporting_warnings() -> Iterator[None]:
    """Show each warning as one line, without the source code that raised it."""

    def show(message: Any, *_: Any, **__: Any) -> None:
        warn(str(message))

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield
