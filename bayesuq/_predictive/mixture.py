"""What a predictive needs of the mixture on one chunk of rows."""

from typing import Protocol

import numpy as np


class Mixture(Protocol):
    """A predictive distribution for a chunk of rows. Arrays are (rows, ...) unless stated."""

    def summary(self) -> dict[str, np.ndarray]:
        """The mean and the split of the spread, under `Predictive`'s names."""

    def means(self) -> np.ndarray:
        """(draws, rows, ...) each draw's expected outcome."""

    def log_prob(self, y: np.ndarray, missing: np.ndarray) -> np.ndarray:
        """(rows,) log density of the coordinates that are not missing."""

    def cdf(self, y: np.ndarray) -> np.ndarray:
        """P(outcome <= y) in each coordinate."""

    def quantile(self, q: float) -> np.ndarray:
        """The least y at which the CDF reaches q, in each coordinate."""

    def limits(self) -> np.ndarray:
        """(2, rows, ...) bounds on the outcome that hold whatever the parameters are."""

    def sample(self, draws: np.ndarray, key: np.ndarray, chunk_key: np.ndarray) -> np.ndarray:
        """(len(draws), rows, ...) outcomes. Only `key` is the same for every chunk."""
