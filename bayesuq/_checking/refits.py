"""Fits by NUTS where importance weights fail, and a row's exact score from them."""

import ast
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from bayesuq._analysis.minibatches import weighing_only
from bayesuq._checking.row_likelihoods import row_likelihoods
from bayesuq._checking.schemes import Scheme
from bayesuq._conditioning.weighted import Weighted
from bayesuq._errors import BayesuqError
from bayesuq._methods.nuts import NUTS
from bayesuq._model.bound import BoundModel
from bayesuq._model.evaluation import data_size
from bayesuq._posterior.fitting import fit_bound
from bayesuq._posterior.record import FitState
from bayesuq._seeds import derive_key

USUAL_REFITS = 25
_MOST_DATA = 100_000
_MAX_FITS_PER_ROW = 8
_MAX_STEP_ERROR = 0.05


def is_cheap(bound: BoundModel) -> bool:
    """Whether NUTS may be run without being asked for."""
    return bound.treatment.interpret_parameters and data_size(bound) <= _MOST_DATA


def refit(state: FitState, bound: BoundModel, *labels: Any) -> FitState:
    """A fit by NUTS, with the settings of `state` if that was one."""
    key = derive_key(state.seed, "refit", *labels)
    return fit_bound(bound, _sampler(state), key, seed=state.seed, label="refit", progress=False)


def _sampler(state: FitState) -> NUTS:
    """A file keeps a method's settings only as text."""
    if state.method == "nuts":
        with suppress(SyntaxError, ValueError, TypeError, AttributeError, BayesuqError):
            call: Any = ast.parse(state.settings, mode="eval").body
            return NUTS(**{item.arg: ast.literal_eval(item.value) for item in call.keywords})
    return NUTS()


def can_weigh(scheme: Scheme) -> bool:
    """Whether a weight on a row can reach just the terms that its score is made of."""
    bound, (part, *others) = scheme.bound, scheme.parts
    facts = [bound.structure.sites[name] for name in part.sites]
    if others or any(each.batch_shape[:1] != (part.size,) for each in facts):
        return False
    if set(part.sites) == set(bound.structure.row_sites):
        return not part.factors or (
            bound.source.weighs_factors and bool(bound.structure.row_factors)
        )
    return (
        not (part.solver or part.factors or bound.structure.discrete)
        and bound.source.weights is None
    )


def refitted_score(state: FitState, scheme: Scheme, row: int) -> tuple[float, bool]:
    """A row's log density under a fit without it, and whether that can be trusted.

    An outlier's density comes from far in that fit's tails, so a mean over its draws falls short.
    The density is also the ratio of the evidence with the row to that without, which is found
    by bridge sampling (Meng and Wong, 1996), through fits at weights in between where needed.
    """
    bound, data = scheme.bound, scheme.bound.data
    weights = np.ones(scheme.size) if bound.source.weights is None else bound.source.weights
    # A row's own latents are fitted with the rest, so nothing is integrated out.
    states = tuple(each for each in data.states if not isinstance(each, Weighted))
    scheme = scheme._replace(bound=replace(bound, data=replace(data, states=states)))
    scores, verdicts = {}, []

    def add(weight: float) -> None:
        fit = state
        if weight != weights[row] or not state.draws.markov:
            changed = np.where(np.arange(len(weights)) == row, weight, weights)
            fit = refit(state, weighing_only(bound, scheme.sites, changed), row, weight)
        verdicts.append(fit.diagnostics.verdict)
        rows = row_likelihoods(scheme, fit.draws.positions, derive_key(0))
        scores[weight] = next(plain for index, (plain, _) in enumerate(rows) if index == row)

    add(0.0)
    add(1.0)
    while True:
        steps = {
            (low, high): _bridge((high - low) * scores[low], (high - low) * scores[high])
            for low, high in pairwise(sorted(scores))
        }
        low, high = max(steps, key=lambda pair: steps[pair][1])
        is_precise = steps[low, high][1] <= _MAX_STEP_ERROR
        if is_precise or len(scores) > _MAX_FITS_PER_ROW:
            total = sum(step for step, _ in steps.values())
            return total, is_precise and set(verdicts) == {"ok"}
        # The row's log likelihood varies most at low weights, so steps there must be shorter.
        spreads = [np.sqrt(np.subtract(*np.quantile(scores[w], (0.75, 0.25)))) for w in (low, high)]
        share = spreads[1] / sum(spreads) if np.isfinite(spreads).all() and any(spreads) else 0.5
        add(low + (high - low) * float(np.clip(share, 0.02, 0.5)))


def _bridge(before: np.ndarray, after: np.ndarray) -> tuple[float, float]:
    """The log ratio of two evidences and its error, from the log density ratio at each's draws."""

    def balance(ratio: float) -> float:
        return expit(before - ratio).mean() - expit(ratio - after).mean()

    finite = np.concatenate([before[np.isfinite(before)], after])
    ratio = brentq(balance, finite.min() - 50, finite.max() + 50)
    terms = (expit(before - ratio), expit(ratio - after))
    # A chain's draws are taken to be worth half their number.
    with np.errstate(invalid="ignore", divide="ignore"):
        error = np.sqrt(sum(2 * term.var() / (len(term) * term.mean() ** 2) for term in terms))
    return ratio, float(np.nan_to_num(error, nan=np.inf))
