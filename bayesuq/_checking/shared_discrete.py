"""Each row's likelihood given the other rows, with the discrete latents that they share summed out.

One detection proves that a site is occupied, so no weights on the drawn values could leave it out.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._errors import UnsupportedModelError
from bayesuq._model.bound import BoundModel
from bayesuq._model.sites import Site
from bayesuq._model.source import Batch
from bayesuq._posterior.observations import unscaled_log_prob
from bayesuq._rewriting.discrete import at_assignments, elimination_of

# A value that a row rules out keeps so little weight, in nats, which leaving the row out restores.
_RULED_OUT = 300.0


def summed_terms(inner: BoundModel, position: Any, data: Batch, target: str) -> list[Any]:
    """Two arrays (rows,): the log likelihood, and the row's term in the fit. In float64 only.

    `inner` is a model that `summed_out` made.
    """
    elimination = elimination_of(inner)

    def read(sites: dict[str, Site]) -> Any:
        terms = {name: sites[name].log_prob for name in elimination.units}
        return terms, unscaled_log_prob(sites[target])

    terms, plain = at_assignments(inner, position, data, read)
    terms[target] = jnp.maximum(terms[target], terms[target].max(axis=0) - _RULED_OUT)
    table = elimination.table(terms, elimination.num_units)
    # The gradient of the log total is each unit's posterior over the assignments.
    chances = jax.grad(elimination.log_total)(table).reshape(len(table), -1)
    chances = chances[_unit_of_row(elimination.units[target], target)].T
    term, plain = (each.reshape(*each.shape[:2], -1).sum(axis=2) for each in (terms[target], plain))
    without = jnp.log(chances) - term
    total = jax.nn.logsumexp(without, axis=0)
    weights = 1.0 if data.weights is None else data.weights
    return [jax.nn.logsumexp(without + plain, axis=0) - total, -total * weights]


def _unit_of_row(units: np.ndarray | None, target: str) -> Any:
    if units is None:
        return slice(None)
    units = units.reshape(len(units), -1)
    if np.ptp(units, axis=1).any():
        raise UnsupportedModelError(
            f"Cannot leave single rows out, since a row of {target!r} reads several discrete "
            "latents that other rows share. Put their axis first, or use bq.cross_validate."
        )
    return units[:, 0]
