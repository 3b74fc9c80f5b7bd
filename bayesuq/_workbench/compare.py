"""Fit one model in several ways, and say which of them can be trusted."""

import platform
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from importlib import metadata
from typing import Any

from bayesuq._conformal.recalibration import posterior_of
from bayesuq._errors import DataError, InferenceWarning
from bayesuq._fitted.posterior import as_posterior, fit_state
from bayesuq._methods.base import Method, prepared
from bayesuq._model.arguments import Model
from bayesuq._model.bound import BoundModel
from bayesuq._model.source import read_source
from bayesuq._posterior.call_cache import call_cache, once
from bayesuq._posterior.record import FitState
from bayesuq._predictive.regions import check_level
from bayesuq._progress import showing
from bayesuq._report.findings import doubt
from bayesuq._report.results import FitRecord
from bayesuq._seeds import derive_key
from bayesuq._workbench.analysis import Analysis, failure_reason
from bayesuq._workbench.candidates import Candidate, is_outside, read_candidates
from bayesuq._workbench.comparison import Comparison, Fitted
from bayesuq._workbench.estimands import Estimands, check_estimands, with_estimands
from bayesuq._workbench.executors import as_finished, check_executor
from bayesuq._workbench.held_out import read_held_out
from bayesuq._workbench.pooled_scores import read_test_groups
from bayesuq._workbench.results_table import tabulate
from bayesuq._workbench.same_posterior import has_same_posterior
from bayesuq._workbench.scorer import Scorer

Given = str | Candidate

_PACKAGES = ("bayesuq", "jax", "numpyro", "blackjax", "optax", "arviz-stats", "numpy", "scipy")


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
    reference: Given | Mapping[str, Given] | None = "default",
    calibration_data: Any = None,
    conformal_bayes: bool = False,
    groups: str | None = None,
    estimands: Estimands | None = None,
    level: float = 0.9,
    seed: int = 0,
    executor: Executor | None = None,
    target: str | None = None,
    rows: str | Sequence[str] | None = None,
    weights: Any = None,
    dtype: Any = None,
    network: bool | None = None,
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
            one most like `train`, and only that one needing a target; or `None` to compare
            parameters alone.
        methods: Names, `Method`s, fitted posteriors, recalibrated ones or any `Predictor`; or
            `{label: those}`.
        reference: One of those, a label in `methods`, one `{label: method}`, or `None`. By
            default `"nuts"`; or `"mclmc"` for a network, on which NUTS hits its depth cap.
        calibration_data: Further held-out rows, for the conformal columns.
        conformal_bayes: Whether to add the columns of `bq.conformal_bayes`, which needs none.
        groups: The column of `test` whose groups `worst_group_coverage` is over. By default they
            are the classes, or fifths of the rows by predicted mean.
        estimands: `{name: function}`. Each takes a posterior, and gives an `Estimate` or an array
            (draws, ...). The table gains `{name}_matches`, `{name}_mean_error` and
            `{name}_sd_ratio`, with floors; and the mean as `{name}`, if it is one number.
        level: Of the credible and conformal regions.
        seed: With each label, this decides that label's results.
        executor: Runs the fits. The model is sent to its workers, even from a notebook.
        target: As in `fit`.
        rows: As in `fit`.
        weights: As in `fit`; for the training rows only.
        dtype: As in `fit`.
        network: As in `fit`.
        progress: As in `fit`.

    Examples:
        >>> result = bq.compare(model, train, test, ["laplace", "map"], reference="nuts")
        >>> result.table["matches_reference"][["laplace", "map"]].tolist()
        ['yes', 'no']
    """
    check_level(level)
    derive_key(seed)
    check_executor(executor)
    check_estimands({} if estimands is None else estimands)
    is_default = isinstance(reference, str) and reference == "default"
    candidates, base = read_candidates(methods, "nuts" if is_default else reference)
    analysis = Analysis.of(
        read_source(
            model, train, target=target, rows=rows, weights=weights, dtype=dtype, network=network
        )
    )
    bound = analysis.fresh()
    if is_default and bound.treatment.train_stochastically:
        candidates, base = read_candidates(methods, "mclmc")
    given = {label: item for label, item in candidates.items() if not isinstance(item, Method)}
    pending = {label: item for label, item in candidates.items() if isinstance(item, Method)}
    with call_cache():
        once("unchanged", (bound,), lambda: bound)  # It has only just been analysed.
        held_out = read_held_out(bound, test, calibration_data, level)
        codes = read_test_groups(held_out, groups)
        for label, fitted in given.items():
            held_out.check(label, fitted)
        records = {label: _record(bound, item) for label, item in candidates.items()}
        if base is not None and records[base].same_posterior is False:
            raise DataError(
                f"The reference, {base}, was fitted to other data, or under another prior or "
                "likelihood, so even an exact method would not match it. Fit it to this model and "
                "train; or, to compare held-out scores, put it in methods with reference=None."
            )
        found = given | dict(_fit_all(analysis, bound, pending, seed, executor, progress))
        fits = {label: found[label] for label in candidates}
        scorer = Scorer(held_out, float(level), seed, conformal_bayes, codes)
        with showing(progress, "compare"):
            results = tabulate(bound, scorer, fits, base, records, _settings(bound, scorer))
    posteriors = {
        label: item
        for label, item in fits.items()
        if not (isinstance(item, str) or is_outside(item))
    }
    if estimands:
        results = with_estimands(results, posteriors, estimands, seed)
    if message := doubt(results):
        reason = results.on(results.tests[0]).loc[base, "reason"]
        warnings.warn(f"{message} {reason}", InferenceWarning, stacklevel=2)
    return Comparison(
        results,
        posteriors,
        frozenset(label for label, item in given.items() if not _is_fit_of(item, model)),
    )


def _fit_all(
    analysis: Analysis,
    bound: BoundModel,
    methods: Mapping[str, Method],
    seed: int,
    executor: Executor | None,
    progress: bool | None,
) -> Iterator[tuple[str, Fitted | str]]:
    """Each label's posterior, or why there is none."""
    # Bars drawn by several workers at once would overwrite each other.
    shown = progress if executor is None else False
    jobs = (
        (label, partial(_attempt, analysis, method, seed=seed, label=label, progress=shown))
        for label, method in methods.items()
    )
    for label, result in as_finished(jobs, executor):
        try:
            state = result()
        except DataError:  # The model could not be sent, so no method can run.
            raise
        except Exception as error:  # A worker died, and each executor has its own word for it.
            state = failure_reason(error)
        if isinstance(state, str):
            yield label, state
        else:
            yield label, as_posterior(replace(state, bound=prepared(methods[label], bound)))


