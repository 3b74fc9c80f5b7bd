"""What a worker does: fit and score one cell, or measure cells against their reference."""

import platform
import threading
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax

from bayesuq._diagnostics.verdict import Diagnostics
from bayesuq._errors import InferenceError, InferenceWarning
from bayesuq._fitted.posterior import Posterior, as_posterior
from bayesuq._methods.base import Method, prepared
from bayesuq._posterior.call_cache import call_cache
from bayesuq._posterior.draws import Draws
from bayesuq._posterior.record import FitState
from bayesuq._report.results import PAIRED
from bayesuq._runtime.threads import count_cores
from bayesuq._seeds import derive_key
from bayesuq._studies.digests import digest
from bayesuq._studies.store import CellFile
from bayesuq._studies.trainer import Trainer
from bayesuq._workbench.analysis import Analysis, Cost, failure_reason
from bayesuq._workbench.compare import versions
from bayesuq._workbench.distances import Likeness, Yardstick, unmixed_chains
from bayesuq._workbench.scorer import Scorer

# Catching warnings changes the whole process, so threads take turns at it.
_warnings_lock = threading.Lock()


def run_cell(
    analysis: Analysis,
    scorer: Scorer,
    label: str,
    method: Method | Trainer,
    keep: Sequence[str],
    train: Any,
) -> CellFile:
    """Fit and score. `keep` names further arrays to return: `positions`, and `draws/<site>`.

    `train` is the data for a `Trainer`. A failure that would recur is a result, and one that
    the machine caused is raised.
    """
    bound, held_out = analysis.fresh(), scorer.held_out
    record: dict[str, Any] = {
        "tests": {name: {} for name in held_out.names},
        "outcomes": {name: digest(y) for name, (_, y) in held_out.tests.items()},
        "sizes": {"parameters": bound.size, "train": bound.num_rows}
        | {"calibration": held_out.num_calibration, "test": held_out.test_sizes},
        "notes": list(held_out.notes),
        "environment": _environment() | {"dtype": bound.dtype.name},
    }
    try:
        if isinstance(method, Trainer):
            state, seed = None, int(derive_key(scorer.seed, label)[0])
            posterior, cost = Cost().after(partial(method.train, train, seed))
            held_out.check(label, posterior)
            record |= {"seconds": cost.seconds, "cpu_seconds": cost.cpu_seconds}
            record |= {"verdict": "unchecked", "reason": "It is another library's predictor."}
        else:
            state, cpu_seconds = analysis.fit(method, seed=scorer.seed, label=label, progress=False)
            posterior = as_posterior(replace(state, bound=prepared(method, bound)))
            record |= {
                "seconds": state.seconds,
                "cpu_seconds": cpu_seconds,
                "verdict": state.diagnostics.verdict,
                "reason": " ".join(state.diagnostics.reasons),
                "num_draws": len(state.draws.positions),
                "unmixed_chains": unmixed_chains(state),
                "prediction_verdict": state.diagnostics.prediction_verdict,
                "rewrites": str(state.info.get("rewrites", "")),
            }
        with _warnings_lock, call_cache(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", InferenceWarning)
            card = scorer.score(label, posterior)
            reuses = [note for name in card.tests for note in held_out.reuse_notes(posterior, name)]
        for reason in card.failures.values():
            raise InferenceError(reason)
    except Exception as error:
        if isinstance(error, MemoryError | OSError | ImportError) or "RESOURCE_EXH" in str(error):
            raise
        return CellFile(record | {"verdict": "failed", "reason": failure_reason(error)})
    record["notes"] += card.notes + reuses
    record["notes"] += [str(w.message) for w in caught if w.category is InferenceWarning]
    record["tests"] |= card.unlabelled
    arrays: dict[str, Any] = {}
    for name, scores in card.tests.items():
        record["tests"][name] = scores.columns
        # A distance needs its floor, which needs draws.
        arrays |= {f"outline/{name}": scores.outline} if state else {}
        arrays |= {f"rows/{c}/{name}": scores.rows[c] for c in PAIRED if c in scores.rows}
    if state is None:
        return CellFile(record, arrays)
    for site, draws in state.values.items():
        is_compared = site in bound.layout and bound.treatment.interpret_parameters
        if is_compared or f"draws/{site}" in keep:
            arrays[f"draws/{site}"] = draws
    for name in ("positions", "anchors", "anchor_index") if "positions" in keep else ():
        if (values := getattr(state.draws, name)) is not None:
            arrays[name] = values
    return CellFile(record, arrays)


def measure_distances(
    analysis: Analysis,
    scorer: Scorer,
    method: Method | None,
    reference: CellFile,
    cells: Mapping[str, CellFile],
) -> dict[str, CellFile]:
    """Each cell's distances from the reference, with their floors, under the cell's own key."""
    base = _likeness(reference)
    predictor = (
        _restored(analysis, method, reference, scorer.seed) if method and base.outlines else None
    )
    yardstick = Yardstick(base, predictor, scorer.held_out, scorer.seed)
    return {
        key: CellFile({"tests": yardstick.measure(_likeness(cell))[0], "notes": yardstick.notes})
        for key, cell in cells.items()
    }


def _likeness(cell: CellFile) -> Likeness:
    draws, outlines = (
        {n.removeprefix(prefix): a for n, a in cell.arrays.items() if n.startswith(prefix)}
        for prefix in ("draws/", "outline/")
    )
    record = cell.record
    return Likeness(record.get("num_draws", 0), draws, outlines, record.get("unmixed_chains", 0))


def _restored(analysis: Analysis, method: Method, cell: CellFile, seed: int) -> Posterior:
    """As much of a saved reference as can predict."""
    anchors: Any = {name: cell.arrays.get(name) for name in ("anchors", "anchor_index")}
    state = FitState(
        values={},
        info={},
        method="",
        settings="",
        seconds=0.0,
        diagnostics=Diagnostics(()),
        seed=seed,
        bound=prepared(method, analysis.fresh()),
        draws=Draws(cell.arrays["positions"], **anchors),
        latent_sites=(),
    )
    return as_posterior(state)


def _environment() -> dict[str, Any]:
    """Where this cell ran, which on a cluster is not where the study did."""
    processor = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line for line in lines if "model name" in line).partition(":")[2].strip()
    return {
        "versions": versions(),
        "hardware": f"{processor}, {count_cores()} core(s), {platform.system()} on "
        f"{platform.machine()}; JAX on {jax.devices()[0].device_kind}",
        "compilation_cache": bool(jax.config.jax_compilation_cache_dir),
    }
