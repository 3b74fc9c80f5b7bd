"""A cheap search for the modes of a posterior, given draws that are right about some of them.

Thousands of points are scored at once: over the prior, along single coordinates from the draws'
own mode, and at its mirror images. A point with a valley between it and every known mode lies on
another hill, so the best of those are climbed. A few prior points are climbed whatever they score.
"""

from collections.abc import Callable
from contextlib import suppress
from itertools import islice

import numpy as np
from jax.errors import JaxRuntimeError
from scipy import sparse, special

from bayesuq._analysis.rough_prior import rough_prior_positions
from bayesuq._diagnostics.densities import log_densities
from bayesuq._diagnostics.missed_mass import Peak
from bayesuq._methods.optimising.quasi_newton import descend, evaluate
from bayesuq._model.bound import BoundModel

# The operations that scoring may take, and the bounds on the points that they buy.
_SCORING_WORK = 3e8
_FEWEST_POINTS, _MOST_POINTS = 128, 6144
_FEWEST_ON_A_LINE = 32
_HEAVY_WORK = 2e7
_MAX_SHORTLIST = 80
_MAX_CLIMBS = 8
_MAX_STEPS = 80
_MAX_DENSE = 300
_MAX_WEIGHED = 6
_MAX_CURVED = 32
# Where a valley is looked for, as shares of the way from a point to a mode.
_ON_THE_WAY = np.array([0.08, 0.45])


def points_affordable(bound: BoundModel) -> int:
    return int(np.clip(_SCORING_WORK / (bound.structure.work + 1), _FEWEST_POINTS, _MOST_POINTS))