def _attempt(analysis: Analysis, method: Method, **settings: Any) -> FitState | str:
    try:
        return analysis.fit(method, **settings)[0]
    except Exception as error:
        return failure_reason(error)


def _is_fit_of(fitted: Fitted, model: Model) -> bool:
    bound = None if is_outside(fitted) else fit_state(posterior_of(fitted)).bound
    return bound is not None and bound.source.function == model


def _record(bound: BoundModel, candidate: Candidate) -> FitRecord:
    if isinstance(candidate, Method):
        return FitRecord(repr(candidate))
    if is_outside(candidate):
        return FitRecord(
            f"{type(posterior_of(candidate)).__name__}, made elsewhere", same_posterior=None
        )
    state = fit_state(posterior := posterior_of(candidate))
    text = f"{state.settings}, fitted beforehand with seed {state.seed}"
    text += "" if candidate is posterior else f"; {candidate!r}"
    return FitRecord(text, same_posterior=has_same_posterior(bound, state))


def versions() -> dict[str, str]:
    packages = {name: metadata.version(name) for name in _PACKAGES}
    return {"Python": platform.python_version()} | packages


def _settings(bound: BoundModel, scorer: Scorer) -> dict[str, str]:
    model, held_out = bound.source.function, scorer.held_out
    sizes = [f"{bound.num_rows:,} training"] if bound.num_rows else []
    sizes += [f"{n:,} test{name and f' ({name})'}" for name, n in held_out.test_sizes.items()]
    sizes += [f"{held_out.num_calibration:,} calibration"] if held_out.num_calibration else []
    return {
        "Model": f"{getattr(model, '__name__', None) or repr(model)}, with {bound.size:,} "
        f"parameters in {bound.dtype}",
        "Rows": ", ".join(sizes) or "none that can be told apart",
        "Level": f"{scorer.level:g}",
        "Seed": f"{scorer.seed}; each fit's randomness derives from it and the fit's label",
        "Versions": ", ".join(f"{name} {number}" for name, number in versions().items()),
        "Machine": f"{platform.system()} on {platform.machine()}",
    }
