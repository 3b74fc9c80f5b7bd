"""Predictions made by other libraries, checked and read as a chunk of rows is."""

from typing import Any

import numpy as np

from bayesuq._errors import DataError, InferenceError
from bayesuq._predictive.regions import Outcomes

_SPLITS = ("aleatoric_variance", "epistemic_variance")


def required(predictive: Any, name: str, purpose: str) -> Any:
    """An attribute of any predictive, or a refusal that says what needs it."""
    if not hasattr(predictive, name):
        raise DataError(
            f"{purpose} needs the predictive's `{name}`, and the {type(predictive).__name__} that "
            "predict returned has none. Add it, as bq.Predictive defines it."
        )
    return getattr(predictive, name)


def checked_kind(predictive: Any) -> Any:
    kind = required(predictive, "kind", "bayesuq")
    if kind not in ("continuous", "count", "categorical"):
        raise DataError(
            f"A predictive's kind must be 'continuous', 'count' or 'categorical'; got {kind!r}."
        )
    return kind


def checked_probs(predictive: Any) -> np.ndarray:
    """(rows, ..., classes) the class probabilities of any predictive."""
    probs = np.asarray(required(predictive, "probs", "A categorical target"), float)
    if not np.isfinite(probs).all():
        row = np.argwhere(~np.isfinite(probs))[0, 0]
        raise InferenceError(f"The probabilities of row {row} are not finite. Check the predictor.")
    if probs.ndim < 2:
        raise DataError(
            f"probs has shape {probs.shape}, not (rows, classes). For two classes, pass "
            "np.stack([1 - p, p], axis=1)."
        )
    # The allowance is for probabilities that were rounded, or kept in half precision.
    wrong = (probs.min(axis=-1) < 0) | (abs(probs.sum(axis=-1) - 1) > 0.02)
    if wrong.any():
        raise DataError(
            f"probs in row {np.argwhere(wrong)[0, 0]} are not probabilities that add up to 1. If "
            "they are logits or log probabilities, pass scipy.special.softmax(logits, axis=-1)."
        )
    return probs


class OutsideNumbers:
    """All rows of a numeric predictive, each of whose members is optional except `mean`."""

    def __init__(self, predictive: Any) -> None:
        self._predictive = predictive
        self.mean = np.asarray(required(predictive, "mean", "A numeric target"), float)

    def summary(self) -> dict[str, np.ndarray]:
        given = self._predictive
        found = {name: getattr(given, name) for name in _SPLITS if hasattr(given, name)}
        found |= {"variance": np.square(given.std)} if hasattr(given, "std") else {}
        shape = self.mean.shape
        return {"mean": self.mean} | {n: np.broadcast_to(v, shape) for n, v in found.items()}

    def means(self) -> np.ndarray:
        return np.asarray(required(self._predictive, "means", "This"), float)[:, None]

    def log_prob(self, y: Outcomes) -> np.ndarray:
        if y.masked.ndim > 1 and (y.masked.any(axis=1) != y.masked.all(axis=1)).any():
            raise DataError("Another library's log_prob cannot leave out part of a row. Drop it.")
        values = np.where(y.masked, self.mean, y.values)
        found = self._call("log_prob", "A log density", values, shape=(len(values),))
        found = np.where(y.masked.reshape(len(values), -1).any(axis=1), 0.0, found)
        if y.bounds is None:
            return found
        with np.errstate(divide="ignore"):
            return found + np.log(self.cdf(y.bounds[1]) - self.cdf(y.bounds[0]))

    def cdf(self, y: np.ndarray) -> np.ndarray:
        return self._call("cdf", "A CDF", y, shape=y.shape)

    def quantile(self, q: float) -> np.ndarray:
        return self._call("quantile", "An interval", q, shape=self.mean.shape)

    def limits(self) -> np.ndarray:
        return np.multiply.outer([-np.inf, np.inf], np.ones(self.mean.shape))

    def sample(self, draws: np.ndarray, keys: np.ndarray, chunk_key: np.ndarray) -> np.ndarray:
        sample = required(self._predictive, "sample", "Sampling")
        return np.asarray(sample(len(draws), seed=int(chunk_key[0])))

    def _call(self, name: str, purpose: str, argument: Any, shape: tuple[int, ...]) -> np.ndarray:
        found = np.asarray(required(self._predictive, name, purpose)(argument), float)
        if found.shape != shape:
            raise DataError(f"The predictive's {name} gave shape {found.shape}; expected {shape}.")
        return found
