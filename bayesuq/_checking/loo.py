"""Leave-one-out scores by Pareto smoothed importance sampling (Vehtari et al., 2017).

An approximation's draws are also weighted towards the posterior (Magnusson et al., 2019).
"""

from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np
from scipy.special import logsumexp, softmax

from bayesuq._analysis.analysis import rows_of
from bayesuq._checking.held_out import HeldOutScores
from bayesuq._checking.refits import USUAL_REFITS, can_weigh, is_cheap, refit, refitted_score
from bayesuq._checking.row_likelihoods import row_likelihoods, scored_outcomes
from bayesuq._checking.schemes import ONE_STEP, Scheme, scheme_of
from bayesuq._diagnostics.importance import effective_size, pareto_smoothed
from bayesuq._errors import BayesuqError, DataError, UnsupportedModelError
from bayesuq._families.censoring import is_missing
from bayesuq._model.bound import BoundModel
from bayesuq._model.evaluation import at_positions
from bayesuq._posterior.record import FitState
from bayesuq._progress import bar, showing
from bayesuq._seeds import derive_key

FEWEST_DRAWS = 100
_MAX_ERROR = 0.1
_MAX_K = 0.7
# A tail whose true shape is over `_MAX_K` is hardly ever fitted one under this.
_LOW_K = 0.3
_MOST_FAILING = 0.25
# These checks fail when weighting moves the draws, which is what is done here.
_MENDED = ("importance_mean_shift", "importance_sd_factor")


def loo(
    state: FitState, max_refits: int | None, progress: bool | None, target: str | None = None
) -> HeldOutScores:
    bound = state.require_model().aimed_at(target)
    scheme = scheme_of(bound, state.draws.positions)
    remedy = "Use bq.backtest" if scheme.name.startswith(ONE_STEP) else "Use bq.cross_validate"
    require_posterior_draws(state, "leave rows out", f"{remedy}, or fit with nuts")
    if max_refits is None:
        max_refits = USUAL_REFITS if is_cheap(bound) else 0
    elif isinstance(max_refits, bool) or not isinstance(max_refits, Integral) or max_refits < 0:
        raise DataError(f"max_refits must be a whole number of at least 0; got {max_refits!r}.")
    observed, is_discrete = scored_outcomes(scheme, state.draws.positions[0])
    has_outcome = ~is_missing(observed).reshape(len(observed), -1).all(axis=1)
    fit, notes = state, list(scheme.notes)
    pointwise, k, reliable, is_plain = _by_importance(fit, scheme, has_outcome)
    if fit.draws.log_q is not None and max_refits and not (reliable.all() and _is_sound(fit)):
        failure = (
            f"The draws of {fit.method} do not reach far enough to leave out "
            f"{named_rows(np.flatnonzero(~reliable))}"
            if _is_sound(fit)
            else f"Weighting could not correct {fit.method}"
        )
        notes.append(f"{failure}, so nuts was run in its place.")
        fit = refit(state, bound)
        scheme = scheme_of(bound, fit.draws.positions)
        pointwise, k, reliable, is_plain = _by_importance(fit, scheme, has_outcome)
    elif fit.draws.log_q is not None:
        notes.append(f"The draws of {fit.method} were weighted towards the exact posterior.")
    counted, doubtful = has_outcome | (pointwise != 0), np.flatnonzero(~reliable)
    if not _is_sound(fit):
        reliable = ~counted
        notes.append(
            f"No row is reliable, since the verdict on the draws of {fit.method} is "
            f"{fit.diagnostics.verdict!r}. Mend the fit, or {remedy.lower()}."
        )
    elif len(doubtful):
        can_refit = is_plain and can_weigh(scheme)
        if can_refit and len(doubtful) <= max_refits:
            with showing(progress, "loo"), bar("refits", len(doubtful)) as advance:
                for row in doubtful:
                    # Some models cannot weigh their rows, and a refit may find no posterior.
                    with suppress(BayesuqError):
                        pointwise[row], reliable[row] = refitted_score(fit, scheme, int(row))
                    advance(1)
            if len(mended := doubtful[reliable[doubtful]]):
                notes.append(f"Weights failed on {named_rows(mended)}, so nuts refitted the model.")
        if (~reliable).sum() > max(_MOST_FAILING * counted.sum(), USUAL_REFITS):
            # Where weights fail so often, others pass by chance, and their scores are too high.
            reliable = reliable & ~(k > _LOW_K)
        if not reliable.all():
            more = f", or pass max_refits={len(doubtful)}" * (
                can_refit and len(doubtful) > max_refits
            )
            if rows_of(bound).kind == "series":
                remedy = "Use bq.backtest"
            notes.append(
                f"The scores of {named_rows(np.flatnonzero(~reliable))} cannot be trusted, and are "
                f"likely too high. {remedy}{more}."
            )
    return HeldOutScores(
        pointwise=pointwise if counted.all() else np.ma.MaskedArray(pointwise, ~counted),
        reliable=reliable,
        observed=observed,
        target=", ".join(scheme.sites),
        is_discrete=is_discrete,
        scheme=scheme.name,
        notes=tuple(notes),
        pareto_k=k,
    )


