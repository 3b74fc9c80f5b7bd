"""The tops of a density that climbs have reached, and the curvature at each."""

from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np
from jax.errors import JaxRuntimeError
from scipy import sparse

from bayesuq._diagnostics.missed_mass import Peak
from bayesuq._methods.optimising.quasi_newton import descend, evaluate
from bayesuq._model.bound import BoundModel

_MAX_STEPS = 80
_MAX_DENSE = 300
# In the draws' sds.
_SAME_IMAGE = 0.5
_MAX_WEIGHED = 6
_MAX_CURVED = 32
#: Where a valley is looked for, as shares of the way from a point to a mode.
ON_THE_WAY = np.array([0.08, 0.45])


class _Top(NamedTuple):
    """Where a climb ended, (size,), and the `offsets` and `narrowing` that it was made with."""

    position: np.ndarray
    height: float
    offsets: np.ndarray
    narrowing: np.ndarray


class Hills:
    """The tops found so far, of which the first is the draws' own.

    A hierarchy's density peaks far from its mass, or grows without end down a funnel. So if the
    climb from the `best` draw leaves the draws behind, every climb is on the mean of the density
    at two points, a `typical` draw's distance either side. No scale can shrink on that surface.

    Attributes:
        sds: (size,) of the draws.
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
        self._centre, self._offsets = draws.mean(axis=0), np.zeros((1, bound.size))
        self._usual_height = bound.value_and_grad(typical)[0]
        self._tops: list[_Top] = []
        low, high = draws.min(axis=0), draws.max(axis=0)
        if not self.climb(best, allowed=lambda at: bool(((low <= at) & (at <= high)).all())):
            offsets = np.outer([1, -1], typical - self._centre)
            # A pair may straddle the edge of the support.
            while not np.isfinite(self._loss(best, offsets)[0]) and np.abs(offsets).max() > 1e-12:
                offsets /= 4
            self._offsets = offsets
            if not self.climb(best):
                self._tops = [_Top(best, -np.inf, offsets, np.ones(bound.size))]

    @property
    def tops(self) -> list[np.ndarray]:
        """Their positions, (size,) each."""
        return [top.position for top in self._tops]

    def _loss(self, position: np.ndarray, offsets: np.ndarray) -> tuple[float, np.ndarray]:
        # A model that solves equations may raise where they have no solution.
        with suppress(JaxRuntimeError):
            found = [self._bound.value_and_grad(position + offset) for offset in offsets]
            values, gradients = zip(*found, strict=True)
            return -sum(values) / len(found), -np.mean(gradients, axis=0)
        return np.inf, position

    def climb(
        self,
        start: np.ndarray,
        narrowing: np.ndarray | None = None,
        allowed: Callable[[np.ndarray], bool] = lambda point: True,
    ) -> bool:
        """Climb from `start`, and say whether that led to a new top by `allowed` points alone.

        `narrowing`, (size,), is the hill's likely width in each coordinate, over the draws'.
        """
        factors = np.ones(len(start)) if narrowing is None else narrowing
        offsets = factors * self._offsets

        def whitened(step: np.ndarray) -> tuple[float, np.ndarray]:
            loss, gradient = self._loss(start + factors * (self._root @ step), offsets)
            return loss, self._root.T @ (factors * gradient)

        here, point, due = evaluate(whitened, np.zeros(len(start))), start, 0
        if not here.is_finite:
            return False
        for step, following in enumerate(islice(descend(whitened, here), _MAX_STEPS)):
            gain, here = here.loss - following.loss, following
            point = start + factors * (self._root @ here.point)
            if not allowed(point):
                return False
            if gain < 1e-4 and here.gradient @ here.gradient < 1e-2:
                break
            if step >= due:
                due = step + 4
                if self._is_known(point, -here.loss, offsets):
                    return False
        if self._is_known(point, -here.loss, offsets):
            return False
        self._tops.append(_Top(point, -here.loss, offsets, factors))
        return True

    def _is_known(self, point: np.ndarray, height: float, offsets: np.ndarray) -> bool:
        """Whether `point` is just below a known top, with no valley in between."""
        return any(
            all(
                -self._loss(point + share * (top.position - point), offsets)[0] > height - 0.01
                for share in ON_THE_WAY[::-1]
            )
            for top in self._tops
            if -0.5 < top.height - height < 2 + len(point) / 2
        )

    def peaks(self, fold: Callable[[np.ndarray], np.ndarray] | None = None) -> list[Peak]:
        """The tops that may hold mass, the draws' own first; none if there is only that one."""
        size, (home, *others) = self._bound.size, self._tops
        # No plausible difference in width makes up for more than this in height.
        least = home.height - 25 - 5 * min(size, 100)
        others = sorted((top for top in others if top.height > least), key=lambda top: -top.height)
        if fold is not None:
            images = fold(np.array([top.position for top in (home, *others)]))
            is_alike = (np.abs(images[:, None] - images) < _SAME_IMAGE * self.sds).all(axis=2)
            is_copy = np.tril(is_alike, -1).any(axis=1)[1:]
            others = [top for top, copied in zip(others, is_copy, strict=True) if not copied]
        tops = [home, *others[:_MAX_WEIGHED]]
        # A Gaussian's top is half a nat a coordinate above its draws. A spike under them is higher.
        body = self._usual_height + size / 2
        is_spike = not home.offsets.any() and home.height > body + 1 + np.sqrt(size) / 2
        if not (others or is_spike):
            return []
        positions = np.array([top.position for top in tops])
        widths = np.array([self._widths(top) for top in tops])
        # Modes may differ in width alone, and then in any number of coordinates.
        is_narrow = np.any([top.narrowing < 0.5 for top in tops], axis=0) | is_spike
        count = np.clip(is_narrow.sum(), _MAX_CURVED, _MAX_DENSE)
        varied = np.sort(np.lexsort((-np.ptp(positions, axis=0) / self.sds, ~is_narrow))[:count])
        peaks = [
            Peak(top.position, top.height, varied, self._spread(top, varied), own)
            for top, own in zip(tops, widths, strict=True)
        ]
        if is_spike:
            rows = self._root[varied] if isinstance(self._root, np.ndarray) else None
            root = np.diag(self.sds[varied]) if rows is None else np.linalg.cholesky(rows @ rows.T)
            peaks.insert(0, Peak(self._centre, body, varied, root, self.sds))
        return peaks

    def _widths(self, top: _Top) -> np.ndarray:
        """The sd in each coordinate, (size,), were they independent."""
        step = 1e-3 * top.narrowing * self.sds
        ahead, behind = (self._loss(top.position + s, top.offsets)[1] for s in (step, -step))
        widths = np.abs((ahead - behind) / (2 * step)) ** -0.5
        return np.where(np.isfinite(widths) & (widths > 0), widths, self.sds)

    def _spread(self, top: _Top, varied: np.ndarray) -> np.ndarray:
        """A Cholesky factor of the inverse curvature in the coordinates `varied`.

        Gradients are differenced over one sd, which also measures kinks and flat tops.
        """
        root = 1e-3 * np.diag((top.narrowing * self.sds)[varied])
        floor = self._loss(top.position, top.offsets)[0]
        for _ in range(8):
            steps = np.zeros((len(varied), self._bound.size))
            steps[:, varied] = root.T
            found = [self._loss(top.position + step, top.offsets) for step in (*steps, *-steps)]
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
