"""`study`: from a study file to its tables, figures and record."""

import os
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from bayesuq._errors import DataError
from bayesuq._progress import bar, showing
from bayesuq._studies.findings import findings
from bayesuq._studies.folder import check_folder, write_folder
from bayesuq._studies.outputs import TEXT_FILES, render
from bayesuq._studies.plan import read_plan
from bayesuq._studies.schedule import Cell, missing_cells, run_cells, run_distances
from bayesuq._studies.store import Store
from bayesuq._studies.summary import Summary
from bayesuq._workbench.executors import check_executor


@dataclass(frozen=True, eq=False, kw_only=True)
class StudyResult:
    """The outcome of `study`.

    Attributes:
        cells: A row per fit and test set, as in cells.csv.
        table: Means and standard errors over splits or seeds, and counts of verdicts, indexed by
            (dataset, test, model, method). A lone test set is named "".
        findings: What was found, in sentences.
        folder: Where the report, the tables, the figures and the record are.

    Examples:
        >>> from pathlib import Path
        >>> _ = Path("study.toml").write_text('datasets = ["diabetes"]\\nmethods = ["map"]')
        >>> result = bq.study("study.toml")
        >>> result.cells["verdict"].tolist(), (result.folder / "tables.tex").exists()
        (['unchecked'], True)
    """

    cells: pd.DataFrame = field(repr=False)
    table: pd.DataFrame = field(repr=False)
    findings: list[str]
    folder: Path


def study(
    path: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
) -> StudyResult:
    """Run a study file: models x data sets x methods x splits or seeds.

    Each cell is saved as it ends, and a later call runs only the cells that are missing or whose
    inputs have changed. A method that fails becomes a row with its reason.

    Args:
        path: The TOML file. Python files that it names are run.
        out: The output folder; by default the file's path without its suffix.
        executor: Runs the fits: any `concurrent.futures` executor, or a Dask client's.
        progress: As in `fit`.

    Raises:
        DataError: The file has a mistake, named by its key. Nothing has been fitted.
        InferenceError: Some cells were cut short, as by a lost worker. The others are saved.

    Examples:
        >>> with open("study.toml", "w") as file:
        ...     print('datasets = ["diabetes"]', 'methods = ["map"]', sep="\\n", file=file)
        >>> bq.study("study.toml", out="results").folder.name
        'results'
    """
    check_executor(executor)
    checked = CheckedStudy(path, out)
    with showing(progress, checked.plan.path.stem), bar("cells", len(checked.missing)) as advance:
        summary = checked.run(executor, lambda *_: advance(1))
    return StudyResult(
        cells=summary.cells, table=summary.table, findings=findings(summary), folder=checked.out
    )


class CheckedStudy:
    """A study in which no mistake was found. Nothing is fitted or written until `run`."""

    def __init__(self, path: str | os.PathLike[str], out: str | os.PathLike[str] | None) -> None:
        self.plan = read_plan(Path(path).expanduser())
        self.out = self.plan.path.with_suffix("") if out is None else Path(out).expanduser()
        for folder in (self.out, self.out / "cells", self.out / "figures"):
            if folder.is_file():
                raise DataError(f"{folder} is a file. Choose another folder for the output.")
        check_folder(self.out, TEXT_FILES)
        self._store = Store(self.out / "cells")
        self.missing = missing_cells(self.plan, self._store)

    def run(
        self, executor: Executor | None, on_cell: Callable[[Cell, dict[str, Any]], object]
    ) -> Summary:
        self._store.create()
        with closing(run_cells(self.plan, self._store, self.missing, executor)) as finished:
            for cell, record in finished:
                on_cell(cell, record)
        run_distances(self.plan, self._store, executor)
        summary = Summary(self.plan, self._store)
        write_folder(self.out, render(summary, self.out))
        return summary
