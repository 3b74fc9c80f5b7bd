"""Curves with two parameters, many of whose posteriors have several modes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import special

from benchmarks.generated import statements
from benchmarks.generated.quadrature import POSITIVE, REAL, integrate, scipy_prior
from benchmarks.generated.statements import Case, log_uniform


class Link(NamedTuple):
    """A function of (NumPy or JAX, a, b, x), all of about unit size, and the priors it takes."""

    function: Callable[..., Any]
    first: tuple[str, ...] = REAL
    second: tuple[str, ...] = REAL
    points: int = 128


LINKS = {
    "line": Link(lambda xp, a, b, x: a + b * x),
    "square": Link(lambda xp, a, b, x: 2 * a**2 + b * x, points=256),
    "sine": Link(lambda xp, a, b, x: b * xp.sin(5 * x / a), ("lognormal",), POSITIVE, 2048),
    "product": Link(lambda xp, a, b, x: a * b * x),
    "decay": Link(lambda xp, a, b, x: 2 * b * xp.exp(-a * xp.abs(x)), POSITIVE, POSITIVE),
    "knot": Link(lambda xp, a, b, x: 2 * b * xp.maximum(x - a, 0)),
    "tanh": Link(lambda xp, a, b, x: 2 * b * xp.tanh(a * x)),
    "bump": Link(lambda xp, a, b, x: 2 * b * xp.exp(-4 * (x - a) ** 2), REAL, POSITIVE, 256),
}
LIKELIHOODS = ("normal", "normal", "logarithm", "student", "poisson", "bernoulli")


@dataclass(frozen=True)
class Curve:
    """y ~ likelihood(link(a, b, x)), with a and b in random units."""

    link: str
    priors: tuple[str, str]
    likelihood: str
    rows: int
    extras: frozenset[str]

    @classmethod
    def draw(cls, random: np.random.Generator, turn: int) -> Self:
        name = list(LINKS)[turn % len(LINKS)]
        priors = str(random.choice(LINKS[name].first)), str(random.choice(LINKS[name].second))
        # There are as many constants as the fewest rows.
        rows = int(random.choice([10, 30]))
        likelihood = str(random.choice(LIKELIHOODS))
        return cls(name, priors, likelihood, rows, statements.draw_extras(random))

    def __str__(self) -> str:
        words = [self.link, *self.priors, self.likelihood, f"{self.rows} rows"]
        return ", ".join([*words, *sorted(self.extras)])

    def model(self, respelt: bool) -> Callable[..., None]:
        def model(x, constants, seen, y=None):
            a, b = (
                numpyro.sample(name, statements.prior(family, *constants[at : at + 2], respelt))
                for name, family, at in zip("ab", self.priors, (0, 4), strict=True)
            )
            a, b, noise = *_standardised(a, b, constants), constants[8]
            if "factor" in self.extras:
                statements.penalise(a - b, constants[9], respelt)
            if "centred input" in self.extras:
                x = x - (x.sum() / len(x) if respelt else x.mean())
            curve = LINKS[self.link].function(jnp, a, b, x)
            if self.likelihood == "logarithm" and y is not None:
                y = jnp.log(y)
            likelihood = {
                "student": lambda: dist.StudentT(4, curve, noise),
                "poisson": lambda: dist.Poisson(_rate(jnp, curve)),
                "bernoulli": lambda: dist.Bernoulli(logits=curve),
            }.get(self.likelihood, lambda: dist.Normal(curve, noise))()
            statements.observe(likelihood, y, seen, self.extras, respelt)

        return model

    def case(self, random: np.random.Generator) -> Case:
        own = [_draw_constants(random, family) for family in self.priors]
        noise, slack = log_uniform(random, 0.2, 1.5), random.uniform(0.7, 2)
        constants = np.array([*own[0], *own[1], noise, slack])
        first, second = (
            scipy_prior(family, *each[:2]) for family, each in zip(self.priors, own, strict=True)
        )
        x, new_x = np.split(random.uniform(-2, 2, self.rows + 3) + random.normal(), [self.rows])
        shift = x.mean() if "centred input" in self.extras else 0.0
        seen, weights = statements.draw_weights(random, self.rows, self.extras)

        def curve(a: Any, b: Any, x: Any) -> np.ndarray:
            return LINKS[self.link].function(np, *_standardised(a, b, constants), x - shift)

        truth = first.rvs(random_state=random), second.rvs(random_state=random)
        y = self._simulate(random, curve(*truth, x), noise)
        y = np.where(seen, y, 1 if self.likelihood == "bernoulli" else y + 20)

        def conditional(a: np.ndarray, b: np.ndarray) -> Any:
            total = sum(
                weight * self._log_likelihood(curve(a, b, at), value, noise)
                for at, value, weight in zip(x, y, weights, strict=True)
                if weight
            )
            if "factor" in self.extras:
                total = total - (np.subtract(*_standardised(a, b, constants)) / slack) ** 2 / 2
            new = self._moments(curve(a[..., None], b[..., None], new_x), noise)
            return total, {"a": (a, 0.0), "b": (b, 0.0), "new": new}

        exact = integrate(conditional, (first, second), (LINKS[self.link].points, 64))
        y = np.exp(y) if self.likelihood == "logarithm" else y
        data = {"x": x, "constants": constants, "seen": seen, "y": y}
        new = {"x": new_x, "seen": np.ones(3, bool)}
        return Case(data, new, tuple(new), exact, np.zeros(3, bool))

    def _simulate(self, random: np.random.Generator, curve: np.ndarray, noise: float) -> Any:
        if self.likelihood == "poisson":
            return random.poisson(_rate(np, curve))
        if self.likelihood == "bernoulli":
            return random.binomial(1, special.expit(curve))
        # Wilder than the model allows, so that outliers pull modes apart.
        freedom = 2 if self.likelihood == "student" else 1e6
        return curve + noise * random.standard_t(freedom, len(curve))

    def _log_likelihood(self, curve: np.ndarray, y: float, noise: float) -> np.ndarray:
        """Up to a constant."""
        if self.likelihood == "poisson":
            rate = _rate(np, curve)
            return y * np.log(rate) - rate
        if self.likelihood == "bernoulli":
            return special.log_expit((2 * y - 1) * curve)
        squares = ((y - curve) / noise) ** 2
        return -2.5 * np.log1p(squares / 4) if self.likelihood == "student" else -squares / 2

    def _moments(self, curve: np.ndarray, noise: float) -> tuple[Any, Any]:
        if self.likelihood == "poisson":
            return _rate(np, curve), _rate(np, curve)
        if self.likelihood == "bernoulli":
            return special.expit(curve), special.expit(curve) * special.expit(-curve)
        return curve, noise**2 * (2 if self.likelihood == "student" else 1)


def _draw_constants(random: np.random.Generator, family: str) -> list[float]:
    """The prior's centre and width, and the origin and unit that the link measures from."""
    unit = log_uniform(random, 0.03, 30)
    if family in POSITIVE:
        return [unit, random.uniform(0.3, 0.9), 0.0, unit]
    centre = unit * random.choice([0, 3, 30]) * random.normal()
    # With no offset, the modes of an even link weigh the same.
    return [centre, unit, centre + unit * random.choice([0, 0.7]) * random.normal(), unit]


def _standardised(a: Any, b: Any, constants: Any) -> tuple[Any, Any]:
    return (a - constants[2]) / constants[3], (b - constants[6]) / constants[7]


def _rate(xp: Any, curve: Any) -> Any:
    return 0.1 + 3 * xp.logaddexp(0, curve)
