"""Regressions and hierarchies, which are Gaussian given their two scales."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

from benchmarks.generated import statements
from benchmarks.generated.quadrature import POSITIVE, integrate, scipy_prior
from benchmarks.generated.statements import Case, log_uniform

# Rows, groups and inputs. They coincide with each other, and with the six constants.
SIZES = [(24, 6, 1), (12, 0, 3), (6, 6, 1), (30, 3, 3), (6, 0, 6), (40, 8, 2), (12, 4, 4)]


@dataclass(frozen=True)
class Hierarchy:
    """y ~ Normal(effects[group] + x @ slopes, noise), with effects ~ Normal(level, spread).

    The level is the intercept, plus a trend in the groups' own covariate. With no groups, `spread`
    scales the slopes. The second spelling is centred if the first is not.
    """

    rows: int
    groups: int
    inputs: int
    priors: tuple[str, str]
    is_centred: bool
    extras: frozenset[str]

    @classmethod
    def draw(cls, random: np.random.Generator, turn: int) -> Self:
        rows, groups, inputs = SIZES[turn % len(SIZES)]
        priors = str(random.choice(POSITIVE)), str(random.choice(["lognormal", "gamma"]))
        own = {name for name in ("covariate", "new group") if groups and random.random() < 0.5}
        extras = statements.draw_extras(random) | own
        return cls(rows, groups, inputs, priors, bool(random.random() < 0.5), extras)

    def __str__(self) -> str:
        sizes = f"{self.groups} groups", f"{self.inputs} inputs", f"{self.rows} rows"
        form = "centred" if self.is_centred else "non-centred"
        return ", ".join([form, *self.priors, *sizes, *sorted(self.extras)])

    def model(self, respelt: bool) -> Callable[..., None]:
        def varying(name: str, count: int, level: Any, spread: Any) -> Any:
            with numpyro.plate(f"{name} plate", count):
                if self.is_centred != respelt:
                    return numpyro.sample(name, dist.Normal(level, spread))
                standard = numpyro.sample("standard", dist.Normal())
            return numpyro.deterministic(name, level + spread * standard)

        def model(x, constants, seen, group=None, covariate=None, y=None):
            centre, unit, usual_spread, usual_noise, width, slope_unit = constants
            spread, noise = (
                numpyro.sample(name, statements.prior(family, usual, width, respelt))
                for name, family, usual in zip(
                    ("spread", "noise"), self.priors, (usual_spread, usual_noise), strict=True
                )
            )
            level = numpyro.sample("intercept", statements.prior("normal", centre, unit, respelt))
            if "covariate" in self.extras:
                level = level + numpyro.sample("trend", dist.Normal(0, unit)) * covariate
            if self.groups:
                slopes = numpyro.sample("slopes", dist.Normal(0, slope_unit).expand([self.inputs]))
                effects = varying("effects", len(covariate), level, spread)
                level = jax.nn.one_hot(group, len(effects)) @ effects if respelt else effects[group]
            else:
                slopes = varying("slopes", self.inputs, 0.0, spread * slope_unit / unit)
            if "factor" in self.extras:
                statements.penalise(slopes.sum(), slope_unit / 2, respelt)
            if "centred input" in self.extras:
                x = x - x.mean(axis=0)
            mean = level + ((x * slopes).sum(axis=1) if respelt else x @ slopes)
            statements.observe(dist.Normal(mean, noise), y, seen, self.extras, respelt)

        return model

    def case(self, random: np.random.Generator) -> Case:
        unit, x_unit = log_uniform(random, 0.03, 100), log_uniform(random, 0.1, 30)
        centre, width = unit * random.choice([0, 10]) * random.normal(), random.uniform(0.3, 0.7)
        usual = unit * log_uniform(random, 0.1, 2), unit * log_uniform(random, 0.2, 2)
        constants = np.array([centre, unit, *usual, width, unit / x_unit])
        spreads, noises = map(scipy_prior, self.priors, usual, (width, width))
        rows, count = self.rows, self.groups + ("new group" in self.extras)
        # As many new rows as groups, or as inputs.
        total = rows + (count or self.inputs)
        common = random.choice([0, 3]) * random.normal(size=(total, 1)) + random.choice([0, 3])
        x = x_unit * (random.normal(size=(total, self.inputs)) + common)
        group = np.concatenate([np.arange(rows) % max(self.groups, 1), np.arange(count)[::-1]])
        group[self.groups : rows] = random.choice(group[:rows], rows - self.groups)
        covariate = random.normal(size=count)
        seen, weights = statements.draw_weights(random, rows, self.extras)

        # Each quantity is linear in (intercept, trend, slopes, the groups' deviations).
        intercept, trend, *rest = np.eye(2 + self.inputs + count)
        slopes = np.array(rest[: self.inputs])
        maps = {"intercept": intercept, "slopes": slopes}
        shift = x[:rows].mean(axis=0) if "centred input" in self.extras else 0.0
        design = (x - shift) @ slopes + intercept
        if self.groups:
            deviations = np.array(rest[self.inputs :])
            if "covariate" in self.extras:
                maps["trend"], deviations = trend, deviations + np.outer(covariate, trend)
            maps["effects"] = intercept + deviations[: self.groups]
            design += deviations[group]
        maps["new"] = design[rows:]

        def prior_sds(spread: Any) -> np.ndarray:
            slope = (unit if self.groups else spread) / x_unit
            columns = [unit, unit, *[slope] * self.inputs, *[spread] * count]
            return np.stack(np.broadcast_arrays(*columns), axis=-1)

        truth = prior_sds(spreads.rvs(random_state=random)) * random.normal(size=len(intercept))
        errors = noises.rvs(random_state=random) * random.normal(size=rows)
        y = design[:rows] @ truth + errors + 20 * unit * ~seen
        penalty = slopes.sum(axis=0) * ("factor" in self.extras) / (unit / x_unit / 2)

        def conditional(spread: np.ndarray, noise: np.ndarray) -> Any:
            fitted, sds, variance = design[:rows], prior_sds(spread), noise[..., None] ** 2
            gram = (fitted.T * weights) @ fitted / variance[..., None] + np.outer(penalty, penalty)
            outer = sds[..., :, None] * sds[..., None, :]
            precision = np.eye(len(intercept)) + outer * gram
            covariance = outer * np.linalg.inv(precision)
            mean = covariance @ (fitted.T @ (weights * y)) / variance
            squares = ((y - mean @ fitted.T) ** 2 / variance) @ weights + (mean @ penalty) ** 2
            squares += ((mean / sds) ** 2).sum(axis=-1) + np.linalg.slogdet(precision)[1]
            given = {"spread": (spread, 0.0), "noise": (noise, 0.0)}
            for name, linear in maps.items():
                own = ((linear @ covariance) * linear).sum(axis=-1)
                offset = centre * (linear @ intercept)
                given[name] = mean @ linear.T + offset, own + (variance if name == "new" else 0)
            return -squares / 2 - weights.sum() * np.log(noise), given

        exact = integrate(conditional, (spreads, noises), (48, 48))
        data = {"x": x[:rows], "constants": constants, "seen": seen, "y": y + centre}
        new = {"x": x[rows:], "seen": np.ones(total - rows, bool)}
        if not self.groups:
            return Case(data, new, tuple(new), exact, np.zeros(total - rows, bool))
        data |= {"group": group[:rows], "covariate": covariate[: self.groups]}
        new |= {"group": group[rows:], "covariate": covariate}
        return Case(data, new, ("x", "seen", "group"), exact, group[rows:] >= self.groups)
