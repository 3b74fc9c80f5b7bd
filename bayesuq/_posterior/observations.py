"""The observed sites on the training rows: their values, log likelihoods and replicates."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from bayesuq._errors import UnsupportedModelError
from bayesuq._families.wrappers import with_trailing_axes
from bayesuq._jaxpr.origins import names
from bayesuq._model.bound import BoundModel
from bayesuq._model.evaluation import at_positions
from bayesuq._model.sites import Site, per_row, unscaled_log_prob
from bayesuq._model.source import Batch
from bayesuq._posterior.draws import Draws, sites_at_draw
from bayesuq._queries.row_factors import with_censored_rows, with_row_factors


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


def _scoring(bound: BoundModel, positions: np.ndarray) -> tuple[BoundModel, tuple[str, ...] | None]:
    """As `with_row_factors`; with `None` if a factor keeps the target's rows from being scored."""
    try:
        return with_row_factors(bound, positions) if bound.structure.row_sites else (bound, ())
    except UnsupportedModelError:
        return bound, None


def _scored_site(bound: BoundModel) -> str | None:
    """The site under whose name the rows' factors are counted."""
    return bound.structure.target or next(iter(bound.structure.row_sites), None)


def observations(bound: BoundModel, positions: np.ndarray) -> dict[str, Observation]:
    """Of every observed site. `positions` are the fit's draws."""
    bound, factors = _scoring(bound, positions)
    inputs = (positions[0].astype(bound.dtype), bound.data)
    found = bound.compile(_observations, *inputs, quick=True, factors=factors or ()).numpy(*inputs)
    return {name: Observation(*found[name]) for name in bound.structure.sites if name in found}


def _observations(
    bound: BoundModel, position: Any, data: Batch, *, factors: tuple[str, ...]
) -> dict[str, Any]:
    sites = with_censored_rows(bound, bound.sites(position, data), data)

    def parts(name: str, site: Site) -> tuple[Any, ...]:
        counted = site.mask
        for factor in factors if name == _scored_site(bound) else ():
            is_scored = per_row(unscaled_log_prob(sites[factor]), len(site.value)) != 0
            counted |= with_trailing_axes(is_scored, site.log_prob.ndim - 1)
        masks = (counted, site.mask if site.scanned else site.outcome[1])
        return site.value, *(jnp.broadcast_to(mask, site.log_prob.shape) for mask in masks)

    return {name: parts(name, site) for name, site in sites.items() if site.role == "observed"}


def reads_own_target(bound: BoundModel, site: str | None = None) -> bool:
    """Whether a distribution is computed from the target's data, or a site's, as by lags."""
    structure = bound.structure
    own = structure.observed_arguments([site or bound.target])
    read = [names(each.distribution_from, "argument") for each in structure.sites.values()]
    # In `obs=y / exposure`, the distribution may read the exposure.
    return bool(own) and not own.difference(*read)


def log_likelihoods(bound: BoundModel, draws: Draws) -> dict[str, np.ndarray]:
    """Each observed site's, (draws, ...): one for each row if it has rows, and 0 where masked.

    A row's factors count with its target. If they cannot be shared out, the target has none.
    """
    bound, factors = _scoring(bound, draws.positions)
    found = at_positions(bound, _log_likelihoods, draws.points(), factors=factors or ())
    return {n: v for n, v in found.items() if factors is not None or n != _scored_site(bound)}


def _log_likelihoods(
    bound: BoundModel, point: Any, data: Batch, *, factors: tuple[str, ...]
) -> dict[str, Any]:
    sites, found = with_censored_rows(bound, sites_at_draw(bound, point, data), data), {}
    for name, site in sites.items():
        if name in bound.structure.row_sites:
            own = (name, *factors) if name == _scored_site(bound) else (name,)
            found[name] = sum(per_row(unscaled_log_prob(sites[n]), len(site.value)) for n in own)
        elif site.role == "observed" and name not in bound.structure.row_factors:
            found[name] = unscaled_log_prob(site)
    return found
