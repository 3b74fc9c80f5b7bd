"""One fold's rows, scored by a fit to the others."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from bayesuq._analysis.analysis import rows_of
from bayesuq._analysis.minibatches import row_coupling
from bayesuq._checking.refits import can_weigh, is_cheap, refitted_score
from bayesuq._checking.row_likelihoods import row_likelihoods, scored_outcomes
from bayesuq._checking.schemes import Scheme, scheme_of
from bayesuq._diagnostics.verdict import Diagnostics
from bayesuq._errors import BayesuqError, UnsupportedModelError
from bayesuq._families.censoring import is_missing
from bayesuq._fitted.posterior import Posterior, as_posterior
from bayesuq._methods.base import Method, prepared
from bayesuq._model.arguments import buffers_of
from bayesuq._model.bound import BoundModel
from bayesuq._model.source import Source
from bayesuq._posterior.fitting import fit_bound
from bayesuq._posterior.predicting import predictive_for
from bayesuq._posterior.record import FitState
from bayesuq._queries.matching import target_rows
from bayesuq._queries.new_data import query_of
from bayesuq._queries.outcomes import observed
from bayesuq._queries.sampled_times import time_argument
from bayesuq._rewriting.discrete import summed_out
from bayesuq._seeds import derive_key, split_key
from bayesuq._workbench.folds import bind_rows, on_rows, require_fixed_units
from bayesuq._workbench.score_errors import MAX_ERROR, rests_on_enough_draws
from bayesuq._workbench.unseen_latents import find_unseen, with_unseen_redrawn

# How far, in nats, two independent integrals over a new group's effect may differ.
_MAX_INTEGRATION_GAP = 0.5
_MAX_REFITS_PER_FOLD = 3


def fold_outcomes(bound: BoundModel, train: Any) -> tuple[np.ndarray, bool]:
    """All rows' outcomes; and whether a fold must stay in the model, with weights of 0.

    It must where rows cannot be predicted as new ones, but each has a term of its own: in a field,
    at a solver's times, or with a factor for each.
    """
    rows = target_rows(bound) if rows_of(bound).kind != "unknown" else rows_of(bound)
    try:
        if rows.kind == "series" and bound.derived(time_argument):
            return observed(bound, None), True
        query_of(bound, train, "new")
        return observed(bound, train), False
    except UnsupportedModelError as error:
        reads_outcomes = rows.kind in ("series", "process") or "statistic" in rows.reads
        if not reads_outcomes and (rows.kind == "field" or not row_coupling(bound)):
            scheme = scheme_of(bound, None)
            if can_weigh(scheme) and scheme.sites == bound.structure.row_sites:
                return scored_outcomes(scheme, np.zeros(bound.size))[0], True
        advice = "; for a series, use bq.backtest" * (rows.kind == "series")
        raise UnsupportedModelError(
            f"cross_validate must predict rows in any order{advice}. {error}"
        ) from error


class FoldScores(NamedTuple):
    """`settled` says which log densities have little Monte Carlo error."""

    log_densities: np.ndarray
    settled: np.ndarray
    diagnostics: Diagnostics
    is_discrete: bool


@dataclass(frozen=True)
class FoldFitter:
    """`source` is as the user gave it, `bound` is the model on all rows, and `y` their outcomes."""

    source: Source
    bound: BoundModel
    y: np.ndarray
    method: Method
    seed: int
    in_place: bool

    def score(self, fold: int, held: np.ndarray) -> FoldScores:
        label = f"{self.method.name} {fold}"
        key = derive_key(self.seed, label)
        try:
            bound = prepared(self.method, self._without(held))
            fit = fit_bound(bound, self.method, key, seed=self.seed, label=label, progress=False)
            scores = (self._in_place if self.in_place else self._as_new)(fit, bound, held, key)
        except BayesuqError as error:
            raise type(error)(f"With fold {fold} left out: {error}") from error
        doubtful = np.flatnonzero(~scores.settled & ~np.ma.getmaskarray(scores.log_densities))
        can_refit = (
            is_cheap(bound) and fit.diagnostics.verdict == "ok" and bound.num_rows == len(held)
        )
        # An outlier's density lies in the fit's far tails, which only a fit with it reaches.
        with suppress(BayesuqError):
            if can_refit and 0 < len(doubtful) <= _MAX_REFITS_PER_FOLD:
                scheme = scheme_of(bound, fit.draws.positions)
                for index in doubtful if can_weigh(scheme) else ():
                    score, is_precise = refitted_score(
                        fit, scheme, int(np.flatnonzero(held)[index])
                    )
                    if is_precise:
                        scores.log_densities[index], scores.settled[index] = score, True
        return scores

    def _as_new(self, fit: FitState, bound: BoundModel, held: np.ndarray, key: Any) -> FoldScores:
        data = on_rows(self.source, rows_of(self.bound).arguments, np.flatnonzero(held))
        y, query = observed(bound, data, fit.draws.positions), query_of(bound, data, "new")
        require_fixed_units(y, self.y[held])
        predictives = [
            predictive_for(each, bound, query, key) for each in _integrating_unseen(fit, bound, key)
        ]
        logs = [predictive.log_prob(y) for predictive in predictives]
        enough = [rests_on_enough_draws(each, y, fit.draws) for each in predictives]
        ends = np.ma.getdata(logs[0]), np.ma.getdata(logs[-1])
        agree = np.isclose(*ends, rtol=0, atol=_MAX_INTEGRATION_GAP, equal_nan=True)
        return FoldScores(
            np.ma.array(np.logaddexp(*ends) - np.log(2), mask=np.ma.getmaskarray(logs[0])),
            agree & np.all(enough, axis=0),
            fit.diagnostics,
            predictives[0].kind != "continuous",
        )

    def _in_place(self, fit: FitState, bound: BoundModel, held: np.ndarray, key: Any) -> FoldScores:
        if fit.draws.anchors is not None:
            raise UnsupportedModelError("a linearised fit cannot score these rows. Use a sampler.")
        positions = _integrating_unseen(fit, bound, key)[0].draws.positions
        scheme: Scheme = scheme_of(bound, positions)
        rows = zip(row_likelihoods(scheme, positions, key), held, strict=True)
        terms = np.array([plain for (plain, _), is_held in rows if is_held])
        is_absent = is_missing(self.y[held]).reshape(len(terms), -1).all(axis=1) & ~terms.any(
            axis=1
        )
        errors = np.linalg.norm(softmax(terms, axis=1) - 1 / len(positions), axis=1)
        logs = np.ma.array(logsumexp(terms, axis=1) - np.log(len(positions)), mask=is_absent)
        is_discrete = scored_outcomes(scheme, positions[0])[1]
        return FoldScores(logs, errors <= MAX_ERROR, fit.diagnostics, is_discrete)

    def fit_all_rows(self) -> Posterior:
        name, seed = self.method.name, self.seed
        key = derive_key(seed, name)
        return as_posterior(
            fit_bound(self.bound, self.method, key, seed=seed, label=name, progress=None)
        )

    def _without(self, held: np.ndarray) -> BoundModel:
        """The model as if it had never been given these rows."""
        bound, rows, weights = self.bound, rows_of(self.bound), self.bound.source.weights
        weights = ~held * (1.0 if weights is None else weights)
        if self.in_place:
            return bound.with_data({}, weights)
        is_weighable = summed_out(bound).structure.row_sites == bound.structure.row_sites
        if row_coupling(bound) or not (rows.rest_is_fixed and is_weighable):
            # A prior, a statistic, a kernel or a sum over shared classes would still read them.
            return bind_rows(self.source, bound, np.flatnonzero(~held))
        kept = rows.arguments.take(bound.arguments, np.flatnonzero(~held))
        buffers = buffers_of(self.source.function, kept.values)
        return replace(bound, arguments=replace(bound.arguments, buffers=buffers)).with_data(
            {}, weights
        )


def _integrating_unseen(fit: FitState, bound: BoundModel, key: np.ndarray) -> list[FitState]:
    """The fit as it is, or two independent copies with the unseen latents redrawn."""
    if not bound.treatment.interpret_parameters:
        return [fit]
    unseen = find_unseen(bound, fit.draws.positions)
    # Prediction draws each row's own latents afresh already.
    shared = bound.layout.keys() - dict(rows_of(bound).latents).keys()
    if not any(bound.layout[name].read(unseen).any() for name in shared):
        return [fit]
    copies = [with_unseen_redrawn(bound, fit.draws, unseen, part) for part in split_key(key, 2)]
    return [replace(fit, draws=copy or fit.draws) for copy in copies]
