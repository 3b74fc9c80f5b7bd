"""The model's log density at many positions, by one program that all the checks share."""

from typing import Any

import numpy as np
from jax.errors import JaxRuntimeError

from bayesuq._model.bound import BoundModel
from bayesuq._model.evaluation import at_positions


def density_and_latents(bound: BoundModel, position: Any, data: Any) -> tuple[Any, ...]:
    """The log density, its Jacobian term, and the values of the bounded latent sites."""
    sites = bound.sites(position, data)
    bounded = [sites[name].value.ravel() for name in bound.layout if sites[name].is_bounded]
    terms = bound.add_up(sites)
    return sum(terms), terms.jacobian, bounded


def log_densities(bound: BoundModel, positions: np.ndarray, temperature: float = 1) -> np.ndarray:
    """At `positions` (count, size): (count,), and minus infinity where the model is undefined."""
    try:
        log_p, jacobian, _ = at_positions(bound, density_and_latents, positions)
    except JaxRuntimeError:  # A model that solves equations may raise where they have no solution.
        return np.full(len(positions), -np.inf)
    with np.errstate(invalid="ignore"):
        tempered = (log_p.astype(float) - jacobian) / temperature + jacobian
    return np.where(np.isfinite(tempered), tempered, -np.inf)
