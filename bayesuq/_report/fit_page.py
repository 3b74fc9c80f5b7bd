"""The report on one fit: a page that needs nothing else."""

import os
import warnings
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

import numpy as np
import pandas

from bayesuq._checking.loo import loo
from bayesuq._checking.predictive_checks import check_predictions
from bayesuq._checking.row_likelihoods import target_outcomes
from bayesuq._checking.sensitivity import sensitivity
from bayesuq._errors import BayesuqError, InferenceWarning
from bayesuq._families.censoring import bounds_of, is_censored, is_missing
from bayesuq._posterior.call_cache import call_cache
from bayesuq._posterior.estimates import elements, estimate
from bayesuq._posterior.netcdf import writing
from bayesuq._posterior.record import FitState
from bayesuq._report.diagnostics import trace_plot
from bayesuq._report.fit_figures import histograms, replicate_curves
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


def save_fit_report(
    state: FitState,
    path: str | os.PathLike[str],
    estimates: Iterable[tuple[str, np.ndarray]] | None = None,
    remark: str = "",
) -> None:
    """`estimates` are named (draws,) arrays to show in place of the sites, as `remark` explains."""
    with writing(path) as temporary, call_cache(), document_style(()):
        temporary.write_text(_page(state, estimates, remark), encoding="utf-8")


def _page(state: FitState, given: Iterable[tuple[str, np.ndarray]] | None, remark: str) -> str:
    refusals = {}

    def attempt(name: str, work: Callable[..., Any], *settings: Any) -> Any:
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
    priors = attempt("priors", sensitivity)
    scores = attempt("scores", loo, None, None)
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
