"""The mixture over draws for categorical targets."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from scipy.special import entr

from bayesuq._predictive.components import Components
from bayesuq._predictive.numbers import log_mean_exp, pooled_log_mean_exp
from bayesuq._predictive.regions import Outcomes, pick
from bayesuq._predictive.variance import over_draws, over_replicates, split_variance
from bayesuq._seeds import generator


class Labels:
    """Rows of which only the log probabilities, (rows, ..., classes), are known."""

    def __init__(self, log_probs: np.ndarray) -> None:
        self._log_probs = log_probs

    @cached_property
    def log_probs(self) -> np.ndarray:
        return self._log_probs

    def summary(self) -> dict[str, np.ndarray]:
        return dict(zip(("mean", "variance"), _moments(np.exp(self.log_probs)), strict=True))

    def log_prob(self, y: Outcomes) -> np.ndarray:
        terms = np.where(y.masked, 0.0, pick(self.log_probs, y.values.astype(np.intp)))
        return terms.reshape(len(terms), -1).sum(axis=1)

    def cdf(self, y: np.ndarray) -> np.ndarray:
        below = np.arange(self.log_probs.shape[-1]) <= y[..., None]
        return (np.exp(self.log_probs) * below).sum(axis=-1).clip(0, 1)

    def quantile(self, q: float) -> np.ndarray:
        cumulative = np.exp(self.log_probs).cumsum(axis=-1)
        return (cumulative[..., :-1] < q * (1 - 1e-12)).sum(axis=-1).astype(float)

    def limits(self) -> np.ndarray:
        *shape, classes = self.log_probs.shape
        return np.stack([np.zeros(shape), np.full(shape, classes - 1.0)])

    def sample(self, draws: np.ndarray, keys: np.ndarray, chunk_key: np.ndarray) -> np.ndarray:
        stream, probs = generator(chunk_key), np.exp(self.log_probs)
        return np.stack([_choose(probs, stream) for _ in draws])


class LabelMixture(Labels):
    """One chunk of rows. Blocks are streamed, since draws by classes can be large."""

    def __init__(self, components: Components, chunk: slice) -> None:
        self.components, self.chunk = components, chunk

    @cached_property
    def log_probs(self) -> np.ndarray:
        """(rows, ..., classes), finite even where the probability underflows."""
        blocks = self.components.blocks(self.chunk)
        return normalise(pooled_log_mean_exp(block.trim(block.content) for block in blocks))

    def _adjust(self, probs: np.ndarray) -> np.ndarray:
        """Each component's probabilities as this mixture holds them."""
        return probs / probs.sum(axis=-1, keepdims=True)

    def component_probs(self) -> Iterator[np.ndarray]:
        """(components, rows, ..., classes), a block at a time."""
        for block in self.components.blocks(self.chunk):
            yield self._adjust(np.exp(block.trim(block.content)))

    def summary(self) -> dict[str, np.ndarray]:
        replicates = self.components.repeats.replicates
        moments = []

        def recording() -> Iterator[np.ndarray]:
            for probs in self.component_probs():
                moments.append(_moments(probs))
                yield probs

        entropy = np.zeros(())
        for probs, spread in over_replicates(recording(), replicates):
            terms = entr(probs.clip(0))
            if replicates > 1:  # an average of a few replicates has too little entropy
                terms = terms + spread / (2 * replicates * probs.clip(1e-12))
            entropy = entropy + terms.sum(axis=(0, -1))
        total = entr(np.exp(self.log_probs)).sum(axis=-1)
        aleatoric = np.minimum(entropy * replicates / self.components.count, total)
        entropies = {"aleatoric_entropy": aleatoric, "epistemic_entropy": total - aleatoric}
        return split_variance(moments, replicates) | entropies

    def means(self) -> np.ndarray:
        means = (probs @ np.arange(probs.shape[-1]) for probs in self.component_probs())
        return over_draws(means, *self.components.repeats)

    def draw_probs(self) -> np.ndarray:
        return over_draws(self.component_probs(), *self.components.repeats)

    def log_prob(self, y: Outcomes) -> np.ndarray:
        if y.values.ndim == 1:
            return super().log_prob(y)
        # A row's labels are independent within a component, but not in the mixture.
        return log_mean_exp(self.component_log_probs(y))

    def component_log_probs(self, y: Outcomes) -> np.ndarray:
        """(components, rows)."""
        labels = y.values.astype(np.intp)[None]
        with np.errstate(divide="ignore"):
            terms = np.log(np.concatenate([pick(p, labels) for p in self.component_probs()]))
        return np.where(y.masked, 0.0, terms).reshape(*terms.shape[:2], -1).sum(axis=-1)

    def sample(self, draws: np.ndarray, keys: np.ndarray, chunk_key: np.ndarray) -> np.ndarray:
        stream, blocks = generator(chunk_key), self.components.fresh_blocks(self.chunk, draws, keys)
        if self.components.rows.has_paths:
            return np.concatenate([block.trim(block.paths) for block in blocks]).astype(int)
        each = (self._adjust(np.exp(block.trim(block.content))) for block in blocks)
        return np.concatenate([_choose(probs, stream) for probs in each])


def _moments(probs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    labels = np.arange(probs.shape[-1], dtype=float)
    mean = probs @ labels
    return mean, (probs @ labels**2 - mean**2).clip(0)


def _choose(probs: np.ndarray, stream: np.random.Generator) -> np.ndarray:
    return (probs.cumsum(axis=-1)[..., :-1] <= stream.random((*probs.shape[:-1], 1))).sum(axis=-1)


def normalise(logits: np.ndarray) -> np.ndarray:
    """Log probabilities from logits, along the last axis."""
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
