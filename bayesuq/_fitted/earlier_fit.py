"""An earlier fit's draws, as positions for a new fit to start from."""

from typing import Any

import numpy as np

from bayesuq._diagnostics.densities import log_densities
from bayesuq._errors import DataError
from bayesuq._fitted.posterior import Posterior
from bayesuq._methods.base import Method
from bayesuq._model.bound import BoundModel
from bayesuq._model.evaluation import at_positions
from bayesuq._model.source import Batch
from bayesuq._rewriting.discrete import summed_out

_MAX_DRAWS = 4000


def start_positions(start: Posterior, bound: BoundModel, method: Method) -> np.ndarray:
    """Those at which the model has a density, (count, size), without any discrete latents.

    Sites are matched by name, so the earlier fit may be of other data, or have other priors.
    """
    if not isinstance(start, Posterior):
        raise DataError(f"start must be a posterior from bq.fit; got a {type(start).__name__}.")
    if bound.treatment.train_stochastically and method.name != "smc":
        raise DataError(
            f"On a network, {method.name} cannot take start=. Leave it out; to begin at trained "
            "weights, pass the trained module to bq.Network."
        )
    inner, values = summed_out(bound), {}
    for name in inner.layout:
        draws, shape = start.draws.get(name), inner.structure.sites[name].shape
        if draws is not None:
            draws = np.asarray(draws[:: -(-len(draws) // _MAX_DRAWS)])
            # smc fits its first distribution to the draws, which copies would leave with no width.
            draws = draws if method.name == "smc" else _grown(draws, shape)
        if draws is None or draws.shape[1:] != shape:
            found = "no such site" if draws is None else f"the shape {draws.shape[1:]}"
            raise DataError(
                f"The model's site {name!r} has the shape {shape}, but start has {found}. Pass a "
                "fit with the same latent sites, or leave start out."
            )
        values[name] = draws
    positions = at_positions(inner, _unconstrained, values, quick=True)
    positions = positions[np.isfinite(positions).all(axis=1)]
    if len(positions):
        positions = positions[np.isfinite(log_densities(inner, positions))]
    if not len(positions):
        raise DataError("The model has no density at any draw of start. Leave start out.")
    return positions


def _grown(draws: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """With the last step or group repeated, where the first axis has grown."""
    if draws.ndim < 2 or draws.shape[2:] != shape[1:] or not shape or draws.shape[1] >= shape[0]:
        return draws
    return draws[:, np.minimum(np.arange(shape[0]), draws.shape[1] - 1)]


def _unconstrained(bound: BoundModel, values: dict[str, Any], data: Batch) -> Any:
    return bound.unconstrain(values, data)