@np.errstate(all="ignore")
def find_peaks(
    bound: BoundModel,
    draws: np.ndarray,
    random: np.random.Generator,
    abandoned: np.ndarray | None = None,
) -> list[Peak]:
    """The modes that may hold mass, the draws' own first; none if there is only that one.

    Args:
        draws: (draws, size) from the posterior.
        abandoned: (count, size) places to climb from in any case.
    """
    count, work = points_affordable(bound), bound.structure.work
    some = draws[random.permutation(len(draws))[: count // 24]]
    order = np.argsort(-log_densities(bound, some))
    hills = _Hills(bound, draws, some[order[0]], some[order[len(some) // 2]])
    home = hills.tops[0]

    prior = _prior_points(bound, count // 4, random)
    prior = prior[np.argsort(-log_densities(bound, prior))]
    shortlist = min(_MAX_SHORTLIST, count // 12)
    on_lines = _line_maxima(bound, home, hills.sds, prior, count * 2 // 3, random)
    mirrored = _mirror_images(bound, home, prior, shortlist, random)
    points = np.vstack([some[:shortlist], prior[:shortlist], on_lines[:shortlist], mirrored])
    scores = log_densities(bound, points)
    points, scores = points[np.argsort(-scores)], -np.sort(-scores)

    # Far down the slopes no valley shows, since anywhere on the way is higher.
    blind = prior[[0, len(prior) // 16][: 1 + (work < _HEAVY_WORK)]]
    for start in (*(() if abandoned is None else abandoned[: 2 * _MAX_CLIMBS]), *blind):
        hills.climb(start)
    explored = list(hills.tops)
    for _ in range(_MAX_CLIMBS if work < _HEAVY_WORK else 2):
        while explored and len(points):
            between = points + _ON_THE_WAY[:, None, None] * (explored.pop() - points)
            lowest = log_densities(bound, np.vstack(between)).reshape(2, -1).min(axis=0)
            points, scores = points[lowest < scores - 0.1], scores[lowest < scores - 0.1]
        if not len(points):
            break
        # A point that only led round a bend still shows that its neighbours would.
        explored = [hills.tops[-1] if hills.climb(points[0]) else points[0]]
        points, scores = points[1:], scores[1:]
    return hills.peaks()


def _prior_points(bound: BoundModel, count: int, random: np.random.Generator) -> np.ndarray:
    ranks = random.permuted(np.tile(np.arange(count), (bound.size, 1)), axis=1).T
    levels = (ranks + random.random(ranks.shape)) / count
    # Heavy tails reach modes that the data hold against the prior, but an adaptive solver may
    # never come back from out there.
    noise = special.logit(levels) if _may_stray(bound) else special.ndtri(levels).clip(-2, 2)
    return rough_prior_positions(bound, noise).astype(float)


def _may_stray(bound: BoundModel) -> bool:
    return bool(np.isfinite(bound.structure.work))


def _line_maxima(
    bound: BoundModel,
    home: np.ndarray,
    sds: np.ndarray,
    prior: np.ndarray,
    count: int,
    random: np.random.Generator,
) -> np.ndarray:
    """Local maxima, best first, as one coordinate at a time leaves `home` and crosses its prior.

    Among many coordinates no prior draw has them all about right, but these points have.
    """
    sizes = np.concatenate([[b.stop - b.start] * (b.stop - b.start) for b in bound.layout.values()])
    # A site with few elements is the likelier to move all the rows at once.
    chosen = np.argsort(sizes + random.random(bound.size))[: count // _FEWEST_ON_A_LINE]
    each = count // len(chosen)
    # Under a vague prior, modes can be far closer to each other than its quantiles are.
    steps = np.geomspace(2, 1e4, each // 8 * _may_stray(bound))
    levels = (np.arange(each - 2 * len(steps) - 1) + random.random()) / (each - 2 * len(steps) - 1)
    near = home[chosen] + np.concatenate([-steps, [0], steps])[:, None] * sds[chosen]
    across = np.quantile(prior[:, chosen], levels, axis=0)
    values = np.sort(np.vstack([across, near]), axis=0)
    points = np.tile(home, (each, len(chosen), 1))
    points[:, np.arange(len(chosen)), chosen] = values
    scores = log_densities(bound, points.reshape(-1, bound.size)).reshape(each, -1)
    padded = np.pad(scores, ((1, 1), (0, 0)), constant_values=-np.inf)
    is_top = (scores > padded[:-2]) & (scores >= padded[2:]) & (values != home[chosen])
    return points[is_top][np.argsort(-scores[is_top])]


def _mirror_images(
    bound: BoundModel, home: np.ndarray, prior: np.ndarray, count: int, random: np.random.Generator
) -> np.ndarray:
    """`home` with some sites mirrored, as when signs flip, or swapped, as when labels switch."""
    spans = [slice(block.start, block.stop) for block in bound.layout.values()]
    points, centre = np.tile(home, (count, 1)), np.median(prior, axis=0)
    for number, point in enumerate(points):
        chosen = [spans[i] for i in random.permutation(len(spans)) if random.random() < 0.6]
        while chosen:
            span = chosen.pop()
            twins = [each for each in chosen if len(home[each]) == len(home[span])]
            if number % 4 == 0:
                point[span] = 2 * centre[span] - home[span]
            elif number % 4 == 1 and _may_stray(bound):
                point[span] = -home[span]
            elif number % 4 == 2 and twins:
                point[span], point[twins[0]] = home[twins[0]], home[span]
                chosen.remove(twins[0])
            else:
                point[span] = home[span][::-1]
    return np.unique(points, axis=0)


class _Hills:
    """The tops found so far, (size,) each, of which the first is the draws' own.

    A hierarchy's density peaks far from its mass, or grows without end down a funnel. So if the
    climb from the `best` draw leaves the draws behind, every climb is on the mean of the density
    at two points, a `typical` draw's distance either side. No scale can shrink on that surface.
    """

    def __init__(
        self, bound: BoundModel, draws: np.ndarray, best: np.ndarray, typical: np.ndarray
    ) -> None:
        self._bound, self.sds = bound, np.maximum(draws.std(axis=0), 1e-12)
        self._root = sparse.diags_array(self.sds)
        if bound.size <= min(_MAX_DENSE, len(draws) // 10):
            white = (draws - draws.mean(axis=0)) / self.sds
            correlations = white.T @ white / len(draws) + 1e-9 * np.eye(bound.size)
            self._root = self._root @ np.linalg.cholesky(correlations)
        self._offsets = np.zeros((1, bound.size))
        self.tops: list[np.ndarray] = []
        self._heights: list[float] = []
        low, high = draws.min(axis=0), draws.max(axis=0)
        if not self.climb(best, lambda point: bool(((low <= point) & (point <= high)).all())):
            self._offsets = np.outer([1, -1], typical - draws.mean(axis=0))
            # A pair may straddle the edge of the support.
            while not np.isfinite(self._loss(best)[0]) and np.abs(self._offsets).max() > 1e-12:
                self._offsets /= 4
            if not self.climb(best):
                self.tops, self._heights = [best], [-np.inf]

    def _loss(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        # A model that solves equations may raise where they have no solution.
        with suppress(JaxRuntimeError):
            found = [self._bound.value_and_grad(position + offset) for offset in self._offsets]
            values, gradients = zip(*found, strict=True)
            return -sum(values) / len(found), -np.sum(gradients, axis=0) / len(found)
        return np.inf, position

    def climb(
        self, start: np.ndarray, allowed: Callable[[np.ndarray], bool] = lambda point: True
    ) -> bool:
        """Climb from `start`, and say whether that led to a new top by `allowed` points alone."""

        def whitened(step: np.ndarray) -> tuple[float, np.ndarray]:
            loss, gradient = self._loss(start + self._root @ step)
            return loss, self._root.T @ gradient

        here, point, due = evaluate(whitened, np.zeros(len(start))), start, 0
        if not here.is_finite:
            return False
        for step, following in enumerate(islice(descend(whitened, here), _MAX_STEPS)):
            gain, here = here.loss - following.loss, following
            point = start + self._root @ here.point
            if not allowed(point):
                return False
            if gain < 1e-4 and here.gradient @ here.gradient < 1e-2:
                break
            if step >= due:
                due = step + 4
                if self._is_known(point, -here.loss):
                    return False
        if self._is_known(point, -here.loss):
            return False
        self.tops.append(point)
        self._heights.append(-here.loss)
        return True

    def _is_known(self, point: np.ndarray, height: float) -> bool:
        """Whether `point` is just below a known top, with no valley in between."""
        return any(
            all(
                -self._loss(point + share * (top - point))[0] > height - 0.01
                for share in _ON_THE_WAY[::-1]
            )
            for top, summit in zip(self.tops, self._heights, strict=True)
            if -0.5 < summit - height < 2 + len(point) / 2
        )

    def peaks(self) -> list[Peak]:
        heights = np.array(self._heights)
        # No plausible difference in width makes up for more than this in height.
        least = heights[0] - 25 - 5 * min(self._bound.size, 100)
        order = 1 + np.argsort(-heights[1:])
        rivals = [int(i) for i in order if heights[i] > least][:_MAX_WEIGHED]
        if not rivals:
            return []
        tops = np.array(self.tops)[[0, *rivals]]
        varied = np.sort(np.argsort(-np.ptp(tops, axis=0) / self.sds)[:_MAX_CURVED])
        return [
            Peak(top, height, varied, self._spread(top, varied))
            for top, height in zip(tops, heights[[0, *rivals]], strict=True)
        ]

    def _spread(self, top: np.ndarray, varied: np.ndarray) -> np.ndarray:
        """A Cholesky factor of the inverse curvature in the coordinates `varied`.

        Gradients are differenced over one sd, which also measures kinks and flat tops.
        """
        root = 1e-3 * np.diag(self.sds[varied])
        floor = self._loss(top)[0]
        for _ in range(8):
            steps = np.zeros((len(varied), len(top)))
            steps[:, varied] = root.T
            found = [self._loss(top + step) for step in (*steps, *-steps)]
            losses, gradients = (np.array(part) for part in zip(*found, strict=True))
            usable = (losses < floor + 8) & np.isfinite(gradients).all(axis=1)
            if (too_long := ~usable.reshape(2, -1).all(axis=0)).any():
                root[:, too_long] /= 10
                continue
            curvature = np.subtract(*np.split(gradients[:, varied], 2)) @ root / 2
            values, vectors = np.linalg.eigh((curvature + curvature.T) / 2)
            values = np.abs(values).clip(1e-8, 1e12)
            root = root @ vectors / np.sqrt(values)
            if values.min() > 0.3 and values.max() < 3:
                break
        factor = np.linalg.qr(root.T, mode="r").T
        return factor * np.sign(np.diag(factor))
