"""Distributions for particles to start from: the prior, or a mixture round an earlier fit."""

from collections.abc import Sequence

import numpy as np

from bayesuq._analysis.proper_priors import improper_priors
from bayesuq._analysis.rough_prior import rough_prior_positions
from bayesuq._analysis.starts import located, prior_positions
from bayesuq._diagnostics.bridge import Normal
from bayesuq._diagnostics.missed_mass import Peak
from bayesuq._methods.particles.mixture import Mixture
from bayesuq._model.bound import BoundModel
from bayesuq._seeds import split_key

_BROAD_SHARE, _PEAKS_SHARE, _EVEN_SHARE = 0.05, 0.3, 0.2
_FEWEST_DRAWS = 20
_PRIOR_BLOCK = 1000


def prior_draws(
    bound: BoundModel, moved: BoundModel, key: np.ndarray, count: int
) -> np.ndarray | None:
    """Exact draws, (count, size), from the prior of the sites of `moved`, a rewriting of `bound`.

    There are none if it cannot be sampled, or if it reads a site that was integrated out.
    """
    structure = bound.structure
    reads_others = any(not structure.ancestors(n) <= set(moved.layout) for n in moved.layout)
    if reads_others or structure.unsampleable or improper_priors(bound):
        return None
    keys = split_key(key, -(-count // _PRIOR_BLOCK))
    draws = np.vstack([prior_positions(bound, each, _PRIOR_BLOCK) for each in keys])[:count]
    draws = located(moved, draws)
    # The vaguest priors have draws that round to the edge of their support.
    return draws if np.isfinite(draws).all() else None


def broad(bound: BoundModel, random: np.random.Generator) -> Mixture:
    """About as wide as the prior, whether or not that is proper."""
    points = rough_prior_positions(bound, random.standard_normal((_PRIOR_BLOCK, bound.size)))
    return Mixture.fitted(points)


def around(
    bound: BoundModel, draws: np.ndarray, peaks: Sequence[Peak], random: np.random.Generator
) -> Mixture:
    """Mostly like `draws` (count, size), with some mass at each of `peaks` and over the prior."""
    wide, draws = broad(bound, random), draws[np.isfinite(draws).all(axis=1)]
    if has_spread(draws):
        near = Mixture.fitted(draws).evened(_EVEN_SHARE)
    else:  # Point estimates say nothing of the width, so each gets several.
        sds = wide.draw(100, random).std(axis=0)
        points = np.unique(draws, axis=0)[:4]
        near = Mixture.of([Normal(at, sds / 6**k) for at in points for k in range(1, 6)])
    if peaks:
        near = near.joined(Mixture.of([_normal_at(peak) for peak in peaks]), _PEAKS_SHARE)
    return near.joined(wide, _BROAD_SHARE)


def has_spread(draws: np.ndarray) -> bool:
    """Whether (count, size) draws vary enough in every coordinate to show a width."""
    return bool(
        (np.count_nonzero(np.diff(np.sort(draws, axis=0), axis=0), 0) >= _FEWEST_DRAWS).all()
    )


def _normal_at(peak: Peak) -> Normal:
    root = np.diag(peak.widths)
    root[np.ix_(peak.varied, peak.varied)] = peak.root
    return Normal(peak.position, root)
