"""A search for the modes of a posterior, given draws that are right about some of them.

Each part of a mixture is climbed alone. Then points are scored, as many as the model's cost allows:
over the prior, along single coordinates from the draws' own mode, and at its mirror images. A point
with a valley between it and every known mode lies on another hill, so the best of those are
climbed. A few prior points are climbed whatever they score. Budgets count operations, not seconds,
so that a seed always gives the same verdict.
"""

from collections.abc import Callable

import numpy as np

from bayesuq._diagnostics.densities import log_densities
from bayesuq._diagnostics.missed_mass import Peak
from bayesuq._methods.optimising.hills import ON_THE_WAY, Hills
from bayesuq._methods.optimising.part_peaks import outline, part_peaks
from bayesuq._methods.optimising.trial_points import (
    line_maxima,
    mirror_images,
    outstanding_points,
    prior_points,
)
from bayesuq._model.bound import BoundModel

# The operations that scoring may take, and the bounds on the points that they buy.
_SCORING_WORK = 3e8
_FEWEST_POINTS, _MOST_POINTS, _MOST_IF_INTRICATE = 128, 6144, 2**20
# Past this many coordinates, a million points fill the prior little better than a thousand.
_FILLABLE_SIZE = 10
_HEAVY_WORK = 2e7
_MAX_SHORTLIST = 80
_MAX_CLIMBS = 8


def points_affordable(bound: BoundModel, most: int = _MOST_POINTS) -> int:
    return int(np.clip(_SCORING_WORK / (bound.structure.work + 1), _FEWEST_POINTS, most))


@np.errstate(all="ignore")
def find_peaks(
    bound: BoundModel,
    draws: np.ndarray,
    random: np.random.Generator,
    abandoned: np.ndarray | None = None,
    fold: Callable[[np.ndarray], np.ndarray] | None = None,
) -> list[Peak]:
    """The modes that may hold mass, the draws' own first; none if there is only that one.

    Args:
        draws: (draws, size) from the posterior.
        abandoned: (count, size) places to climb from in any case.
        fold: Maps (count, size) points that a symmetry makes alike to one, to count them once.
    """
    count, work = points_affordable(bound), bound.structure.work
    some = draws[random.permutation(len(draws))[: count // 24]]
    order = np.argsort(-log_densities(bound, some))
    hills = Hills(bound, draws, some[order[0]], some[order[len(some) // 2]])
    home = hills.tops[0]

    prior = prior_points(bound, count // 4, random)
    prior = prior[np.argsort(-log_densities(bound, prior))]
    for peak, narrowing in part_peaks(bound, home, hills.sds, prior, random):
        hills.climb(peak, narrowing)
    # Far down the slopes no valley shows, since anywhere on the way is higher.
    blind = prior[[0, len(prior) // 16][: 1 + (work < _HEAVY_WORK)]]
    for start in (*(() if abandoned is None else abandoned[: 2 * _MAX_CLIMBS]), *blind):
        hills.climb(start)

    shortlist = min(_MAX_SHORTLIST, count // 12)
    on_lines = line_maxima(bound, home, hills.sds, prior, count * 2 // 3, random)
    mirrored = mirror_images(bound, home, prior, shortlist, random)
    points = [some[:shortlist], prior[:shortlist], on_lines[:shortlist], mirrored]
    more = points_affordable(bound, _MOST_IF_INTRICATE) - count
    if more > 4 * count and bound.size <= _FILLABLE_SIZE and outline(bound).is_intricate:
        points.append(outstanding_points(bound, draws, more, random))
    _climb_beyond_valleys(bound, hills, np.vstack(points))
    return hills.peaks(fold)


def _climb_beyond_valleys(bound: BoundModel, hills: Hills, points: np.ndarray) -> None:
    """Climb from the highest of `points` (count, size) that a valley parts from every known top."""
    scores = log_densities(bound, points)
    points, scores = points[np.argsort(-scores)], -np.sort(-scores)
    explored = hills.tops
    for _ in range(_MAX_CLIMBS if bound.structure.work < _HEAVY_WORK else 2):
        while explored and len(points):
            between = points + ON_THE_WAY[:, None, None] * (explored.pop() - points)
            lowest = log_densities(bound, np.vstack(between)).reshape(2, -1).min(axis=0)
            points, scores = points[lowest < scores - 0.1], scores[lowest < scores - 0.1]
        if not len(points):
            break
        # A point that only led round a bend still shows that its neighbours would.
        explored = [hills.tops[-1] if hills.climb(points[0]) else points[0]]
        points, scores = points[1:], scores[1:]
