"""What every command does before any fitting: check the output's path, and read the table."""

import tempfile
from collections.abc import Collection
from functools import partial
from pathlib import Path

from bayesuq._commands.settings import Modelling, Reading
from bayesuq._commands.target import is_series
from bayesuq._commands.terminal import say
from bayesuq._errors import DataError
from bayesuq._tabular.preparing import Prepared, prepare
from bayesuq._tabular.reading import BUNDLED, is_bundled, read_table
from bayesuq._tabular.table import Table, listing


def check_output(
    out: Path, suffixes: Collection[str], *inputs: str | Path, option: str = "--out"
) -> None:
    """Refuse now what would fail, or destroy an input, after the work is done."""
    if out.is_dir():
        raise DataError(
            f"{option} {out} is a folder; name a file ending in {next(iter(suffixes))}."
        )
    for source in map(Path, inputs):
        if out.exists() and source.exists() and out.samefile(source):
            raise DataError(
                f"{option} {out} would overwrite the input {source}; choose another name."
            )
    # The suffix also keeps a slip of the hand from replacing a data file with a report.
    if out.suffix.lower() not in suffixes:
        raise DataError(f"{option} {out} must end in {' or '.join(suffixes)}.")
    try:
        if out.exists():
            out.open("r+b").close()
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise DataError(
            f"{option} {out} cannot be written ({error.strerror}). Choose another place, or close "
            "the program that has it open."
        ) from error


def open_table(reading: Reading, expected: Collection[str]) -> Table:
    table = read_table(reading.data, expected, encoding=reading.encoding, sheet=reading.sheet)
    spelling = {"decimal": reading.decimal, "date_order": reading.date_order}
    table.given = {name: choice for name, choice in spelling.items() if choice}
    return table


def show_notes(table: Table) -> None:
    for note in table.notes:
        say(f"Note: {note}", "yellow")


def prepare_table(
    reading: Reading, modelling: Modelling, test_fraction: float, calibration_fraction: float
) -> tuple[Prepared, Table]:
    """Read, split and encode the table, and say what was chosen."""
    target = modelling.target or (BUNDLED[reading.data] if is_bundled(reading.data) else "")
    table = open_table(reading, [target] if target else [])
    if not target:
        raise DataError(f"Name the column to predict with --target: {listing(table.cells)}.")
    split = partial(
        prepare,
        table,
        target,
        model=modelling.model,
        likelihood=modelling.likelihood,
        ignore=modelling.ignore or (),
        categorical=modelling.categorical or (),
        missing=reading.missing or "refuse",
        test_fraction=test_fraction,
        calibration_fraction=calibration_fraction,
        seed=modelling.seed,
    )
    prepared = split()
    if is_series(prepared):
        prepared = split(in_order=True)
    show_notes(table)
    sizes = ", ".join(f"{len(rows):,} for {part}" for part, rows in prepared.rows.items())
    for sentence in [f"Rows of {table.source}: {sizes}.", *prepared.description]:
        say(sentence)
    return prepared, table
