"""A model whose posterior is known, and methods that are wrong in known ways."""

from dataclasses import dataclass

import numpy as np
import numpyro
import numpyro.distributions as dist

from bayesuq._diagnostics.verdict import Check
from bayesuq._methods.base import Approximation, Method
from bayesuq._methods.density_checks import Checked

NOISE = 0.5


def line(x, y=None):
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([2]).to_event(1))
    numpyro.sample("obs", dist.Normal(beta[0] + beta[1] * x, NOISE), obs=y)


def line_rows(count, seed, shift=0.0):
    random = np.random.default_rng(seed)
    x = random.normal(shift, 1, count)
    return {"x": x, "y": 1 + 2 * x + 0.1 * shift * x**2 + random.normal(0, NOISE, count)}


def line_posterior(data):
    design = np.column_stack([np.ones(len(data["x"])), data["x"]])
    covariance = np.linalg.inv(design.T @ design / NOISE**2 + np.eye(2) / 100)
    return covariance @ design.T @ data["y"] / NOISE**2, covariance


TRAIN, TEST, CALIBRATION = line_rows(40, 0), line_rows(100, 1), line_rows(100, 2)
MEAN, COVARIANCE = line_posterior(TRAIN)


@dataclass(frozen=True, kw_only=True)
class Exact(Method):
    """The posterior of `line` on TRAIN, moved by `shift` sds and widened by `spread`."""

    shift: float = 0.0
    spread: float = 1.0
    num_draws: int = 1000
    passes: bool = True

    def run(self, problem, key):
        centre = MEAN + self.shift * np.sqrt(np.diag(COVARIANCE))
        draws = np.random.default_rng(key).multivariate_normal(
            centre, self.spread**2 * COVARIANCE, (1, self.num_draws)
        )
        check = Check("exact", 0, 0, self.passes, "It is wrong. Use another.", certifies=True)
        return Approximation(draws, checks=(check,))


@dataclass(frozen=True, kw_only=True)
class Ball(Method):
    """Normal draws in any model's unconstrained space, vouched for whatever they are."""

    centre: float = 0.0
    spread: float = 0.1
    markov: bool = False

    def run(self, problem, key):
        draws = np.random.default_rng(key).normal(self.centre, self.spread, (2, 500, problem.size))
        check = Check("ball", 0, 0, True, certifies=True)
        return Checked(draws, markov=self.markov, checks=(check,))


@dataclass(frozen=True, kw_only=True)
class Gaussian(Method):
    """The exact posterior of any model whose log density is quadratic, widened by `spread`."""

    spread: float = 1.0
    passes: bool = True

    def run(self, problem, key):
        points = np.vstack([np.zeros(problem.size), np.eye(problem.size)])
        at_origin, *others = (problem.value_and_grad(point)[1] for point in points)
        covariance = np.linalg.inv(at_origin - np.array(others))
        draws = np.random.default_rng(key).multivariate_normal(
            covariance @ at_origin, self.spread**2 * covariance, (1, 4000), tol=1e-5
        )
        check = Check("exact", 0, 0, self.passes, "It is wrong. Use another.", certifies=True)
        return Approximation(draws, checks=(check,))


class Broken(Method):
    def run(self, problem, key):
        raise ZeroDivisionError("<b>boom</b>")


class MustNotRun(Method):
    def run(self, problem, key):
        raise SystemExit("A fit began although the call holds a mistake.")


def classifier(x, y=None):
    weights = numpyro.sample("weights", dist.Normal(0, 1).expand([3]).to_event(1))
    numpyro.sample("obs", dist.Categorical(logits=x[:, None] * weights * np.arange(3)), obs=y)


def classifier_rows(count, seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=count)
    return {"x": x, "y": (x[:, None] * np.arange(3) + random.gumbel(size=(count, 3))).argmax(1)}
