"""Whether draws give every known mode its share of the mass.

Space is divided among the modes. If a map T carries one mode's draws onto another mode, the mean
of p(Tx) |T'| / p(x), over those that land there, is the ratio of their masses (targeted free
energy perturbation; Jarzynski 2002). That needs no normalising constant and no Gaussian shape. It
is exact for mirror images, and where the map fits badly it errs towards too little mass, so a
funnel or a ridge that merely looks like a mode raises no alarm.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from bayesuq._diagnostics.verdict import Check

_MAX_MISSED = 0.05
# A far mode matters with less: a share w at D sds adds w D^2 to the variance, in its own units.
_MAX_ADDED_VARIANCE = 1.25**2 - 1
_NEVER_MATTERS = 1e-4
# What chains must be worth to be "ok", and so how well their shares can be known.
_EFFECTIVE_DRAWS = 400
_LEAST_SOURCE_SHARE = 0.05


class Peak(NamedTuple):
    """A mode.

    Attributes:
        position: (size,).
        height: The log density there.
        varied: (count,) the coordinates in which the modes differ most; the same for all.
        root: (count, count) a Cholesky factor of the covariance that its curvature implies in them.
    """

    position: np.ndarray
    height: float
    varied: np.ndarray
    root: np.ndarray

    def whiten(self, points: np.ndarray) -> np.ndarray:
        offsets = (points - self.position)[:, self.varied]
        return solve_triangular(self.root, offsets.T, lower=True, check_finite=False).T


@np.errstate(all="ignore")
def missed_mass_check(
    draws: np.ndarray,
    peaks: list[Peak],
    log_densities: Callable[[np.ndarray], np.ndarray],
    count: int,
    site_at: Callable[[int], str],
) -> Check:
    """Fails if `peaks` hold much more mass than `draws` (draws, size) give them.

    `count` draws are carried from mode to mode. `site_at` names the site of a coordinate.
    """
    if not peaks:
        return Check.at_most("missed_mass", 0, _MAX_MISSED, "")
    owners = _owners(draws, peaks)
    shares = np.bincount(owners, minlength=len(peaks)) / len(draws)
    missed = np.zeros(len(peaks))
    for source in np.argsort(-shares)[:2].tolist():
        if shares[source] < _LEAST_SOURCE_SHARE:
            continue
        own = draws[owners == source]
        own = own[np.linspace(0, len(own) - 1, min(count, len(own))).astype(int)]
        due = shares[source] * _mass_ratios(own, source, peaks, log_densities)
        noise = np.sqrt((shares + due**2 / shares[source]) / min(len(draws), _EFFECTIVE_DRAWS))
        excess = np.maximum(due - shares - 3 * np.minimum(noise, due / 4), 0)
        missed = max(missed, excess / (1 + excess.sum()), key=np.sum)
    gaps = (np.array([peak.position for peak in peaks]) - draws.mean(axis=0)) / draws.std(axis=0)
    added = np.nan_to_num(missed @ gaps**2)
    total, allowed = missed.sum(), _MAX_MISSED
    if added.any():
        allowed = np.clip(_MAX_ADDED_VARIANCE * total / added.max(), _NEVER_MATTERS, _MAX_MISSED)
    reason = (
        f"The posterior has a mode away from the draws, at other values of "
        f"{site_at(int(added.argmax()))!r}, and they miss at least {100 * total:.3g}% of the mass. "
        "Use laplace_mixture, which "
        "weighs the modes, or rule out those that you do not mean (order components, fix a sign, "
        "narrow a prior)."
    )
    return Check.at_most("missed_mass", total, allowed, reason)


def _owners(points: np.ndarray, peaks: list[Peak]) -> np.ndarray:
    """The mode to which each point belongs, (count,)."""
    return np.argmax([p.height - np.sum(p.whiten(points) ** 2, axis=1) / 2 for p in peaks], axis=0)


def _mass_ratios(
    own: np.ndarray,
    source: int,
    peaks: list[Peak],
    log_densities: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """Cautious estimates, (peaks,), of each mode's mass over that of `source`, from its draws."""
    ratios, before = np.zeros(len(peaks)), log_densities(own)
    for target in set(range(len(peaks))) - {source}:
        for carried, log_jacobian in _images(own, peaks[source], peaks[target]):
            log_weights = log_densities(carried) + log_jacobian - before
            landed = (_owners(carried, peaks) == target) & np.isfinite(before)
            weights = np.where(landed, np.exp(np.minimum(log_weights, 50)), 0)
            # A draw that an approximation put where the density is low would carry any weight.
            weights = np.minimum(weights, np.quantile(weights, 0.95, method="lower"))
            estimate = weights.mean() - 2 * weights.std() / np.sqrt(len(weights))
            ratios[target] = max(ratios[target], estimate)
    return ratios


def _images(own: np.ndarray, source: Peak, target: Peak) -> Iterator[tuple[np.ndarray, float]]:
    """Draws shifted, reflected and reshaped from one mode onto another, with log Jacobians."""
    offsets = own - source.position
    yield target.position + offsets, 0.0
    moved = np.abs(target.position - source.position) > 2 * own.std(axis=0)
    yield np.where(moved, target.position - offsets, own), 0.0
    yield np.where(moved, -own, own), 0.0
    offsets[:, source.varied] = source.whiten(own) @ target.root.T
    yield target.position + offsets, np.log(np.diag(target.root) / np.diag(source.root)).sum()
