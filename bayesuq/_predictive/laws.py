"""Densities, CDFs and samples of one block of distributions, through small shared programs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._errors import UnsupportedModelError
from bayesuq._predictive import families
from bayesuq._predictive.cdfs import cdf_formula, finish
from bayesuq._predictive.components import Block, Numbers
from bayesuq._predictive.solving import invert
from bayesuq._problem.compiling import Program, compile_cached
from bayesuq._seeds import generator, split_key


class Laws:
    """Operations on the blocks of one predictive.

    A value `y` is (rows, ...) for all components alike, or (components, rows, ...).
    """

    def __init__(self, example: Block) -> None:
        self._example: Numbers = example.content
        self._padded_shape = self._example.bounds[0].shape
        self._programs: dict[Callable[..., Any], Program] = {}
        self.discrete = self._example.discrete
        self.fixed_bounds = self._example.fixed_bounds
        self.has_moments = self._example.moments is not None
        self.is_scalar = not families.core(self._example.distribution.template).event_shape
        self.name = type(families.core(self._example.distribution.template)).__name__

    def bounds(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        low, high = block.content.bounds
        return block.trim(low), block.trim(high)

    def guess(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """Each component's mean and standard deviation, or NaN."""
        if not self.has_moments:
            unknown = np.full_like(block.trim(block.content.bounds[0]), np.nan)
            return unknown, unknown
        mean, variance = map(block.trim, block.content.moments)
        return mean, np.sqrt(np.abs(variance))

    def log_prob(self, block: Block, y: np.ndarray) -> np.ndarray:
        """Log densities, of each coordinate if they are independent, else of each event."""
        return block.trim(self._run(_log_prob, block.content, self._pad(block, y)))

    @property
    def has_cdf(self) -> bool:
        return self._supports(_cdf, np.zeros(self._padded_shape))

    def cdf(self, block: Block, y: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """The CDFs where `mask`, shaped like `y`, is true: (components, true) or (true,)."""
        formula = self._run(_cdf, block.content, self._pad(block, y))
        if mask.ndim == len(self._padded_shape):
            return finish(formula, np.nonzero(mask))
        if mask.all():
            values = finish(formula, (slice(block.count), slice(block.rows)))
            return values.reshape(block.count, -1)
        return finish(formula, (slice(block.count), *np.nonzero(mask)))

    def quantiles(self, block: Block, q: float | np.ndarray, tolerance: float = 1e-9) -> np.ndarray:
        """Each component's own quantile, (components, rows, ...)."""
        cdf, guess, bounds = partial(self.cdf, block), self.guess(block), self.bounds(block)
        return invert(cdf, q, guess, bounds, discrete=self.discrete, tolerance=tolerance)

    def sample(self, block: Block, key: np.ndarray) -> np.ndarray:
        """One outcome from each component, (components, rows, ...)."""
        keys = split_key(key, self._padded_shape[0])
        # JAX draws large Poisson counts in single precision, and compiles count samplers slowly.
        prefer_inverse = self.discrete and self.is_scalar and self.has_cdf
        if not prefer_inverse and self._supports(_draw, keys):
            return block.trim(self._run(_draw, block.content, keys))
        if self.is_scalar and self.has_cdf:
            return self.quantiles(block, self.uniforms(block, key))
        raise UnsupportedModelError(
            f"The likelihood {self.name} gives a density, but this needs samples or a CDF. "
            "Give the class its own sample or cdf method."
        )

    @property
    def can_sample(self) -> bool:
        return self._supports(_draw, np.zeros((self._padded_shape[0], 2), np.uint32))

    def uniforms(self, block: Block, key: np.ndarray) -> np.ndarray:
        shape = (block.count, block.rows, *self._padded_shape[2:])
        return generator(key).uniform(1e-15, 1 - 1e-15, shape)

    def _pad(self, block: Block, y: np.ndarray) -> np.ndarray:
        padded = np.zeros(self._padded_shape)
        padded[: block.count, : block.rows] = y
        return padded

    def _program(self, function: Callable[..., Any], example: np.ndarray) -> Program:
        if function not in self._programs:
            self._programs[function] = compile_cached(
                function, jax.vmap(function), (self._example, example), np.dtype(float)
            )
        return self._programs[function]

    def _run(self, function: Callable[..., Any], numbers: Numbers, argument: np.ndarray) -> Any:
        return self._program(function, argument)(numbers, argument)

    def _supports(self, function: Callable[..., Any], example: np.ndarray) -> bool:
        return self._program(function, example).executable.out_tree.num_leaves > 0


def _log_prob(numbers: Numbers, y: jax.Array) -> jax.Array:
    law = families.core(numbers.distribution.thaw())
    possible = (numbers.bounds[0] <= y) & (y <= numbers.bounds[1]) & jnp.isfinite(y)
    if numbers.discrete:
        possible, y = possible & (y == jnp.floor(y)), y.astype(int)
    possible = possible.all(axis=tuple(range(y.ndim - law.event_dim, y.ndim)))
    return jnp.where(possible, law.log_prob(y), -jnp.inf)


def _cdf(numbers: Numbers, y: jax.Array) -> Any:
    try:
        return cdf_formula(numbers.distribution.thaw(), y)
    except NotImplementedError:
        return None


def _draw(numbers: Numbers, key: jax.Array) -> jax.Array | None:
    try:
        return families.draw(numbers.distribution.thaw(), key)
    # NumPyro samples some truncated families through TensorFlow Probability, which is optional.
    except (NotImplementedError, ImportError):
        return None
