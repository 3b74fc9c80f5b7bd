"""The ready generalised linear model, and the choice of its likelihood."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from bayesuq._model.arguments import buffers_of, current_buffers
from bayesuq._tabular.table import fold

Likelihood = Literal["normal", "bernoulli", "categorical", "poisson", "negative-binomial"]

_MOST_CLASS_CODES = 20


@dataclass(frozen=True, kw_only=True)
class GLM:
    """A NumPyro model, `model(x, y=None)`, for standardised `x` of shape (rows, features).

    Attributes:
        location: The training target's mean, on the scale of the linear predictor.
        scale: Its standard deviation, for a normal likelihood. With these two as constants the
            parameters are of order one, while `y` stays in its own units.
    """

    likelihood: Likelihood
    num_classes: int = 0
    location: float = 0.0
    scale: float = 1.0

    def __call__(self, x: Any, y: Any = None) -> None:
        location, scale = current_buffers.get() or (self.location, self.scale)
        classes = (self.num_classes,) if self.likelihood == "categorical" else ()
        # Behind a link, one unit per standard deviation of an input is already a strong effect.
        spread = 2.5 if self.likelihood == "normal" else 1.0
        intercept = numpyro.sample("intercept", dist.Normal(0.0, 2.5).expand(classes).to_event())
        coefficients = numpyro.sample(
            "coefficients", dist.Normal(0.0, spread).expand((x.shape[1], *classes)).to_event()
        )
        linear = location + scale * (intercept + x @ coefficients)
        if self.likelihood == "normal":
            noise = numpyro.sample("noise", dist.HalfNormal(1.0))
            outcome = dist.Normal(linear, scale * noise)
        elif self.likelihood == "bernoulli":
            outcome = dist.Bernoulli(logits=linear)
        elif self.likelihood == "categorical":
            outcome = dist.Categorical(logits=linear)
        elif self.likelihood == "poisson":
            outcome = dist.Poisson(jnp.exp(linear))
        else:
            concentration = numpyro.sample("concentration", dist.LogNormal(0.0, 1.5))
            outcome = dist.NegativeBinomial2(jnp.exp(linear), concentration)
        with numpyro.plate("rows", len(x)):
            numpyro.sample("obs", outcome, obs=y)

    def in_own_units(
        self, draws: dict[str, np.ndarray], steps: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Draws with all scaling undone. `steps` (features,) is what one unit of `x` stands for."""
        coefficients = self.scale * draws["coefficients"]
        own = {
            "intercept": self.location + self.scale * draws["intercept"],
            "coefficients": coefficients / (steps if coefficients.ndim == 2 else steps[:, None]),
        }
        return draws | own | ({"noise": self.scale * draws["noise"]} if "noise" in draws else {})


@buffers_of.register
def _buffers_of(model: GLM, arguments: Mapping[str, Any]) -> tuple[np.float64, np.float64]:
    return np.float64(model.location), np.float64(model.scale)


def glm_for(likelihood: Likelihood, y: np.ndarray) -> GLM:
    """The model for the training target `y`: numbers, or class codes from 0."""
    if likelihood == "normal":
        return GLM(likelihood=likelihood, location=float(y.mean()), scale=float(y.std()))
    if likelihood in ("bernoulli", "categorical"):
        return GLM(likelihood=likelihood, num_classes=int(y.max()) + 1)
    return GLM(likelihood=likelihood, location=float(np.log(y.mean())))


def holds_classes(name: str, y: np.ndarray) -> bool:
    """Whether numbers are codes of classes, rather than counts or measurements."""
    values, counts = np.unique(y, return_counts=True)
    if len(values) <= 2:
        return True
    if np.any(values % 1) or re.search(r"\b(counts?|num|number|n)\b", fold(name)):
        return False
    if re.search(r"\b(class|label|category|species|type|digit|cluster)\b", fold(name)):
        return True
    consecutive = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    # Counts thin out towards their largest value; the last class is about as common as any.
    blunt = counts[-1] >= max(0.3 * counts.mean(), 5)
    return bool(consecutive and blunt and len(values) <= _MOST_CLASS_CODES)


def numeric_likelihood(x: np.ndarray, y: np.ndarray) -> tuple[Likelihood, str]:
    """The likelihood for a target of numbers, and why.

    Whole numbers alone make no count. Prices and scores are whole too, and a Poisson likelihood,
    which has no noise to learn, would give them intervals that are far too narrow.
    """
    if np.any(y % 1) or y.min() < 0:
        return "normal", "it holds measurements"
    if y.min() <= y.max() / 4:
        dispersion = _dispersion(x, y)
        # Three standard errors of the statistic for Poisson counts, and never under a quarter.
        margin = max(0.25, 3 * np.sqrt((2 + 1 / y.mean()) / len(y)))
        if abs(np.log(dispersion)) <= np.log1p(margin):
            return "poisson", "it holds counts whose variance matches their mean"
        if dispersion > 1 and np.isin([0, 1, 2], y).sum() >= 2 and np.median(y) < y.mean():
            return "negative-binomial", "it holds counts that vary more than Poisson counts do"
    return "normal", "its whole numbers do not vary as counts do"


def _dispersion(x: np.ndarray, y: np.ndarray) -> float:
    """Pearson's statistic per degree of freedom under a Poisson regression; 1 if that fits."""
    from sklearn.linear_model import PoissonRegressor

    if 2 * x.shape[1] >= len(y):
        return float(y.var() / y.mean())
    # Dividing by the mean keeps the optimiser's tolerance meaningful at any size of count.
    regression = PoissonRegressor(alpha=1 / y.sum() + 1e-6, solver="newton-cholesky")
    rate = y.mean() * regression.fit(x, y / y.mean()).predict(x)
    return float(np.sum((y - rate) ** 2 / rate) / (len(y) - x.shape[1] - 1)) + 1e-12
