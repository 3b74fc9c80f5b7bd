"""What a worker does: fit and score one cell, or measure cells against their reference."""

import platform
import threading
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bayesuq import metrics
from bayesuq._conformal.bayes import conformal_bayes
from bayesuq._conformal.split import conformalize, region_of
from bayesuq._errors import BayesuqError, InferenceError, InferenceWarning, UnsupportedModelError
from bayesuq._methods.base import Method
from bayesuq._model.bound import BoundModel
from bayesuq._model.new_rows import read_new_rows
from bayesuq._posterior.call_cache import remembering
from bayesuq._posterior.posterior import Posterior, as_posterior
from bayesuq._predictive.predictive import predictive_of
from bayesuq._report.results import PAIRED
from bayesuq._runtime.programs import Program, reused_compilation
from bayesuq._runtime.threads import count_cores
from bayesuq._seeds import derive_key
from bayesuq._studies.digests import digest
from bayesuq._studies.store import Outcome
from bayesuq._workbench import scoring
from bayesuq._workbench.compare import PACKAGES
from bayesuq._workbench.distances import MIN_DRAWS, ParameterYardstick, PredictionYardstick
from bayesuq._workbench.entrants import HeldOut
from bayesuq._workbench.sharing import Analysis, import_late_libraries

# Catching warnings changes the whole process, so threads take turns at it.
_warnings_lock = threading.Lock()


@dataclass(frozen=True)
class Setting:
    """What the cells of one model on one split share.

    Attributes:
        cpu_seconds: Of the analysis, which each fit is charged.
        seed: The run's own.
    """

    analysis: Analysis
    cpu_seconds: float
    held_out: HeldOut
    level: float
    seed: int
    conformal_bayes: bool


@contextmanager
def cpu_clock(paid: Collection[Program] = ()) -> Iterator[Callable[[], float]]:
    """Yield a function for the CPU seconds so far, as if only `paid` had been compiled before."""
    import_late_libraries()
    started = time.process_time()
    with reused_compilation() as reuse:
        reuse.found_ready |= dict.fromkeys(paid, False)
        yield lambda: time.process_time() - started + reuse.cpu_seconds


