"""Fit one model in several ways, and say which of them can be trusted."""

import platform
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from importlib import metadata
from typing import Any

from bayesuq._conformal.recalibrating import posterior_of
from bayesuq._errors import BayesuqError, DataError, InferenceWarning
from bayesuq._methods.base import Method
from bayesuq._model.arguments import Model
from bayesuq._model.bound import BoundModel
from bayesuq._model.source import read_source
from bayesuq._posterior.call_cache import once, remembering
from bayesuq._posterior.posterior import as_posterior, fit_state
from bayesuq._posterior.record import FitState
from bayesuq._predictive.regions import check_level
from bayesuq._progress import showing
from bayesuq._report.findings import doubt
from bayesuq._seeds import derive_key
from bayesuq._workbench.comparison import Comparison, Fitted
from bayesuq._workbench.entrants import Entrant, HeldOut, read_entrants, read_held_out
from bayesuq._workbench.scoring import unmasked_rows
from bayesuq._workbench.sharing import Analysis
from bayesuq._workbench.shipping import check_executor, ship
from bayesuq._workbench.tabulating import Tabulator

Given = str | Entrant

PACKAGES = ("bayesuq", "jax", "numpyro", "blackjax", "optax", "arviz-stats", "numpy", "scipy")


def compare(
    model: Model,
    train: Any = None,
    test: Any = None,
    methods: Sequence[Given] | Mapping[str, Given] = (
        "laplace",
        "mean_field",
        "sample_then_optimize",
    ),
    *,
    reference: Given | Mapping[str, Given] | None = "nuts",
    calibration_data: Any = None,
    level: float = 0.9,
    seed: int = 0,
    executor: Executor | None = None,
    target: str | None = None,
    rows: str | Sequence[str] | None = None,
    weights: Any = None,
    dtype: Any = None,
    progress: bool | None = None,
) -> Comparison:
    """Fit a model with several methods; measure each against a reference and on held-out rows.

    A method that fails becomes a row with its reason. Mistakes in the data or the arguments raise
    before the first fit. The model is analysed once and compiled code is shared, but each method's
    `seconds` include the analysis and the compilation that it would have needed alone.

    Args:
        model: A NumPyro model.
        train: Its arguments by name, or a DataFrame.
        test: Held-out rows with their target; `{name: rows}` for several sets, the first being the
            one most like `train`; or `None` to compare parameters alone.
        methods: Names, `Method`s, fitted posteriors or recalibrated ones; or `{label: those}`.
        reference: One of those, a label in `methods`, one `{label: method}`, or `None`.
        calibration_data: Further held-out rows, for the conformal columns.
        level: Of the credible and conformal regions.
        seed: With each label, this decides that label's results.
        executor: Runs the fits. The model is sent to its workers, even from a notebook.
        target: As in `fit`.
        rows: As in `fit`.
        weights: As in `fit`; for the training rows only.
        dtype: As in `fit`.
        progress: As in `fit`.
    """
    check_level(level)
    derive_key(seed)
    check_executor(executor)
    entrants, base = read_entrants(methods, reference)
    analysis = Analysis.of(
        read_source(model, train, target=target, rows=rows, weights=weights, dtype=dtype)
    )
    bound = analysis.fresh()
    with remembering():
        once("unchanged", (bound,), lambda: None)  # It has only just been analysed.
        held_out = read_held_out(bound, test, calibration_data, entrants)
        tabulator = Tabulator(bound, held_out, base, float(level), seed)
        pending: dict[str, Method] = {}
        foreign: set[str] = set()
        for label, entrant in entrants.items():
            if isinstance(entrant, Method):
                pending[label] = entrant
                continue
            tabulator.add_fit(label, _describe(entrant), entrant)
            tabulator.calibrate(label, entrant)
            if not _is_fit_of(entrant, model):
                foreign.add(label)
        for label, outcome in _fit_all(analysis, pending, seed, executor, progress):
            if isinstance(outcome, str):
                tabulator.add_failure(label, repr(pending[label]), outcome)
            else:
                tabulator.add_fit(
                    label, repr(pending[label]), as_posterior(replace(outcome, bound=bound))
                )
        with showing(progress, "compare"):
            results = tabulator.results(list(entrants), _settings(bound, held_out, level, seed))
    if message := doubt(results):
        reason = results.on(results.tests[0]).loc[base, "reason"]
        warnings.warn(f"{message} {reason}", InferenceWarning, stacklevel=2)
    return Comparison(results, tabulator.fitted, frozenset(foreign))


def _fit_all(
    analysis: Analysis,
    methods: Mapping[str, Method],
    seed: int,
    executor: Executor | None,
    progress: bool | None,
) -> Iterator[tuple[str, FitState | str]]:
    """Each label's posterior, or why there is none."""
    # Bars drawn by several workers at once would overwrite each other.
    shown = progress if executor is None else False
    jobs = {
        label: partial(_attempt, analysis, method, seed=seed, label=label, progress=shown)
        for label, method in methods.items()
    }
    if executor is None:
        yield from ((label, job()) for label, job in jobs.items())
        return
    futures = {}
    try:
        for label, job in jobs.items():
            futures[label] = ship(executor, job)
        for label, future in futures.items():
            try:
                yield label, future.result()
            except DataError:  # The model could not be shipped, so no method can run.
                raise
            except Exception as error:  # A worker died, and each executor has its own word for it.
                yield label, f"{type(error).__name__}: {error}"
    finally:
        for future in futures.values():
            future.cancel()


def _attempt(analysis: Analysis, method: Method, **settings: Any) -> FitState | str:
    try:
        return analysis.fit(method, **settings)
    except BayesuqError as error:
        return str(error)
    except Exception as error:  # A method may be the user's own, and raise anything.
        return f"{type(error).__name__}: {error}"


def _is_fit_of(fitted: Fitted, model: Model) -> bool:
    bound = fit_state(posterior_of(fitted)).bound
    return bound is not None and bound.source.function == model


def _describe(fitted: Fitted) -> str:
    posterior = posterior_of(fitted)
    text = (
        f"{fit_state(posterior).settings}, fitted beforehand with seed {fit_state(posterior).seed}"
    )
    return text if fitted is posterior else f"{text}; {fitted!r}"


def _settings(bound: BoundModel, held_out: HeldOut, level: float, seed: int) -> dict[str, str]:
    model = bound.source.function
    sizes = [f"{bound.num_rows:,} training"] if bound.num_rows else []
    sizes += [
        f"{unmasked_rows(y).sum():,} test" + (f" ({name})" if name else "")
        for name, (_, y) in held_out.tests.items()
    ]
    sizes += [f"{held_out.num_calibration:,} calibration"] if held_out.num_calibration else []
    versions = [f"{name} {metadata.version(name)}" for name in PACKAGES]
    return {
        "Model": f"{getattr(model, '__name__', None) or repr(model)}, with {bound.size:,} "
        f"parameters in {bound.dtype}",
        "Rows": ", ".join(sizes) or "none that can be told apart",
        "Level": f"{level:g}",
        "Seed": f"{seed}; each fit's randomness derives from it and the fit's label",
        "Versions": ", ".join([*versions, f"Python {platform.python_version()}"]),
        "Machine": f"{platform.system()} on {platform.machine()}",
    }
