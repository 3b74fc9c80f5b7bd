"""Three estimates of the log of a density's integral, each from a mixture fitted to its draws."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from arviz_stats.base import array_stats
from scipy.special import logsumexp

from bayesuq._diagnostics.bridge import bridge
from bayesuq._diagnostics.densities import log_densities
from bayesuq._diagnostics.importance import effective_size, pareto_check
from bayesuq._methods.optimising.objective import site_at
from bayesuq._methods.particles.agreement import agreement_checks
from bayesuq._methods.particles.mixture import Mixture
from bayesuq._methods.particles.path import Path
from bayesuq._methods.particles.tempering import Run, independent_runs
from bayesuq._model.bound import BoundModel

_LEAST_OVERLAP = 100
_PROPOSALS_PER_DRAW = 2
_WEIGHTED_DRAWS, _LEAST_EFFECTIVE = 8000, 2000
_RUNS = 8


class Integral(NamedTuple):
    """The log of the integral, its standard error, and the names of the checks that it failed."""

    value: float
    se: float
    method: str
    failed: tuple[str, ...] = ()


UNKNOWN = Integral(np.nan, np.inf, "")


@np.errstate(all="ignore")
def bridged(bound: BoundModel, chains: np.ndarray, random: np.random.Generator) -> Integral:
    """From exact draws, (chains, draws, size). Each half is bridged to the other's mixture."""
    if chains.shape[0] * chains.shape[1] < 2 * _LEAST_OVERLAP or chains.shape[1] < 8:
        return UNKNOWN
    halves, found = np.array_split(chains, 2, axis=1), []
    for own, other in zip(halves, halves[::-1], strict=True):
        proposal, draws = Mixture.fitted(np.vstack([*other])), np.vstack([*own])
        proposed = proposal.draw(_PROPOSALS_PER_DRAW * len(draws), random)
        ratios = [log_densities(bound, at) - proposal.log_density(at) for at in (draws, proposed)]
        terms = bridge(*ratios).terms.reshape(len(own), -1)
        share = float(np.fmin(array_stats.ess(terms, method="mean") / terms.size, 1))
        found.append(bridge(ratios[0], ratios[1], share))
    first, second = found
    if not min(first.overlap, second.overlap) >= _LEAST_OVERLAP:
        return UNKNOWN
    se, gap = np.hypot(first.se, second.se) / 2, abs(first.log_integral - second.log_integral)
    return Integral((first.log_integral + second.log_integral) / 2, max(se, gap / 2), "bridge")


@np.errstate(all="ignore")
def weighted(bound: BoundModel, draws: np.ndarray, random: np.random.Generator) -> Integral:
    """By importance sampling, for which `draws` (count, size) need only be about right."""
    proposal = Mixture.fitted(draws)
    proposed = proposal.draw(_WEIGHTED_DRAWS, random)
    log_weights = log_densities(bound, proposed) - proposal.log_density(proposed)
    effective = effective_size(log_weights)
    if not (effective >= _LEAST_EFFECTIVE and pareto_check(log_weights).passed):
        return UNKNOWN
    se = np.sqrt(max(1 / effective - 1 / len(proposed), 0))
    return Integral(logsumexp(log_weights) - np.log(len(proposed)), se, "importance")


def annealed(
    bound: BoundModel, draws: np.ndarray, num_particles: int, random: np.random.Generator
) -> Integral:
    """By SMC from the mixture, which is dearer, and copes with a poor one."""
    reference = Mixture.fitted(draws)
    starts = reference.draw(_RUNS * num_particles, random)
    runs = independent_runs(Path(bound, reference), starts, _RUNS, random)
    checks = agreement_checks(runs, len(starts), partial(site_at, bound))
    return pooled(runs)._replace(failed=tuple(c.name for c in checks if not c.passed))


def pooled(runs: Sequence[Run]) -> Integral:
    """The mean of the runs' own estimates. One run has no standard error."""
    each = np.array([run.log_evidence for run in runs])
    se = each.std(ddof=1) / np.sqrt(len(each)) if len(each) > 1 else np.nan
    return Integral(logsumexp(each) - np.log(len(each)), se, "smc")