def run_cell(setting: Setting, label: str, method: Method, keep: Sequence[str]) -> Outcome:
    """Fit and score. `keep` names further arrays to return: `positions`, and `draws/<site>`.

    A failure that would recur is a result. One that the machine caused is raised.
    """
    analysis, held_out = setting.analysis, setting.held_out
    bound = analysis.fresh()
    record: dict[str, Any] = {
        "tests": {name: {} for name in held_out.names},
        "outcomes": {name: digest(y) for name, (_, y) in held_out.tests.items()},
        "sizes": _sizes(bound, held_out),
        "notes": list(held_out.notes),
        "environment": _environment() | {"dtype": bound.dtype.name},
    }
    try:
        with cpu_clock(analysis.programs) as elapsed:
            fitted = analysis.fit(method, seed=setting.seed, label=label, progress=False)
        posterior = as_posterior(replace(fitted, bound=bound))
        record |= {
            "seconds": posterior.seconds,
            "cpu_seconds": setting.cpu_seconds + elapsed(),
            "verdict": posterior.diagnostics.verdict,
            "reason": " ".join(posterior.diagnostics.reasons),
            "num_draws": len(fitted.draws.positions),
        }
        with _warnings_lock, remembering(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", InferenceWarning)
            arrays = _score(setting, posterior, int(derive_key(setting.seed, label)[0]), record)
        record["notes"] += [str(w.message) for w in caught if w.category is InferenceWarning]
    except Exception as error:  # A method may be the user's own, and raise anything.
        if isinstance(error, MemoryError | OSError | ImportError) or "RESOURCE_EXH" in str(error):
            raise
        kind = "" if isinstance(error, BayesuqError) else f"{type(error).__name__}: "
        empty: dict[str, Any] = {name: {} for name in held_out.names}
        return Outcome(record | {"verdict": "failed", "reason": f"{kind}{error}", "tests": empty})
    for site, draws in posterior.draws.items():
        if f"draws/{site}" in keep or (
            site in bound.layout and bound.treatment.interpret_parameters
        ):
            arrays[f"draws/{site}"] = draws
    if "positions" in keep:
        arrays["positions"] = fitted.draws.positions
        if fitted.draws.anchors is not None and fitted.draws.anchor_index is not None:
            arrays |= {"anchors": fitted.draws.anchors, "anchor_index": fitted.draws.anchor_index}
    return Outcome(record, arrays)


def _score(
    setting: Setting, posterior: Posterior, seed: int, record: dict[str, Any]
) -> dict[str, np.ndarray]:
    """Fill the record's columns for each test set, and return the arrays behind them."""
    held_out, level, notes = setting.held_out, setting.level, record["notes"]
    split = full = familiar = None
    if held_out.calibration is not None:
        with _optional("split conformal", notes):
            split = conformalize(posterior, held_out.calibration, seed=setting.seed)
    if setting.conformal_bayes and held_out.tests:
        with _optional("conformal Bayes", notes):
            full = conformal_bayes(posterior)
    arrays = {}
    for name, (data, y) in held_out.tests.items():
        try:
            predictive = posterior.predict(data)
            scores = scoring.score(predictive, y, level, seed)
        except UnsupportedModelError as error:
            notes.append(f"Not scored on test rows. {error}")
            continue
        if split:
            with _optional("split conformal", notes):
                scores.add_region("conformal_", region_of(split, predictive, level), y)
        if full:
            with _optional("conformal Bayes", notes):
                scores.add_region("conformal_bayes_", full.region(data, level), y)
        if len(held_out.tests) > 1:
            epistemic = scoring.epistemic(predictive, scores.keep)
            if name == held_out.names[0]:
                familiar = epistemic
            elif familiar is not None and not np.isnan([*familiar, *epistemic]).any():
                scores.columns["ood_auroc"] = metrics.ood_auroc(familiar, epistemic)
        record["tests"][name] = scores.columns
        arrays[f"outline/{name}"] = scores.outline
        arrays |= {f"rows/{c}/{name}": scores.rows[c] for c in PAIRED if c in scores.rows}
        notes += held_out.reuse_notes(posterior, name)
    return arrays


@contextmanager
def _optional(kind: str, notes: list[str]) -> Iterator[None]:
    try:
        yield
    except (UnsupportedModelError, InferenceError) as error:
        notes.append(f"No {kind} regions. {error}")


def measure_distances(
    setting: Setting, reference: Outcome, cells: Mapping[str, Outcome]
) -> dict[str, Outcome]:
    """Each cell's distances from the reference, with their floors, under the cell's own key."""
    bound, held_out = setting.analysis.fresh(), setting.held_out
    records: dict[str, dict[str, Any]] = {
        key: {"tests": {name: {} for name in held_out.names}, "notes": []} for key in cells
    }
    base = _draws(reference)
    if base and min(map(len, base.values())) >= MIN_DRAWS:
        parameters = ParameterYardstick(base, list(base), setting.seed)
        heavy = sorted({parameters.elements[i].site for i in np.flatnonzero(parameters.heavy)})
        for key, cell in cells.items():
            if parameters.elements and set(base) <= set(draws := _draws(cell)):
                for columns in records[key]["tests"].values():
                    columns |= parameters.measure(draws)[0]
                records[key]["notes"] += [
                    f"Tails in {', '.join(heavy)} are too heavy for a steady mean and sd, so there "
                    "the median and half the width of the central 68% stand in for them."
                ] * bool(heavy)
    for name, (data, y) in held_out.tests.items():
        if f"outline/{name}" not in reference.arrays:
            continue
        predictive = predictive_of(
            bound,
            read_new_rows(bound, data),
            reference.arrays["positions"],
            key=derive_key(setting.seed, "predict"),
            anchors=reference.arrays.get("anchors"),
            anchor_index=reference.arrays.get("anchor_index"),
        )
        predictions = PredictionYardstick(
            predictive, _outlined(reference, name, y), reference.record["num_draws"], setting.seed
        )
        for key, cell in cells.items():
            if f"outline/{name}" in cell.arrays:
                found = predictions.measure(_outlined(cell, name, y), cell.record["num_draws"])
                records[key]["tests"][name] |= found
    return {key: Outcome(record) for key, record in records.items()}


def _draws(cell: Outcome) -> dict[str, np.ndarray]:
    named = cell.arrays.items()
    return {name.removeprefix("draws/"): a for name, a in named if name.startswith("draws/")}


def _outlined(cell: Outcome, test: str, y: np.ndarray) -> scoring.Scores:
    scores = scoring.Scores(scoring.unmasked_rows(y))
    scores.outline = cell.arrays[f"outline/{test}"]
    return scores


def _sizes(bound: BoundModel, held_out: HeldOut) -> dict[str, Any]:
    return {
        "parameters": bound.size,
        "train": bound.num_rows,
        "calibration": held_out.num_calibration,
        "test": {n: int(scoring.unmasked_rows(y).sum()) for n, (_, y) in held_out.tests.items()},
    }


def _environment() -> dict[str, Any]:
    """Where this cell ran, which on a cluster is not where the study did."""
    processor = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line for line in lines if "model name" in line).partition(":")[2].strip()
    return {
        "versions": {"Python": platform.python_version()}
        | {name: metadata.version(name) for name in PACKAGES},
        "hardware": f"{processor}, {count_cores()} core(s), {platform.system()} on "
        f"{platform.machine()}; JAX on {jax.devices()[0].device_kind}",
        "compilation_cache": bool(jax.config.jax_compilation_cache_dir),
    }
