"""A linear change of coordinates under which the posterior is close to a standard normal.

It is learnt from draws and their gradients by minimising the Fisher divergence (Seyboldt, Carlson
and Carpenter, "Preconditioning Hamiltonian Monte Carlo by minimizing Fisher divergence"). For a
Gaussian that is exact as soon as there are more draws than dimensions, mixed or not.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.linalg import solve_triangular

from bayesuq._model.coordinates import Layout

_MAX_DENSE = 128
# Wider problems pad their directions to one of these counts, so that few programs are compiled.
WIDE_RANK = 32
_WIDTHS = (0, WIDE_RANK, 256)
# Up to this size, idle directions cost a whole fit less than a second compilation would.
_ALWAYS_PADDED = 512
# A direction is corrected only if its sd is off by more than this factor.
WORTH_CORRECTING = 1.5


@dataclass(frozen=True, eq=False)
class Whitening:
    """The map `z -> scale * (z with each direction stretched)`, a square root of a covariance.

    Attributes:
        scale: (size,) positive.
        directions: (rank, size) orthonormal rows.
        stretch: (rank,) the factor along each direction.
    """

    scale: np.ndarray
    directions: np.ndarray
    stretch: np.ndarray

    @classmethod
    def diagonal(cls, scale: np.ndarray) -> Self:
        return cls(scale, np.zeros((0, len(scale))), np.zeros(0))

    @property
    def log_volume(self) -> float:
        return float(np.log(self.scale).sum() + np.log(self.stretch).sum())

    def offsets(self, white: np.ndarray) -> np.ndarray:
        """Whitened offsets, (..., size), in the problem's coordinates."""
        return self.scale * self._stretched(white, self.stretch)

    def gradients(self, white: np.ndarray) -> np.ndarray:
        """Gradients by whitened coordinates, (..., size), in the problem's coordinates."""
        return self._stretched(white, 1 / self.stretch) / self.scale

    def _stretched(self, white: np.ndarray, stretch: np.ndarray) -> np.ndarray:
        if not len(stretch):
            return white
        return white + (white @ self.directions.T * (stretch - 1)) @ self.directions


def stacked_operands(whitenings: list[Whitening]) -> tuple[np.ndarray, ...]:
    """The arrays that `unwhiten` needs, by chain, in shapes that seldom depend on the ranks."""
    size, rank = len(whitenings[0].scale), max(len(each.stretch) for each in whitenings)
    if size <= _MAX_DENSE:
        return (np.array([each.offsets(np.eye(size)) for each in whitenings]),)
    rank = max(rank, size <= _ALWAYS_PADDED)
    shape = len(whitenings), next(width for width in _WIDTHS if width >= rank)
    directions, excess = np.zeros((*shape, size)), np.zeros(shape)
    for row, each in enumerate(whitenings):
        directions[row, : len(each.stretch)] = each.directions
        excess[row, : len(each.stretch)] = each.stretch - 1
    return np.array([each.scale for each in whitenings]), directions, excess


def unwhiten(operands: tuple[Any, ...], white: Any) -> Any:
    """`Whitening.offsets` of one vector, for compiled code."""
    if len(operands) == 1:
        return white @ operands[0]
    scale, directions, excess = operands
    return scale * (white + (directions @ white * excess) @ directions)


def learn_whitening(
    positions: np.ndarray, gradients: np.ndarray, previous: Whitening, *, correlations: bool = True
) -> Whitening:
    """Fit a whitening to (chains, draws, size) positions and gradients of the log density.

    Each chain is centred on itself, so that the gaps between modes do not count as spread.
    Coordinates that did not move keep their `previous` scale.
    """
    with np.errstate(all="ignore"):
        moves, slopes = _centred(positions), _centred(gradients)
        scale = _balance(moves, slopes)
    usable = np.isfinite(scale) & (scale > 0)
    if not usable.any():
        return previous
    scale = np.where(usable, scale, previous.scale)
    half = positions.shape[1] // 2
    if not correlations or half < 4 or not np.isfinite(slopes).all():
        return Whitening.diagonal(scale)

    # Directions come from one half and their stretch from the other. A direction that only
    # fitted noise then has a stretch near 1, and is dropped.
    size = len(scale)
    affordable = int(np.sqrt(1e9 / size)) // len(positions) + 1
    early = slice(0, half, -(-half // affordable))
    directions = _principal_directions(
        _centred(positions[:, early]) / scale, _centred(gradients[:, early]) * scale
    )
    with np.errstate(all="ignore"):
        stretch = _balance(
            _centred(positions[:, half:]) @ (directions / scale).T,
            _centred(gradients[:, half:]) @ (directions * scale).T,
        )
        gain = np.nan_to_num(np.abs(np.log(stretch)), posinf=0)
    kept = np.argsort(-gain)[: _WIDTHS[-1] if size <= 4096 else _WIDTHS[1]]
    kept = kept[gain[kept] > np.log(WORTH_CORRECTING)]
    return Whitening(scale, directions[kept], stretch[kept])


def with_layer_floor(power: np.ndarray, layout: Layout, share: float) -> np.ndarray:
    """A network's mean squared gradients, (size,), each raised by a share of its site's mean.

    An idle unit feels only its prior, yet may wake at any step, so it must not get a long stride.
    """
    layers = (power[block.start : block.stop].astype(float) for block in layout.values())
    return np.concatenate([layer + share * layer.mean() for layer in layers if layer.size])


def _centred(values: np.ndarray) -> np.ndarray:
    # Subtracting a draw first leaves exact zeros where a chain stood still.
    values = values - values[:, :1]
    values -= values.mean(axis=1, keepdims=True)
    return values.reshape(-1, values.shape[-1])


def _balance(moves: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """For each column, the unit in which positions and gradients vary equally."""
    return np.sqrt(np.linalg.norm(moves, axis=0) / np.linalg.norm(slopes, axis=0))


def _principal_directions(moves: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """Eigenvectors, as rows, of the S that solves `S cov(slopes) S = cov(moves)` in their span."""
    count, size = moves.shape
    largest = max(np.abs(moves).max(), np.abs(slopes).max())
    if not 0 < largest < np.inf:
        return np.zeros((0, size))
    span = np.linalg.qr(np.vstack([moves, slopes]).T)[0] if 2 * count < size else np.eye(size)
    moves, slopes = moves @ span / largest, slopes @ span / largest
    # With fewer draws than dimensions, an unseen direction must not pass for a very narrow one.
    ridge = 1e-8 + (0.3 * np.median(np.linalg.svdvals(moves)) if count <= size else 0)
    # Working with triangular roots keeps the precision that covariances would square away.
    move_root, slope_root = (
        np.linalg.qr(np.vstack([values, ridge * np.eye(span.shape[1])]), mode="r")
        for values in (moves, slopes)
    )
    _, singular, right = np.linalg.svd(move_root @ slope_root.T)
    root = solve_triangular(slope_root, right.T * np.sqrt(singular))
    return (span @ np.linalg.svd(root)[0]).T
