"""The terms besides its target's that belong to a training row's likelihood."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from bayesuq._analysis.analysis import rows_of
from bayesuq._analysis.findings import Finding
from bayesuq._analysis.minibatches import factors_of_rows
from bayesuq._errors import UnsupportedModelError
from bayesuq._families.censoring import bounds_of, is_censored
from bayesuq._families.tails import log_mass
from bayesuq._model.bound import BoundModel
from bayesuq._model.sites import Site, factor_site
from bayesuq._model.source import Batch
from bayesuq._queries.factor_censoring import terms_for_masked_rows
from bayesuq._queries.outcomes import observed

CENSORED_ROWS = "/censored rows"


class Censoring(NamedTuple):
    """(rows,) the bounds that other terms put on the rows that the target masks."""

    lower: Any
    upper: Any


def with_row_factors(
    bound: BoundModel, positions: np.ndarray | None
) -> tuple[BoundModel, tuple[str, ...]]:
    """The names of those terms in `with_censored_rows`, and the model that carries what they need.

    A factor of the rows that cannot be shared out among them is refused.
    """
    structure = bound.structure
    if not any(site.is_factor or site.masked for site in structure.sites.values()):
        return bound, ()
    rows = rows_of(bound)
    by_row = tuple(name for name in structure.row_factors if name in rows.causes)
    # A factor of per-row latents alone is part of their prior.
    of_prior = ("latent", "unknown") if rows.kind == "field" else ("latent",)
    loose = [
        name
        for name in factors_of_rows(bound)
        if name not in by_row
        and any(each.kind not in of_prior for each in rows.sites[name].origins)
    ]
    try:
        if (
            terms_for_masked_rows(bound)
            and is_censored(y := observed(bound, None, positions)).any()
        ):
            return bound.with_state(Censoring(*bounds_of(y))), (CENSORED_ROWS,)
    except UnsupportedModelError:
        pass
    if loose:
        claim = f"the factor {loose[0]!r} is computed from the rows, and has no term for each"
        remedy = (
            "Give it one entry per row, with jnp.where in place of an index and without .sum(). If "
            "it is part of the prior, pass what it needs of the rows as an argument"
        )
        raise Finding("scores", claim, remedy=remedy).refusal("Cannot score single rows, since")
    return bound, by_row


def with_censored_rows(bound: BoundModel, sites: dict[str, Site], data: Batch) -> dict[str, Site]:
    """The sites, with those bounds as one more factor, if the data carry any."""
    if (censoring := data.state(Censoring)) is None:
        return sites
    site = sites[bound.target]
    terms = jnp.where(site.mask, 0.0, log_mass(site.outcome[0], *censoring))
    scale = site.scale if bound.source.weighs_factors else 1.0
    return sites | {CENSORED_ROWS: replace(factor_site(terms), scale=scale)}
