"""Zero-mean Gaussians whose precision is dense, diagonal, Kronecker-factored or of low rank."""

from abc import ABC, abstractmethod

import numpy as np
from scipy.linalg import solve_triangular

from bayesuq._methods.curvature.matrices import GaussNewton, Hessian

# A layer wider than this is left diagonal along that side.
_MAX_FACTOR = 2048


class CentredGaussian(ABC):
    """Constructors raise `LinAlgError` if the precision is not positive definite."""

    log_determinant: float
    """Of the precision."""

    @abstractmethod
    def unwhiten(self, white: np.ndarray) -> np.ndarray:
        """Draws (n, size) from standard normal ones."""

    @abstractmethod
    def whiten(self, draws: np.ndarray) -> np.ndarray:
        """The inverse of `unwhiten`."""

    @abstractmethod
    def variances(self) -> np.ndarray:
        """(size,)."""

    def log_density(self, draws: np.ndarray) -> np.ndarray:
        """(n,), less the constant that depends on the size alone."""
        return (self.log_determinant - (self.whiten(draws) ** 2).sum(axis=1)) / 2


def _require_positive(precisions: np.ndarray) -> None:
    if not ((precisions > 0) & np.isfinite(precisions)).all():
        raise np.linalg.LinAlgError


class Dense(CentredGaussian):
    """Any precision, by its Cholesky factor."""

    def __init__(self, precision: np.ndarray) -> None:
        self._root = np.linalg.cholesky(precision)
        _require_positive(np.diag(self._root) ** 2 - 1e-14 * np.diag(precision))
        self.log_determinant = 2 * np.log(np.diag(self._root)).sum()

    def unwhiten(self, white: np.ndarray) -> np.ndarray:
        return solve_triangular(self._root, white.T, lower=True, trans="T").T

    def whiten(self, draws: np.ndarray) -> np.ndarray:
        return draws @ self._root

    def variances(self) -> np.ndarray:
        return (self.unwhiten(np.eye(len(self._root))) ** 2).sum(axis=0)


class Diagonal(CentredGaussian):
    """Independent coordinates."""

    def __init__(self, precisions: np.ndarray) -> None:
        _require_positive(precisions)
        self._sds = precisions**-0.5
        self.log_determinant = np.log(precisions).sum()

    def unwhiten(self, white: np.ndarray) -> np.ndarray:
        return white * self._sds

    def whiten(self, draws: np.ndarray) -> np.ndarray:
        return draws / self._sds

    def variances(self) -> np.ndarray:
        return self._sds**2


class Kronecker(Diagonal):
    """Independent sites, each diagonal in a Kronecker product of two bases.

    A dense layer's gradient on one row is its input times its output's gradient, so the bases are
    the eigenvectors of those two's second moments, read from the gradients without seeing inside
    the model. The diagonal is then measured in them (George et al. 2018, "Fast approximate natural
    gradient descent in a Kronecker-factored eigenbasis"). A vector site gets a dense block.
    """

    def __init__(self, curvature: GaussNewton) -> None:
        self._spans: list[slice] = []
        self._shapes: list[tuple[int, int]] = []
        for block in curvature.bound.layout.values():
            start, stop = np.searchsorted(curvature.free, [block.start, block.stop]).tolist()
            if stop > start:
                whole = stop - start == block.stop - block.start
                columns = block.shape[-1] if whole and block.shape else stop - start
                self._spans.append(slice(start, stop))
                self._shapes.append(((stop - start) // columns, columns))
        self._bases = curvature.kept("bases", lambda: self._find_bases(curvature))
        rotated = map(self._rotate, curvature.gradients())
        squares = (np.einsum("ij,ij->j", block, block) for block in rotated)
        gains = curvature.kept("gains", lambda: sum(squares))
        super().__init__(self._rotate(curvature.prior[None], power=2)[0] + gains)

    def _find_bases(self, curvature: GaussNewton) -> list[list[np.ndarray | None]]:
        moments = [
            [np.zeros((side, side)) if side <= _MAX_FACTOR else None for side in shape]
            for shape in self._shapes
        ]
        for gradients in curvature.gradients(rough=True):
            for span, shape, sides in zip(self._spans, self._shapes, moments, strict=True):
                matrices = gradients[:, span].reshape(-1, *shape)
                for axis, moment in enumerate(sides, start=1):
                    if moment is not None:
                        flat = np.moveaxis(matrices, axis, -1).reshape(-1, len(moment))
                        moment += flat.T @ flat
        return [
            [None if moment is None else np.linalg.eigh(moment)[1] for moment in sides]
            for sides in moments
        ]

    def _rotate(self, vectors: np.ndarray, *, back: bool = False, power: int = 1) -> np.ndarray:
        """Into the bases, or back. With `power=2` it maps the diagonal of a diagonal matrix."""
        result = np.empty_like(vectors)
        for span, shape, (left, right) in zip(self._spans, self._shapes, self._bases, strict=True):
            matrices = vectors[:, span].reshape(-1, *shape)
            if left is not None:
                matrices = (left if back else left.T) ** power @ matrices
            if right is not None:
                matrices = matrices.reshape(-1, shape[1]) @ (right.T if back else right) ** power
            result[:, span] = matrices.reshape(-1, shape[0] * shape[1])
        return result

    def unwhiten(self, white: np.ndarray) -> np.ndarray:
        return self._rotate(super().unwhiten(white), back=True)

    def whiten(self, draws: np.ndarray) -> np.ndarray:
        return super().whiten(self._rotate(draws))

    def variances(self) -> np.ndarray:
        return self._rotate(super().variances()[None], back=True, power=2)[0]


class LowRank(Diagonal):
    """The prior, narrowed in the directions that the data determine best.

    They are found from products with the matrix alone (Halko et al. 2011, "Finding structure with
    randomness").

    Attributes:
        least_gain: The smallest ratio kept of the data's precision to the prior's, which bounds
            what was left out. Zero if nothing was.
    """

    def __init__(self, curvature: Hessian, rank: int, random: np.random.Generator) -> None:
        super().__init__(curvature.prior)
        size = len(self._sds)

        def gains(vectors: np.ndarray) -> np.ndarray:
            return curvature.products(vectors * self._sds) * self._sds - vectors

        basis = random.standard_normal((min(rank + 10, size), size))
        for _ in range(2):
            basis = np.linalg.qr(gains(basis).T)[0].T
        values, vectors = np.linalg.eigh(gains(basis) @ basis.T)
        values = np.maximum(values[-rank:], 0)
        self._directions, self._narrowing = vectors[:, -rank:].T @ basis, (1 + values) ** -0.5
        self.log_determinant += np.log1p(values).sum()
        self.least_gain = float(values[0]) if rank < size else 0.0

    def _stretch(self, vectors: np.ndarray, factors: np.ndarray) -> np.ndarray:
        return vectors + (vectors @ self._directions.T * (factors - 1)) @ self._directions

    def unwhiten(self, white: np.ndarray) -> np.ndarray:
        return super().unwhiten(self._stretch(white, self._narrowing))

    def whiten(self, draws: np.ndarray) -> np.ndarray:
        return self._stretch(super().whiten(draws), 1 / self._narrowing)

    def variances(self) -> np.ndarray:
        return super().variances() * (1 + (self._narrowing**2 - 1) @ self._directions**2)
