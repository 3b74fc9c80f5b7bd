"""Whether draws give every known mode its share of the mass.

Space is divided among the modes. If a map T carries one mode's draws onto another mode, the mean
of p(Tx) |T'| / p(x), over those that land there, is the ratio of their masses (targeted free
energy perturbation; Jarzynski 2002). That needs no normalising constant and no Gaussian shape. It
is exact for mirror images, and where the map fits badly it errs towards too little mass, so a
funnel or a ridge that merely looks like a mode raises no alarm. Modes of unlike shapes are also
weighed apart: the draws' own by bridge sampling, and the other by importance sampling.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from bayesuq._diagnostics.bridge import Normal, bridge
from bayesuq._diagnostics.verdict import Check

_MAX_MISSED = 0.05
# A far mode matters with less: a share w at D sds adds w D^2 to the variance, in its own units.
MAX_ADDED_VARIANCE = 1.25**2 - 1
_NEVER_MATTERS = 1e-4
# What chains must be worth to be "ok", and so how well their shares can be known.
_EFFECTIVE_DRAWS = 400
_LEAST_SOURCE_SHARE = 0.05
# A peak with a kink or heavy tails is wider than its curvature implies.
_WIDENINGS = (1.0, 1.35)
_LEAST_OVERLAP, _MAX_BRIDGED = 10, 500


class Peak(NamedTuple):
    """A mode.

    Attributes:
        position: (size,).
        height: The log density there.
        varied: (count,) the coordinates in which the modes differ most; the same for all.
        root: (count, count) a Cholesky factor of the covariance that its curvature implies in them.
        widths: (size,) the sds that its curvature implies, were the coordinates independent.
    """

    position: np.ndarray
    height: float
    varied: np.ndarray
    root: np.ndarray
    widths: np.ndarray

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
    random: np.random.Generator,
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
        carried = _mass_ratios(_spaced(own, count), source, peaks, log_densities)
        apart = _ratios_apart(own, source, peaks, log_densities, count, random)
        due = shares[source] * np.fmax(carried, apart)
        noise = np.sqrt((shares + due**2 / shares[source]) / min(len(draws), _EFFECTIVE_DRAWS))
        excess = np.maximum(due - shares - 3 * np.minimum(noise, due / 4), 0)
        missed = max(missed, excess / (1 + excess.sum()), key=np.sum)
    gaps = (np.array([peak.position for peak in peaks]) - draws.mean(axis=0)) / draws.std(axis=0)
    added = np.nan_to_num(missed @ gaps**2)
    total, allowed = missed.sum(), _MAX_MISSED
    if added.any():
        allowed = np.clip(MAX_ADDED_VARIANCE * total / added.max(), _NEVER_MATTERS, _MAX_MISSED)
    reason = (
        f"The posterior has a mode away from the draws, at other values of "
        f"{site_at(int(added.argmax()))!r}, and they miss at least {100 * total:.3g}% of the mass. "
        "Use smc, which weighs the modes, or rule out those that you do not mean (order "
        "components, fix a sign, narrow a prior)."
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
            ratios[target] = max(ratios[target], _cautious_mean(log_weights, landed))
    return ratios


def _ratios_apart(
    own: np.ndarray,
    source: int,
    peaks: list[Peak],
    log_densities: Callable[[np.ndarray], np.ndarray],
    count: int,
    random: np.random.Generator,
) -> np.ndarray:
    """The same ratios, each mass found alone; zeros if that of `source` cannot be found."""
    ratios = np.zeros(len(peaks))
    if own.shape[1] > _MAX_BRIDGED:
        return ratios
    normal, held = Normal.fitted(own[: len(own) // 2]), _spaced(own[len(own) // 2 :], count)
    proposed = normal.draw(count, random)
    at_draws, at_proposals = (log_densities(at) - normal.log_density(at) for at in (held, proposed))
    found = bridge(at_draws, np.where(_owners(proposed, peaks) == source, at_proposals, -np.inf))
    if found.overlap < _LEAST_OVERLAP:
        return ratios
    for target in set(range(len(peaks))) - {source}:
        peak, white = peaks[target], random.standard_normal((count, own.shape[1]))
        offsets, sds = peak.widths * white, peak.widths.copy()
        offsets[:, peak.varied] = white[:, peak.varied] @ peak.root.T
        sds[peak.varied] = np.diag(peak.root)
        log_q = -np.sum(white**2 + np.log(2 * np.pi), axis=1) / 2 - np.log(sds).sum()
        log_q += found.log_integral + 2 * found.se
        for widening in _WIDENINGS:
            points = peak.position + widening * offsets
            log_weights = log_densities(points) - log_q + len(sds) * np.log(widening)
            estimate = _cautious_mean(log_weights, _owners(points, peaks) == target)
            ratios[target] = max(ratios[target], estimate)
    return ratios


def _spaced(draws: np.ndarray, count: int) -> np.ndarray:
    return draws[np.linspace(0, len(draws) - 1, min(count, len(draws))).astype(int)]


def _cautious_mean(log_weights: np.ndarray, counted: np.ndarray) -> float:
    weights = np.where(counted, np.exp(np.minimum(log_weights, 50)), 0)
    # A draw that an approximation put where the density is low would carry any weight.
    weights = np.minimum(weights, np.quantile(weights, 0.95, method="lower"))
    return float(weights.mean() - 2 * weights.std() / np.sqrt(len(weights)))


def _images(own: np.ndarray, source: Peak, target: Peak) -> Iterator[tuple[np.ndarray, float]]:
    """Draws shifted, reflected and reshaped from one mode onto another, with log Jacobians."""
    offsets = own - source.position
    yield target.position + offsets, 0.0
    moved = np.abs(target.position - source.position) > 2 * own.std(axis=0)
    yield np.where(moved, target.position - offsets, own), 0.0
    yield np.where(moved, -own, own), 0.0
    offsets[:, source.varied] = source.whiten(own) @ target.root.T
    log_jacobian = np.log(np.diag(target.root) / np.diag(source.root)).sum()
    yield target.position + offsets, log_jacobian
    if len(source.varied) < own.shape[1]:
        stretch = target.widths / source.widths
        stretch[source.varied] = 1
        yield target.position + stretch * offsets, log_jacobian + np.log(stretch).sum()
