"""The likelihood's densities, CDFs and samples on a block of components, by small programs."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy.special import betaln

from bayesuq._errors import UnsupportedModelError
from bayesuq._families.corrections import corrected
from bayesuq._families.joint import JOINT, margin_log_prob
from bayesuq._families.tails import log_mass
from bayesuq._families.wrappers import core
from bayesuq._predictive import properties
from bayesuq._predictive.cdfs import cdf_formula, finish
from bayesuq._predictive.components import DrawBlock, NumberBlock
from bayesuq._predictive.quantiles import invert
from bayesuq._runtime.code_hash import code_in
from bayesuq._runtime.programs import Program, compile_cached
from bayesuq._seeds import generator, split_key


class Family:
    """Operations on the blocks of one predictive.

    A value `y` is (rows, ...) for all components alike, or (components, rows, ...).
    """

    def __init__(self, example: DrawBlock) -> None:
        self._example: NumberBlock = example.content
        self._padded_shape = (len(self._example.bounds[0]), *self._example.shape)
        self._programs: dict[Callable[..., Any], Program] = {}
        self.discrete = self._example.discrete
        self.fixed_bounds = self._example.fixed_bounds
        base = core(self._example.distribution.template)
        self.is_scalar, self._class = not base.event_shape, type(base)
        self.name = self._class.__name__

    def bounds(self, block: DrawBlock) -> tuple[np.ndarray, np.ndarray]:
        shape = (block.count, block.rows, *self._padded_shape[2:])
        low, high = (np.broadcast_to(block.trim(bound), shape) for bound in block.content.bounds)
        return low, high

    def moments(self, block: DrawBlock) -> tuple[np.ndarray, np.ndarray]:
        """Each component's mean and variance; NaN unless `has_moments`."""
        unknown = [np.full(self._padded_shape, np.nan)] * 2 if not self.has_moments else None
        mean, variance = map(block.trim, unknown or self._run(_moments, block.content, None))
        return mean, variance

    def log_prob(self, block: DrawBlock, y: np.ndarray) -> np.ndarray:
        """Log densities, of each coordinate if they are independent, else of each event."""
        return block.trim(self._run(_log_prob, block.content, self._pad(block, y)))

    def margin_log_prob(self, block: DrawBlock, y: np.ndarray) -> np.ndarray:
        """The log density of the elements of each event that are not NaN."""
        if not issubclass(self._class, JOINT):
            raise UnsupportedModelError(
                f"Some outcomes lack only some of their elements, and the likelihood {self.name} "
                "has no known margin. Give those rows all their elements, or none."
            )
        return block.trim(self._run(_margin_log_prob, block.content, self._pad(block, y)))

    def log_mass(self, block: DrawBlock, bounds: np.ndarray) -> np.ndarray:
        """The log probability of (lower, upper] in each coordinate, for bounds (2, rows, ...)."""
        padded = [self._pad(block, bound) for bound in bounds]
        if not self._count_outputs(_log_mass, padded):
            raise UnsupportedModelError(
                f"Censored outcomes need a CDF, and the likelihood {self.name} has none. Give the "
                "class a cdf method, or leave those rows out."
            )
        return block.trim(self._run(_log_mass, block.content, padded))

    def probabilities(self, block: DrawBlock, start: np.ndarray) -> Iterator[np.ndarray]:
        """The probabilities of the counts `start`, `start + 1`, and so on, for ever."""
        if self._class is dist.BetaBinomial:
            # The one common family without a CDF, and its log_prob is fifty times slower.
            a, b = map(
                block.trim, self._run(_concentrations, block.content, self._pad(block, start))
            )
            return _beta_binomial_probabilities(a, b, self.bounds(block)[1])
        return (np.exp(self.log_prob(block, start + k)) for k in itertools.count())

    @property
    def has_moments(self) -> bool:
        return self._count_outputs(_moments, None) > 0

    @property
    def has_cdf(self) -> bool:
        return self._count_outputs(_cdf, np.zeros(self._padded_shape)) > 0

    @property
    def has_sampler(self) -> bool:
        return self._count_outputs(_draw, np.zeros((self._padded_shape[0], 2), np.uint32)) > 0

    def cdf(self, block: DrawBlock, y: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """The CDFs where `mask`, shaped like `y`, is true: (components, true) or (true,)."""
        formula = self._run(_cdf, block.content, self._pad(block, y))
        if mask.ndim == len(self._padded_shape):
            return finish(formula, np.nonzero(mask))
        if mask.all():
            values = finish(formula, (slice(block.count), slice(block.rows)))
            return values.reshape(block.count, -1)
        return finish(formula, (slice(block.count), *np.nonzero(mask)))

    def quantiles(self, block: DrawBlock, q: float | np.ndarray, tolerance: float) -> np.ndarray:
        """Each component's own quantile, (components, rows, ...)."""
        cdf, guess, bounds = partial(self.cdf, block), self.moments(block), self.bounds(block)
        return invert(cdf, q, guess, bounds, discrete=self.discrete, tolerance=tolerance)

    def sample(self, block: DrawBlock, key: np.ndarray) -> np.ndarray:
        """One outcome from each component, (components, rows, ...)."""
        can_invert = self.is_scalar and self.has_cdf
        # Where SciPy finishes the CDF, JAX's sampler is a rejection loop that is slower than
        # inverting it, and that draws large Poisson counts in single precision.
        is_slow = self._count_outputs(_cdf, np.zeros(self._padded_shape)) > 1
        if not (can_invert and is_slow) and self.has_sampler:
            keys = split_key(key, self._padded_shape[0])
            return block.trim(self._run(_draw, block.content, keys))
        if can_invert:
            uniforms = generator(key).uniform(1e-12, 1 - 1e-12, self.bounds(block)[0].shape)
            return self.quantiles(block, uniforms, tolerance=1e-6)
        raise UnsupportedModelError(
            f"The likelihood {self.name} gives a density, but this needs samples or a CDF. "
            "Give the class its own sample or cdf method."
        )

    def samples(self, block: DrawBlock, key: np.ndarray, count: int) -> np.ndarray:
        """At least `count` outcomes from each component, (outcomes, components, rows, ...)."""
        # A block of few draws is mostly padding, which copies of them can put to use.
        size = self._padded_shape[0]
        copies, index = min(size // block.count, count), np.arange(size) % block.count
        content = jax.tree.map(lambda array: np.asarray(array)[index], block.content)
        full = DrawBlock(content, copies * block.count, block.rows)
        values = [self.sample(full, part) for part in split_key(key, -(-count // copies))]
        return np.reshape(values, (-1, block.count, *values[0].shape[1:]))

    def _pad(self, block: DrawBlock, y: np.ndarray) -> np.ndarray:
        padded = np.empty(self._padded_shape)
        padded[block.count :], padded[:, block.rows :] = 0, 0
        padded[: block.count, : block.rows] = y
        return padded

    def _program(self, function: Callable[..., Any], example: Any) -> Program:
        if function not in self._programs:
            # The user's own class may have been edited since this template was last seen.
            key = function, code_in(self._example.distribution.template)
            self._programs[function] = compile_cached(
                key, jax.vmap(function), (self._example, example), np.dtype(float)
            )
        return self._programs[function]

    def _run(self, function: Callable[..., Any], numbers: NumberBlock, argument: Any) -> Any:
        return self._program(function, argument)(numbers, argument)

    def _count_outputs(self, function: Callable[..., Any], example: Any) -> int:
        return self._program(function, example).outputs.num_leaves


def _log_prob(numbers: NumberBlock, y: jax.Array) -> jax.Array:
    base = corrected(core(numbers.distribution.rebuild()))
    possible = (numbers.bounds[0] <= y) & (y <= numbers.bounds[1]) & jnp.isfinite(y)
    if numbers.discrete:
        possible, y = possible & (y == jnp.floor(y)), y.astype(int)
    possible = possible.all(axis=tuple(range(y.ndim - base.event_dim, y.ndim)))
    return jnp.where(possible, base.log_prob(y), -jnp.inf)


def _margin_log_prob(numbers: NumberBlock, y: jax.Array) -> jax.Array:
    return margin_log_prob(numbers.distribution.rebuild(), y, ~jnp.isnan(y))


def _log_mass(numbers: NumberBlock, bounds: list[jax.Array]) -> jax.Array | None:
    try:
        return log_mass(numbers.distribution.rebuild(), *bounds)
    except NotImplementedError:
        return None


def _moments(numbers: NumberBlock, _: None) -> tuple[jax.Array, jax.Array] | None:
    return properties.moments(numbers.distribution.rebuild())


def _cdf(numbers: NumberBlock, y: jax.Array) -> Any:
    try:
        return cdf_formula(numbers.distribution.rebuild(), y)
    except NotImplementedError:
        return None


def _draw(numbers: NumberBlock, key: jax.Array) -> jax.Array | None:
    try:
        return properties.draw(numbers.distribution.rebuild(), key)
    except NotImplementedError:
        return None


def _concentrations(numbers: NumberBlock, y: jax.Array) -> list[jax.Array]:
    base = core(numbers.distribution.rebuild())
    return [jnp.broadcast_to(part, y.shape) for part in (base.concentration1, base.concentration0)]


def _beta_binomial_probabilities(
    a: np.ndarray, b: np.ndarray, n: np.ndarray
) -> Iterator[np.ndarray]:
    log_p = betaln(a, b + n) - betaln(a, b)
    for k in itertools.count():
        yield np.exp(log_p)
        left = (n - k).clip(0)
        with np.errstate(divide="ignore"):
            log_p = log_p + np.log(left * (a + k) / ((k + 1) * (b + (left - 1).clip(0))))
