"""The observed sites on the training rows: their values, log likelihoods and replicates."""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from bayesuq._errors import DataError
from bayesuq._families.censoring import with_bounds
from bayesuq._families.wrappers import scorable
from bayesuq._jaxpr.origins import names
from bayesuq._model.bound import BoundModel
from bayesuq._model.evaluation import at_positions
from bayesuq._model.sites import Site, per_row
from bayesuq._model.source import Batch
from bayesuq._posterior.draws import Draws, sites_at_draw


@dataclass(frozen=True, eq=False)
class Observation:
    """An observed site's value, and which elements of its batch are unmasked and uncensored."""

    value: np.ndarray
    counted: np.ndarray
    exact: np.ndarray

    @property
    def rows(self) -> np.ndarray | None:
        """The entries of its first axis that count, or `None` if all do."""
        if self.counted.ndim == 0 or self.counted.all():
            return None
        return np.flatnonzero(self.counted.reshape(len(self.counted), -1).any(axis=1))

    @property
    def is_censored(self) -> bool:
        return bool((self.counted & ~self.exact).any())


def observations(bound: BoundModel, position: np.ndarray) -> dict[str, Observation]:
    inputs = (position.astype(bound.dtype), bound.data)
    found = bound.compile(_observations, *inputs, quick=True).numpy(*inputs)
    sites = bound.structure.sites
    return {name: Observation(*found[name]) for name in sites if name in found}


def _observations(bound: BoundModel, position: Any, data: Batch) -> dict[str, Any]:
    def parts(site: Site) -> tuple[Any, ...]:
        masks = (site.mask, site.mask if site.scanned else site.outcome[1])
        return site.value, *(jnp.broadcast_to(mask, site.log_prob.shape) for mask in masks)

    sites = bound.sites(position, data)
    return {name: parts(site) for name, site in sites.items() if site.role == "observed"}


def require_target(bound: BoundModel) -> str:
    """The target's site, if its data was given."""
    if missing := bound.structure.observed_arguments([bound.target]) & {*bound.source.placeholders}:
        raise DataError(f"This fit has no {min(missing)!r} to check. Add it to the data.")
    return bound.target


def reads_own_target(bound: BoundModel, site: str | None = None) -> bool:
    """Whether a distribution is computed from the target's data, or a site's, as by lags."""
    structure = bound.structure
    own = structure.observed_arguments([site or bound.target])
    read = [names(each.distribution_from, "argument") for each in structure.sites.values()]
    # In `obs=y / exposure`, the distribution may read the exposure.
    return bool(own) and not own.difference(*read)


def target_outcomes(bound: BoundModel, position: np.ndarray) -> tuple[np.ndarray, bool]:
    """The training rows' target, as `Posterior.observed` gives one, and whether it is discrete."""
    inputs = (position.astype(bound.dtype), bound.data)
    *bounded, is_discrete = bound.compile(_target_outcomes, *inputs, quick=True).numpy(*inputs)
    return with_bounds(*bounded), bool(is_discrete)


def _target_outcomes(bound: BoundModel, position: Any, data: Batch) -> tuple[Any, ...]:
    site = bound.sites(position, data)[bound.target]
    (value, lower, upper), distribution = site.bounded_value, site.outcome[0]
    return scorable(distribution, value), lower, upper, distribution.is_discrete


def unscaled_log_prob(site: Site) -> Any:
    """Like a row's weight, `handlers.scale` says how much it counts and not how likely it is."""
    return replace(site, scale=1.0).log_prob


def log_likelihoods(bound: BoundModel, draws: Draws) -> dict[str, np.ndarray]:
    """Each observed site's, (draws, ...): one for each row if it has rows, and 0 where masked."""
    return at_positions(bound, _log_likelihoods, draws.points())


def _log_likelihoods(bound: BoundModel, point: Any, data: Batch) -> dict[str, Any]:
    return {
        name: per_row(unscaled_log_prob(site), len(site.value))
        if name in bound.structure.row_sites
        else unscaled_log_prob(site)
        for name, site in sites_at_draw(bound, point, data).items()
        if site.role == "observed"
    }
