"""Importance sampling of a few hyperparameters, with a Gaussian for the effects at each point."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special

from bayesuq._diagnostics.importance import (
    effective_size,
    pareto_check,
)
from bayesuq._diagnostics.verdict import Check
from bayesuq._errors import InferenceError
from bayesuq._methods.particles.mixture import Mixture
from bayesuq._methods.particles.proposals import Bent, Proposal, StudentT, Trial
from bayesuq._methods.particles.ridges import ridges
from bayesuq._progress import bar
from bayesuq._rewriting.latent_field import Expansion, LatentField
from bayesuq._runtime.threads import thread_map
from bayesuq._seeds import generator, split_key

_MIN_EFFECTIVE_POINTS = 200
_HOPELESS_SHARE = 0.05
_ADAPTATION_ROUNDS = 2
# Of the density, to which each round's mixture is fitted.
_EXPLORING_POWERS, _LAST_POWER = (0.5, 0.7), 0.9
# A proposal whose points are worth this share of their number needs no adapting; or no mixture.
_GOOD_SHARE, _FAIR_SHARE = 0.6, 0.42
_LEAST_SHARE_TO_BEND = 0.25
# A Newton step that errs by so few nats crossed little change of curvature; weights mend the rest.
_NEAR_ENOUGH = 0.05


def integrate(
    field: LatentField,
    num_points: int,
    first: StudentT,
    mode: np.ndarray,
    key: np.ndarray,
    may_stop: bool,
) -> tuple[list[Expansion], np.ndarray]:
    """Points from one proposal, and their log density under it; few if weights are hopeless."""
    pilot, rounds = num_points // 5, _ADAPTATION_ROUNDS * bool(len(first.centre))
    tails = _ridges_of(field, first, mode)
    body, trials = first, []
    with bar("integrating", num_points + rounds * pilot) as progress:
        for done, own_key in enumerate(split_key(key, rounds + 1)):
            proposal = Proposal(body, tails)
            points = proposal.draw(num_points, own_key)
            first_key, noise_key, bent_key = split_key(own_key, 3)
            found = _expand_all(field, points[:pilot], mode, first_key, progress)
            trials.append(trial := _trial(proposal, points[:pilot], found))
            if done == rounds or trial.share > _GOOD_SHARE * _best_share(found):
                break
            body = body.adapted(trial.points, trial.log_weights)
        progress((rounds - done) * pilot)
        log_q = proposal.log_density(points)
        best = _best_share(found)
        may_bend = bool(rounds) and best > _LEAST_SHARE_TO_BEND
        if may_bend and trial.share < _FAIR_SHARE * best:
            progress(num_points - pilot)
        elif may_stop and trial.share * num_points < _MIN_EFFECTIVE_POINTS:
            return found, log_q[:pilot]
        else:
            found += _expand_all(field, points[pilot:], mode, noise_key, progress)
            trials[-1] = _trial(proposal, points, found)
            if not may_bend or _serves(trials[-1], found, _FAIR_SHARE * best):
                return found, log_q
    return _integrate_bent(field, num_points, trials, mode, bent_key)


def _integrate_bent(
    field: LatentField,
    num_points: int,
    trials: list[Trial],
    mode: np.ndarray,
    key: np.ndarray,
) -> tuple[list[Expansion], np.ndarray]:
    """Likewise, where no one ellipse suits the hyperparameters."""
    few, many = num_points // 3, 2 * num_points
    # A heavy point shows a tail that the mixture missed, and the next one will cover.
    rounds = [(few, power) for power in _EXPLORING_POWERS] + [(many, _LAST_POWER)] * 2
    for (count, power), own_key in zip(rounds, split_key(key, len(rounds)), strict=True):
        fit_key, draw_key, noise_key = split_key(own_key, 3)
        proposal = replace(trials[-1].proposal, body=Bent.fitted(trials, power, fit_key))
        points = proposal.draw(count, draw_key)
        with bar("integrating on", count) as progress:
            found = _expand_all(field, points, mode, noise_key, progress)
        trials = [*trials, _trial(proposal, points, found)]
        if count == many and _serves(trials[-1], found, _FAIR_SHARE * _best_share(found) / 2):
            break
    return found, proposal.log_density(points)


def _trial(proposal: Proposal, points: np.ndarray, found: list[Expansion]) -> Trial:
    """Laplace's own marginal is biased where effects are many, so the draws correct it."""
    log_p = special.logsumexp(draw_log_weights(found, np.zeros(len(found))), axis=1)
    if not np.isfinite(log_p).any():
        raise InferenceError("nested_laplace found no mode of the effects. Use nuts.")
    return Trial(proposal, points, log_p)


