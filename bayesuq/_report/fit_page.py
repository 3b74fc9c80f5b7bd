"""The report on one fit: a page that needs nothing else."""

import os
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np
import pandas

from bayesuq._checking.loo import loo
from bayesuq._checking.predictive_checks import check_predictions
from bayesuq._checking.row_likelihoods import target_outcomes
from bayesuq._checking.sensitivity import sensitivity
from bayesuq._errors import BayesuqError, DataError, InferenceWarning
from bayesuq._estimates.estimate import Estimate
from bayesuq._estimates.summary import Summary, cells
from bayesuq._families.censoring import bounds_of, is_censored, is_missing
from bayesuq._posterior.call_cache import call_cache
from bayesuq._posterior.estimates import elements, estimate
from bayesuq._posterior.netcdf import writing
from bayesuq._posterior.record import FitState
from bayesuq._report.diagnostics import trace_plot
from bayesuq._report.fit_figures import drawn, histograms, replicate_curves
from bayesuq._report.fit_methods import methods_paragraph
from bayesuq._report.formatting import number
from bayesuq._report.tables import TextTable, plain
from bayesuq._report.templates import templates
from bayesuq.plots._style import document_style

_MAX_PER_SITE = 20
_MAX_ESTIMATES = 100
_MAX_HISTOGRAMS = 6
_MAX_TRACES = 3
_MAX_SENSITIVITIES = 12
# Compiling the checks takes seconds, however quick the fit was.
_LEAST_SECONDS = 30


def save_fit_report(
    state: FitState,
    path: str | os.PathLike[str],
    estimates: Iterable[tuple[str, np.ndarray]] | None = None,
    remark: str = "",
    *,
    answers: Any = None,
    max_refits: int | None = None,
) -> None:
    """`estimates` are named (draws,) arrays to show in place of the sites, as `remark` explains.

    `answers` are the user's `Estimate`s. Without `max_refits`, nothing is refitted.
    """
    if max_refits is not None and (not isinstance(max_refits, Integral) or max_refits < 0):
        raise DataError(f"max_refits must be a whole number of at least 0; got {max_refits!r}.")
    named = _named(answers)
    with writing(path) as temporary, call_cache(), document_style(()):
        temporary.write_text(_page(state, estimates, remark, named, max_refits), "utf-8")


def _named(answers: Any) -> list[tuple[str, Estimate]]:
    if isinstance(answers, Mapping):
        pairs = [(str(name), each) for name, each in answers.items()]
    else:
        given = answers if isinstance(answers, list | tuple) else [answers] * (answers is not None)
        pairs = [(getattr(each, "name", ""), each) for each in given]
    if not all(isinstance(each, Estimate) for _, each in pairs):
        raise DataError(
            "estimates must be what average, contrast or slope gives: one, a list, or {title: one}."
        )
    return pairs


def _answer(title: str, answer: Estimate) -> tuple[TextTable, str]:
    """Its table, and its figure if it has several rows."""
    header, *rows = cells(answer.table.iloc[:_MAX_ESTIMATES].pipe(Summary.as_text))
    count = len(answer.table)
    caption = f"{answer.name}. Intervals hold {100 * answer.level:g}%."
    caption += f" Of {count:,} rows, the first are shown." * (count > _MAX_ESTIMATES)
    source = ""
    with suppress(DataError):  # There may be too many intervals to draw.
        source = drawn(lambda ax: answer.plot(ax=ax), 5.6, 3.2) if count > 1 else ""
    return replace(plain(header, rows, caption), heading=title), source


