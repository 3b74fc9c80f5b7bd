"""What the generated models share. Each statement has two spellings that mean the same."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers

from benchmarks.generated.quadrature import Moments

TEMPERING = 0.5


@dataclass(frozen=True)
class Case:
    """One model: a structure's constants and data.

    Attributes:
        new: The arguments for new rows.
        per_row: Those of them that have an entry per row.
        exact: The posterior moments of each site, and of the new rows' outcomes under "new".
        is_random: (new rows,) whether a prediction draws a new group's effect.
    """

    data: dict[str, Any]
    new: dict[str, Any]
    per_row: tuple[str, ...]
    exact: dict[str, Moments]
    is_random: np.ndarray


def prior(family: str, centre: Any, width: Any, respelt: bool) -> dist.Distribution:
    """The same families as `scipy_prior`."""
    match family, respelt:
        case "normal", False:
            return dist.Normal(centre, width)
        case "normal", True:
            shift = dist.transforms.AffineTransform(centre, width)
            return dist.TransformedDistribution(dist.Normal(), shift)
        case "student", _:
            return dist.StudentT(6, centre, width)
        case "uniform", _:
            return dist.Uniform(centre - 2 * width, centre + 2 * width)
        case "lognormal", False:
            return dist.LogNormal(jnp.log(centre), width)
        case "lognormal", True:
            base = dist.Normal(jnp.log(centre), width)
            return dist.TransformedDistribution(base, dist.transforms.ExpTransform())
        case "gamma", _:
            return dist.Gamma(width**-2, width**-2 / centre)
        case "half_normal", False:
            return dist.HalfNormal(centre)
    return dist.TruncatedNormal(0.0, centre, low=0.0)


def penalise(value: Any, width: Any, respelt: bool) -> None:
    if respelt:
        numpyro.sample("penalty", dist.Normal(value, width), obs=0.0)
    else:
        numpyro.factor("penalty", -((value / width) ** 2) / 2)


def observe(likelihood: Any, y: Any, seen: Any, extras: frozenset[str], respelt: bool) -> None:
    with ExitStack() as stack:
        if not respelt:
            stack.enter_context(numpyro.plate("rows", likelihood.batch_shape[0]))
        if "tempered" in extras:
            stack.enter_context(handlers.scale(scale=TEMPERING))
        if "mask" in extras and respelt:
            likelihood = likelihood.mask(seen)
        elif "mask" in extras:
            stack.enter_context(handlers.mask(mask=seen))
        numpyro.sample("obs", likelihood, obs=y)


def draw_extras(random: np.random.Generator) -> frozenset[str]:
    chances = {"mask": 0.4, "factor": 0.35, "tempered": 0.15, "centred input": 0.2}
    return frozenset(name for name, chance in chances.items() if random.random() < chance)


def draw_weights(
    random: np.random.Generator, rows: int, extras: frozenset[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Which rows are seen, and the multiplier of each row's log likelihood."""
    seen = np.ones(rows, bool)
    if "mask" in extras:
        seen[random.choice(rows, random.integers(1, rows // 3 + 1), replace=False)] = False
    return seen, seen * (TEMPERING if "tempered" in extras else 1.0)


def log_uniform(random: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(random.uniform(np.log(low), np.log(high))))
