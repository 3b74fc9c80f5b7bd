"""A mixture of Student's t distributions, fitted to draws, to propose from and to whiten by."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import gammaln

from bayesuq._diagnostics.bridge import Normal

_MAX_COMPONENTS = 16
_FEWEST_IN_CLUSTER = 6
# Past this many coordinates, cutting each in half to straighten a bend costs more than it gains.
_MAX_BENT = 6
_MAX_DENSE = 500


@dataclass(frozen=True, eq=False)
class Component:
    """A location (size,), and a root of the scale with its inverse: (size, size), or (size,)."""

    mean: np.ndarray
    root: np.ndarray
    inverse: np.ndarray

    @classmethod
    def of(cls, normal: Normal) -> Self:
        mean, root = normal
        if root.ndim == 1:
            return cls(mean, root, 1 / root)
        return cls(mean, root, solve_triangular(root, np.eye(len(mean)), lower=True))

    @property
    def log_volume(self) -> float:
        return _log_volume(self.root)

    def whiten(self, points: np.ndarray) -> np.ndarray:
        return _times(points - self.mean, self.inverse.T)

    def offsets(self, white: np.ndarray) -> np.ndarray:
        return _times(white, self.root.T)

    def white_gradients(self, gradients: np.ndarray) -> np.ndarray:
        return _times(gradients, self.root)


def _times(rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return rows * matrix if matrix.ndim == 1 else rows @ matrix


def _log_volume(root: np.ndarray) -> float:
    return float(np.log(root if root.ndim == 1 else np.diag(root)).sum())


@dataclass(frozen=True, eq=False)
class Mixture:
    """A normalised density. Points are (count, size) throughout.

    Attributes:
        shares: (components,), which add up to one.
    """

    components: tuple[Component, ...]
    shares: np.ndarray

    @classmethod
    def of(cls, normals: Sequence[Normal]) -> Self:
        """With equal shares."""
        return cls(tuple(map(Component.of, normals)), np.full(len(normals), 1 / len(normals)))

    @classmethod
    def fitted(cls, draws: np.ndarray) -> Self:
        """A component for each cluster of the draws."""
        waiting = [np.asarray(draws, float)]
        clusters: list[np.ndarray] = []
        while waiting:
            cluster = waiting.pop(0)
            has_room = len(waiting) + len(clusters) + 1 < _MAX_COMPONENTS
            side = _split(cluster) if has_room else None
            if side is None:
                clusters.append(cluster)
            else:
                waiting += [cluster[side], cluster[~side]]
        components = tuple(Component.of(_normal(cluster)) for cluster in clusters)
        return cls(components, np.array([len(cluster) for cluster in clusters]) / len(draws))

    def joined(self, other: "Mixture", share: float) -> "Mixture":
        """With `other`, which gets this share."""
        shares = np.concatenate([(1 - share) * self.shares, share * other.shares])
        return Mixture(self.components + other.components, shares)

    def evened(self, share: float) -> "Mixture":
        """With this share spread evenly, so that light components are visited often."""
        return Mixture(self.components, (1 - share) * self.shares + share / len(self.shares))

    @property
    def _size(self) -> int:
        return len(self.components[0].mean)

    @property
    def _freedom(self) -> int:
        # In many dimensions, heavy tails would put most points at radii that the draws never have.
        return 4 + 2 * self._size

    def draw(self, count: int, random: np.random.Generator) -> np.ndarray:
        chosen = random.choice(len(self.shares), count, p=self.shares)
        points = random.standard_normal((count, self._size))
        points /= np.sqrt(random.chisquare(self._freedom, (count, 1)) / self._freedom)
        for number, component in enumerate(self.components):
            points[chosen == number] = component.mean + component.offsets(points[chosen == number])
        return points

    def log_terms(self, points: np.ndarray) -> np.ndarray:
        """The log of each component's share times its density, (components, count)."""
        freedom, power = self._freedom, (self._freedom + self._size) / 2
        constant = gammaln(power) - gammaln(freedom / 2) - self._size / 2 * np.log(freedom * np.pi)
        squares = np.array([_squares(each.whiten(points)) for each in self.components])
        heights = np.log(self.shares) - [each.log_volume for each in self.components]
        return constant + heights[:, None] - power * np.log1p(squares / freedom)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        return log_sum(self.log_terms(points))

    def value_and_grad(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log density, (count,), and its gradient, (count, size)."""
        terms = self.log_terms(points)
        total, gradients = log_sum(terms), np.zeros(points.shape)
        for component, share in zip(self.components, np.exp(terms - total), strict=True):
            white = component.whiten(points)
            pull = share * (self._freedom + self._size) / (self._freedom + _squares(white))
            gradients -= _times(pull[:, None] * white, component.inverse)
        return total, gradients


def log_sum(terms: np.ndarray) -> np.ndarray:
    """Down the first axis. SciPy's `logsumexp` takes several times as long on small arrays."""
    most = terms.max(axis=0)
    return most + np.log(np.exp(terms - most).sum(axis=0))


def _squares(rows: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", rows, rows)


def _normal(cluster: np.ndarray) -> Normal:
    if cluster.shape[1] <= _MAX_DENSE:
        return Normal.fitted(cluster)
    return Normal(cluster.mean(axis=0), cluster.std(axis=0).clip(min=1e-150))


def _split(cluster: np.ndarray) -> np.ndarray | None:
    """Which points lie on one side of a cut after which two Gaussians fit clearly better."""
    count, size = cluster.shape
    if count < 2 * _FEWEST_IN_CLUSTER:
        return None
    centred = cluster - np.median(cluster, axis=0)
    standard = centred / centred.std(axis=0).clip(min=1e-150)
    views = standard
    if 1 < size <= min(count // 4, _MAX_DENSE):
        # Modes that differ a little in many coordinates lie apart along a principal axis.
        axes = np.linalg.eigh(standard.T @ standard)[1]
        views = np.hstack([standard, standard @ axes[:, -3:]])
    gain, side = _widest_gap(views)
    if gain > 5 + np.log(count * views.shape[1]):
        return side
    if count < 10 * size + 2 * _FEWEST_IN_CLUSTER:
        return None
    whole = count * _log_volume(_normal(cluster).root)
    best, best_gain = None, (1 + size * (size + 3) / 2) * np.log(count) / 2
    for side in _other_cuts(standard):
        parts = cluster[side], cluster[~side]
        if min(map(len, parts)) >= max(_FEWEST_IN_CLUSTER, 2 * size):
            costs = (
                len(p) * (_log_volume(_normal(p).root) - np.log(len(p) / count)) for p in parts
            )
            if (gain := whole - sum(costs)) > best_gain:
                best, best_gain = side, gain
    return best


def _widest_gap(views: np.ndarray) -> tuple[float, np.ndarray]:
    """The most log likelihood that a cut in one column gains, and the points below the cut."""
    count, ordered = len(views), np.sort(views, axis=0)
    sizes = np.arange(1, count + 1)[:, None]

    def costs(values: np.ndarray) -> np.ndarray:
        values = values - values[0]
        variances = np.cumsum(values**2, axis=0) / sizes - (np.cumsum(values, axis=0) / sizes) ** 2
        # Resampling leaves copies, which are no cluster.
        distinct = np.cumsum(np.diff(values, axis=0, prepend=np.inf) != 0, axis=0)
        each = np.log(variances.clip(min=1e-300)) / 2 - np.log(sizes / count)
        return np.where(distinct >= _FEWEST_IN_CLUSTER, sizes * each, np.inf)

    below, above = costs(ordered), costs(ordered[::-1])[::-1]
    gains = np.nan_to_num(below[-1], posinf=0) - below[:-1] - above[1:]
    gains[ordered[:-1] == ordered[1:]] = -np.inf
    at, column = np.unravel_index(gains.argmax(), gains.shape)
    return float(gains[at, column]), views[:, column] <= ordered[at, column]


def _other_cuts(standard: np.ndarray) -> Iterator[np.ndarray]:
    """A core from its surroundings, as for a spike within a slab; and the halves of a bend."""
    radii = np.log(_squares(standard).clip(min=1e-300))
    yield _widest_gap(radii[:, None])[1]
    if 1 < standard.shape[1] <= _MAX_BENT:
        yield from standard.T < 0