def _page(
    state: FitState,
    given: Iterable[tuple[str, np.ndarray]] | None,
    remark: str,
    answers: list[tuple[str, Estimate]],
    max_refits: int | None,
) -> str:
    refusals, start = {}, time.perf_counter()

    def attempt(name: str, work: Callable[..., Any], *settings: Any) -> Any:
        if max_refits is None and time.perf_counter() - start > max(state.seconds, _LEAST_SECONDS):
            refusals[name] = (
                "This was left out, since the report had taken longer than the fit. To have it, "
                "pass max_refits=0 to save_report."
            )
            return None
        try:
            # The page opens with the verdict that such a warning would repeat.
            with warnings.catch_warnings(action="ignore", category=InferenceWarning):
                return work(state, *settings)
        except BayesuqError as error:
            refusals[name] = str(error)
            return None

    checks = attempt("checks", check_predictions, None)
    position = state.draws.positions[0]
    outcomes = (
        None
        if checks is None or not state.require_model().structure.target
        else target_outcomes(state.require_model(), position[None])[0]
    )
    priors = attempt("priors", sensitivity, bool(max_refits))
    scores = attempt("scores", loo, max_refits or 0, None)
    is_network = state.bound is not None and not state.bound.treatment.interpret_parameters
    sites = sorted(state.values, key=lambda name: state.values[name][0].size)
    sites = [name for name in sites if not (is_network and state.values[name][0].size > 1)]
    estimates = dict(islice(given or elements(state, sites, _MAX_PER_SITE), _MAX_ESTIMATES))
    hidden = 0 if given else sum(v[0].size for v in state.values.values()) - len(estimates)
    chains = {name: draws.reshape(state.draws.num_chains, -1) for name, draws in estimates.items()}
    traced = dict(islice(chains.items(), _MAX_TRACES * state.draws.markov))
    page = templates().get_template("fit_page.html.jinja")
    return page.render(
        state=state,
        diagnostics=state.diagnostics,
        estimates=_estimates(chains, state.draws.markov),
        answers=[_answer(*each) for each in answers],
        hidden=hidden,
        remark=remark,
        histograms=histograms(dict(islice(estimates.items(), _MAX_HISTOGRAMS))),
        trace=traced and trace_plot(traced),
        own_checks=_own_checks(state),
        checks=None if checks is None else _check_table(checks, outcomes),
        is_censored=outcomes is not None and is_censored(outcomes).any(),
        misfits=_findings(checks),
        curves=[] if checks is None else replicate_curves(state),
        priors=None if priors is None else _frame(priors.nlargest(_MAX_SENSITIVITIES, "prior")),
        conflicts=_findings(
            None if priors is None else priors.nlargest(len(priors), "prior"), "site"
        ),
        scores=scores,
        refusals=refusals,
        paragraph=methods_paragraph(state, checks, priors, scores),
    )


def _estimates(chains: dict[str, np.ndarray], markov: bool) -> TextTable:
    from arviz_stats.base import array_stats

    rows = []
    for name, draws in chains.items():
        rows.append([name, *map(number, estimate(draws))])
        if markov:
            with np.errstate(all="ignore"):
                size, r_hat = array_stats.ess(draws), array_stats.rhat(draws)
            rows[-1] += [number(float(size), 1), number(float(r_hat), 4)]
    return plain(["Parameter", "Mean", "Sd", "5%", "95%", *["Bulk ESS", "R-hat"] * markov], rows)


def _own_checks(state: FitState) -> TextTable:
    rows = [
        (c.name, number(c.value, 4), f"{c.threshold:.4g}", "passed" if c.passed else "failed")
        for c in state.diagnostics.checks
    ]
    return plain(("Check", "Value", "Threshold", "Result"), rows)


def _check_table(checks: pandas.DataFrame, y: Any) -> TextTable:
    """Censored values were imputed for the checks, so their extremes are known only by bounds."""
    if not is_censored(y).any():
        return _frame(checks)
    lower, upper = (bounds[~is_missing(y)] for bounds in bounds_of(y))
    extremes = {"minimum": (lower.min(), upper.min()), "maximum": (lower.max(), upper.max())}
    bounded = {name: _between(*ends) for name, ends in extremes.items() if ends[0] < ends[1]}
    return _frame(checks.rename(columns={"observed": "completed_data"}), bounded)


def _between(low: float, high: float) -> str:
    if np.isinf(high):
        return f"over {number(low)}"
    return f"at most {number(high)}" if np.isinf(low) else f"{number(low)} to {number(high)}"


def _frame(table: pandas.DataFrame, texts: dict[str, str] | None = None) -> TextTable:
    """`texts` take the place of the first figure in their rows."""
    figures = table.select_dtypes(float)
    rows = [
        [str(name), *map(number, row), "failed" if flagged else "passed"]
        for (name, row), flagged in zip(figures.iterrows(), table["flagged"], strict=True)
    ]
    for row in rows:
        row[1] = (texts or {}).get(row[0], row[1])
    names = (name.replace("_", " ").capitalize() for name in (table.index.name, *figures))
    return plain([*names, "Result"], rows)


def _findings(table: pandas.DataFrame | None, distinct: str = "finding") -> list[str]:
    return (
        [] if table is None else list(table[table["flagged"]].drop_duplicates(distinct)["finding"])
    )
