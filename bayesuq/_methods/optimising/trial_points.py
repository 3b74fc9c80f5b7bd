"""Points that may lie on other hills than the draws do, found by scoring many at once."""

import numpy as np
from scipy import special

from bayesuq._analysis.rough_prior import rough_prior_positions
from bayesuq._diagnostics.densities import block_size, log_densities
from bayesuq._model.bound import BoundModel

_FEWEST_ON_A_LINE = 32
_SHELLS = 48
# The shells' width, in the log of the squared distance from the draws.
_SHELL_WIDTH = 0.15


def prior_points(bound: BoundModel, count: int, random: np.random.Generator) -> np.ndarray:
    """A Latin hypercube, (count, size), over the prior and somewhat past it."""
    ranks = random.permuted(np.tile(np.arange(count), (bound.size, 1)), axis=1).T
    levels = (ranks + random.random(ranks.shape)) / count
    # Heavy tails reach modes that the data hold against the prior, but an adaptive solver may
    # never come back from out there.
    noise = special.logit(levels) if _may_stray(bound) else special.ndtri(levels).clip(-2, 2)
    return rough_prior_positions(bound, noise).astype(float)


def _may_stray(bound: BoundModel) -> bool:
    return bool(np.isfinite(bound.structure.work))


def line_maxima(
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


def mirror_images(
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


def outstanding_points(
    bound: BoundModel, draws: np.ndarray, count: int, random: np.random.Generator
) -> np.ndarray:
    """Of `count` points over the prior, the highest in each shell round the `draws`.

    Thousands of points on the draws' own hill are higher than one on the flank of a narrow mode,
    but none that is as far out. Each block pairs one hypercube's coordinates in a new way, which
    costs far less than new random numbers do.
    """
    size = block_size(bound)
    noise = special.ndtri((np.argsort(random.random((size, bound.size)), axis=0) + 0.5) / size)
    pool = np.tile(rough_prior_positions(bound, noise if _may_stray(bound) else noise / 2).T, 2)
    squares = ((pool.T - draws.mean(axis=0)) / np.maximum(draws.std(axis=0), 1e-12)).T ** 2
    best, heights = np.zeros((_SHELLS, bound.size)), np.full(_SHELLS, -np.inf)
    for shifts in random.integers(size, size=(count // size, bound.size)):
        points, distances = (
            np.array([row[shift : shift + size] for row, shift in zip(table, shifts, strict=True)])
            for table in (pool, squares)
        )
        scores = log_densities(bound, points.T)
        shells = np.log1p(distances.sum(axis=0) / bound.size, dtype=np.float32) / _SHELL_WIDTH
        shells = np.fmin(shells, _SHELLS - 1).astype(int)
        better = np.flatnonzero(scores > heights[shells])
        better = better[np.argsort(scores[better])]
        heights[shells[better]], best[shells[better]] = scores[better], points.T[better]
    return best[np.isfinite(heights)]