def require_posterior_draws(state: FitState, purpose: str, remedy: str) -> None:
    """Refuse draws that neither follow the posterior nor can be weighted towards it."""
    draws = state.draws
    if state.method == "prior":
        raise UnsupportedModelError(f"Cannot {purpose} with draws from the prior. {remedy}.")
    has_basis = draws.markov or draws.log_q is not None or state.diagnostics.verdict == "ok"
    if not has_basis or draws.anchors is not None:
        raise UnsupportedModelError(
            f"Cannot {purpose} by weighting the draws of {state.method}: they are not shown to "
            f"follow the posterior, and have no density to correct them with. {remedy}."
        )
    if len(draws.positions) < FEWEST_DRAWS:
        raise UnsupportedModelError(
            f"Cannot {purpose} by weighting only {len(draws.positions)} draws; at least "
            f"{FEWEST_DRAWS} are needed. {remedy}."
        )


def _is_sound(fit: FitState) -> bool:
    if fit.draws.log_q is None:
        return fit.diagnostics.verdict == "ok"
    return all(check.passed or check.name in _MENDED for check in fit.diagnostics.checks)


def _log_density(bound: BoundModel, position: Any, data: Any) -> Any:
    return bound.log_density(position, data)


def _by_importance(
    fit: FitState, scheme: Scheme, counted: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, bool]:
    """Each row's score, Pareto k and reliability; and whether only weights scale the rows."""
    bound = scheme.bound
    positions, correction = fit.draws.positions, np.zeros(len(fit.draws.positions))
    if fit.draws.log_q is not None:
        correction = at_positions(bound, _log_density, positions) - fit.draws.log_q
    possible = correction > -np.inf
    weights = (
        bound.source.weights
        if np.shape(bound.source.weights) == counted.shape
        else np.ones(len(counted))
    )
    scores, ks, reliable, is_plain = np.zeros(len(counted)), np.zeros(len(counted)), ~counted, True
    shares = softmax(np.where(possible, correction, -np.inf))
    points = np.vstack([positions, shares.astype(positions.dtype) @ positions])
    rows = row_likelihoods(scheme, points, derive_key(fit.seed, "loo"))
    for row, (plains, terms) in enumerate(rows):
        if not (counted[row] or plains.any()):
            continue
        plain, term = plains[:-1], terms[:-1]
        is_plain &= weights[row] == 0 or bool(np.isclose(term[0], weights[row] * plain[0], 1e-4))
        with np.errstate(invalid="ignore"):
            log_weights, ks[row], is_stable = without_row(
                np.where(possible, correction - term, -np.inf)
            )
            weighted = np.where(possible, log_weights + plain, -np.inf)
            if ks[row] > _LOW_K:
                is_stable &= not _leverage(term[possible], terms[-1], shares[possible]) > _MAX_K
        scores[row] = logsumexp(weighted)
        error = np.linalg.norm(softmax(weighted) - np.exp(log_weights))
        reliable[row] = is_stable and error <= _MAX_ERROR
    return scores, ks, reliable, is_plain


def _leverage(terms: np.ndarray, at_mean: float, shares: np.ndarray) -> float:
    """How much of what is known of its own prediction a row supplies: near 1 if alone in a group.

    In a normal posterior this is the true Pareto k, which a fit to a few tail draws often puts too
    low. Both the row's effective number of parameters (Spiegelhalter et al., 2002) and the spread
    of its log likelihood `terms` bound it, and they use all the draws, weighted by `shares`.
    """
    mean = shares @ terms
    return float(np.minimum(2 * (at_mean - mean), np.sqrt(2 * shares @ (terms - mean) ** 2)))


def without_row(log_ratios: np.ndarray) -> tuple[np.ndarray, float, bool]:
    """Smoothed log weights that add up to one, their Pareto k, and whether they can be used."""
    count = len(log_ratios)
    smoothed, k = pareto_smoothed(log_ratios)
    # Weights that are all but even have no tail, whatever shape their rounding errors have.
    is_stable = (
        k <= min(_MAX_K, 1 - 1 / np.log10(count)) or effective_size(log_ratios) > 0.95 * count
    )
    return smoothed - logsumexp(smoothed), k, bool(is_stable)


def named_rows(rows: np.ndarray) -> str:
    shown = ", ".join(map(str, rows[:8]))
    more = f" and {len(rows) - 8:,} more" if len(rows) > 8 else ""
    return f"row{'s' * (len(rows) > 1)} {shown}{more}"
