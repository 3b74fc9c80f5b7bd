"""A weighted mixture of several models' predictives on the same rows."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import entr, logsumexp

from bayesuq._errors import DataError
from bayesuq._predictive.mixture import WholeMixture
from bayesuq._predictive.predictive import Predictive, as_predictive, mixture_of
from bayesuq._predictive.quantiles import invert
from bayesuq._predictive.regions import Outcomes
from bayesuq._seeds import generator

# Enough draws to follow the weights closely, however few the members have.
_LEAST_DRAWS = 1000


def stack(predictives: Sequence[Any], weights: Any) -> Predictive:
    """The mixture with these weights. Disagreement between its members counts as epistemic."""
    members, shares = [*map(as_predictive, predictives)], np.asarray(weights, float)
    if shares.shape != (len(members),) or not ((shares >= 0).all() and 0 < shares.sum() < np.inf):
        raise DataError(f"weights must be {len(members)} numbers of at least 0; got {weights!r}.")
    mixtures = [*map(mixture_of, members)]
    forms = {(m.kind, m.log_probs.shape if m.kind == "categorical" else m.shape) for m in mixtures}
    if len(forms) > 1:
        raise DataError(
            f"Only predictives of one kind and shape can be mixed; got {sorted(forms)}."
        )
    used = [member for member, share in zip(members, shares, strict=True) if share]
    count = max(_LEAST_DRAWS, *(mixture.num_draws for mixture in mixtures))
    whole = _Stack(used, shares[shares > 0] / shares.sum(), count)
    return Predictive(WholeMixture(whole, mixtures[0].kind, mixtures[0].shape, count))


class _Stack:
    """All rows as one chunk. Each member works through its own chunks."""

    def __init__(self, members: list[Predictive], weights: np.ndarray, num_draws: int) -> None:
        self._members, self._weights, self._num_draws = members, weights, num_draws

    @cached_property
    def log_probs(self) -> np.ndarray:
        return self._log_average(lambda member: mixture_of(member).log_probs)

    def summary(self) -> dict[str, np.ndarray]:
        with np.errstate(invalid="ignore"):
            mean = self._average(lambda member: member.mean)
            between = self._average(lambda member: (member.mean - mean) ** 2)
        between = np.where(np.isinf(mean), np.inf, between)
        parts = [mixture_of(member).summary for member in self._members]
        found = {
            name: np.tensordot(self._weights, [part[name] for part in parts], 1)
            for name in set(parts[0]).intersection(*parts)
        }
        for name in found.keys() & {"variance", "epistemic_variance"}:
            found[name] = found[name] + between
        if "aleatoric_entropy" in found:
            total = entr(np.exp(self.log_probs)).sum(axis=-1)
            found["epistemic_entropy"] = (total - found["aleatoric_entropy"]).clip(0)
        return found

    def means(self) -> np.ndarray:
        return self._by_draw(lambda member: member.means)

    def draw_probs(self) -> np.ndarray:
        return self._by_draw(lambda member: member.draw_probs)

    def log_prob(self, y: Outcomes) -> np.ndarray:
        return self._log_average(
            lambda member: mixture_of(member).collect(lambda chunk, rows: chunk.log_prob(y[rows]))
        )

    def cdf(self, y: np.ndarray) -> np.ndarray:
        return self._average(lambda member: member.cdf(y)).clip(0, 1)

    def quantile(self, q: float) -> np.ndarray:
        each = np.stack([member.quantile(q) for member in self._members])
        low, high = each.min(axis=0), each.max(axis=0)
        if q in (0, 1):
            return high if q else low
        guess = np.tensordot(self._weights, each, 1), (high - low) ** 2 / 100
        discrete = self._members[0].kind != "continuous"
        return invert(lambda y, mask: self.cdf(y)[mask], q, guess, (low, high), discrete=discrete)

    def limits(self) -> np.ndarray:
        lows, highs = np.stack([mixture_of(member).limits for member in self._members], axis=1)
        return np.stack([lows.min(axis=0), highs.max(axis=0)])

    def sample(self, draws: np.ndarray, keys: np.ndarray, chunk_key: np.ndarray) -> np.ndarray:
        stream = generator(keys[0])
        owners = stream.permutation(self._owners(len(draws), stream.random()))
        parts = [
            member.sample(int(count), seed=int(keys[0, 0]) + index)
            for index, (member, count) in enumerate(
                zip(self._members, np.bincount(owners), strict=False)
            )
            if count
        ]
        return np.concatenate(parts)[np.argsort(np.argsort(owners, kind="stable"))]

    def _owners(self, count: int, offset: float) -> np.ndarray:
        """The member behind each of `count` draws, in order, as near to the weights as can be."""
        return np.searchsorted(self._weights.cumsum()[:-1], (np.arange(count) + offset) / count)

    def _by_draw(self, read: Callable[[Predictive], np.ndarray]) -> np.ndarray:
        counts, parts = np.bincount(self._owners(self._num_draws, 0.5)).tolist(), []
        for member, count in zip(self._members, counts, strict=False):
            values = read(member)
            parts.append(values[np.arange(count) * len(values) // max(count, 1)])
        return np.concatenate(parts)[:, None]

    def _average(self, read: Callable[[Predictive], np.ndarray]) -> np.ndarray:
        return np.tensordot(self._weights, [*map(read, self._members)], 1)

    def _log_average(self, read: Callable[[Predictive], np.ndarray]) -> np.ndarray:
        logs = np.stack([*map(read, self._members)], axis=-1)
        return logsumexp(logs, axis=-1, b=self._weights)
