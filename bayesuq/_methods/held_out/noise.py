"""Read and set a network's noise, whether it is a site of its own or the output of a head."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize

from bayesuq._methods.held_out.folds import training_batch
from bayesuq._methods.optimising.perturbations import location_scale
from bayesuq._methods.optimising.scales import survey
from bayesuq._model.bound import BoundModel

NUM_ROWS = 256
_MAX_EVALUATIONS = 60


def noise_coordinates(bound: BoundModel, position: np.ndarray) -> np.ndarray:
    """(size,) true on the coordinates that move the rows' scale, and not their location."""
    found = survey(bound, position)
    return (np.nan_to_num(found.noise_slope) != 0) & (found.mean_slope == 0)


def by_value(bound: BoundModel, position: Any, batch: Any, read: Callable[[Any], Any]) -> Any:
    """(rows, outputs) what `read` gives of each distribution with a location and a scale."""
    sites = bound.sites(position, batch)
    parts = [
        jnp.broadcast_to(read(family), site.log_prob.shape)
        for site in (sites[name] for name in bound.structure.row_sites)
        if (family := location_scale(site))
    ]
    return jnp.hstack([part.reshape(len(part), -1) for part in parts])


def _gap(bound: BoundModel, position: Any, wanted: Any, batch: Any) -> tuple[Any, Any]:
    """The mean squared gap to the log scales `wanted`, those that it has, and the gradient."""

    def gap(point: jax.Array) -> tuple[jax.Array, jax.Array]:
        found = by_value(bound, point, batch, lambda family: jnp.log(family.scale))
        return jnp.sum((found - wanted) ** 2) / len(found), found

    return jax.value_and_grad(gap, has_aux=True)(position)


class Noise:
    """The noise of one network, as it is on some of its training rows.

    Attributes:
        levels: (outputs,) the mean log scale of each value in a row.
    """

    def __init__(self, bound: BoundModel, position: np.ndarray) -> None:
        self._bound, self._position = bound, position
        self._batch = training_batch(bound, NUM_ROWS)
        self._log_scales = self._evaluate(position, np.zeros(()))[0][1].astype(float)
        self.levels = self._log_scales.mean(axis=0)

    def _evaluate(self, position: np.ndarray, wanted: np.ndarray) -> Any:
        dtype = self._bound.dtype
        inputs = (position.astype(dtype), wanted.astype(dtype), self._batch)
        return self._bound.compile(_gap, *inputs, quick=True).numpy(*inputs)

    def moved(self, coordinates: np.ndarray, levels: np.ndarray, variation: float) -> np.ndarray:
        """The position (size,) with these `levels`, and this share of the variation between rows.

        Only the `coordinates`, a mask, change.
        """
        wanted = levels + variation * (self._log_scales - self.levels)
        position = self._position.astype(float)

        def gap(values: np.ndarray) -> tuple[float, np.ndarray]:
            position[coordinates] = values
            (value, _), gradient = self._evaluate(position, wanted)
            return float(value), gradient[coordinates].astype(float)

        options = {"maxfun": _MAX_EVALUATIONS, "ftol": 1e-7}
        found = minimize(gap, position[coordinates], jac=True, method="L-BFGS-B", options=options)
        position[coordinates] = found.x
        return position
