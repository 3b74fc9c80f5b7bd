"""Running the cells that the store lacks, here or on an executor."""

from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bayesuq._errors import BayesuqError, InferenceError
from bayesuq._studies.cell import measure_distances, run_cell
from bayesuq._studies.plan import Group, StudyPlan
from bayesuq._studies.store import CellFile, Store
from bayesuq._studies.trainer import Trainer
from bayesuq._workbench.executors import as_finished

Jobs = Iterable[tuple[Any, Callable[[], Any]]]


@dataclass(frozen=True)
class Cell:
    group: Group
    method: str

    @property
    def key(self) -> str:
        return self.group.keys[self.method]


def missing_cells(plan: StudyPlan, store: Store) -> list[Cell]:
    """The cells to run, each of whose models has been checked against its data.

    They come split after split, so that a study cut short has treated all data sets alike.
    """
    missing: dict[str, Cell] = {}
    for group in sorted(plan.groups, key=lambda group: group.run):
        for method, key in group.keys.items():
            if key not in missing and not store.holds(key, _kept(plan, group, method)):
                missing[key] = Cell(group, method)
                group.bench  # noqa: B018
    return list(missing.values())


def run_cells(
    plan: StudyPlan, store: Store, cells: list[Cell], executor: Executor | None
) -> Generator[tuple[Cell, dict[str, Any]], None, None]:
    """Save each cell as it ends, and yield it with its record."""

    def job(cell: Cell) -> Callable[[], CellFile]:
        method, kept = plan.methods[cell.method].method, _kept(plan, cell.group, cell.method)
        train = cell.group.split.train if isinstance(method, Trainer) else None
        return partial(run_cell, *cell.group.bench, cell.method, method, kept, train)

    for cell, outcome in _finished(((cell, job(cell)) for cell in cells), executor):
        store.write(cell.key, outcome)
        yield cell, outcome.record


def run_distances(plan: StudyPlan, store: Store, executor: Executor | None) -> None:
    """Measure the saved cells against their references. This fits nothing."""

    def jobs() -> Jobs:
        for group in plan.groups:
            cells = {
                key: store.read(group.keys[method], "draws/", "outline/")
                for method, key in group.distance_keys.items()
                if not store.holds(key)
            }
            if not cells:
                continue
            if label := plan.reference_on(group.dataset):
                reference = store.read(group.keys[label], "")
            else:
                stored = (group.split.reference or {}).items()
                draws = {f"draws/{site}": np.asarray(values) for site, values in stored}
                reference = CellFile({"num_draws": min(map(len, draws.values()))}, draws)
            fitter = plan.methods[label].method if label else None
            assert not isinstance(fitter, Trainer)
            yield group, partial(measure_distances, *group.bench, fitter, reference, cells)

    for _, outcomes in _finished(jobs(), executor):
        for key, outcome in outcomes.items():
            store.write(key, outcome)


def _kept(plan: StudyPlan, group: Group, method: str) -> list[str]:
    """The arrays that distances need of a cell, beyond those that every cell keeps."""
    if isinstance(plan.methods[method].method, Trainer):
        return []
    if reference := plan.reference_on(group.dataset):
        return ["positions"] if method == reference else []
    return [f"draws/{site}" for site in group.split.reference or ()]


def _finished(jobs: Jobs, executor: Executor | None) -> Iterator[tuple[Any, Any]]:
    """Each job's tag and result, as they end. A lost job is raised after all the others."""
    lost: list[Exception] = []
    for tag, result in as_finished(jobs, executor):
        try:
            outcome = result()
        except BayesuqError:
            raise
        except Exception as error:  # Each executor has its own errors for a lost worker.
            lost.append(error)
        else:
            yield tag, outcome
    if lost:
        raise InferenceError(
            f"{len(lost)} task(s) were cut short, the first by {lost[0]!r}. Finished cells are "
            "saved. Remove the cause, and run the study again for the rest."
        ) from lost[0]
