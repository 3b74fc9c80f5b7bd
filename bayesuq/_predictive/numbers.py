"""The mixture over draws for continuous and count targets."""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice

import numpy as np

from bayesuq._predictive.components import Components, DrawBlock
from bayesuq._predictive.family import Family
from bayesuq._predictive.moments import MOST_TERMS, Moments, component_moments
from bayesuq._predictive.quantiles import invert
from bayesuq._predictive.regions import Outcomes
from bayesuq._predictive.variance import over_draws, split_variance
from bayesuq._seeds import generator, split_key

# Samples per row behind a CDF that has no closed form: its error is then at most 0.003.
_SAMPLES = 2**15


class NumberMixture:
    """One chunk of rows: by closed forms, else by summing probabilities, else by samples."""

    def __init__(self, components: Components, family: Family, chunk: slice) -> None:
        self._components, self._family, self._chunk = components, family, chunk
        count = math.ceil(components.count / components.block_size)
        self._keys = split_key(components.key ^ np.uint32(chunk.start + 1), count)
        self._repeats = math.ceil(_SAMPLES / components.count)
        # Past this many terms, summing costs far more than sampling.
        self._most_terms = max(1024, MOST_TERMS // count)
        self._sums: list[np.ndarray] = []

    def summary(self) -> dict[str, np.ndarray]:
        return split_variance(self._each_moments(), self._components.repeats.replicates)

    def means(self) -> np.ndarray:
        return over_draws((mean for mean, _ in self._each_moments()), *self._components.repeats)

    def log_prob(self, y: Outcomes) -> np.ndarray:
        return pooled_log_mean_exp(self._block_log_probs(y))

    def component_log_probs(self, y: Outcomes) -> np.ndarray:
        """(components, rows)."""
        return np.concatenate(list(self._block_log_probs(y)))

    def _block_log_probs(self, y: Outcomes) -> Iterator[np.ndarray]:
        for block in self._blocks:
            terms = self._family.log_prob(block, y.values)
            masked = y.masked.reshape(*terms.shape[1:], -1)
            if (masked.any(axis=-1) != (skipped := masked.all(axis=-1))).any():
                terms = self._family.margin_log_prob(block, np.where(y.masked, np.nan, y.values))
            terms = np.where(skipped, 0.0, terms) if skipped.any() else terms
            if y.bounds is not None:
                terms = terms + self._family.log_mass(block, y.bounds)
            yield terms if terms.ndim == 2 else terms.reshape(*terms.shape[:2], -1).sum(axis=-1)

    def cdf(self, y: np.ndarray) -> np.ndarray:
        finite = np.isfinite(y)
        values = (y > 0).astype(float)
        values[finite] = self._cdf(np.where(finite, y, 0.0), finite)
        return np.clip(values, 0, 1)

    def quantile(self, q: float) -> np.ndarray:
        if q in (0, 1):
            return self._bounds[int(q)]
        if not (self._family.has_cdf or self._is_summable.any()):
            return self._samples[math.ceil(q * len(self._samples)) - 1]
        return invert(self._cdf, q, self._guess, self._bounds, discrete=self._family.discrete)

    def limits(self) -> np.ndarray:
        """(2, rows, ...) bounds on the outcome that hold whatever the parameters are."""
        # A count's bounds are data, such as a binomial's total; others may be parameters.
        known = [self._family.discrete or fixed for fixed in self._family.fixed_bounds]
        low, high = self._bounds
        return np.stack([np.where(known[0], low, -np.inf), np.where(known[1], high, np.inf)])

    def sample(self, draws: np.ndarray, keys: np.ndarray, chunk_key: np.ndarray) -> np.ndarray:
        """(len(draws), rows, ...) outcomes. Only `keys` are the same for every chunk."""
        blocks = self._components.fresh_blocks(self._chunk, draws, keys)
        noise = split_key(chunk_key, math.ceil(len(draws) / self._components.block_size))
        values = np.concatenate([self._sample(*pair) for pair in zip(blocks, noise, strict=True)])
        return values.astype(np.int64) if self._family.discrete and values.max() < 2**63 else values

    def _sample(self, block: DrawBlock, key: np.ndarray) -> np.ndarray:
        if block.paths is not None:
            return block.trim(block.paths)
        family = self._family
        if family.has_cdf or not self._is_summable.all() or family.has_sampler:
            return family.sample(block, key)
        low, _ = family.bounds(block)
        left, values = generator(key).random(low.shape), low.copy()
        for p in islice(family.probabilities(block, low), MOST_TERMS):
            left = left - p
            if not (left > 1e-9).any():
                return values
            values += left > 1e-9
        return family.sample(block, key)

    @cached_property
    def _blocks(self) -> list[DrawBlock]:
        return list(self._components.blocks(self._chunk))

    def _each_moments(self) -> Iterable[Moments]:
        # Closed forms are cheaper to work out again than to hold.
        closed = self._family.has_moments
        return map(self._family.moments, self._blocks) if closed else self._moments

    @cached_property
    def _moments(self) -> list[Moments]:
        pairs = zip(self._blocks, self._keys, strict=True)
        return [component_moments(self._family, *pair, self._repeats) for pair in pairs]

    @cached_property
    def _bounds(self) -> tuple[np.ndarray, np.ndarray]:
        if all(self._family.fixed_bounds):
            low, high = self._family.bounds(next(self._components.blocks(self._chunk)))
            return low[0].copy(), high[0].copy()
        lows, highs = zip(*map(self._family.bounds, self._blocks), strict=True)
        return np.concatenate(lows).min(axis=0), np.concatenate(highs).max(axis=0)

    @cached_property
    def _guess(self) -> tuple[np.ndarray, np.ndarray]:
        found = split_variance(map(self._family.moments, self._blocks), 1)
        return found["mean"], found["variance"]

    def _cdf(self, y: np.ndarray, mask: np.ndarray) -> np.ndarray:
        if self._family.has_cdf:
            total = sum(self._family.cdf(block, y, mask).sum(axis=0) for block in self._blocks)
            return np.asarray(total) / self._components.count
        values = np.zeros(y.shape)
        summed = mask & self._is_summable
        if summed.any():
            values, reached = self._summed_cdf(y, summed)
            summed &= reached
        rest = mask & ~summed
        if rest.any():
            values[rest] = (self._samples[:, rest] <= y[rest]).mean(axis=0)
        return values[mask]

    @cached_property
    def _is_summable(self) -> np.ndarray:
        low = self._bounds[0]
        is_far = self._guess[0] - low > self._most_terms
        return np.isfinite(low) & ~is_far & self._family.discrete & self._family.is_scalar

    @cached_property
    def _terms(self) -> list[Iterator[np.ndarray]]:
        return [self._family.probabilities(block, self._bounds[0]) for block in self._blocks]

    def _summed_cdf(self, y: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Sums of probabilities up to y, and where they could be taken that far."""
        needed = np.where(mask, np.floor(y) - self._bounds[0] + 1, 0).clip(0)
        self._sums = sums = self._sums or [np.zeros(y.shape)]
        while not (reached := (needed < len(sums)) | (sums[-1] > 1 - 1e-11)).all():
            if len(sums) > self._most_terms:
                break
            total = sum(next(terms).sum(axis=0) for terms in self._terms)
            sums.append(sums[-1] + total / self._components.count)
        index = np.minimum(needed, len(sums) - 1).astype(int)
        values = np.take_along_axis(np.stack(sums), index[None], axis=0)[0]
        return np.where(y >= self._bounds[1], 1.0, values), reached

    @cached_property
    def _samples(self) -> np.ndarray:
        """Seeded samples, sorted along the first axis."""
        pairs, count = zip(self._blocks, self._keys, strict=True), self._repeats
        values = [np.concatenate(self._family.samples(*pair, count)[:count]) for pair in pairs]
        return np.sort(np.concatenate(values), axis=0)


def log_mean_exp(values: np.ndarray) -> np.ndarray:
    """Log of the mean of `exp(values)` over the first axis."""
    peak = values.max(axis=0)
    peak = np.where(np.isfinite(peak), peak, 0.0)
    with np.errstate(divide="ignore"):
        shifted = values - peak
        return peak + np.log(np.exp(shifted, out=shifted).mean(axis=0))


def pooled_log_mean_exp(blocks: Iterable[np.ndarray]) -> np.ndarray:
    """`log_mean_exp` of the blocks one after another, without holding them all."""
    total, count = np.array(-np.inf), 0
    for block in blocks:
        with np.errstate(invalid="ignore"):
            total = np.logaddexp(total, log_mean_exp(block) + np.log(len(block)))
        count += len(block)
    return total - np.log(count)