def _ridges_of(field: LatentField, at_peak: StudentT, mode: np.ndarray) -> Mixture | None:
    last = mode

    def height(point: np.ndarray) -> float:
        nonlocal last
        if (found := field.expand(point, last) or field.expand(point, mode)) is None:
            return -np.inf
        last = found.mode
        return found.log_marginal

    with np.errstate(invalid="ignore"):
        return ridges(height, at_peak.centre, at_peak.covariance)


def _best_share(found: list[Expansion]) -> float:
    """What a perfect proposal's points would be worth, since the effects' Gaussians err too."""
    variances = [np.var(e.log_ratios, ddof=1) for e in found if np.isfinite(e.log_ratios).all()]
    variance = min(np.median(variances), 100) if variances else 100
    return float(1 / (1 + np.expm1(variance) / len(found[0].log_ratios)))


def _serves(trial: Trial, found: list[Expansion], least_share: float) -> bool:
    log_weights = draw_log_weights(found, trial.proposal.log_density(trial.points))
    checks = weight_checks(log_weights, np.zeros(1))
    return trial.share > least_share and all(check.passed for check in checks)


def _expand_all(
    field: LatentField,
    points: np.ndarray,
    start: np.ndarray,
    key: np.ndarray,
    progress: Callable[[int], object],
) -> list[Expansion]:
    """A point at which the effects have no mode gets no weight."""
    per_point, size = field.noise_shape
    nowhere = np.zeros((per_point, size + points.shape[1])), np.full(per_point, -np.inf)

    def expand(point_and_key: Any) -> Expansion:
        noise = generator(point_and_key[1]).standard_normal(field.noise_shape)
        found = field.expand(point_and_key[0], start, noise, _NEAR_ENOUGH)
        progress(1)
        return found or Expansion(start, -np.inf, -np.inf, *nowhere)

    return thread_map(expand, zip(points, split_key(key, len(points)), strict=True))


def draw_log_weights(found: list[Expansion], log_q: np.ndarray) -> np.ndarray:
    """(points, draws) given each point's log density under its proposal. NaN gets no weight."""
    log_weights = np.array([each.log_ratios for each in found]) - log_q[:, None]
    return np.where(np.isnan(log_weights), -np.inf, log_weights)


def weight_checks(log_weights: np.ndarray, failed: np.ndarray) -> tuple[Check, ...]:
    # Draws at one point share its hyperparameters, so it is the points that count.
    effective = effective_size(special.logsumexp(log_weights, axis=1))
    remedy = "Raise num_points, or use nuts."
    if effective < _HOPELESS_SHARE * len(log_weights):
        remedy = "Effects whose prior is not Gaussian do this, or too few rows for each. Use nuts."
    return (
        pareto_check(log_weights.ravel()),
        Check.at_least(
            "importance_ess",
            effective,
            _MIN_EFFECTIVE_POINTS,
            f"The {len(log_weights):,} weighted points are worth {effective:.0f} (at least "
            f"{_MIN_EFFECTIVE_POINTS} are needed). {remedy}",
        ),
        Check.at_most(
            "points_without_mode",
            failed.mean(),
            0.02,
            f"The effects had no mode at {failed.mean():.0%} of the hyperparameters' points, so "
            "part of the posterior may be missed. Use nuts.",
        ),
    )
